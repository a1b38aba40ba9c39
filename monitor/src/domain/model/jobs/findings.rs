//! The findings about jobs' cgroups and about the node's settings.

use super::Jobs;
use super::job::{Job, JobState};
use super::reattach::ReattachPlanner;
use super::state::NodeState;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::layout::REPORT_ONLY;
use crate::domain::report::{Finding, FindingKind};

impl Jobs {
    /// The finding that follows from a job's state.
    pub fn state_finding(
        &self,
        node: &NodeState,
        key: &JobKey,
        job: &Job,
        now: Time,
    ) -> Option<Finding> {
        let (kind, is_confirmed) = job.finding(&node.policy)?;
        // One stuck process of a job that goes on takes nothing from the next job.
        let goes_on = job.state(node.policy.grace) == JobState::Running && job.blocked.job_goes_on;
        Some(Finding {
            job: Some(job.id(key)),
            provisional: !is_confirmed,
            critical: kind.is_critical() && !goes_on,
            excuse: job.excuse(key, node),
            ..key.scheduler.finding(
                kind,
                job.evidence(key, node),
                self.advice(node, key, job, kind, now),
            )
        })
    }

    pub fn placement_findings(node: &NodeState, key: &JobKey, job: &Job) -> Vec<Finding> {
        if job.supervisor().is_none() {
            return Vec::new();
        }
        job.placement().findings(
            key,
            &job.id(key),
            &node.roots,
            &ReattachPlanner::advice(&node.policy),
        )
    }

    /// The findings of the checks of settings, and those about tasks that have outlived their job.
    pub fn other_findings(&self, node: &NodeState) -> impl Iterator<Item = Finding> {
        // The checks can be minutes old, and what they said of a job goes with that job. Tasks that are
        // outside their job lack its limits too, which is no second finding.
        let is_present = |id: &String| {
            node.jobs
                .iter()
                .any(|(key, job)| job.id(key) == *id && !job.placement().has_lost_tasks())
        };
        let current = node
            .settings
            .findings()
            .filter(move |finding| finding.job.as_ref().is_none_or(is_present));
        current.cloned().chain(self.escaped.findings(node))
    }

    fn advice(
        &self,
        node: &NodeState,
        key: &JobKey,
        job: &Job,
        kind: FindingKind,
        now: Time,
    ) -> String {
        match kind {
            FindingKind::Stuck => {
                "free what they wait for, often a filesystem or a device, or drain and reboot"
                    .to_owned()
            }
            _ if key.scheduler.releases_its_jobs() => match node.policy.daemon {
                Some(_) => "the daemon is releasing it".to_owned(),
                None => "start `cgsteward daemon`, which releases it".to_owned(),
            },
            _ if job.has_unknown_lock(&node.policy.schedulers) => {
                format!("if its scheduler says that it has ended, clean up by hand: {REPORT_ONLY}")
            }
            FindingKind::Stray => self.kill.advice(node, key, job, now),
            FindingKind::Leaked => self.remove.advice(node, job, now),
            _ => "run `cgsteward doctor`".to_owned(),
        }
    }
}
