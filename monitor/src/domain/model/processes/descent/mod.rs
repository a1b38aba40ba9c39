//! Which job each lineage belongs to, and what is known of those jobs.
//!
//! Whatever is missing here, after a lost event or for want of room, is of no known job.

mod saving;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::blind_spots::BlindSpots;
use super::prologs::Prologs;
use super::untraced::{Marks, NAMED_FOR};
use crate::domain::checkpoint::FeedPosition;
use crate::domain::controller::{JobAnswer, JobQuestion, Scope};
use crate::domain::descent::{
    Descent, DescentRecord, JobInstance, Lineage, MAX_LINEAGES, NoRoom, SavedDescent, SharedMap,
};
use crate::domain::event::{Change, Event};
use crate::domain::exit::Script;
use crate::domain::ids::{Pid, ProcessId, Time, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::{FileCreator, Kept};
use crate::domain::model::jobs::NodeState;

use crate::domain::processes::{ProcessEntry, ProcessTable, inherit};
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::scheduler::{Scheduler, Schedulers, SignOfLife, Unaskable};
use crate::domain::text::shorten;

/// The most lineages that are kept only for their leftover files, which can stay for ever.
const MAX_OF_FILES: usize = 1 << 11;
const MAX_MOVE_LENGTH: usize = 240;

#[derive(Default)]
pub struct DescentTable {
    lineages: HashMap<Lineage, Known>,
    instances: BTreeMap<JobInstance, JobFacts>,
    /// What an earlier daemon knew of each process, with its cgroups then.
    restored: HashMap<ProcessId, (String, Descent)>,
    saved: Option<Vec<SavedDescent>>,
    /// How far the events have been applied, and how far at the last checkpoint. `None` unless the
    /// probes are pinned.
    positions: Option<(FeedPosition, FeedPosition)>,
    /// Each has a job that may be a task of any of their arrays, so all of those count as one.
    users_with_unread_arrays: BTreeSet<(Scheduler, Uid)>,
    last_seed: u64,
    blind_spots: BlindSpots,
    marks: Marks,
    pub prologs: Prologs,
    /// When the last reading began.
    read_at: Option<Time>,
    /// Updates for the kernel's map from each lineage to its job's first. `None` deletes an entry.
    pub changes: Vec<(Lineage, Option<Lineage>)>,
    /// The latest lineages to be forgotten, until the counters of their exited threads have been taken.
    pub forgotten: Vec<(Lineage, JobInstance)>,
}

struct Known {
    descent: Descent,
    /// When it was added, or last found on a process.
    used: Time,
    /// Whether it came into its job from outside, as an ssh login that the scheduler adopts does.
    is_login: bool,
}

impl Known {
    fn new(descent: Descent, now: Time) -> Self {
        Self { descent, used: now, is_login: false }
    }
}

pub struct JobFacts {
    pub id: String,
    /// The job's id as a task of an array, such as `6_5`.
    array_id: Option<String>,
    /// The job began while no daemon could read whether it is a task of an array.
    may_be_in_array: bool,
    /// A task's environment has been read, and has told whether it is.
    is_array_read: bool,
    /// More than one user means that the job's user is not known.
    users: BTreeSet<Uid>,
    /// Its top cgroup, if it was seen to have one.
    top: Option<CgroupRef>,
    pub last_life: Option<Time>,
    /// Its script, while that runs.
    script: Option<Pid>,
    /// The lineage that stands for all of the job's in the kernel's records of files.
    first: Option<Lineage>,
    /// Set once a file of the job's, or a use of one, may have gone unseen.
    unseen: Option<Kept>,
    /// The first map that had no room for the job, and when the job was last seen since.
    untraced: Option<(SharedMap, Time)>,
    /// How many lineages of the job's the table has.
    lineages: usize,
}

impl JobFacts {
    pub fn user(&self) -> Option<Uid> {
        self.users.first().copied().filter(|_| self.users.len() == 1)
    }

    pub fn users(&self) -> impl Iterator<Item = Uid> {
        self.users.iter().copied()
    }

    /// The array that it is a task of. Some schedulers put that in the job's own id, as in `6[5].server`.
    /// The jobs that may be a task of any array count as one array, whose name is empty.
    fn array(&self) -> Option<&str> {
        if self.may_be_in_array {
            return Some("");
        }
        let (array, _) = self.array_id.as_deref().unwrap_or(&self.id).split_once(['_', '['])?;
        array.bytes().all(|byte| byte.is_ascii_digit()).then_some(array)
    }

    fn mark(&mut self, reason: Kept) {
        self.unseen.get_or_insert(reason);
    }

    fn mark_untraced(&mut self, map: SharedMap, now: Time) {
        self.mark(Kept::Incomplete);
        self.untraced.get_or_insert((map, now));
    }

    fn add_user(&mut self, user: Uid) {
        if self.users.len() < 2 {
            self.users.insert(user);
        }
    }

    /// What to ask the controller about the job.
    pub fn question(
        &self,
        job: &JobKey,
        scope: Scope,
        schedulers: &Schedulers,
        roots: &Roots,
    ) -> Result<JobQuestion, Unaskable> {
        if scope > Scope::Here && job.is_run_id() && job.job_of_run(&self.id).is_none() {
            return Err(Unaskable(
                "its id is not known, and it may be requeued under another run id",
            ));
        }
        let nodes = schedulers.controller_nodes(job.scheduler, &self.id, self.top.iter(), roots)?;
        let nodes = if nodes.is_empty() { [None].into() } else { nodes };
        Ok(JobQuestion { id: self.id.clone(), nodes, scope })
    }
}

impl DescentTable {
    pub fn get(&self, lineage: Option<Lineage>) -> Option<&Descent> {
        Some(&self.lineages.get(&lineage?)?.descent)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Lineage, &JobInstance)> {
        self.lineages.iter().map(|(lineage, known)| (*lineage, &known.descent.instance))
    }

    /// The lineages and the user of each job that is wanted.
    pub fn creators(
        &self,
        is_wanted: impl Fn(&JobInstance) -> bool,
    ) -> BTreeMap<JobInstance, FileCreator> {
        let mut creators = BTreeMap::<_, FileCreator>::new();
        // An untraced task may have made its part of the array's data, with no record of that.
        let untraced = self.instances.iter().filter(|(_, facts)| facts.untraced.is_some());
        let untraced_arrays = BTreeSet::from_iter(untraced.filter_map(|(it, _)| self.array_of(it)));

        for (lineage, instance) in self.iter().filter(|(_, instance)| is_wanted(instance)) {
            let creator = creators.entry(instance.clone()).or_default();
            creator.lineages.insert(lineage);
            if self.lineages[&lineage].is_login {
                creator.logins.insert(lineage);
            }
            creator.user = self.facts(instance).and_then(JobFacts::user);
            creator.unseen = match self.facts(instance) {
                Some(facts) => facts.unseen.or(self.blind_spots.has_gap().then_some(Kept::Gap)),
                None => Some(Kept::Incomplete),
            };
            if self.array_of(instance).is_some_and(|array| untraced_arrays.contains(&array)) {
                creator.unseen.get_or_insert(Kept::Incomplete);
            }

            creator.misses = self.blind_spots.misses;
        }
        creators
    }

    /// An event has been lost, or could not be kept.
    pub fn note_gap(&mut self, now: Time) {
        self.blind_spots.note_gap(now);
    }

    pub fn on_untraced(&mut self, lineage: Lineage, no_room: NoRoom, now: Time) {
        self.marks.add(lineage, no_room, now);
        if let Some(instance) = self.get(Some(lineage)).map(|descent| descent.instance.clone()) {
            self.marks.claim_for_job(lineage);
            self.facts_mut(&instance).mark_untraced(no_room.map, now);
        }
    }

    /// Returns the lineages whose marks no job can need. Like a lineage, a mark waits for two readings.
    pub fn forget_marks(&mut self, before: Time) -> Vec<Lineage> {
        self.marks.forget(before, |lineage| self.lineages.contains_key(&lineage))
    }

    /// The map that had no room for the job, unless the job has long been gone.
    pub fn lacked_room_in(&self, instance: &JobInstance) -> Option<SharedMap> {
        let (map, seen) = self.facts(instance)?.untraced?;
        self.read_at.is_none_or(|read_at| read_at < seen + NAMED_FOR).then_some(map)
    }

    /// The entries of `unchecked` that say who has gone untraced.
    pub fn describe_untraced(&self) -> Vec<String> {
        let untraced = self.instances.iter().filter(|(_, facts)| facts.untraced.is_some());
        let jobs = untraced.filter_map(|(instance, facts)| {
            let name = format!("{} job {}", instance.job.scheduler.name, facts.id);
            Some((name, self.lacked_room_in(instance)?))
        });
        self.marks.describe(jobs)
    }

    /// Whether every process of the job has had a lineage of the job's.
    pub fn has_followed_all_of(&self, instance: &JobInstance) -> bool {
        self.facts(instance)
            .is_none_or(|facts| facts.untraced.is_none_or(|(map, _)| map == SharedMap::Files))
    }

    pub fn has_job(&self, job: &JobKey) -> bool {
        let from = JobInstance { job: job.clone(), supervisor: None };
        self.instances.range(from..).next().is_some_and(|(instance, _)| instance.job == *job)
    }

    pub fn is_half_full(&self) -> bool {
        self.lineages.len() > MAX_LINEAGES / 2
    }

    pub fn facts(&self, instance: &JobInstance) -> Option<&JobFacts> {
        self.instances.get(instance)
    }

    /// The array that the job is a task of. A user can forge an array's id, so that joins only their own jobs.
    pub fn array_of(&self, instance: &JobInstance) -> Option<(Scheduler, Uid, &str)> {
        let facts = self.facts(instance)?;
        let (scheduler, user, array) = (instance.job.scheduler, facts.user()?, facts.array()?);
        let is_uncertain = self.users_with_unread_arrays.contains(&(scheduler, user));
        Some((scheduler, user, if is_uncertain { "" } else { array }))
    }

    fn find_users_with_unread_arrays(&mut self) {
        let unread = self.instances.iter().filter(|(_, facts)| facts.may_be_in_array);
        self.users_with_unread_arrays =
            unread.filter_map(|(it, facts)| Some((it.job.scheduler, facts.user()?))).collect();
    }

    /// `None` if no controller can be asked about the job.
    pub fn question_about(
        &self,
        node: &NodeState,
        instance: &JobInstance,
        scope: Scope,
    ) -> Option<JobQuestion> {
        self.facts(instance)?
            .question(&instance.job, scope, &node.policy.schedulers, &node.roots)
            .ok()
    }

    /// What the controller has said of the job, in this scope or a wider one, since this time.
    pub fn answer_about(
        &self,
        node: &NodeState,
        instance: &JobInstance,
        scope: Scope,
        since: Time,
    ) -> Option<JobAnswer> {
        node.controllers.answer(&instance.job, &self.question_about(node, instance, scope)?, since)
    }

    /// The id that the job's scheduler's own commands show, where we know it.
    pub fn id(&self, instance: &JobInstance) -> String {
        self.facts(instance).map_or_else(|| instance.job.name.to_string(), |facts| facts.id.clone())
    }

    pub fn set_id(&mut self, job: &JobKey, supervisor: ProcessId, id: String) {
        let instance = JobInstance::new(job.clone(), Some(supervisor));
        if let Some(facts) = instance.and_then(|instance| self.instances.get_mut(&instance)) {
            facts.id = id;
        }
    }

    /// From now on the run's processes are the job's. If a task has already run under the run id, then
    /// neither name stands for all of the job's files.
    pub fn on_run_id(&mut self, run: &JobKey, job: &JobKey) {
        let instance = |job: &JobKey| JobInstance { job: job.clone(), supervisor: None };
        let Some(facts) = self.instances.get_mut(&instance(run)) else { return };
        facts.id = job.name.to_string();
        if !facts.users.is_empty() {
            facts.mark(Kept::Incomplete);
            self.facts_mut(&instance(job)).mark(Kept::Incomplete);
        }
    }

    /// Takes `None` for a job that is known to be in no array.
    pub fn set_array_id(&mut self, job: &JobKey, array_id: Option<String>) {
        let instance = JobInstance::new(job.clone(), None);
        if let Some(facts) = instance.and_then(|instance| self.instances.get_mut(&instance)) {
            (facts.array_id, facts.may_be_in_array) = (array_id.or(facts.array_id.take()), false);
            facts.is_array_read = true;
        }
    }

    fn facts_mut(&mut self, instance: &JobInstance) -> &mut JobFacts {
        let is_older = self.blind_spots.earlier_jobs.contains(&instance.job)
            || instance.supervisor.is_some_and(|own| self.blind_spots.predates_probes(own));
        self.instances.entry(instance.clone()).or_insert_with(|| JobFacts {
            id: instance.job.name.to_string(),
            array_id: None,
            may_be_in_array: false,
            is_array_read: false,
            users: BTreeSet::new(),
            top: None,
            last_life: None,
            script: None,
            first: None,
            unseen: is_older.then_some(Kept::Incomplete),
            untraced: None,
            lineages: 0,
        })
    }

    /// Returns `None` if there is no room for the lineage.
    fn add(&mut self, lineage: Lineage, known: Known) -> Option<&mut JobFacts> {
        // After a crash, the last event can be both in the journal and in the ring buffer.
        if self.lineages.contains_key(&lineage) {
            return Some(self.facts_mut(&known.descent.instance));
        }
        if self.lineages.len() >= MAX_LINEAGES {
            self.note_gap(known.used);
            return None;
        }
        let instance = known.descent.instance.clone();
        let (room, mark) = (MAX_LINEAGES - self.lineages.len(), self.marks.claim_for_job(lineage));
        let facts = self.facts_mut(&instance);
        // A job may have as many as there is room left, so that it leaves some for the others.
        if facts.lineages >= room {
            facts.mark_untraced(SharedMap::Lineages, known.used);
            return None;
        }
        if let Some(map) = mark {
            facts.mark_untraced(map, known.used);
        }
        facts.lineages += 1;
        // A login stands for itself, so that the probes note its use of the job's files.
        let first = if known.is_login { lineage } else { *facts.first.get_or_insert(lineage) };
        self.lineages.insert(lineage, known);
        self.changes.push((lineage, Some(first)));
        Some(self.facts_mut(&instance))
    }

    pub fn on_launch(
        &mut self,
        lineage: Lineage,
        instance: &JobInstance,
        supervisor: ProcessId,
        time: Time,
        now: Time,
    ) {
        self.add(lineage, Known::new(instance.clone().into(), now));
        if let Some(facts) = self.instances.get_mut(instance) {
            facts.last_life = facts.last_life.max(Some(time));
            if self.blind_spots.predates_probes(supervisor) {
                facts.mark(Kept::Incomplete);
            }
        }
    }

    pub fn on_exec(&mut self, lineage: Lineage, user: Uid, pid: Pid, program: &[u8]) {
        if let Some(instance) = self.get(Some(lineage)).map(|descent| descent.instance.clone()) {
            let facts = self.facts_mut(&instance);
            facts.add_user(user);
            // A later task of the job can have the same name.
            if matches!(instance.job.scheduler.script, Script::Named(name) if name.as_bytes() == program)
            {
                facts.script.get_or_insert(pid);
            }
        }
    }

    /// Returns the job whose script the process was, if there is one.
    pub fn on_exit(&mut self, lineage: Lineage, pid: Pid) -> Option<JobInstance> {
        let instance = self.get(Some(lineage))?.instance.clone();
        self.facts_mut(&instance).script.take_if(|script| *script == pid).map(|_| instance)
    }

    pub fn on_move(
        &mut self,
        (old, lineage, event): (Option<Lineage>, Lineage, &Event),
        NodeState { jobs, run_ids, policy, .. }: &NodeState,
        now: Time,
    ) -> Option<()> {
        self.prologs.on_move(old, lineage, now);
        // A user can give a directory of their own a job's name, and have systemd fill it.
        let is_jobs = |key: &JobKey, path| jobs.get(key).is_some_and(|job| job.contains_path(path));
        // A slot may have changed hands since it was inspected, so only a reading tells its job.
        let origin_of =
            |key: JobKey| JobInstance::new(run_ids.job_of(&key).clone(), None).map(Descent::from);
        let trusted = policy.trusted.contains(&event.actor.uid) && event.actor.pid != Pid(1);
        let from = match &event.change {
            Change::Attach { from: Some(from), .. } => {
                policy.schedulers.job_of(from).zip(Some(from))
            }
            _ => None,
        };
        let is_of = |known: &Descent, key: &JobKey| known.instance.job == *run_ids.job_of(key);
        // A process that was cloned into another job's cgroup has joined it with no attach.
        let stayed = |known: &Descent| from.as_ref().is_none_or(|(dir, _)| is_of(known, &dir.key));
        let known = self.get(old).cloned().filter(stayed);

        let (descent, top) = if let Some(dir) = policy.schedulers.job_of(&event.path) {
            let descent = match known.filter(|known| is_of(known, &dir.key)) {
                Some(known) => known.instance.into(),
                None if trusted || is_jobs(&dir.key, &event.path) => origin_of(dir.key)?,
                None => return None,
            };
            (descent, Some(dir.top).filter(|_| trusted))
        } else {
            // The process may have been in the job since before we started.
            let left = || {
                let (dir, _) = from.filter(|(dir, from)| is_jobs(&dir.key, from))?;
                Some((origin_of(dir.key)?, Some(dir.top)))
            };
            let (mut descent, top) = known.map(|known| (known, None)).or_else(left)?;
            if !(trusted && descent.instance.job.scheduler.is_supervisor(&event.actor.comm)) {
                let moved = format!("{} moved it to {}", event.actor, event.path);
                descent.moved = Some(shorten(&moved, MAX_MOVE_LENGTH).into());
            }
            (descent, top)
        };
        // All of a job's own processes descend from a supervisor, where the scheduler has one.
        let scheduler = descent.instance.job.scheduler;
        let is_login = match old.and_then(|old| self.lineages.get(&old)) {
            Some(before) if before.descent.instance.job.scheduler == scheduler => before.is_login,
            _ => matches!(scheduler.life, SignOfLife::Supervisor(_)),
        };
        let facts = self.add(lineage, Known { is_login, ..Known::new(descent, now) })?;
        if let (Script::FirstAttached, Change::Attach { task, .. }) =
            (scheduler.script, &event.change)
            && top.is_some()
        {
            facts.script.get_or_insert(task.pid);
        }
        if let Some(path) = top {
            facts.top.get_or_insert(CgroupRef { hierarchy: event.hierarchy, path });
        }
        Some(())
    }

    /// Finds the job of each process, and seeds a lineage for one that the kernel has none for.
    pub fn attribute(
        &mut self,
        table: &mut ProcessTable,
        node: &NodeState,
        now: Time,
    ) -> (Vec<Option<Descent>>, DescentRecord) {
        let (restored, trusted) = (std::mem::take(&mut self.restored), &node.policy.trusted);
        self.read_at = Some(table.began);
        for &(lineage, no_room) in table.kernel.iter().flat_map(|kernel| &kernel.untraced) {
            self.on_untraced(lineage, no_room, now);
        }
        let mut descents = inherit(&table.entries, |entry| {
            let known = self.get(entry.lineage).cloned().or_else(|| {
                let (cgroups, descent) = restored.get(&entry.process.id)?;
                (entry.lineage.is_none() && *cgroups == entry.location.cgroups)
                    .then(|| descent.clone())
            });
            let Some(job) = entry.job() else { return known };
            // In a slot, what is older than the supervisor was left by an earlier job.
            let supervisor = table.running.get(job).and_then(|running| running.supervisor);
            let supervisor = supervisor.filter(|id| id.start_ticks <= entry.process.id.start_ticks);
            let job = node.run_ids.job_of(job);
            (known.filter(|known| known.instance.job == *job))
                .or_else(|| JobInstance::new(job.clone(), supervisor).map(Descent::from))
        });
        // A child that has no lineage may be older than its parent's stay in the job.
        for (entry, descent) in table.entries.iter().zip(&mut descents) {
            descent
                .take_if(|it| it.moved.is_some() && entry.lineage.is_none() && restored.is_empty());
        }

        let (mut record, mut seeds) = (DescentRecord::default(), BTreeMap::new());
        for (index, descent) in descents.iter().enumerate() {
            let Some(descent) = descent else { continue };
            let entry = &table.entries[index];
            let is_new = self.get(entry.lineage) != Some(descent);
            let is_task = entry.parent.is_some_and(|one| table.entries[one].supervises.is_some());
            self.learn(entry, descent, is_new && is_task && !trusted.contains(&entry.process.uid));
            if is_new && entry.location.in_scope && table.kernel.is_some() {
                let lineage = *seeds.entry(descent).or_insert_with(|| self.seed(descent, now));
                record.seeds.push((entry.clone(), lineage));
                table.entries[index].lineage = Some(lineage);
            }
        }
        for (job, running) in &table.running {
            running.supervisor.inspect(|&id| self.set_id(job, id, running.id.clone()));
        }
        if self.blind_spots.on_reading(table) {
            self.instances.values_mut().for_each(|facts| facts.mark(Kept::Gap));
        }
        let saved = Some(self.to_save(&table.entries, &descents));
        if table.kernel.is_some() && saved != self.saved {
            (self.saved, record.saved) = (saved.clone(), saved);
        }
        (descents, record)
    }

    /// A task whose launch we did not see tells the job's user, if nothing better does.
    fn learn(&mut self, entry: &ProcessEntry, descent: &Descent, is_unseen_task: bool) {
        let (is_older, read_at) =
            (self.blind_spots.predates_probes(entry.process.id), self.read_at);
        let (facts, in_job) = (self.facts_mut(&descent.instance), entry.location.job.as_ref());
        if is_older {
            facts.mark(Kept::Incomplete);
        }
        if let Some(((_, seen), read_at)) = facts.untraced.as_mut().zip(read_at) {
            *seen = read_at;
        }
        if facts.users.is_empty() {
            let owner = in_job.and_then(|job| job.user);
            facts.users.extend(owner.or(is_unseen_task.then_some(entry.process.uid)));
        }
        if let Some(tree) = in_job.and_then(|job| job.tree.as_ref()) {
            facts.top.get_or_insert_with(|| tree.cgroup.clone());
        }
    }

    fn seed(&mut self, descent: &Descent, now: Time) -> Lineage {
        self.last_seed += 1;
        self.add(Lineage(self.last_seed), Known::new(descent.clone(), now));
        Lineage(self.last_seed)
    }

    /// Forgets each lineage that neither this reading nor the one that began at `before` found. One
    /// reading is not enough, since the event of a move out of it may still be on its way. Of
    /// those that only files keep, the ones stay whose jobs have left the most `bytes`. A job that loses
    /// one of those is no longer known whole.
    pub fn forget_unused(
        &mut self,
        table: &ProcessTable,
        before: Time,
        keep: &[Option<Descent>],
        bytes: impl Fn(&JobInstance) -> u64,
    ) {
        self.prologs.forget_unused(table, before);
        let (mut kept, mut of_files) = (HashSet::new(), Vec::new());
        for (&lineage, known) in &mut self.lineages {
            if table.kernel.as_ref().is_some_and(|kernel| kernel.in_use.contains(&lineage)) {
                known.used = table.began;
            }
            if known.used >= before {
                kept.insert(lineage);
            } else if let Some(kernel) = &table.kernel {
                let has_files = kernel.of_files.contains(&lineage);
                // An untraced job can be requeued, and what it made the first time has no record.
                let stands_for_untraced_job = (self.instances.get(&known.descent.instance))
                    .is_some_and(|facts| facts.untraced.is_some() && facts.first == Some(lineage));
                if has_files || stands_for_untraced_job || kernel.flagged.contains(&lineage) {
                    of_files.push((has_files, bytes(&known.descent.instance), known.used, lineage));
                }
            }
        }
        of_files.sort_unstable();
        let (evicted, staying) = of_files.split_at(of_files.len().saturating_sub(MAX_OF_FILES));
        kept.extend(staying.iter().map(|(.., lineage)| lineage));
        for (.., lineage) in evicted {
            let instance = &self.lineages[lineage].descent.instance;
            self.instances
                .get_mut(instance)
                .into_iter()
                .for_each(|facts| facts.mark(Kept::Incomplete));
        }
        let firsts =
            kept.iter().filter_map(|&one| self.facts(&self.get(Some(one))?.instance)?.first);
        let firsts = HashSet::<_>::from_iter(firsts);
        let unused = self
            .lineages
            .extract_if(|lineage, _| !kept.contains(lineage) && !firsts.contains(lineage));
        for (lineage, known) in unused {
            self.changes.push((lineage, None));
            if self.forgotten.len() < MAX_LINEAGES {
                self.forgotten.push((lineage, known.descent.instance.clone()));
            }
            self.instances.entry(known.descent.instance).and_modify(|facts| facts.lineages -= 1);
        }
        for facts in self.instances.values_mut() {
            facts.first.take_if(|first| !firsts.contains(first));
        }
        let descents =
            self.lineages.values().map(|known| &known.descent).chain(keep.iter().flatten());
        let used: BTreeSet<_> = descents.map(|descent| &descent.instance).collect();
        self.instances.retain(|instance, _| used.contains(instance));
        self.find_users_with_unread_arrays();
    }
}
