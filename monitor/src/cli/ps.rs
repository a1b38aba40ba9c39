//! `cgsteward ps`

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use serde::Serialize;

use super::{BadInput, output};
use crate::domain::descent::JobLabel;
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::processes::{ProcessEntry, ProcessTable, Spared, inherit};
use crate::domain::report::{SCHEMA, State};
use crate::domain::text::{bytes, count, printable};
use crate::kernel::accounts::{self, Account};
use crate::kernel::devices::Look;
use crate::kernel::mounts;
use crate::kernel::visibility::hidden_processes;
use crate::node::Node;
use crate::node::config::Config;
use crate::observe::process_table::read_devices;
use crate::scheduler::supervisors::SupervisorCache;
use crate::serve::control;

#[derive(Args)]
pub struct Flags {
    /// Only the processes of this job
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Only those of this user, given by name or uid, which may be a system account
    #[arg(long)]
    user: Option<Account>,
    /// Only those that have this device open or mapped, whoever's they are
    #[arg(long, value_name = "PATH")]
    device: Option<PathBuf>,
}

#[derive(Serialize)]
struct Listing<'a> {
    schema: u32,
    processes: Vec<Row<'a>>,
    /// What could not be known, and why.
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Row<'a> {
    pid: Pid,
    uid: Uid,
    user: String,
    comm: &'a str,
    scheduler: Option<&'a str>,
    job: Option<&'a str>,
    state: Option<State>,
    container: Option<&'a str>,
    /// Why it would never be signalled.
    exempt: Option<String>,
    resident_bytes: u64,
    devices: &'a [String],
}

pub fn run(config: Config, flags: &Flags, json: bool) -> Result<()> {
    if let Some(reason) = hidden_processes() {
        bail!("{reason}; run on the host, as root");
    }
    let node = Node::new(config);
    let roots = mounts::discover(&node.config.cgroup_roots)?;
    let mut reader = node.process_reader(&roots);
    let mut table = reader.table(|named| SupervisorCache::new(&node.registry).read_only(named))?;
    let paths = [flags.device.as_slice(), &node.config.devices.paths].concat();
    let devices = reader.devices(&table, &paths);
    let device = flags.device.as_ref().map(|path| {
        devices.name_of(path).ok_or_else(|| BadInput(anyhow!("{path:?} is not a device")))
    });
    let device = device.transpose()?;

    let mut notes = Vec::new();
    let descent = control::descent(&node.config.socket).unwrap_or_else(|error| {
        let error = printable(&format!("{error:#}"));
        notes.push(format!("a process that has left its job shows no owner, since {error}"));
        Vec::new()
    });
    let owners = owners(&table, &descent);
    let exemptions = node.config.exemptions();
    let is_listed = |index: usize, entry: &ProcessEntry| {
        let (uid, job) = (entry.process.uid, owners[index].as_ref());
        let is_users = job.is_some()
            || !(exemptions.is_system(uid) || node.registry.trusted.contains(&uid))
            || matches!(entry.spared, Some(Spared::Container(_)));
        entry.location.in_scope
            && flags.job.as_ref().is_none_or(|id| job.is_some_and(|job| job.id == *id))
            && flags.user.map_or(is_users || device.is_some(), |user| user.0 == uid)
    };
    read_devices(&mut table, &devices, |index, entry| {
        is_listed(index, entry).then_some(Look::Everything)
    });
    if table.unreadable > 0 {
        let processes = count(table.unreadable, "process", "processes");
        notes.push(format!("the devices of {processes} cannot be read, which takes root"));
    }

    let (mut processes, mut names) = (Vec::new(), BTreeMap::new());
    for (index, entry) in table.entries.iter().enumerate() {
        if is_listed(index, entry) && device.is_none_or(|name| entry.devices.contains(name)) {
            let uid = entry.process.uid;
            let user = names.entry(uid).or_insert_with(|| accounts::user_name(uid));
            processes.push(Row::new(entry, user.clone(), owners[index].as_ref()));
        }
    }
    processes.sort_by_key(|row| row.pid);
    let listing = Listing { schema: SCHEMA, processes, notes };
    if json { output::json(&listing) } else { Ok(print(&listing)?) }
}

/// A job's cgroup comes first, then the descent that the daemon saw, and then a supervisor above it.
fn owners(table: &ProcessTable, descent: &[(JobLabel, Vec<ProcessId>)]) -> Vec<Option<JobLabel>> {
    let descent: HashMap<_, _> =
        descent.iter().flat_map(|(job, all)| all.iter().map(move |id| (id, job))).collect();
    let mut running = BTreeMap::new();
    for (key, job) in &table.running {
        // The daemon knows a job by its id, where its directory has a run id.
        for key in key.job_of_run(&job.id).into_iter().chain([key.clone()]) {
            running.insert((key.scheduler.name, key.name), job);
        }
    }
    let own = |entry: &ProcessEntry| {
        let seen = descent.get(&entry.process.id).copied();
        let mut label = match entry.job() {
            Some(key) => seen
                .filter(|job| job.scheduler == key.scheduler.name)
                .filter(|job| {
                    job.name == key.name || key.is_run_id() && !table.running.contains_key(key)
                })
                .cloned()
                .unwrap_or_else(|| JobLabel {
                    scheduler: key.scheduler.name.to_owned(),
                    name: key.name.clone(),
                    supervisor: None,
                    id: key.name.to_string(),
                    state: State::Unknown,
                }),
            None => seen?.clone(),
        };
        let job = running.get(&(label.scheduler.as_str(), label.name.clone())).copied();
        if let Some(job) =
            job.filter(|job| label.supervisor.is_none_or(|own| job.supervisor == Some(own)))
        {
            (label.id, label.state) = (job.id.clone(), State::Running);
        }
        Some(label)
    };
    let inherited = inherit(&table.entries, |entry| entry.job().and_then(|_| own(entry)));
    table.entries.iter().zip(inherited).map(|(entry, label)| own(entry).or(label)).collect()
}

impl<'a> Row<'a> {
    fn new(entry: &'a ProcessEntry, user: String, job: Option<&'a JobLabel>) -> Self {
        let spared =
            entry.spared.as_ref().filter(|spared| job.is_none() || spared.covers_orphans());
        Self {
            pid: entry.process.id.pid,
            uid: entry.process.uid,
            user,
            comm: &entry.process.comm,
            scheduler: job.map(|job| job.scheduler.as_str()),
            job: job.map(|job| job.id.as_str()),
            state: job.map(|job| job.state),
            container: match spared {
                Some(Spared::Container(id)) => Some(id),
                _ => None,
            },
            exempt: spared.map(Spared::to_string),
            resident_bytes: entry.resident_bytes,
            devices: &entry.devices,
        }
    }

    fn cells(&self) -> [String; 6] {
        let owner = match (self.scheduler.zip(self.job).zip(self.state), &self.exempt) {
            (Some(((scheduler, id), state)), _) => {
                format!("{scheduler} job {id}, {}", state.name())
            }
            (None, Some(reason)) => format!("no job: {reason}"),
            (None, None) => "no job".to_owned(),
        };
        let devices = if self.devices.is_empty() { "-".to_owned() } else { self.devices.join(",") };
        let (pid, memory) = (self.pid.to_string(), bytes(self.resident_bytes));
        [pid, self.user.clone(), owner, memory, devices, self.comm.to_owned()]
    }
}

/// With thousands of rows, the usual table would take longer than reading them did.
fn print(Listing { processes, notes, .. }: &Listing) -> io::Result<()> {
    let header = ["PID", "USER", "OWNER", "RESIDENT", "DEVICES", "COMMAND"].map(str::to_owned);
    let rows: Vec<_> = [header].into_iter().chain(processes.iter().map(Row::cells)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let (widths, mut out) = ([0, 1, 2, 3, 4].map(width), BufWriter::new(io::stdout().lock()));
    for [cells @ .., command] in &rows {
        cells.iter().zip(widths).try_for_each(|(cell, width)| write!(out, "{cell:width$}  "))?;
        writeln!(out, "{command}")?;
    }
    notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
    out.flush()
}
