//! The names of jobs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::scheduler::{Naming, Scheduler, SignOfLife};

/// Whose job a directory is.
///
/// Node and host names are left out, since a supervisor's title has none. Jobs of one name on one
/// machine count as one job, which lives while either does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    pub scheduler: Scheduler,
    pub name: JobName,
}

/// What a job's directory is called, which need not be the id that its scheduler shows.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum JobName {
    Number(u32),
    /// Printable ASCII.
    Text(Box<str>),
}

impl JobKey {
    /// Whether the name is a run id, which some schedulers give a job's directory in place of the job's
    /// number. A requeued job gets a new run id, and its supervisors' titles still have its number.
    pub fn is_run_id(&self) -> bool {
        matches!(self.name, JobName::Text(_))
            && self.scheduler.naming == Naming::Job
            && matches!(self.scheduler.life, SignOfLife::Supervisor(_))
    }

    /// The key of the job with this id, if this key is a run id and that id is a number.
    pub fn job_of_run(&self, id: &str) -> Option<Self> {
        let name = JobName::Number(decimal(id.as_bytes())?);
        self.is_run_id().then_some(Self { scheduler: self.scheduler, name })
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} job {}", self.scheduler.name, self.name)
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// Whether `wanted` is a job's id, its id as an array task, or that of its whole array. The name
/// of a server at the end of an id may be left out.
pub fn is_job_id(wanted: &str, id: &str, array_id: Option<&str>) -> bool {
    let array = array_id.and_then(|task| Some(task.split_once('_')?.0));
    let is_name = |(_, server): &(&str, &str)| server.starts_with(char::is_alphabetic);
    let short = id.split_once('.').filter(is_name).map(|(number, _)| number);
    let short = short.filter(|number| number.starts_with(|c: char| c.is_ascii_digit()));
    let sequence = short.and_then(|number| Some(number.split_once('[')?.0));
    [Some(id), array_id, array, short].contains(&Some(wanted))
        || sequence == Some(wanted.strip_suffix("[]").unwrap_or(wanted))
}

/// `6_5 (7)` for an array task.
pub fn show_id(id: &str, array_id: Option<&str>) -> String {
    array_id.map_or_else(|| id.to_owned(), |task| format!("{task} ({id})"))
}

/// A number as `printf("%u")` writes it: no sign and no leading zero.
pub fn decimal<T: FromStr>(text: &[u8]) -> Option<T> {
    let plain = matches!(text, [b'0'] | [b'1'..=b'9', ..]);
    str::from_utf8(text).ok().filter(|_| plain)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_found_without_its_servers_name() {
        let found = |id| ["12", "12[]", "12[3]", "1"].map(|wanted| is_job_id(wanted, id, None));
        assert_eq!(found("12.head.example"), [true, false, false, false]);
        assert_eq!(found("12[3].head"), [true, true, true, false]);
        assert_eq!(found("12.0"), [false; 4]);
    }
}
