//! Tells from a cgroup's path what a scheduler uses it for.

use super::allocation::{JobId, PLAIN_BASE, SCOPE};
use super::job::{JobKey, Scheduler, decimal};
use super::path::CgroupPath;

/// No scheduler puts a job deeper than this, and the limit keeps the work per path constant.
pub const MAX_DEPTH: usize = 24;
const SYSTEMD_SUFFIXES: [&[u8]; 6] =
    [b".service", b".scope", b".slice", b".mount", b".socket", b".swap"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Role {
    /// A permanent directory that holds a scheduler's jobs.
    Base(Scheduler),
    /// Slurm's `uid_N`, between its base and a job on v1.
    UserParent { lock: CgroupPath },
    /// A job's directory, or anything below it.
    Job(JobDir),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobDir {
    pub key: JobKey,
    pub top: CgroupPath,
    /// The directory that Slurm flocks while it makes or removes this one. HTCondor has none.
    pub lock: Option<CgroupPath>,
    /// The node's name, which a Slurm built with `--enable-multiple-slurmd` puts in the path.
    pub node: Option<String>,
}

/// The outermost match wins, so that a user cannot imitate another job below their own.
pub fn classify(path: &CgroupPath) -> Option<Role> {
    let names: Vec<&[u8]> = path.components().take(MAX_DEPTH).collect();
    let job = |key, depth, lock: Option<usize>, node: &[u8]| {
        Some(Role::Job(JobDir {
            key,
            top: path.truncate(depth),
            lock: lock.map(|depth| path.truncate(depth)),
            node: (!node.is_empty()).then(|| String::from_utf8_lossy(node).into_owned()),
        }))
    };
    for (depth, name) in names.iter().enumerate() {
        let below = &names[depth + 1..];
        if [SCOPE, PLAIN_BASE].iter().any(|base| base.as_bytes() == *name) {
            let Some(child) = below.first() else { return Some(Role::Base(Scheduler::Cgsteward)) };
            return job(JobKey::Own(JobId::of_directory(child)?), depth + 2, None, b"");
        }
        if let Some(node) = slurm_scope(name) {
            let Some(child) = below.first() else { return Some(Role::Base(Scheduler::Slurm)) };
            let key = slurm_job(child).or_else(|| JobKey::sluid(child))?;
            return job(key, depth + 2, Some(depth + 1), node);
        }
        if let Some(node) = slurm_base(name) {
            match below {
                [] => return Some(Role::Base(Scheduler::Slurm)),
                [user] if is_user(user) => {
                    return Some(Role::UserParent { lock: path.truncate(depth) });
                }
                [user, child, ..] if is_user(user) => {
                    return job(slurm_job(child)?, depth + 3, Some(depth), node);
                }
                _ => {}
            }
        }
        if let Some(key) = htcondor_slot(name) {
            return job(key, depth + 1, None, b"");
        }
    }
    (path.name() == b"htcondor").then_some(Role::Base(Scheduler::Htcondor))
}

/// The job that a cgroup belongs to.
pub fn job_of(path: &CgroupPath) -> Option<JobDir> {
    match classify(path)? {
        Role::Job(job) => Some(job),
        Role::Base(_) | Role::UserParent { .. } => None,
    }
}

/// `[NODE_]slurmstepd.scope` gives the node's name, which may be empty.
fn slurm_scope(name: &[u8]) -> Option<&[u8]> {
    match name.strip_suffix(b"slurmstepd.scope")? {
        [] => Some(&[]),
        prefix => prefix.strip_suffix(b"_"),
    }
}

/// `slurm[_NODE]` gives the node's name, which may be empty.
fn slurm_base(name: &[u8]) -> Option<&[u8]> {
    match name.strip_prefix(b"slurm").filter(|_| !is_systemd_unit(name))? {
        [] => Some(&[]),
        suffix => suffix.strip_prefix(b"_"),
    }
}

fn is_user(name: &[u8]) -> bool {
    name.strip_prefix(b"uid_").and_then(decimal::<u32>).is_some()
}

fn slurm_job(name: &[u8]) -> Option<JobKey> {
    decimal(name.strip_prefix(b"job_")?).map(JobKey::Slurm)
}

/// `[condor]_EXECUTE_SLOT@HOST[.slice]`. HTCondor 24.8.1 dropped the word and added the suffix.
fn htcondor_slot(name: &[u8]) -> Option<JobKey> {
    let name = name.strip_suffix(b".slice").unwrap_or(name);
    let name = name.strip_prefix(b"condor").unwrap_or(name);
    if !name.starts_with(b"_") || is_systemd_unit(name) {
        return None;
    }
    (1..name.len() - 1).filter(|&at| name[at] == b'@').find_map(|at| JobKey::slot(&name[..at]))
}

pub fn is_systemd_unit(name: &[u8]) -> bool {
    SYSTEMD_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// `|` marks the end of the job's directory, and `^` the end of the one that Slurm locks.
    #[test]
    fn every_layout_maps_to_its_job() {
        for (marked, id, node) in [
            ("^/slurm/uid_1419/job_8|/step_0/task_1", "8", None),
            ("^/slurm_n_1.a/uid_0/job_8|", "8", Some("n_1.a")),
            ("/system.slice/slurmstepd.scope^/job_8|/step_0+1/user", "8", None),
            ("/pod/hpc.slice/n1_slurmstepd.scope^/job_8|", "8", Some("n1")),
            ("/system.slice/slurmstepd.scope^/s8FXKTA79XAR00|/step_0", "s8FXKTA79XAR00", None),
            ("/htcondor/condor_var_lib_condor_execute_slot1_4@h.org|", "slot1_4", None),
            ("/system.slice/condor.service/condor_x_slot9_y_slot2@a@h|/sshd", "slot2", None),
            ("/a/htcondor/_var_x_slot1_4@h.slice|/_var_x_slot1_4@h.scope", "slot1_4", None),
            ("/htcondor/condor_var_execute_gpu2_7@h|", "gpu2_7", None),
            ("/htcondor/condor_var_execute_big_a100_1_12@h|", "a100_1_12", None),
            ("/slurmstepd.scope^/job_8|/slurmstepd.scope/job_9", "8", None),
            ("/cgsteward.jobs/job_a.1|/slurm/uid_1/job_2", "a.1", None),
            ("/htcondor/_x_slot1@h|/slurm/uid_1/job_2", "slot1", None),
        ] {
            let plain = |text: &str| CgroupPath::new(text.replace(['|', '^'], ""));
            let up_to = |mark| marked.split_once(mark).map(|(head, _)| head);
            let job = job_of(&plain(marked)).expect(marked);
            assert_eq!(job.key.to_string(), id);
            assert_eq!(Some(job.top), up_to('|').map(plain));
            let lock = up_to('^').map(|head| if head.is_empty() { "/" } else { head });
            assert_eq!(job.lock, lock.map(plain));
            assert_eq!(job.node.as_deref(), node);
        }
    }

    #[test]
    fn permanent_and_unfamiliar_directories_are_not_jobs() {
        for path in [
            "/slurm",
            "/slurm/system",
            "/system.slice/cgsteward-jobs.scope/holder",
            "/slurm/uid_1",
            "/slurm/uid_1/job_",
            "/slurm/uid_1/job_08",
            "/slurm/uid_1/job_+8",
            "/slurm/uid_1/job_99999999999",
            "/slurmd.service/uid_1/job_8",
            "/other/job_8",
            "/system.slice/slurmstepd.scope/system",
            "/system.slice/slurmstepd.scope/slurmd/job_8",
            "/system.slice/slurmstepd.scope/s8FXKTA79XAR0I",
            "/htcondor",
            "/htcondor/STARTER_slot1_1@h.slice",
            "/htcondor/condor_x_slot1@",
            "/htcondor/condor_var_lib_condor_spool_local_univ_execute_4242",
            "/system.slice/condor_x_slot1@h.service",
        ] {
            assert_eq!(job_of(&CgroupPath::new(path)), None, "{path}");
        }
    }

    proptest! {
        #![proptest_config(seeded(4000))]

        #[test]
        fn any_bytes_give_a_job_that_holds_the_path_or_none(
            pieces in prop::collection::vec(prop_oneof![
                prop::collection::vec(any::<u8>(), 0..4),
                prop::sample::select(vec![
                    "/", "/slurm", "/uid_1", "/job_2", "/slurmstepd.scope", "/condor", "/_", "_slot",
                    "1", "@", ".slice", "/s8FXKTA79XAR00",
                ]).prop_map(Vec::from),
            ], 0..12)
        ) {
            let whole = CgroupPath::new(pieces.concat());
            classify(&whole);
            let path = whole.components().fold(CgroupPath::root(), |path, name| path.join(name));
            if let Some(job) = job_of(&path) {
                prop_assert!(path.is_within(&job.top));
                prop_assert_eq!(job_of(&job.top), Some(job));
            }
        }
    }
}
