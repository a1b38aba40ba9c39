//! `cgsteward alloc`, `attach` and `release`

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, value_parser};
use serde_json::json;

use super::{fail, output, progress, tell};
use crate::domain::allocation::{Grant, JobId, ResourceRequest, Usage, parse_mebibytes};
use crate::domain::ids::Pid;
use crate::domain::report::SCHEMA;
use crate::domain::text::bytes;
use crate::node::config::Config;
use crate::serve::control::{Request, Response, Unanswered, call};

/// The statuses that `env` and `timeout` use for their own failures.
pub const OUR_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Resources {
    /// CPUs that no other job is given; rounded up to whole cores
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    cpus: Option<u16>,
    /// Memory, such as 512M or 8G; units are binary
    #[arg(long, value_name = "SIZE", value_parser = parse_mebibytes)]
    mem: Option<u64>,
    /// The most processes and threads
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pids: Option<u64>,
    /// GPUs that no other job is given, from `devices` under [allocator]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    gpus: Option<u16>,
    /// One of those devices, by its path; may be repeated
    #[arg(long = "device", value_name = "PATH")]
    devices: Vec<PathBuf>,
    /// Queue until it fits, instead of failing, also through a restart of the daemon
    #[arg(long)]
    pub wait: bool,
}

impl Resources {
    pub fn allocate(&self, config: &Config, job: &JobId, owner: Option<Pid>) -> Result<Grant> {
        let demand = ResourceRequest {
            cpus: self.cpus.unwrap_or(0).into(),
            mebibytes: self.mem.unwrap_or(0),
            pids: self.pids.unwrap_or(0),
            gpus: self.gpus.unwrap_or(0).into(),
            devices: self.devices.iter().cloned().collect(),
        };
        let request = |resumed| Request::Alloc {
            job: job.clone(),
            demand: demand.clone(),
            owner,
            wait: self.wait,
            resumed,
        };
        let doing = if self.wait { "waiting for room for" } else { "allocating" };
        let ask = || call(&config.socket, &request(false));
        let response = match progress::during(&format!("{doing} job {job}"), ask) {
            Err(error) if self.wait && matches!(error.downcast_ref(), Some(Unanswered::HungUp)) => {
                call_once_it_is_back(config, &request(true))
            }
            response => response,
        };
        match response? {
            Response::Granted(grant) => Ok(grant),
            _ => bail!("the daemon answered another question"),
        }
    }
}

#[derive(Args)]
pub struct AllocFlags {
    #[command(flatten)]
    job: JobFlag,
    #[command(flatten)]
    resources: Resources,
    /// Release the job when this process ends [default: hold it until `release`]
    #[arg(long, value_name = "PID")]
    owner: Option<u32>,
}

#[derive(Args)]
pub struct JobFlag {
    /// The job's id: letters, digits, dots, dashes and underscores
    #[arg(long = "job", value_name = "ID")]
    id: JobId,
}

#[derive(Args)]
pub struct AttachFlags {
    #[command(flatten)]
    job: JobFlag,
    /// The process to attach [default: the caller, such as a hook's shell]
    #[arg(long, value_name = "PID", conflicts_with = "command")]
    pid: Option<u32>,
    /// If no daemon answers, wait for one
    #[arg(long)]
    wait: bool,
    /// A command to run inside the job instead
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// Callers come back at different times, so that they do not all arrive at once.
fn call_once_it_is_back(config: &Config, request: &Request) -> Result<Response> {
    tell("the daemon has gone; waiting for it to come back");
    progress::during("waiting for the daemon to answer", || {
        loop {
            std::thread::sleep(RETRY_DELAY.mul_f64(1.0 + fastrand::f64()));
            match call(&config.socket, request) {
                Err(error) if error.is::<Unanswered>() => {}
                response => return response,
            }
        }
    })
}

pub fn alloc(config: &Config, flags: &AllocFlags, json: bool) -> Result<()> {
    let job = &flags.job.id;
    let grant = flags.resources.allocate(config, job, flags.owner.map(Pid))?;
    let environment = BTreeMap::from_iter(grant.environment());
    let (Grant { cpus, mebibytes, pids, .. }, devices) =
        (&grant, grant.devices.as_deref().unwrap_or_default());
    if json {
        return output::json(
            &json!({"schema": SCHEMA, "job": job, "cpus": cpus, "memory_bytes": mebibytes << 20, "pids": pids, "devices": devices, "environment": environment}),
        );
    }
    let parts = [
        (!cpus.is_empty()).then(|| {
            format!(", CPUs {}", cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
        }),
        (*mebibytes > 0).then(|| format!(", {}", bytes(mebibytes << 20))),
        (*pids > 0).then(|| format!(", {pids} pids")),
        Some(devices.iter().map(|path| format!(", {}", path.display())).collect()),
    ];
    output::line(&format!("allocated job {job}{}", parts.into_iter().flatten().collect::<String>()))
}

/// With a command, this process joins the job and only then becomes that command.
pub fn attach(config: &Config, flags: AttachFlags) -> ExitCode {
    let request = |pid| join(config, &flags.job.id, Pid(pid), flags.wait);
    let Some((program, arguments)) = flags.command.split_first() else {
        let attached = request(flags.pid.unwrap_or_else(std::os::unix::process::parent_id));
        return attached.map_or_else(|error| fail(&error, super::FAILURE), |()| ExitCode::SUCCESS);
    };
    if let Err(error) = request(std::process::id()) {
        return fail(&error, OUR_FAILURE);
    }
    cannot_run(program, Command::new(program).args(arguments).exec())
}

pub fn join(config: &Config, job: &JobId, pid: Pid, wait: bool) -> Result<()> {
    let request = Request::Attach { job: job.clone(), pid };
    let response = match call(&config.socket, &request) {
        Err(error) if wait && error.is::<Unanswered>() => call_once_it_is_back(config, &request),
        response => response,
    };
    response.map(drop)
}

pub fn cannot_run(program: &OsStr, error: io::Error) -> ExitCode {
    let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE };
    fail(&anyhow::Error::new(error).context(format!("cannot run {program:?}")), status)
}

pub fn release(config: &Config, JobFlag { id }: &JobFlag, json: bool) -> Result<()> {
    match end(config, id, None)? {
        usage if json => output::json(
            &json!({"schema": SCHEMA, "job": id, "released": usage.is_some(), "usage": usage}),
        ),
        Some(usage) => output::line(&format!("released job {id}: {}", describe(&usage))),
        None => output::line(&format!("there is no job {id}")),
    }
}

/// An owner waits only until the job's processes have gone.
pub fn end(config: &Config, job: &JobId, owner: Option<Pid>) -> Result<Option<Usage>> {
    let request = Request::Release { job: job.clone(), owner, once_empty: owner.is_some() };
    match progress::during(&format!("releasing job {job}"), || call(&config.socket, &request))? {
        Response::Released(usage) => Ok(usage),
        _ => bail!("the daemon answered another question"),
    }
}

pub fn describe(usage: &Usage) -> String {
    let peak = usage.peak_bytes.map_or_else(|| "unknown".to_owned(), bytes);
    let cpu = usage
        .cpu_microseconds
        .map_or_else(|| "unknown".to_owned(), |time| format!("{:.2} s", time as f64 / 1e6));
    format!("peak memory {peak}, CPU time {cpu}")
}
