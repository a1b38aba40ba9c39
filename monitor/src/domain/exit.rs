//! How a job's script ended. The serialized names are a stored format and a public interface.

use std::collections::BTreeSet;
use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ids::Uid;
use super::scheduler::Scheduler;

/// The names of the signals from 1 on, which are the same on x86-64 and arm64.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD \
    CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Which of a job's processes is its script.
#[derive(Clone, Copy)]
pub enum Script {
    /// The child of a supervisor that first runs a program of this name.
    Named(&'static str),
    /// The first one that is moved into the job's cgroups.
    FirstAttached,
    Unknown,
}

/// What the probes saw of a process's end.
#[derive(Clone, Debug)]
pub enum WaitStatus {
    Exited(u32),
    Signalled(u32, Option<Sender>),
}

#[derive(Clone, Debug)]
pub enum Sender {
    Kernel,
    Process { uid: Uid, comm: Bytes },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Exit {
    Code { code: u32 },
    Signal { signal: u32, by: Option<SentBy> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum SentBy {
    #[strum(to_string = "the kernel")]
    Kernel,
    #[strum(to_string = "its scheduler")]
    Scheduler,
    #[strum(to_string = "a process of its user")]
    User,
    #[strum(to_string = "cgsteward")]
    Cgsteward,
    /// Such as an administrator's shell, or systemd.
    #[strum(to_string = "another process of root's")]
    Root,
}

impl WaitStatus {
    /// A user can give a process any name, so a name counts only with a trusted uid.
    pub fn explain(self, scheduler: Scheduler, trusted: &BTreeSet<Uid>) -> Exit {
        let sent_by = |sender| match sender {
            Sender::Kernel => SentBy::Kernel,
            Sender::Process { uid, .. } if !trusted.contains(&uid) => SentBy::User,
            Sender::Process { comm, .. } if comm == "cgsteward" => SentBy::Cgsteward,
            // A scheduler's daemons have its supervisor's name up to the first underscore, if any.
            Sender::Process { uid, comm } => {
                let family = scheduler.supervisor().split_inclusive('_').next().unwrap_or_default();
                let is_schedulers = uid != Uid::ROOT || comm.starts_with(family.as_bytes());
                if is_schedulers { SentBy::Scheduler } else { SentBy::Root }
            }
        };
        match self {
            Self::Exited(code) => Exit::Code { code },
            Self::Signalled(signal, sender) => Exit::Signal { signal, by: sender.map(sent_by) },
        }
    }
}

impl Exit {
    /// `0`, or `SIGKILL`.
    pub fn brief(self) -> String {
        match self {
            Self::Code { code } => code.to_string(),
            Self::Signal { signal, .. } => {
                let name = SIGNALS.split_whitespace().nth((signal as usize).wrapping_sub(1));
                name.map_or_else(|| format!("signal {signal}"), |name| format!("SIG{name}"))
            }
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code { code } => write!(f, "exited with code {code}"),
            Self::Signal { by: Some(by), .. } => {
                write!(f, "was ended by {} from {by}", self.brief())
            }
            Self::Signal { by: None, .. } => write!(f, "was ended by {}", self.brief()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::schedulers;

    #[test]
    fn a_signals_sender_is_told_by_its_uid_before_its_name() {
        for (scheduler, uid, comm, expected) in [
            ("slurm", 0, "slurmstepd", SentBy::Scheduler),
            ("htcondor", 0, "condor_procd", SentBy::Scheduler),
            ("slurm", 1000, "slurmstepd", SentBy::User),
            ("slurm", 1000, "cgsteward", SentBy::User),
            ("slurm", 0, "cgsteward", SentBy::Cgsteward),
            ("slurm", 0, "bash", SentBy::Root),
        ] {
            let sender = Sender::Process { uid: Uid(uid), comm: comm.into() };
            let exit = WaitStatus::Signalled(9, Some(sender))
                .explain(schedulers().named(scheduler).unwrap(), &[Uid::ROOT].into());
            assert_eq!(exit, Exit::Signal { signal: 9, by: Some(expected) }, "{comm}");
        }
        let names = [1, 15, 31, 34].map(|signal| Exit::Signal { signal, by: None }.brief());
        assert_eq!(names, ["SIGHUP", "SIGTERM", "SIGSYS", "signal 34"]);
    }
}
