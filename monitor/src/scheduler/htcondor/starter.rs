//! condor_starter: its arguments, and the job that it runs.

use anyhow::{Context, Result};

use super::layout::slot;
use super::{Htcondor, query};
use crate::domain::evidence::Tree;
use crate::domain::ids::{Pid, ProcessId};
use crate::domain::job::{JobName, decimal};
use crate::domain::path::CgroupPath;
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::Scheduler;
use crate::domain::supervisors::{DoubtScope, Supervisor};
use crate::domain::text::Printable;
use crate::domain::usage::JobPart;
use crate::kernel::dir::Dir;
use crate::kernel::process;
use crate::kernel::title::{self, Wait};
use crate::scheduler::{Claim, JobLimits, SupervisorProcesses};

impl SupervisorProcesses for Htcondor {
    fn claim(&self, arguments: &[Vec<u8>]) -> Option<Claim> {
        claim(arguments)
    }

    fn array_id(&self, _: &str, _: &[Vec<u8>]) -> Option<String> {
        None
    }

    fn parts(&self, _: &Dir, _: usize) -> Vec<(JobPart, Dir)> {
        Vec::new()
    }

    /// A starter can be in the cgroup of a slot that is not its own.
    fn doubt(&self, htcondor: Scheduler, claim: &Claim, _: bool) -> Option<DoubtScope> {
        (*claim == Claim::Unreadable).then_some(DoubtScope::Scheduler(htcondor))
    }

    fn job_id(&self, _: &JobName, starter: &Supervisor) -> Option<String> {
        job_id(starter.process.pid)
    }

    /// The slot's own cgroup, or from 24.8.1 the scope inside its slice.
    fn task_cgroup(
        &self,
        roots: &Roots,
        trees: &[Tree],
        _: Option<CgroupRef>,
    ) -> Option<CgroupPath> {
        let top = &trees.last()?.cgroup;
        let children = Dir::open(roots.of(top)?, &top.path).ok()?.children().ok()?;
        let is_scope =
            |name: &Vec<u8>| name.ends_with(b".scope") && top.path.name().ends_with(b".slice");
        let scope = children.into_iter().filter(is_scope).min();
        Some(scope.map_or_else(|| top.path.clone(), |name| top.path.join(&name)))
    }

    fn limits(&self, slot: &JobName, starter: ProcessId) -> Option<Result<JobLimits>> {
        Some(query::limits(self, slot, starter))
    }
}

/// Finds the slot in `condor_starter [-a2 TEXT] [-a NAME] [-slot-name SLOT] HOST`.
///
/// A job's owner has a say in TEXT, and NAME is a job id where `STARTER_LOG_NAME_APPEND` says so.
pub fn claim(arguments: &[Vec<u8>]) -> Option<Claim> {
    let (program, rest) = arguments.split_first()?;
    if !program.rsplit(|&byte| byte == b'/').next()?.starts_with(b"condor_starter") {
        return None;
    }
    let (mut appended, mut named) = (None, None);
    let mut words = rest.iter();
    while let Some(word) = words.next() {
        match word.as_slice() {
            b"-a2" | b"-local-name" | b"-header" => drop(words.next()),
            b"-a" => appended = words.next(),
            b"-slot-name" => named = words.next(),
            // The startd runs this to learn what the starter can do.
            b"-classad" => return None,
            // The schedd runs this for a local-universe job, which has no slot.
            b"-job-cluster" => return Some(Claim::NoJob),
            _ => {}
        }
    }
    let name = named.or(appended).and_then(|name| name.split(|&byte| byte == b'@').next());
    Some(name.and_then(slot).map_or(Claim::Unreadable, Claim::Supervises))
}

/// The starter reads `NAME.KEY` before `KEY`, where this is NAME. Each slot type has its own.
pub fn local_name(starter: ProcessId) -> Result<Option<String>> {
    let arguments = title::arguments(starter, Wait::UntilStuck)?;
    let arguments =
        arguments.with_context(|| format!("condor_starter {} is stuck", starter.pid))?;
    let mut ours = arguments.iter().take_while(|word| *word != b"-a2");
    let name = ours.find(|word| *word == b"-local-name").and_then(|_| ours.next());
    Ok(name.map(|name| Printable(name).to_string()))
}

/// `Cluster.Proc`. The job's owner can rewrite the file that it comes from, so it is only a label.
fn job_id(starter: Pid) -> Option<String> {
    let ad = process::file_in_working_directory(starter, ".job.ad").ok()?;
    let number = |name: &[u8]| {
        let value = |line: &[u8]| decimal::<u32>(line.strip_prefix(name)?.strip_prefix(b" = ")?);
        ad.split(|&byte| byte == b'\n').find_map(value)
    };
    Some(format!("{}.{}", number(b"ClusterId")?, number(b"ProcId")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slot_comes_only_from_arguments_that_the_startd_chose() {
        let claim = |words: &str| claim(&words.split('|').map(Vec::from).collect::<Vec<_>>());
        let slot = Some(Claim::Supervises(JobName::Text("slot1_4".into())));
        assert_eq!(claim("condor_starter|-f|-local-name|slot_type_1|-a|slot1_4|host"), slot);
        assert_eq!(claim("/usr/sbin/condor_starter|-a|12.0|-slot-name|slot1_4|host"), slot);
        assert_eq!(claim("condor_starter|-a2|-slot-name|-a|slot1_4|host"), slot);
        assert_eq!(claim("condor_starter|-a2|x -a slot1_4|host"), Some(Claim::Unreadable));
        assert_eq!(claim("condor_starter|-a|12.0|host"), Some(Claim::Unreadable));
        assert_eq!(claim("condor_starter|-classad"), None);
        let renamed = Some(Claim::Supervises(JobName::Text("a100_1_4".into())));
        assert_eq!(claim("condor_starter|-f|-a|big_a100_1_4|host"), renamed);
        assert_eq!(claim("condor_starter|-f|-job-cluster|3|-job-proc|0"), Some(Claim::NoJob));
        assert_eq!(claim("condor_starter|-a2|-job-cluster|-a|slot1_4|host"), slot);
        assert_eq!(claim("less|condor_starter|-a|slot1_4"), None);
    }
}
