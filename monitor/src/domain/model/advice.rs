//! Says what to do about a job's finding, or what the daemon will do and what that waits for.

use super::Model;
use super::job::{Job, Standing};
use crate::domain::action::Repair;
use crate::domain::ids::Time;
use crate::domain::job::{JobKey, Scheduler};
use crate::domain::report::Kind;
use crate::domain::text::span;

impl Model {
    fn will(&self, repair: Repair) -> bool {
        self.policy.watch.is_some() && self.policy.enforce.contains(&repair)
    }

    pub(super) fn advice(&self, key: &JobKey, job: &Job, kind: Kind, now: Time) -> String {
        match kind {
            Kind::Stuck => {
                "free what they wait for, often a filesystem or a device, or drain and reboot"
                    .to_owned()
            }
            _ if key.scheduler() == Scheduler::Cgsteward => match self.policy.watch {
                Some(_) => "the daemon is releasing it".to_owned(),
                None => "start `cgsteward daemon`, which releases it".to_owned(),
            },
            Kind::Stray => self.stray_advice(key, job, now),
            _ if self.will(Repair::Remove) => {
                let budget_at = self.agenda.removals.budget_at(now);
                format!("the daemon removes it {}", self.when(job, budget_at, now))
            }
            _ => "run `cgsteward clean`, or the daemon with `--enforce remove`".to_owned(),
        }
    }

    pub(super) fn reattach_advice(&self) -> &'static str {
        match self.will(Repair::Reattach) {
            true => "the daemon puts it back if it can; `cgsteward doctor` looks for the cause",
            false => {
                "run the daemon with `--enforce reattach`; `cgsteward doctor` looks for the cause"
            }
        }
    }

    fn stray_advice(&self, key: &JobKey, job: &Job, now: Time) -> String {
        let id = match (key.scheduler() == Scheduler::Slurm).then(|| job.question(key, &self.roots))
        {
            Some(Err(reason)) => return format!("end its processes by hand: {reason}"),
            Some(Ok((id, _))) => Some(id),
            None => None,
        };
        let cancel = id.map(|id| format!("if Slurm still lists the job, `scancel {id}`"));
        if !self.will(Repair::Kill) {
            let kill = "run `cgsteward clean --kill`, or the daemon with `--enforce kill`";
            return cancel
                .map_or_else(|| kill.to_owned(), |cancel| format!("{cancel}; then {kill}"));
        }
        if job.progress.killed.is_some() {
            return "the daemon has sent SIGKILL, and waits for them to exit".to_owned();
        }
        match cancel.filter(|_| job.proof_expires(key, &self.policy).is_none()) {
            Some(cancel) => {
                let asked = self.agenda.inquiry.not_before().max(self.grace_ends(job, now));
                format!(
                    "the daemon kills them once the controller says that the job has ended, \
                     and asks it in {}; {cancel}",
                    span(asked.since(now))
                )
            }
            None => {
                let budget_at = self.agenda.kills.budget_at(now);
                format!("the daemon kills them {}", self.when(job, budget_at, now))
            }
        }
    }

    fn grace_ends(&self, job: &Job, now: Time) -> Time {
        job.quiet_since.unwrap_or(now) + self.policy.grace
    }

    fn when(&self, job: &Job, budget_at: Option<Time>, now: Time) -> String {
        match (job.standing(self.policy.grace), budget_at) {
            (_, None) => "once its budget is above 0".to_owned(),
            (Standing::Leaked { confirmed: false } | Standing::Stray { confirmed: false }, _) => {
                format!("in {}, after the grace period", span(self.grace_ends(job, now).since(now)))
            }
            (_, Some(at)) if at > now => {
                format!("once its budget has room, in {} at the earliest", span(at.since(now)))
            }
            _ if job.progress.obstacle.is_some() => {
                "once what stopped the last attempt has gone".to_owned()
            }
            _ => "now".to_owned(),
        }
    }
}
