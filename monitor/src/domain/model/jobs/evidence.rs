//! Puts the judgement of one job, and its evidence, into words.

use std::time::Duration;

use super::job::{Job, JobState};
use super::state::NodeState;
use crate::domain::evidence::{ExemptShare, Process};
use crate::domain::job::JobKey;
use crate::domain::model::policy::Policy;
use crate::domain::report::{Excuse, FindingKind, State};

use crate::domain::supervisors::Liveness;
use crate::domain::text::{count, list, span};

impl Job {
    pub fn reported_state(&self, key: &JobKey, node: &NodeState) -> State {
        let policy = &node.policy;
        match self.state(policy.grace) {
            JobState::Running => State::Running,
            JobState::Leaked { confirmed: true } => State::Ended,
            // Nothing has ended while its processes outlive their kill.
            _ if self.progress.killed.is_some() || self.is_stuck(policy) => State::Unknown,
            _ if matches!(node.prove_stray_ended(key, self), Some(Ok(_))) => State::Ended,
            _ => State::Unknown,
        }
    }

    /// What is wrong with the job, and whether that has lasted the grace period.
    pub fn finding(&self, policy: &Policy) -> Option<(FindingKind, bool)> {
        match self.state(policy.grace) {
            JobState::Running => self
                .blocked
                .longest(true)
                .map(|(_, waited)| (FindingKind::Stuck, waited >= policy.stuck_after)),
            JobState::Unknown => None,
            JobState::Leaked { confirmed } => Some((FindingKind::Leaked, confirmed)),
            JobState::Stray { .. } if self.is_stuck(policy) => Some((FindingKind::Stuck, true)),
            JobState::Stray { confirmed } => Some((FindingKind::Stray, confirmed)),
        }
    }

    /// Why the job's processes are no reason to drain the node, although they have no supervisor.
    pub fn excuse(&self, key: &JobKey, node: &NodeState) -> Option<Excuse> {
        let policy = &node.policy;
        if !matches!(self.state(policy.grace), JobState::Stray { .. }) {
            return None;
        }
        if self.members.exempt == ExemptShare::All {
            return Some(Excuse::Exempt);
        }
        if !key.scheduler.has_controller() {
            return None;
        }
        // A process that cannot die can be why its job is still listed, and is no sign of health.
        let may_be_stuck = self.is_stuck(policy) || self.blocked.longest(false).is_some();
        match node.answer_about(key, self) {
            Some(answer) if answer.has_ended() => None,
            Some(answer) if answer.is_listed() && !may_be_stuck => Some(Excuse::JobListed),
            _ => Some(Excuse::AwaitsController),
        }
    }

    /// `None` until the job has been inspected after its kill.
    fn since_kill(&self) -> Option<Duration> {
        self.inspected.as_ref()?.0.0.checked_sub(self.progress.killed?.0.0)
    }

    fn is_stuck(&self, policy: &Policy) -> bool {
        let outlived_our_kill =
            self.since_kill().is_some_and(|waited| waited >= policy.stuck_after)
                && !self.members.sample.iter().all(is_freeing_memory);
        outlived_our_kill
            || self.blocked.longest(false).is_some_and(|(_, waited)| waited >= policy.stuck_after)
    }

    pub fn evidence(&self, key: &JobKey, node: &NodeState) -> String {
        let policy = &node.policy;
        let running = self.state(policy.grace) == JobState::Running;
        let told = self.progress.killed.is_some() && !self.members.sample.is_empty();
        let blocked = self.blocked.longest(running).filter(|_| !told).map(|(processes, waited)| {
            format!(
                "{} unable to exit for {}: {}; ",
                count(processes.len(), "process", "processes"),
                span(waited),
                list(processes.iter().take(2).copied().map(describe_exit), processes.len())
            )
        });
        blocked.unwrap_or_default() + &self.signs_of_life(key, node)
    }

    fn signs_of_life(&self, key: &JobKey, node: &NodeState) -> String {
        let supervisor = key.scheduler.supervisor();
        let quiet = match (&self.inspected, self.quiet_since) {
            (Some((_, Liveness::Supervised(found))), _) => {
                return format!("{supervisor} {} is alive", found.process.pid);
            }
            (Some((_, Liveness::Active(evidence))), _) => return evidence.clone(),
            (Some((_, Liveness::Unknown(doubt))), _) => return doubt.to_string(),
            (Some((began, _)), Some(since)) if *began > since => {
                format!("no {supervisor} for {}", span(began.since(since)))
            }
            (Some(_), Some(_)) => format!("no {supervisor}"),
            _ => return "its scheduler has just used its cgroups".to_owned(),
        };

        let Self { members, progress, .. } = self;
        let processes = count(members.count, "process", "processes");
        let mut facts = vec![quiet];
        facts.push(match (self.state(node.policy.grace), self.since_kill()) {
            (JobState::Leaked { .. }, _) => {
                let contents = self.trees.iter().filter_map(|tree| tree.contents);
                let directories = contents.map(|contents| contents.directories).sum();
                format!("no process in {}", count(directories, "cgroup", "cgroups"))
            }
            (_, None) if progress.killed.is_some() => format!("SIGKILL was sent to {processes}"),
            _ if members.sample.is_empty() => format!("{processes} left"),
            (_, None) => format!("{processes} left: {}", list(&members.sample, members.count)),
            (_, Some(waited)) => {
                let fates = list(members.sample.iter().map(describe_exit), members.count);
                format!("{processes} left {} after SIGKILL: {fates}", span(waited))
            }
        });
        match members.exempt {
            ExemptShare::None => {}
            ExemptShare::Some => facts.push("the site has exempted some of them".to_owned()),
            ExemptShare::All => facts.push("the site has exempted all of them".to_owned()),
        }
        facts.extend(node.answer_about(key, self).map(|answer| answer.verdict.to_string()));
        let last_failure = progress.last_failure.as_ref().and_then(|outcome| outcome.reason());
        facts.extend(last_failure.map(|reason| format!("last attempt: {reason}")));
        facts.join("; ")
    }
}

/// Giving back a large address space takes seconds of CPU time, and needs no help.
fn is_freeing_memory(process: &Process) -> bool {
    process.exiting && process.state == 'R'
}

fn describe_exit(process: &Process) -> String {
    let doing = match &process.wait_channel {
        _ if is_freeing_memory(process) => "is exiting and still freeing its memory".to_owned(),
        Some(function) => format!("is blocked in {function}"),
        None => "has not exited".to_owned(),
    };
    let age = span(Duration::from_secs(process.age_seconds));
    format!("{process} {doing}, state {}, age {age}", process.state)
}
