//! Finds pbs_mom, and the jobs that its spool lists.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use super::conf::{Conf, FILES, read_text};
use super::{Pbs, layout};
use crate::domain::ids::Uid;
use crate::domain::supervisors::{Doubt, JobListing};
use crate::domain::text::printable;
use crate::kernel::bounded::Hung;
use crate::kernel::process::{self, Stat};
use crate::kernel::{OrGone, file_lock};
use crate::scheduler::daemons::runs;

pub const PROGRAM: &str = "pbs_mom";
/// The community hook keeps its record of a job for as long as it fails to remove the cgroup, so
/// only a new one shows a job that is starting.
const STARTING: Duration = Duration::from_mins(5);

pub fn unreadable(what: &str, error: &anyhow::Error) -> Doubt {
    if error.downcast_ref().is_some_and(Hung::caused) {
        return Doubt::Hung(what.to_owned());
    }
    Doubt::Unreadable { what: what.to_owned(), error: printable(&format!("{error:#}")) }
}

/// The spool is read first, so that a pbs_mom that has settled was there throughout.
pub fn listing(config: &Pbs) -> JobListing {
    let conf = match Conf::read(&config.conf) {
        Ok(conf) if conf.starts_mom => conf,
        Ok(_) => return JobListing::Idle(Doubt::Other("pbs.conf has PBS_START_MOM=0")),
        Err(error) if is_missing(&error) => {
            return JobListing::Idle(unreadable("pbs.conf", &error));
        }
        Err(error) => return JobListing::Doubtful(unreadable("pbs.conf", &error)),
    };
    match (job_ids(&conf), check(config, &conf)) {
        // Only PBS's commands are installed.
        (Err(error), Err(doubt)) if is_missing(&error) => JobListing::Idle(doubt),
        (Err(error), _) => JobListing::Doubtful(unreadable("pbs_mom's jobs", &error)),
        (Ok(ids), Err(doubt)) if ids.is_empty() => JobListing::Idle(doubt),
        (Ok(_), Err(doubt)) => JobListing::Doubtful(doubt),
        (Ok(ids), Ok(_)) => {
            JobListing::Current(ids.iter().flat_map(|id| layout::names_of(id)).collect())
        }
    }
}

fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// A hook records a job as it makes its cgroups, which can be before pbs_mom has saved the job, and
/// drops that record afterwards. So the hooks' records are read first.
pub fn job_ids(conf: &Conf) -> Result<BTreeSet<String>> {
    let file = conf.mom_priv.join("hooks/hook_data/cgroup_jobs");
    let starting = read_text(&file).or_gone().with_context(|| format!("{file:?}"))?;
    // It is a Python dictionary, with the ids for keys.
    let mut ids = Vec::from_iter(starting.unwrap_or_default().split('\'').map(str::to_owned));

    let is_new = |entry: &fs::DirEntry| {
        let age = entry.metadata().and_then(|file| file.modified()).map(|time| time.elapsed());
        !matches!(age, Ok(Ok(age)) if age > STARTING)
    };
    let records = conf.mom_priv.join("hooks/cgroup_v2");
    let found = stems(&records, &["json"], is_new).or_gone();
    ids.extend(found.with_context(|| format!("{records:?}"))?.unwrap_or_default());

    let jobs = conf.mom_priv.join("jobs");
    // It writes a job to a .JC, and renames that.
    ids.extend(stems(&jobs, &["JB", "JC"], |_| true).with_context(|| format!("{jobs:?}"))?);
    Ok(ids.into_iter().filter(|id| layout::job_id(id.as_bytes()).is_some()).collect())
}

fn stems(
    directory: &Path,
    suffixes: &'static [&str],
    counts: fn(&fs::DirEntry) -> bool,
) -> io::Result<Vec<String>> {
    let stem = move |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (stem, suffix) = name.rsplit_once('.')?;
        (suffixes.contains(&suffix) && counts(&entry)).then(|| stem.to_owned())
    };
    let directory = directory.to_owned();
    FILES.call(move || {
        let entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.into_iter().filter_map(stem).collect())
    })
}

pub fn is_mom(process: &Stat) -> io::Result<bool> {
    runs(process, PROGRAM, &[Uid::ROOT].into())
}

/// The pbs_mom that owns this spool. Its forks have its name too, and can outlive it, but they do
/// not inherit its lock.
pub fn find(conf: &Conf) -> io::Result<Option<Stat>> {
    let find = || {
        let lock = conf.mom_priv.join("mom.lock");
        let Some(pid) = FILES.call(move || file_lock::record_lock_holder(&lock))? else {
            return Ok(None);
        };
        let holder = process::stat(pid)?;
        Ok(is_mom(&holder)?.then_some(holder))
    };
    Ok(find().or_gone()?.flatten())
}

/// Fails unless pbs_mom runs and has had time to recover its jobs.
pub fn check(config: &Pbs, conf: &Conf) -> Result<Stat, Doubt> {
    match find(conf).map_err(|error| unreadable("who holds mom.lock", &error.into()))? {
        None => Err(Doubt::Other("pbs_mom is not running")),
        Some(mom) if matches!(mom.state, 'T' | 't') => Err(Doubt::Other("pbs_mom is stopped")),
        Some(mom) if mom.age() < config.mom_start_time => Err(Doubt::Other("pbs_mom is starting")),
        Some(mom) => Ok(mom),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stall::in_own_process;

    #[test]
    fn a_spool_that_hangs_may_list_any_job() {
        in_own_process(|stall| {
            let conf = tempfile::NamedTempFile::new().unwrap();
            fs::write(&conf, format!("PBS_HOME={}", stall.directory().display())).unwrap();
            let config = Pbs { conf: conf.path().to_owned(), ..Pbs::default() };
            assert!(matches!(listing(&config), JobListing::Idle(_)));
            stall.begin();
            for _ in 0..1000 {
                assert!(matches!(listing(&config), JobListing::Doubtful(Doubt::Hung(_))));
            }
        });
    }
}
