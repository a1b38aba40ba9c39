//! The names of schedulers and of their jobs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::allocation::JobId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    Slurm,
    Htcondor,
    Cgsteward,
}

impl Scheduler {
    pub const ALL: [Self; 3] = [Self::Slurm, Self::Htcondor, Self::Cgsteward];

    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Htcondor => "htcondor",
            Self::Cgsteward => "cgsteward",
        }
    }

    /// What watches over each of its jobs.
    pub fn supervisor(self) -> &'static str {
        match self {
            Self::Slurm => "slurmstepd",
            Self::Htcondor => "condor_starter",
            Self::Cgsteward => "owner",
        }
    }
}

/// What a job's directory says about whose it is.
///
/// Node and host names are left out, since a supervisor's title has none. Namesakes on one machine
/// count as one job, which lives while either does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum JobKey {
    Slurm(u32),
    /// Slurm 26.05 and later. The job id cannot be derived from it.
    Sluid(String),
    /// HTCondor names a slot, such as `slot1_4`, which one job after another uses.
    Slot(String),
    Own(JobId),
}

impl JobKey {
    /// Takes only what Slurm prints: `s` and 13 upper-case Crockford digits that fit 64 bits.
    pub fn sluid(text: &[u8]) -> Option<Self> {
        let digits = text.strip_prefix(b"s")?;
        let crockford = |digit| b"0123456789ABCDEFGHJKMNPQRSTVWXYZ".contains(digit);
        let valid = digits.len() == 13 && digits.iter().all(crockford) && digits[0] <= b'F';
        valid.then(|| Self::Sluid(String::from_utf8_lossy(text).into_owned()))
    }

    /// Finds the slot at the end of a starter's argument, or of a directory's name up to its `@`.
    ///
    /// A slot is `PREFIXn` or `PREFIXn_m`, with a prefix that the site chooses. In a directory's
    /// name an underscore also parts it from `EXECUTE`, so only the prefix's last word is kept.
    /// The numbers alone are unique within a startd.
    pub fn slot(text: &[u8]) -> Option<Self> {
        let numbers = text.iter().rposition(|byte| !byte.is_ascii_digit() && *byte != b'_')?;
        let start = text[..numbers].iter().rposition(|&byte| byte == b'_').map_or(0, |at| at + 1);
        let name = &text[start..];
        let valid = name.iter().any(u8::is_ascii_alphabetic)
            && name.last().is_some_and(u8::is_ascii_digit)
            && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte));
        valid.then(|| Self::Slot(String::from_utf8_lossy(name).into_owned()))
    }

    pub fn scheduler(&self) -> Scheduler {
        match self {
            Self::Slurm(_) | Self::Sluid(_) => Scheduler::Slurm,
            Self::Slot(_) => Scheduler::Htcondor,
            Self::Own(_) => Scheduler::Cgsteward,
        }
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Slurm(id) => id.fmt(f),
            Self::Own(id) => id.fmt(f),
            Self::Sluid(name) | Self::Slot(name) => name.fmt(f),
        }
    }
}

/// A number as `printf("%u")` writes it: no sign and no leading zero.
pub fn decimal<T: FromStr>(text: &[u8]) -> Option<T> {
    let plain = matches!(text, [b'0'] | [b'1'..=b'9', ..]);
    str::from_utf8(text).ok().filter(|_| plain)?.parse().ok()
}
