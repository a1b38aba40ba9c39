//! The pure part of a scheduler: which paths are its jobs, what counts as life, and what proves
//! an end. The part that does I/O is its `Driver`.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use super::exit::Script;
use super::ids::Uid;
use super::job::JobKey;
use super::job::JobName;
use super::layout::{JobDir, Layout, MAX_DEPTH, Role};
use super::path::CgroupPath;
use super::processes::ScriptRole;
use super::report::{Finding, FindingKind};
use super::roots::{CgroupRef, Root, Roots};

/// Takes the names in a path from some depth on, and says whether one of its trees starts there.
pub type Recogniser = dyn Fn(&[&[u8]]) -> Option<Layout> + Send + Sync;

/// No field has a default, so that the compiler asks each scheduler about each new one.
pub struct Rules {
    /// As it appears in JSON and in labels.
    pub name: &'static str,
    pub layout: &'static Recogniser,
    /// A job's path in each of its layouts, which no layout from the config may overlap.
    pub examples: &'static [&'static str],
    /// What it appends to the name of a job's directory before it removes it.
    pub rename_suffix: Option<&'static str>,
    /// Its own account, which may own the directories above its jobs, and is not a job's user.
    /// It is trusted with nothing else.
    pub cgroup_owner: Option<Uid>,
    pub naming: Naming,
    /// The child of its base cgroup in which its own daemons run.
    pub daemons_cgroup: Option<&'static str>,
    /// How many levels below a job's top it sets limits on cgroup v1.
    pub v1_limit_depth: usize,
    /// The commands with which a user asks the scheduler what became of the job with this id.
    pub how_to_ask: fn(&str) -> Option<String>,
    pub script: Script,
    /// `None` if it runs no script for a job outside that job.
    pub prolog: Option<PrologRules>,
    pub life: SignOfLife,
    pub end: ProofOfEnd,
}

#[derive(Clone, Copy)]
pub struct PrologRules {
    /// The program whose child a prolog is.
    pub parent: &'static str,
    /// Gives the job whose prolog has this environment.
    pub job: fn(&[Vec<u8>]) -> Option<JobName>,
    /// Says what a prolog or an epilog with this environment is run for.
    pub script: fn(&[Vec<u8>]) -> Option<ScriptRole>,
}

/// What a job's top directory is named after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Job,
    /// A slot, which one job after another uses. Each job there has a new supervisor.
    Slot,
}

#[derive(Clone, Copy)]
pub enum SignOfLife {
    /// Each job has one or more processes of this program.
    Supervisor(&'static str),
    /// One daemon starts all of the node's jobs, and keeps such an entry for each.
    Listing { daemon: &'static str, entry: &'static str },
    /// The driver finds out in another way. The word is what messages say that an ended job lacks.
    Other(&'static str),
}

/// What allows killing the processes of a job that has had no sign of life for the grace period.
#[derive(Clone, Copy)]
pub enum ProofOfEnd {
    /// A recent inspection is enough.
    Inspection,
    /// Its controller has to confirm the end.
    Controller(ControllerRules),
    /// Nothing does. It kills and removes its own jobs, and the model only reports on them.
    SelfManaged,
    /// Nothing does, since too little is known of the scheduler.
    Never,
}

/// A scheduler's names for nodes. `None` stands for this host, whatever the scheduler calls it.
pub type Nodes = BTreeSet<Option<String>>;

/// Why no controller can be asked about a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unaskable(pub &'static str);

/// Takes a job's id and its directories. Gives the nodes to ask about, or why it cannot ask.
type NodesToAsk = fn(&str, &[(JobDir, &Root)]) -> Result<Nodes, Unaskable>;

#[derive(Clone, Copy)]
pub struct ControllerRules {
    pub nodes: NodesToAsk,
    /// The command by which an administrator makes the controller end the job with this id.
    pub cancel_advice: fn(&str) -> String,
}

impl Rules {
    /// What messages call a job's sign of life.
    pub fn supervisor(&self) -> &'static str {
        match self.life {
            SignOfLife::Supervisor(word)
            | SignOfLife::Listing { entry: word, .. }
            | SignOfLife::Other(word) => word,
        }
    }

    /// Takes a program's name, to which a distribution may have added a suffix.
    pub fn is_supervisor(&self, name: &[u8]) -> bool {
        match self.life {
            SignOfLife::Supervisor(program) => name.starts_with(program.as_bytes()),
            SignOfLife::Listing { .. } | SignOfLife::Other(_) => false,
        }
    }

    pub fn releases_its_jobs(&self) -> bool {
        matches!(self.end, ProofOfEnd::SelfManaged)
    }

    pub fn has_controller(&self) -> bool {
        matches!(self.end, ProofOfEnd::Controller(_))
    }

    pub fn may_be_repaired(&self) -> bool {
        matches!(self.end, ProofOfEnd::Inspection | ProofOfEnd::Controller(_))
    }

    pub fn finding(
        &self,
        kind: FindingKind,
        evidence: impl Into<String>,
        advice: impl Into<String>,
    ) -> Finding {
        let finding = Finding::of_node(kind, evidence.into(), advice.into());
        Finding { scheduler: Some(self.name.to_owned()), ..finding }
    }
}

/// A registered scheduler. They sort in the order of their registration.
#[derive(Clone, Copy)]
pub struct Scheduler {
    pub index: usize,
    rules: &'static Rules,
}

impl Deref for Scheduler {
    type Target = Rules;

    fn deref(&self) -> &Rules {
        self.rules
    }
}

impl PartialEq for Scheduler {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl Eq for Scheduler {}

impl Ord for Scheduler {
    fn cmp(&self, other: &Self) -> Ordering {
        self.index.cmp(&other.index)
    }
}

impl PartialOrd for Scheduler {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Scheduler {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.index.hash(state);
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

#[derive(Clone, Debug)]
pub struct Schedulers(Vec<Scheduler>);

impl FromIterator<&'static Rules> for Schedulers {
    fn from_iter<I: IntoIterator<Item = &'static Rules>>(rules: I) -> Self {
        let number = |(index, rules)| Scheduler { index, rules };
        Self(rules.into_iter().enumerate().map(number).collect())
    }
}

impl Schedulers {
    pub fn iter(&self) -> impl Iterator<Item = Scheduler> {
        self.0.iter().copied()
    }

    pub fn named(&self, name: &str) -> Option<Scheduler> {
        self.iter().find(|scheduler| scheduler.name == name)
    }

    /// The outermost match wins, so that a user cannot imitate another job below their own.
    pub fn classify(&self, path: &CgroupPath) -> Option<Role> {
        let names: Vec<&[u8]> = path.components().take(MAX_DEPTH).collect();
        let at = |start: usize| {
            self.iter().find_map(|one| Some((one, start, (one.layout)(&names[start..])?)))
        };
        let (scheduler, start, layout) = (0..names.len()).find_map(at)?;
        let level = |depth| path.truncate(start + depth);
        match layout {
            Layout::Permanent => None,
            Layout::Base => Some(Role::Base(scheduler)),
            Layout::JobParent { lock } => Some(Role::JobParent { scheduler, lock: level(lock) }),
            Layout::Job { name, top, lock, node } => Some(Role::Job(JobDir {
                key: JobKey { scheduler, name },
                top: level(top),
                lock: lock.map(level),
                node,
            })),
        }
    }

    /// The nodes to ask about a job that has these top cgroups, or why no controller can be asked.
    pub fn controller_nodes<'a>(
        &self,
        scheduler: Scheduler,
        id: &str,
        tops: impl Iterator<Item = &'a CgroupRef>,
        roots: &Roots,
    ) -> Result<Nodes, Unaskable> {
        let ProofOfEnd::Controller(rules) = scheduler.end else {
            return Err(Unaskable("its scheduler has no controller"));
        };
        let dirs: Option<Vec<_>> =
            tops.map(|top| self.job_of(&top.path).zip(roots.of(top))).collect();
        (rules.nodes)(id, &dirs.ok_or(Unaskable("some of its cgroups are not within the roots"))?)
    }

    /// The job that a cgroup belongs to.
    pub fn job_of(&self, path: &CgroupPath) -> Option<JobDir> {
        match self.classify(path)? {
            Role::Job(job) => Some(job),
            Role::Base(_) | Role::JobParent { .. } => None,
        }
    }
}
