//! Seeks the proof that a job with processes and no supervisor has ended, which killing needs.

use std::collections::BTreeSet;
use std::time::Duration;

use super::job::{Job, Standing};
use super::{Model, Policy, SETTLE, Task};
use crate::domain::evidence::{Listing, Nodes, Question};
use crate::domain::ids::Time;
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::layout::job_of;
use crate::domain::path::CgroupPath;
use crate::domain::roots::{Root, Roots};

/// A requeued job can come back to this node, so a proof is good for a short time only.
const PROOF_LIFETIME: Duration = Duration::from_secs(10);
/// The wait between questions grows to `ask_interval` times two to this power.
const MAX_DOUBLINGS: u32 = 4;
/// Signals that are pending stay pending, so there is no hurry to repeat them.
const MAX_KILL_DELAY: Duration = Duration::from_mins(10);

/// The questions to Slurm's controller. One listing serves all the jobs that wait.
pub struct Inquiry {
    waiting: BTreeSet<JobKey>,
    asking: bool,
    not_before: Time,
    fruitless: u32,
}

impl Inquiry {
    pub fn new(now: Time) -> Self {
        Self { waiting: BTreeSet::new(), asking: false, not_before: now, fruitless: 0 }
    }

    pub fn not_before(&self) -> Time {
        self.not_before
    }

    pub fn due(&self) -> Option<Time> {
        (!self.asking && !self.waiting.is_empty()).then_some(self.not_before)
    }
}

impl Job {
    /// Until when the evidence allows a kill. `None` if it never did.
    pub fn proof_expires(&self, key: &JobKey, policy: &Policy) -> Option<Time> {
        if self.standing(policy.grace) != (Standing::Stray { confirmed: true }) {
            return None;
        }
        let proved = match (key.scheduler(), &self.progress.answer) {
            (Scheduler::Htcondor, _) => self.look.as_ref()?.0,
            (Scheduler::Slurm, Some((asked, Ok(())))) => *asked,
            (Scheduler::Slurm | Scheduler::Cgsteward, _) => return None,
        };
        Some(proved + PROOF_LIFETIME)
    }

    /// The job id and the nodes to ask the controller about, or why it cannot be asked.
    pub fn question(&self, key: &JobKey, roots: &Roots) -> Result<(u32, Nodes), &'static str> {
        let id = self.id(key).parse().map_err(|_| "its job id was lost with its slurmstepd")?;
        let nodes = self.trees.iter().map(|tree| {
            let (dir, root) = job_of(&tree.place.path).zip(roots.of(&tree.place))?;
            (!root.is_copy && is_this_hosts(&dir.lock?, root)).then_some(dir.node)
        });
        let foreign =
            "its tree belongs to a container or another node, whose controller we cannot ask";
        Ok((id, nodes.collect::<Option<_>>().ok_or(foreign)?))
    }
}

/// This host's Slurm locks a hierarchy's root, or a scope in a slice. Anything between those, such
/// as `/docker/ID`, is a container's. Whoever names a `--cgroup-root` vouches for the Slurm in it.
fn is_this_hosts(lock: &CgroupPath, root: &Root) -> bool {
    let names: Vec<_> = lock.components().collect();
    match names.split_last() {
        _ if root.top != CgroupPath::root() => names.len() <= root.top.components().count() + 2,
        Some((last, above)) => {
            last.ends_with(b"slurmstepd.scope")
                && above.iter().all(|name| name.ends_with(b".slice"))
        }
        None => true,
    }
}

impl Model {
    /// Takes a confirmed stray job one step nearer to its end.
    pub(super) fn pursue(&mut self, key: &JobKey, now: Time) {
        let Self { jobs, agenda, policy, roots, .. } = self;
        let Some(job) = jobs.get_mut(key) else { return };
        let watching = policy.watch.is_some();
        let mut wanted =
            policy.pursue_strays && job.progress.reported != Some(job.standing(policy.grace));

        if let Some((first, last)) = job.progress.killed {
            if now < first + policy.stuck_after {
                let soon = now + now.since(first).max(SETTLE);
                return agenda.look_at(key, job, soon.min(first + policy.stuck_after));
            }
            let delay = last.since(first).max(policy.stuck_after).min(MAX_KILL_DELAY);
            wanted &= watching && now >= last + delay;
        }
        // On v1 a job can lose its last process without an event that we keep.
        if watching && job.progress.obstacle.is_none() {
            agenda.retry(policy, key, job, now);
        }
        if !wanted {
            return;
        }
        if job.proof_expires(key, policy).is_some_and(|expires| expires > now) {
            agenda.kills.waiting.insert(key.clone());
        } else if key.scheduler() == Scheduler::Htcondor {
            agenda.look_at(key, job, now + SETTLE);
        } else if job.question(key, roots).is_ok() {
            let first_time = job.progress.answer.is_none();
            let queued = (first_time || watching) && agenda.inquiry.waiting.insert(key.clone());
            if queued && first_time {
                agenda.inquiry.fruitless = 0;
                agenda.inquiry.not_before =
                    agenda.inquiry.not_before.min(now + policy.ask_interval);
            }
        }
    }

    pub(super) fn plan_question(&mut self, now: Time) -> Option<Task> {
        let Self { jobs, agenda, policy, roots, .. } = self;
        agenda.inquiry.due().filter(|&due| due <= now)?;
        let mut asked = Question::default();
        agenda.inquiry.waiting.retain(|key| {
            let stray =
                |job: &&Job| job.standing(policy.grace) == Standing::Stray { confirmed: true };
            let question =
                jobs.get(key).filter(stray).and_then(|job| job.question(key, roots).ok());
            let Some((id, nodes)) = question else { return false };
            asked.jobs.insert(id);
            asked.nodes.extend(nodes);
            true
        });
        agenda.inquiry.asking = !asked.nodes.is_empty();
        agenda.inquiry.asking.then_some(Task::AskController(asked))
    }

    pub(super) fn on_listing(&mut self, listing: &Listing, now: Time) {
        let Self { jobs, agenda, policy, roots, .. } = self;
        let mut proved_any = false;
        agenda.inquiry.waiting.retain(|key| {
            let Some(job) = jobs.get_mut(key) else { return false };
            let Ok((id, nodes)) = job.question(key, roots) else { return false };
            let after_loss = job.quiet_since.is_some_and(|since| since <= listing.asked);
            let asked = &listing.question;
            if !after_loss || !asked.jobs.contains(&id) || !nodes.is_subset(&asked.nodes) {
                return true;
            }
            let answer = match listing.unfinished.as_ref().map(|jobs| jobs.get(&id)) {
                Ok(None) => Ok(()),
                Ok(Some(state)) => Err(format!("the controller lists it as {state}")),
                Err(error) => Err(format!("the controller gave no listing: {error}")),
            };
            let proved = answer.is_ok();
            job.progress.answer = Some((listing.asked, answer));
            if proved {
                agenda.kills.waiting.insert(key.clone());
                proved_any |=
                    job.progress.obstacle.is_none() && now < listing.asked + PROOF_LIFETIME;
            }
            !proved && policy.watch.is_some()
        });

        let inquiry = &mut agenda.inquiry;
        inquiry.fruitless = if proved_any { 0 } else { inquiry.fruitless.saturating_add(1) };
        let doublings = inquiry.fruitless.saturating_sub(1).min(MAX_DOUBLINGS);
        inquiry.not_before = now + policy.ask_interval * (1 << doublings);
        inquiry.asking = false;
    }
}
