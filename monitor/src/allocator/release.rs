//! Ends one of our own jobs. Its owner asked for that, so this needs no `--enforce`.

use std::io;
use std::time::Duration;

use super::tree::JobTree;
use crate::domain::action::{Action, Operation};
use crate::domain::allocation::{JobId, Usage};
use crate::domain::evidence::{JobTarget, Tree};
use crate::domain::outcome::{Busy, Outcome};
use crate::execute::audit::AuditRecord;
use crate::execute::guard::Preconditions;
use crate::execute::kill::Killer;
use crate::execute::remove::remove;
use crate::execute::{Attempt, Executor, KillConfig};
use crate::kernel::dir::Dir;
use crate::kernel::tree::TreeScan;
use crate::kernel::{OrGone, now};
use crate::observe::usage;

const POLL: Duration = Duration::from_millis(5);

pub struct Release<'a> {
    pub executor: &'a Executor,
    pub tree: &'a JobTree,
    pub job: &'a JobId,
    /// Called once its processes have gone, before the reclaim and the removal.
    pub on_empty: &'a dyn Fn(&Usage),
}

impl Release<'_> {
    /// Kills what remains, reads the final usage, reclaims and removes.
    pub fn run(&self, reason: &str) -> (Action, Attempt<Usage>) {
        let found = self.inspect();
        let job = found.clone().unwrap_or_else(|_| self.target(Vec::new()));
        let action = Action::new(Operation::Release(job), reason);
        let attempt = found.and_then(|job| self.audited(&action, &job));
        (action, attempt)
    }

    fn audited(&self, action: &Action, job: &JobTarget) -> Attempt<Usage> {
        let Self { executor, tree, .. } = self;
        let (mut guard, no_exemptions) = (executor.guard(&tree.roots), KillConfig::default());
        let killer = is_populated(job)
            .then(|| {
                Killer::prepare(&mut guard, &no_exemptions, job, Preconditions::released(), None)
            })
            .transpose()?;
        let mut intent = AuditRecord::intent(action, &tree.roots);
        intent.processes = killer.iter().flat_map(Killer::victims).collect();
        let mut usage = Usage::default();
        executor.audited(action, intent, |result| {
            let mut killers = Vec::from_iter(killer);
            let attempts = Killer::kill_all(&mut guard, &mut killers);
            result.processes = killers.iter().flat_map(Killer::signalled).collect();
            attempts.into_iter().collect::<Attempt>()?;
            let empty = self.wait_until_empty(job.clone())?;
            usage = self.usage();
            (self.on_empty)(&usage);
            remove(
                &mut executor.guard(&tree.roots),
                &Preconditions::released(),
                (&empty).into(),
                true,
            )
        })?;
        Ok(usage)
    }

    fn wait_until_empty(&self, mut job: JobTarget) -> Attempt<JobTarget> {
        let killed = now();
        while is_populated(&job) {
            if now() > killed + self.executor.kill.stuck_after {
                return Err(Busy::OutlivedKill.into());
            }
            self.executor.shutdown.check()?;
            std::thread::sleep(POLL.max(now().since(killed) / 4));
            job = self.inspect()?;
        }
        Ok(job)
    }

    fn target(&self, trees: Vec<Tree>) -> JobTarget {
        JobTarget { key: self.tree.key(self.job), id: self.job.to_string(), trees }
    }

    /// The tree with the record comes last, so that it outlasts the others.
    fn inspect(&self) -> Attempt<JobTarget> {
        let read = |(root, path)| {
            let top = Dir::open(root, &path)?;
            let (id, scan) = (top.id, TreeScan::new(top, &self.executor.registry.trusted)?);
            Ok(Tree::new(root.cgroup(path), id, Some(scan.finish()?.contents)))
        };
        let cgroups = self.tree.cgroups(self.job).rev();
        let trees: io::Result<_> =
            cgroups.filter_map(|cgroup| io::Result::or_gone(read(cgroup)).transpose()).collect();
        Ok(self.target(trees.map_err(|error| Outcome::failed("read job", self.job, error))?))
    }

    fn usage(&self) -> Usage {
        let open = |(root, path)| Some((root, Dir::open(root, &path).ok()?));
        let used = usage::read(&Vec::from_iter(self.tree.cgroups(self.job).filter_map(open)));
        Usage {
            peak_bytes: used.peak_bytes,
            cpu_microseconds: used.cpu.and_then(|time| time.as_micros().try_into().ok()),
            oom_kills: used.oom_kills,
        }
    }
}

fn is_populated(job: &JobTarget) -> bool {
    let has_process = |tree: &Tree| tree.contents.is_some_and(|contents| contents.populated);
    job.trees.iter().any(has_process)
}
