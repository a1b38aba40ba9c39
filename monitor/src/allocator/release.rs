//! Ends one of our own jobs. Its owner asked for that, so this needs no `--enforce`.

use std::io;
use std::time::Duration;

use super::tree::JobTree;
use crate::domain::action::{Action, ActionKind, Subject};
use crate::domain::allocation::{JobId, Usage};
use crate::domain::evidence::Tree;
use crate::domain::outcome::{Busy, Outcome};
use crate::execute::audit::AuditRecord;
use crate::execute::guard::Preconditions;
use crate::execute::kill::{KillProof, Killer};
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
        let subject = found.clone().unwrap_or_else(|_| self.subject(Vec::new()));
        let action = Action { subject, kind: ActionKind::Release, evidence: reason.to_owned() };
        let attempt = found.and_then(|_| self.audited(&action));
        (action, attempt)
    }

    fn audited(&self, action: &Action) -> Attempt<Usage> {
        let Self { executor, tree, .. } = self;
        let (mut guard, no_exemptions) = (executor.guard(&tree.roots), KillConfig::default());
        let killer = is_populated(&action.subject)
            .then(|| {
                Killer::prepare(&mut guard, &no_exemptions, &action.subject, KillProof::Released)
            })
            .transpose()?;
        let mut intent = AuditRecord::intent(action, &tree.roots);
        intent.processes = killer.iter().flat_map(Killer::victims).collect();
        let mut usage = Usage::default();
        executor.audited(action, intent, |result| {
            if let Some(mut killer) = killer {
                let attempt = killer.kill();
                result.processes = killer.signalled();
                attempt?;
            }
            let empty = self.wait_until_empty(action.subject.clone())?;
            usage = self.usage();
            (self.on_empty)(&usage);
            remove(&mut executor.guard(&tree.roots), &Preconditions::released(), &empty, true)
        })?;
        Ok(usage)
    }

    fn wait_until_empty(&self, mut subject: Subject) -> Attempt<Subject> {
        let killed = now();
        while is_populated(&subject) {
            if now() > killed + self.executor.kill.stuck_after {
                return Err(Busy::OutlivedKill.into());
            }
            self.executor.shutdown.check()?;
            std::thread::sleep(POLL.max(now().since(killed) / 4));
            subject = self.inspect()?;
        }
        Ok(subject)
    }

    fn subject(&self, trees: Vec<Tree>) -> Subject {
        Subject::Job { key: self.tree.key(self.job), id: self.job.to_string(), trees }
    }

    /// The tree with the record comes last, so that it outlasts the others.
    fn inspect(&self) -> Attempt<Subject> {
        let read = |(root, path)| {
            let top = Dir::open(root, &path)?;
            let (id, scan) = (top.id, TreeScan::new(top, &self.executor.registry.trusted)?);
            Ok(Tree::new(root.cgroup(path), id, Some(scan.finish()?.contents)))
        };
        let cgroups = self.tree.cgroups(self.job).rev();
        let trees: io::Result<_> =
            cgroups.filter_map(|cgroup| io::Result::or_gone(read(cgroup)).transpose()).collect();
        Ok(self.subject(trees.map_err(|error| Outcome::failed("read job", self.job, error))?))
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

fn is_populated(subject: &Subject) -> bool {
    let has_process = |tree: &Tree| tree.contents.is_some_and(|contents| contents.populated);
    matches!(subject, Subject::Job { trees, .. } if trees.iter().any(has_process))
}
