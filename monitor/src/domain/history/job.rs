//! All that is known of one run of a job, and how it is put into words.

use serde::{Deserialize, Serialize};

use super::{
    ActionNote, FindingNote, Gap, LimitOwner, MAX_EVENTS_PER_RUN, OomKill, StuckProcesses, TaskMove,
};
use crate::domain::devices::ROBBED;
use crate::domain::exit::Exit;
use crate::domain::ids::Uid;
use crate::domain::job::is_job_id;
use crate::domain::ram::Holders;
use crate::domain::report::FindingKind;
use crate::domain::scheduler::{ProofOfEnd, Schedulers};
use crate::domain::text::{bytes, count};
use crate::domain::used::{Fit, Used};
use crate::domain::verdict::Verdict;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dated<T> {
    /// RFC 3339 in UTC, so that they sort as text.
    pub time: String,
    #[serde(flatten)]
    pub what: T,
}

/// All that the history tells. The field names are a public interface.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The oldest run comes first.
    pub jobs: Vec<JobHistory>,
    /// The stretches in which no daemon ran or entries were lost, so that a whole job can be missing.
    pub unwatched: Vec<Gap>,
}

/// One run of a job on this node. The field names are a public interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobHistory {
    pub scheduler: String,
    pub id: String,
    /// The scheduler's id for this run of the job, if it has one and that was seen.
    pub run_id: Option<String>,
    pub array_id: Option<String>,
    pub uid: Option<Uid>,
    pub user: Option<String>,
    pub started: Option<String>,
    /// `None` while it runs, and if no daemon saw it end.
    pub ended: Option<String>,
    pub cpus: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub devices: Option<Vec<String>>,
    #[serde(flatten)]
    pub used: Used,
    #[serde(default)]
    pub would_fit: Fit,
    pub exit: Option<Exit>,
    pub oom_kills: Vec<Dated<OomKill>>,
    /// Who had the node's memory when it first ran out and killed a process of the job's.
    pub node_memory: Option<Dated<Holders>>,
    pub moves: Vec<Dated<TaskMove>>,
    pub unkillable: Vec<Dated<StuckProcesses>>,
    pub findings: Vec<Dated<FindingNote>>,
    pub actions: Vec<Dated<ActionNote>>,
    /// The stretches in which an OOM kill would have been missed.
    pub unwatched: Vec<Gap>,
}

impl JobHistory {
    pub fn has_id(&self, wanted: &str) -> bool {
        is_job_id(wanted, &self.id, self.array_id.as_deref())
            || self.run_id.as_deref() == Some(wanted)
    }

    /// Whether it ran at or after this date. A run whose daemon went and never found it again counts
    /// until then.
    pub fn ran_since(&self, date: &str) -> bool {
        let lost = || self.unwatched.iter().find(|gap| gap.until.is_none())?.from.as_ref();
        self.ended.as_ref().or_else(lost).is_none_or(|last| last.as_str() >= date)
    }

    /// Drops what concerns other users, and says whether the job is this one's.
    pub fn keep_to_user(&mut self, uid: Uid, schedulers: &Schedulers) -> bool {
        // Where users choose the ids, what outlasts a job may be of another's job with the same id.
        let gives_ids = schedulers.named(&self.scheduler).is_some_and(|scheduler| {
            matches!(scheduler.end, ProofOfEnd::Controller(_) | ProofOfEnd::Inspection)
        });
        let may_be_anothers = |name: &str| name.parse().is_ok_and(FindingKind::can_outlast_its_job);
        self.findings.retain(|found| gives_ids || !may_be_anothers(&found.what.kind));
        for Dated { what: found, .. } in &mut self.findings {
            found.evidence.truncate(found.evidence.find(ROBBED).unwrap_or(usize::MAX));
        }
        for stuck in &mut self.unkillable {
            stuck.what.processes.retain(|process| process.uid == uid);
        }
        self.used.verdicts.iter_mut().for_each(Verdict::keep_to_user);
        self.node_memory.iter_mut().for_each(|holders| holders.what.keep_to_classes());
        self.uid == Some(uid)
    }

    /// Everything that happened to the job after its start, in order.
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

    /// Says what was seen to kill its processes, and whether a kill can have been missed.
    pub fn why_killed(&self) -> Vec<String> {
        let mut causes = Vec::new();
        for cause in self.oom_kills.iter().map(|kill| kill.what.cause()) {
            if !causes.contains(&cause) {
                causes.push(cause);
            }
        }
        let mut sentences = Vec::new();
        if !causes.is_empty() {
            let victims = count(self.oom_kills.len(), "process", "processes");
            let causes = causes.join(", and since ");
            sentences.push(format!("The OOM killer ended {victims}, since {causes}."));
        }
        let is_cut_short =
            !causes.is_empty() && self.oom_kills.len() + self.moves.len() >= MAX_EVENTS_PER_RUN;
        match (causes.is_empty(), self.unwatched.is_empty() && !is_cut_short) {
            (true, true) => sentences.push("No OOM kill was seen.".to_owned()),
            (true, false) => sentences.push("It is not known whether it had an OOM kill.".into()),
            (false, false) => sentences.push("It may have had more OOM kills.".to_owned()),
            (false, true) => {}
        }
        if let Some(Dated { what: holders, .. }) = &self.node_memory {
            sentences.push(format!("When the node ran out, {holders}."));
        }
        if self.actions.iter().any(|action| action.what.action.starts_with("kill")) {
            sentences.push("After it had ended, cgsteward signalled what it left.".into());
        }
        sentences
    }

    /// A few words for each kind of event.
    pub fn summary(&self) -> String {
        let counted = [
            (self.oom_kills.len(), "OOM kill", "OOM kills"),
            (self.moves.len(), "task moved", "tasks moved"),
        ];
        let counted = counted.into_iter().filter(|(total, ..)| *total > 0);
        let mut words = Vec::from_iter(counted.map(|(total, one, many)| count(total, one, many)));
        words.extend(self.used.verdicts.iter().map(|verdict| verdict.kind.to_string()));
        words.extend(self.unkillable.first().map(|_| "unkillable".to_owned()));
        words.extend(self.findings.iter().map(|found| found.what.kind.clone()));
        let actions = self.actions.iter().map(|action| &action.what);
        words.extend(actions.map(|action| format!("{} {}", action.action, action.result)));
        words.extend(self.unwatched.first().map(|_| "not always watched".to_owned()));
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
