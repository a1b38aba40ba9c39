//! The allocator as the model sees it: one more scheduler, with a layout and a sign of life.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::record::{self, Phase, Record};
use crate::domain::allocation::JobId;
use crate::domain::devices::{FenceRule, ScheduledDevices};
use crate::domain::evidence::Tree;
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, Uid};
use crate::domain::job::{JobKey, JobName};
use crate::domain::layout::{Layout, Locking};
use crate::domain::roots::Roots;
use crate::domain::scheduler::{Naming, ProofOfEnd, Rules, Scheduler, SignOfLife};
use crate::domain::supervisors::{Doubt, JobListing, Liveness, Supervisors};
use crate::kernel::dir::Dir;
use crate::kernel::tree::members;
use crate::kernel::{OrGone, process};
use crate::scheduler::checks::Checker;
use crate::scheduler::{Controller, Driver, JobLife, SupervisorProcesses};

/// The directory that holds our jobs: under systemd, and without it.
pub const SCOPE: &str = "cgsteward-jobs.scope";
pub const PLAIN_BASE: &str = "cgsteward.jobs";

pub static RULES: Rules = Rules {
    name: "cgsteward",
    layout: &recognise,
    examples: &["/cgsteward.jobs/job_1", "/system.slice/cgsteward-jobs.scope/job_1"],
    rename_suffix: None,
    cgroup_owner: None,
    naming: Naming::Job,
    daemons_cgroup: None,
    v1_limit_depth: 0,
    script: Script::FirstAttached,
    prolog: None,
    how_to_ask: |_| None,
    life: SignOfLife::Other("owner"),
    end: ProofOfEnd::SelfManaged,
};

pub fn key(scheduler: Scheduler, job: &JobId) -> JobKey {
    JobKey { scheduler, name: name(job) }
}

fn name(job: &JobId) -> JobName {
    JobName::Text(job.to_string().into())
}

fn recognise(names: &[&[u8]]) -> Option<Layout> {
    let (base, below) = names.split_first()?;
    [SCOPE, PLAIN_BASE].iter().find(|ours| ours.as_bytes() == *base)?;
    Some(match below.first().map(|child| JobId::of_directory(child)) {
        None => Layout::Base,
        Some(None) => Layout::Permanent,
        Some(Some(job)) => {
            Layout::Job { name: name(&job), top: 2, lock: Locking::Nothing, node: None }
        }
    })
}

fn read_record(roots: &Roots, trees: &[Tree]) -> Result<Record, Doubt> {
    for (root, path) in
        trees.iter().filter_map(|tree| Some((roots.of(&tree.cgroup)?, &tree.cgroup.path)))
    {
        let found = Dir::open(root, path).and_then(|top| record::read(&top)).or_gone();
        let unreadable = |error: io::Error| Doubt::Unreadable {
            what: format!("all of {}", root.show(path)),
            error: error.to_string(),
        };
        if let Some(record) = found.map_err(unreadable)?.flatten() {
            return Ok(record);
        }
    }
    Err(NO_RECORD)
}

/// A release is recorded before its kill, which may then be refused or fail.
fn is_dying(roots: &Roots, tree: &Tree) -> io::Result<bool> {
    let root = roots.of(&tree.cgroup).ok_or(io::ErrorKind::NotFound)?;
    let Some(top) = Dir::open(root, &tree.cgroup.path).or_gone()? else { return Ok(true) };
    for pid in members(top)? {
        if process::stat(pid).or_gone()?.is_some_and(|stat| !stat.killed && !stat.is_exiting()) {
            return Ok(false);
        }
    }
    Ok(true)
}

const NO_RECORD: Doubt = Doubt::Other("it is being allocated, or its record needs root to read");

pub struct AllocatorDriver {
    /// Those that it hands out.
    pub devices: BTreeSet<PathBuf>,
}

impl Driver for AllocatorDriver {
    fn rules(&self) -> &'static Rules {
        &RULES
    }

    fn account(&self) -> Option<&'static str> {
        None
    }

    fn daemons(&self) -> &'static [&'static str] {
        &[]
    }

    fn supervisor_processes(&self) -> Option<&dyn SupervisorProcesses> {
        None
    }

    fn listing(&self) -> Option<JobListing> {
        None
    }

    fn lock_file(&self, _: &str) -> Result<PathBuf> {
        bail!("the allocator locks no file")
    }

    /// A job lives while its record says that it is held, and its owner lives.
    fn liveness(
        &self,
        _: &JobKey,
        trees: &[Tree],
        (roots, supervisors): (&Roots, &Supervisors),
    ) -> JobLife {
        let hidden = supervisors.doubt_of_all().cloned();
        let record = match hidden.map_or_else(|| read_record(roots, trees), Err) {
            Ok(record) => record,
            Err(doubt) => return Liveness::Unknown(doubt).into(),
        };
        match (record.phase, record.owner) {
            (Phase::Preparing, _) => Liveness::Unknown(NO_RECORD).into(),
            (Phase::Held, None) => {
                Liveness::Active("it is held until it is released".into()).into()
            }
            (Phase::Held, Some(owner)) if process::has_ended(owner) => Liveness::Absent.into(),
            (Phase::Held, Some(owner)) => {
                Liveness::Active(format!("its owner {} is alive", owner.pid)).into()
            }
            (Phase::Releasing { since }, _) => {
                let killed = trees
                    .iter()
                    .all(|tree| is_dying(roots, tree).unwrap_or(false))
                    .then_some(since);
                JobLife { liveness: Liveness::Absent, killed }
            }
        }
    }

    fn controller(&self) -> Option<&dyn Controller> {
        None
    }

    fn devices(&self, _: &[Pid], _: &BTreeSet<Uid>) -> ScheduledDevices {
        let paths = Vec::from_iter(self.devices.iter().cloned());
        let fence = FenceRule {
            devices: paths.clone(),
            are_shared: false,
            setting: "`devices` under [allocator]",
        };
        ScheduledDevices { paths, fence: Some(fence) }
    }

    fn check_settings(&self, _: &mut Checker) -> Result<()> {
        Ok(())
    }
}
