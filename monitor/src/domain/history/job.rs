//! Puts the entries of each run of a job together, and into words.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{
    ActionNote, Entry, Fact, FindingNote, JobDetails, LimitOwner, OomKill, StuckProcesses, TaskMove,
};
use crate::domain::ids::{ProcessId, Uid};
use crate::domain::job::is_job_id;
use crate::domain::text::{bytes, count};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dated<T> {
    /// RFC 3339 in UTC, so that they sort as text.
    pub time: String,
    #[serde(flatten)]
    pub what: T,
}

/// One run of a job on this node. The field names are a public interface.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobHistory {
    pub scheduler: String,
    pub id: String,
    pub array_id: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub started: Option<String>,
    /// `None` while it runs, and if no daemon saw it end.
    pub ended: Option<String>,
    pub cpus: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub oom_kills: Vec<Dated<OomKill>>,
    pub moves: Vec<Dated<TaskMove>>,
    pub unkillable: Vec<Dated<StuckProcesses>>,
    pub findings: Vec<Dated<FindingNote>>,
    pub actions: Vec<Dated<ActionNote>>,
}

struct Run {
    job: JobHistory,
    details: JobDetails,
    supervisor: Option<ProcessId>,
}

/// Takes entries in the order in which they were written. Each is about the latest run of its job.
pub fn assemble(entries: impl IntoIterator<Item = Dated<Entry>>) -> Vec<JobHistory> {
    let (mut runs, mut latest) = (Vec::<Run>::new(), HashMap::<_, usize>::new());
    let mut owners = HashMap::new();
    for Dated { time, what: Entry { scheduler, job, fact } } in entries {
        let name = (scheduler.clone(), job.clone());
        let goes_on = |&index: &usize| match fact {
            Fact::Started { supervisor } => {
                let run = &runs[index];
                run.job.started.is_some() && run.job.ended.is_none() && run.supervisor == supervisor
            }
            _ => true,
        };
        let index = latest.get(&name).copied().filter(goes_on).unwrap_or(runs.len());
        if index == runs.len() {
            let job = JobHistory { scheduler: scheduler.clone(), id: job, ..JobHistory::default() };
            runs.push(Run { job, details: JobDetails::default(), supervisor: None });
            latest.insert(name, index);
        }
        runs[index].add(time, fact);
        let JobDetails { id, uid, .. } = &runs[index].details;
        let Some(id) = id.clone().filter(|_| uid.is_some()).map(|id| (scheduler, id)) else {
            continue;
        };
        // A user can give their job the id of another's. What is said of that id is then no one's.
        let owner = owners.entry(id.clone()).or_insert(*uid);
        if owner == uid {
            latest.insert(id, index);
        } else if owner.take().is_some() {
            latest.remove(&id);
        }
    }
    runs.into_iter().map(Run::finish).collect()
}

impl Run {
    fn add(&mut self, time: String, fact: Fact) {
        let job = &mut self.job;
        match fact {
            Fact::Started { supervisor } => {
                job.started.get_or_insert(time);
                self.supervisor = supervisor;
            }
            Fact::Described(details) => self.details.update(details),
            Fact::Measured { peak_bytes, limit_bytes } => {
                (job.peak_bytes, job.limit_bytes) = (Some(peak_bytes), limit_bytes);
            }
            Fact::Ended => job.ended = Some(time),
            Fact::OomKill(what) => job.oom_kills.push(Dated { time, what }),
            Fact::Moved(what) => job.moves.push(Dated { time, what }),
            Fact::Finding(what) => job.findings.push(Dated { time, what }),
            Fact::Action(what) => job.actions.push(Dated { time, what }),
            Fact::Unkillable(what) => job.unkillable.push(Dated { time, what }),
        }
    }

    fn finish(self) -> JobHistory {
        let (job, JobDetails { id, array_id, uid, user, cpus, limit_bytes }) =
            (self.job, self.details);
        let (id, limit_bytes) = (id.unwrap_or(job.id), job.limit_bytes.or(limit_bytes));
        JobHistory { id, array_id, uid, user, cpus, limit_bytes, ..job }
    }
}

impl JobHistory {
    pub fn has_id(&self, wanted: &str) -> bool {
        is_job_id(wanted, &self.id, self.array_id.as_deref())
    }

    /// Drops what concerns other users, and says whether the job is this one's.
    pub fn keep_to_user(&mut self, uid: Uid) -> bool {
        for stuck in &mut self.unkillable {
            stuck.what.processes.retain(|process| process.uid == uid);
        }
        self.uid == Some(uid)
    }

    /// All that befell it between its start and its end, and after, in order.
    pub fn events(&self) -> Vec<(&str, String)> {
        fn tell<T>(all: &[Dated<T>], words: fn(&T) -> String) -> Vec<(&str, String)> {
            all.iter().map(|one| (one.time.as_str(), words(&one.what))).collect()
        }
        let mut events = [
            tell(&self.oom_kills, |kill| {
                let OomKill { pid, comm, cgroup, .. } = kill;
                let place = if cgroup.is_empty() { String::new() } else { format!(" in {cgroup}") };
                format!("OOM kill of process {pid} ({comm}){place}: {}", kill.cause())
            }),
            tell(&self.moves, |TaskMove { pid, by, to }| {
                format!("{by} moved process {pid} out of the job, to {to}")
            }),
            tell(&self.unkillable, |stuck| {
                let lines = stuck.processes.iter().map(|one| format!("; {}", one.description));
                format!("its scheduler gave up killing it{}", String::from_iter(lines))
            }),
            tell(&self.findings, |found| format!("{}: {}", found.kind, found.evidence)),
            tell(&self.actions, |action| format!("cgsteward {}", action.message)),
        ]
        .concat();
        events.sort_by_key(|(time, _)| *time);
        events
    }

    /// Says what killed its processes, as far as this node can tell.
    pub fn why_killed(&self) -> String {
        let killed = |action: &Dated<ActionNote>| action.what.action.starts_with("kill");
        match &self.oom_kills[..] {
            [first, ..] => format!(
                "The OOM killer ended {}, since {}.",
                count(self.oom_kills.len(), "process", "processes"),
                first.what.cause()
            ),
            [] if self.actions.iter().any(killed) => {
                "cgsteward killed what it had left running, after the job had ended.".to_owned()
            }
            [] => "No OOM kill was seen, and cgsteward signalled none of its processes. \
                   Its scheduler knows of a time limit or a cancellation."
                .to_owned(),
        }
    }

    /// A few words for each kind of event.
    pub fn summary(&self) -> String {
        let counted = [
            (self.oom_kills.len(), "OOM kill", "OOM kills"),
            (self.moves.len(), "task moved", "tasks moved"),
        ];
        let counted = counted.into_iter().filter(|(total, ..)| *total > 0);
        let mut words = Vec::from_iter(counted.map(|(total, one, many)| count(total, one, many)));
        words.extend(self.unkillable.first().map(|_| "unkillable".to_owned()));
        words.extend(self.findings.iter().map(|found| found.what.kind.clone()));
        let actions = self.actions.iter().map(|action| &action.what);
        words.extend(actions.map(|action| format!("{} {}", action.action, action.result)));
        words.dedup();
        words.join(", ")
    }
}

impl OomKill {
    fn cause(&self) -> String {
        let limit = self.limit_bytes.map(|limit| format!(" of {}", bytes(limit)));
        let (limit, cgroup) = (limit.unwrap_or_default(), self.limit_cgroup.as_deref());
        match (self.limit_of, cgroup.unwrap_or_default()) {
            (LimitOwner::Job, _) => format!("the job reached its memory limit{limit}"),
            (LimitOwner::BelowJob, cgroup) => {
                format!("the job's {cgroup} reached its memory limit{limit}")
            }
            (LimitOwner::AboveJob, cgroup) => {
                format!("{cgroup}, which the job shares, reached its memory limit{limit}")
            }
            (LimitOwner::Node, _) => "the whole node ran out of memory".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is a job's name, an event, and any more fields.
    fn runs(lines: &[&str]) -> Vec<JobHistory> {
        let entry = |(time, line): (usize, &&str)| {
            let [job, event, more] = line.splitn(3, ' ').chain([""]).collect::<Vec<_>>()[..3]
            else {
                unreachable!()
            };
            let more = more.replace('\'', "\"");
            let fields = format!(r#""scheduler":"s","job":"{job}","event":"{event}"{more}"#);
            serde_json::from_str(&format!(r#"{{"time":"{time}",{fields}}}"#)).unwrap()
        };
        assemble(lines.iter().enumerate().map(entry))
    }

    fn spans(runs: &[JobHistory]) -> Vec<(&str, Option<&str>, Option<&str>)> {
        runs.iter().map(|run| (&*run.id, run.started.as_deref(), run.ended.as_deref())).collect()
    }

    #[test]
    fn a_restart_continues_a_run_and_a_requeue_starts_one() {
        let found = "7 finding ,'kind':'leaked','evidence':''";
        let runs = runs(&["7 started", "7 started", "7 ended", found, "7 started"]);
        assert_eq!(spans(&runs), [("7", Some("0"), Some("2")), ("7", Some("4"), None)]);
        assert_eq!([runs[0].summary(), runs[1].summary()], ["leaked", ""]);
    }

    #[test]
    fn a_slots_jobs_stay_apart_and_none_takes_another_users_findings() {
        let runs = runs(&[
            "slot started ,'supervisor':{'pid':5,'start_ticks':1}",
            "slot described ,'id':'1.0','uid':1000",
            "slot started ,'supervisor':{'pid':6,'start_ticks':2}",
            "slot described ,'id':'1.0','uid':1001",
            "1.0 finding ,'kind':'orphan','evidence':''",
        ]);
        let told = Vec::from_iter(runs.iter().map(|run| (run.uid, run.summary())));
        let (first, second) = (Some(Uid(1000)), Some(Uid(1001)));
        assert_eq!(
            told,
            [(first, String::new()), (second, String::new()), (None, "orphan".into())]
        );
    }

    #[test]
    fn an_array_task_is_found_by_each_of_its_ids() {
        let run = runs(&["7 described ,'array_id':'6_5'"]).remove(0);
        assert_eq!(
            ["7", "6_5", "6", "6_", "5"].map(|id| run.has_id(id)),
            [true, true, true, false, false]
        );
    }
}
