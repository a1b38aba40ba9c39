//! Puts the model's judgements into words and counts.

use std::time::Duration;

use super::job::{Job, Standing};
use super::{Model, Policy};
use crate::domain::checkup::{Patient, Tenant};
use crate::domain::evidence::Process;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::report::{Finding, JobReport, Kind, Report, SCHEMA, State, Totals};
use crate::domain::supervisors::Supervision;
use crate::domain::text::{count, list, span};

impl Model {
    pub fn report(&self, now: Time) -> Report {
        let mut report = Report {
            schema: SCHEMA,
            cgroups: self.totals().cgroups,
            bases: self.bases.keys().map(|place| self.roots.show(place)).collect(),
            notes: self.notes.clone(),
            unchecked: self.checkup.unchecked(),
            roots: self.roots.iter().map(|root| root.show(&root.top)).collect(),
            ..Report::default()
        };
        for (key, job) in self.seen_jobs() {
            let evidence = job.evidence(key, &self.policy);
            if let Some((kind, confirmed)) = job.finding(&self.policy) {
                report.findings.push(Finding {
                    kind,
                    scheduler: Some(key.scheduler()),
                    job: Some(job.id(key)),
                    evidence: evidence.clone(),
                    advice: self.advice(key, job, kind, now),
                    provisional: !confirmed,
                    // One stuck process of a job that goes on takes nothing from the next job.
                    critical: kind.is_critical()
                        && !(job.standing(self.policy.grace) == Standing::Running
                            && job.blockage.job_goes_on),
                });
            }
            report.findings.extend(self.custody_findings(key, job));
            report.jobs.push(JobReport {
                oom_kills: job.custody.oom_kills,
                scheduler: key.scheduler(),
                id: job.id(key),
                state: job.state(key, &self.policy),
                reason: evidence,
                cgroups: job.trees.iter().map(|tree| self.roots.show(&tree.place)).collect(),
                cgroup_ids: job.trees.iter().map(|tree| tree.id.0).collect(),
            });
        }
        report.findings.extend(self.node_findings());
        report.escalate(&self.policy.critical);
        if report.bases.is_empty() && report.jobs.is_empty() {
            let places = report.roots.clone();
            report.notes.push(match places.as_slice() {
                [] => {
                    "no scheduler tree found: /proc/self/mountinfo lists no cgroup mount".to_owned()
                }
                _ => format!("no scheduler tree found; looked in {}", places.join(", ")),
            });
        }
        report
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals { unchecked: self.checkup.unchecked().len(), ..Totals::default() };
        for root in self.roots.iter() {
            totals.cgroups.insert(root.label.clone(), self.inventory.count(root.hierarchy));
        }
        for (key, job) in self.seen_jobs() {
            let state = job.state(key, &self.policy).name();
            *totals.jobs.entry((key.scheduler(), state)).or_default() += 1;
            for finding in
                self.custody_findings(key, job).iter().filter(|finding| !finding.provisional)
            {
                *totals.findings.entry(finding.kind).or_default() += 1;
            }
            let Some((kind, true)) = job.finding(&self.policy) else { continue };
            *totals.findings.entry(kind).or_default() += 1;
            for tree in job.trees.iter().filter(|_| kind == Kind::Leaked) {
                let labels = (key.scheduler(), self.roots.label(tree.place.hierarchy).to_owned());
                *totals.leaked_cgroups.entry(labels).or_default() +=
                    tree.contents.map_or(1, |contents| contents.directories);
            }
        }
        for finding in self.node_findings() {
            *totals.findings.entry(finding.kind).or_default() += 1;
        }
        totals
    }

    pub fn patient(&self) -> Patient {
        let tenant = |(key, job): (&JobKey, &Job)| Tenant {
            key: key.clone(),
            id: job.id(key),
            tops: job.trees.iter().map(|tree| tree.place.clone()).collect(),
            supervisor: job.supervisor(),
            deserted: matches!(job.standing(self.policy.grace), Standing::Leaked { .. }),
        };
        let bases = self.bases.iter().map(|(place, scheduler)| (place.clone(), *scheduler));
        Patient { bases: bases.collect(), jobs: self.seen_jobs().map(tenant).collect() }
    }

    /// A checkup can be minutes old, and what it said of a job goes with that job. Tasks that
    /// are outside their job lack its limits too, which is no second finding.
    fn node_findings(&self) -> impl Iterator<Item = Finding> {
        let present = |id: &String| {
            self.jobs.iter().any(|(key, job)| job.id(key) == *id && !job.custody.has_lost_tasks())
        };
        let current =
            self.checkup.findings().filter(move |finding| finding.job.as_ref().is_none_or(present));
        current.cloned().chain(self.escapee_findings()).chain(self.memory_pressure())
    }

    fn seen_jobs(&self) -> impl Iterator<Item = (&JobKey, &Job)> {
        self.jobs.iter().filter(|(_, job)| !job.trees.is_empty() || job.custody.has_escapes())
    }

    fn custody_findings(&self, key: &JobKey, job: &Job) -> Vec<Finding> {
        job.supervisor()
            .map(|_| job.custody.findings(key, &job.id(key), &self.roots, self.reattach_advice()))
            .unwrap_or_default()
    }
}

impl Job {
    fn state(&self, key: &JobKey, policy: &Policy) -> State {
        match self.standing(policy.grace) {
            Standing::Running => State::Running,
            Standing::Leaked { confirmed: true } => State::Ended,
            // Nothing has ended while its processes outlive their kill.
            _ if self.progress.killed.is_some() || self.is_stuck(policy) => State::Unknown,
            _ if self.proof_expires(key, policy).is_some() => State::Ended,
            _ => State::Unknown,
        }
    }

    /// What is wrong with the job, and whether that has lasted the grace period.
    fn finding(&self, policy: &Policy) -> Option<(Kind, bool)> {
        match self.standing(policy.grace) {
            Standing::Running => {
                self.blocked(true).map(|(_, waited)| (Kind::Stuck, waited >= policy.stuck_after))
            }
            Standing::Unknown => None,
            Standing::Leaked { confirmed } => Some((Kind::Leaked, confirmed)),
            Standing::Stray { .. } if self.is_stuck(policy) => Some((Kind::Stuck, true)),
            Standing::Stray { confirmed } => Some((Kind::Stray, confirmed)),
        }
    }

    fn since_kill(&self) -> Option<Duration> {
        Some(self.look.as_ref()?.0.since(self.progress.killed?.0))
    }

    fn is_stuck(&self, policy: &Policy) -> bool {
        let outlived_our_kill =
            self.since_kill().is_some_and(|waited| waited >= policy.stuck_after)
                && !self.members.sample.iter().all(is_freeing_memory);
        outlived_our_kill
            || self.blocked(false).is_some_and(|(_, waited)| waited >= policy.stuck_after)
    }

    pub fn evidence(&self, key: &JobKey, policy: &Policy) -> String {
        let running = self.standing(policy.grace) == Standing::Running;
        let told = self.progress.killed.is_some() && !self.members.sample.is_empty();
        let blocked = self.blocked(running).filter(|_| !told).map(|(processes, waited)| {
            format!(
                "{} unable to exit for {}: {}; ",
                count(processes.len(), "process", "processes"),
                span(waited),
                list(processes.iter().take(2).copied().map(fate), processes.len())
            )
        });
        blocked.unwrap_or_default() + &self.signs_of_life(key, policy)
    }

    fn signs_of_life(&self, key: &JobKey, policy: &Policy) -> String {
        let supervisor = key.scheduler().supervisor();
        let quiet = match (&self.look, self.quiet_since) {
            (Some((_, Supervision::Present(found))), _) => {
                return format!("{supervisor} {} is alive", found.process.pid);
            }
            (Some((_, Supervision::Held(reason) | Supervision::Doubtful(reason))), _) => {
                return reason.clone();
            }
            (Some((began, _)), Some(since)) if *began > since => {
                format!("no {supervisor} for {}", span(began.since(since)))
            }
            (Some(_), Some(_)) => format!("no {supervisor}"),
            _ => return "its scheduler has just used its cgroups".to_owned(),
        };

        let Self { members, progress, .. } = self;
        let processes = count(members.count, "process", "processes");
        let mut facts = vec![quiet];
        facts.push(match (self.standing(policy.grace), self.since_kill()) {
            (Standing::Leaked { .. }, _) => {
                let contents = self.trees.iter().filter_map(|tree| tree.contents);
                let directories = contents.map(|contents| contents.directories).sum();
                format!("no process in {}", count(directories, "cgroup", "cgroups"))
            }
            _ if members.sample.is_empty() => format!("{processes} left"),
            (_, None) => format!("{processes} left: {}", list(&members.sample, members.count)),
            (_, Some(waited)) => {
                let fates = list(members.sample.iter().map(fate), members.count);
                format!("{processes} left {} after SIGKILL: {fates}", span(waited))
            }
        });
        facts.extend(progress.answer.as_ref().map(|(_, answer)| match answer {
            Ok(()) => "the controller does not count it as alive on this node".to_owned(),
            Err(reason) => reason.clone(),
        }));
        facts.extend(progress.obstacle.as_ref().map(|reason| format!("last attempt: {reason}")));
        facts.join("; ")
    }
}

/// Giving back a large address space takes seconds of CPU time, and needs no help.
fn is_freeing_memory(process: &Process) -> bool {
    process.exiting && process.state == 'R'
}

fn fate(process: &Process) -> String {
    let doing = match &process.wait_channel {
        _ if is_freeing_memory(process) => "is exiting and still freeing its memory".to_owned(),
        Some(function) => format!("is blocked in {function}"),
        None => "has not exited".to_owned(),
    };
    let age = span(Duration::from_secs(process.age_seconds));
    format!("{process} {doing}, state {}, age {age}", process.state)
}
