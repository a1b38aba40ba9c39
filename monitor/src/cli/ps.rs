//! `cgsteward ps`

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use clap::Args;
use serde::{Serialize, Serializer};

use super::colour::Tone;
use super::table::Cell;
use super::{BadInput, output};
use crate::domain::descent::JobLabel;
use crate::domain::ids::{Pid, ProcessId, Uid};
use crate::domain::processes::{ProcessEntry, ProcessTable, Spared, inherit};
use crate::domain::report::{SCHEMA, State};
use crate::domain::text::{bytes, count, printable};
use crate::kernel::accounts::{self, Account};
use crate::kernel::devices::Look;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{mounts, process};
use crate::node::Node;
use crate::node::config::Config;
use crate::observe::process_table::read_devices;
use crate::scheduler::supervisors::SupervisorCache;
use crate::serve::control;

const COLUMNS: [&str; 8] =
    ["PID", "USER", "OWNER", "AGE", "CPU TIME", "RESIDENT", "DEVICES", "COMMAND"];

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
    age_seconds: u64,
    /// `None` if the process ended before this was read.
    #[serde(rename = "cpu_seconds", serialize_with = "as_seconds")]
    cpu_time: Option<Duration>,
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
    if json {
        return output::json(&listing);
    }
    output::table_of_cells(COLUMNS, listing.processes.iter().map(Row::cells))?;
    output::notes(&listing.notes)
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
            age_seconds: entry.process.age_seconds,
            cpu_time: process::cpu_time(entry.process.id.pid).ok(),
            resident_bytes: entry.resident_bytes,
            devices: &entry.devices,
        }
    }

    fn cells(&self) -> [Cell; 8] {
        let owner = match (self.scheduler.zip(self.job).zip(self.state), &self.exempt) {
            (Some(((scheduler, id), state)), _) => {
                format!("{scheduler} job {id}, {}", state.name())
            }
            (None, Some(reason)) => format!("no job: {reason}"),
            (None, None) => "no job".to_owned(),
        };
        let devices = if self.devices.is_empty() { "-".to_owned() } else { self.devices.join(",") };
        let cpu_time = self.cpu_time.map_or_else(|| "-".to_owned(), |time| brief(time.as_secs()));
        [
            Cell::plain(&self.pid.to_string()),
            Cell::plain(&self.user),
            Cell::new(&owner, self.state.map_or(Tone::Plain, Tone::of_state)),
            Cell::plain(&brief(self.age_seconds)),
            Cell::plain(&cpu_time),
            Cell::plain(&bytes(self.resident_bytes)),
            Cell::plain(&devices),
            Cell::plain(self.comm),
        ]
    }
}

fn as_seconds<S: Serializer>(time: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.as_secs_f64()).serialize(serializer)
}

/// A time in its two largest units, such as `3d 4h`, so that its column stays narrow.
fn brief(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86_400);
    if days > 0 {
        format!("{days}d {}h", hours % 24)
    } else if hours > 0 {
        format!("{hours}h {}m", minutes % 60)
    } else if minutes > 0 {
        format!("{minutes}m {}s", seconds % 60)
    } else {
        format!("{seconds}s")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_shown_in_its_two_largest_units() {
        let shown = [0, 59, 60, 3599, 3661, 86_400, 400 * 86_400 + 7260].map(brief);
        assert_eq!(shown, ["0s", "59s", "1m 0s", "59m 59s", "1h 1m", "1d 0h", "400d 2h"]);
    }

    #[test]
    fn cpu_time_is_the_named_process_own_and_counts_threads_that_have_ended() {
        let (own, spent) = (Pid(std::process::id()), Duration::from_millis(200));
        let mut idle = std::process::Command::new("sleep").arg("1000").spawn().unwrap();
        let spin = move || {
            while Duration::from(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().unwrap()) < spent
            {
            }
        };
        std::thread::spawn(spin).join().unwrap();
        let idle_time = process::cpu_time(Pid(idle.id()));
        idle.kill().unwrap();
        idle.wait().unwrap();
        assert!(process::cpu_time(own).unwrap() >= spent);
        assert!(idle_time.unwrap() < spent);
        assert!(process::cpu_time(Pid(idle.id())).is_err());
    }
}
