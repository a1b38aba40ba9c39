//! `cgsteward run`

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitCode, ExitStatus};

use anyhow::{Context, Result};
use clap::Args;
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::alloc::{self, OUR_FAILURE, Resources};
use super::{fail, signals, tell};
use crate::domain::allocation::{Grant, JobId};
use crate::domain::ids::Pid;
use crate::domain::text::count;
use crate::kernel::{process, spawn, task};
use crate::node::config::Config;

const FORWARDED: [i32; 6] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];

type Signals = SignalsInfo<WithRawSiginfo>;

#[derive(Args)]
pub struct Flags {
    /// The job's id [default: one made from this process's]
    #[arg(long, value_name = "ID")]
    job: Option<JobId>,
    #[command(flatten)]
    resources: Resources,
    /// Afterwards, print its peak memory and CPU time
    #[arg(long)]
    stats: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn run(config: Result<Config>, flags: &Flags) -> ExitCode {
    config
        .and_then(|config| supervise(&config, flags))
        .unwrap_or_else(|error| fail(&error, OUR_FAILURE))
}

/// We own the job, so whatever becomes of us, the daemon cleans up.
fn supervise(config: &Config, flags: &Flags) -> Result<ExitCode> {
    let own = process::stat(Pid(std::process::id()))?.id;
    let job = flags
        .job
        .clone()
        .map_or_else(|| format!("run-{}-{}", own.pid, own.start_ticks).parse(), Ok)
        .map_err(anyhow::Error::msg)?;
    let grant = flags.resources.allocate(config, &job, Some(own.pid))?;

    let status =
        run_in(config, &job, &grant, flags).unwrap_or_else(|error| fail(&error, OUR_FAILURE));

    match alloc::end(config, &job, Some(own.pid)) {
        Ok(Some(usage)) => {
            if usage.oom_kills > 0 {
                let victims = count(usize::try_from(usage.oom_kills)?, "process", "processes");
                tell(&format!(
                    "job {job} ran out of memory, and the kernel's OOM killer ended {victims}"
                ));
            }
            if flags.stats {
                tell(&alloc::describe(&usage));
            }
        }
        Ok(None) => tell(&format!("job {job} was released while it ran")),
        Err(error) => tell(&format!("job {job} will be released later: {error:#}")),
    }
    Ok(status)
}

/// All that could fail comes before the command starts, so that no failure leaves it running.
fn run_in(config: &Config, job: &JobId, grant: &Grant, flags: &Flags) -> Result<ExitCode> {
    let (program, arguments) = flags.command.split_first().context("there is no command")?;
    let mut command = Command::new(program);
    command.args(arguments);
    for (name, value) in grant.environment() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let (signals, child) = spawn::once_admitted(command, |pid| {
        alloc::join(config, job, pid, flags.resources.wait)?;
        // One that the caller ignores, as nohup does, stays ignored.
        let watched = signals::unless_ignored(&FORWARDED)?.into_iter();
        Ok(Signals::new(watched.chain([SIGCHLD]))?)
    })?;
    let status = match child {
        Ok(child) => wait_for(child, signals)?,
        Err(error) => return Ok(alloc::cannot_run(program, error)),
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(ExitCode::from(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(OUR_FAILURE)))
}

/// Passes on the signals that are sent to us. The terminal's reach the command by themselves.
fn wait_for(mut child: Child, mut signals: Signals) -> Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        for signal in signals
            .wait()
            .filter(|signal| signal.si_signo != SIGCHLD && signal.si_code != libc::SI_KERNEL)
        {
            if let Err(error) = task::signal_child(&mut child, signal.si_signo) {
                tell(&format!("cannot pass signal {} on: {error}", signal.si_signo));
            }
        }
    }
}
