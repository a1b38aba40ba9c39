//! Saves what is known of descent for the next daemon, and restores what an earlier one knew.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{DescentTable, JobFacts, Known};
use crate::domain::checkpoint::{Checkpoint, FeedPosition, SavedJob, SavedLineage};
use crate::domain::descent::{Descent, JobInstance, Lineage, SavedDescent};
use crate::domain::ids::{HierarchyId, ProcessId, Time};
use crate::domain::job::{JobKey, JobName};
use crate::domain::leftovers::Kept;
use crate::domain::model::jobs::NodeState;
use crate::domain::path::CgroupPath;
use crate::domain::processes::ProcessEntry;
use crate::domain::roots::CgroupRef;
use crate::domain::scheduler::{Naming, Schedulers, SignOfLife};

/// A checkpoint is wanted once the journal has grown by this many bytes.
const CHECKPOINT_AFTER: u64 = 1 << 20;

impl DescentTable {
    /// Returns whether the journal has grown long since the last checkpoint.
    pub fn on_position(&mut self, position: FeedPosition) -> bool {
        let saved = self.positions.map_or(position, |(_, saved)| saved);
        self.positions = Some((position, saved));
        position.journal_bytes > saved.journal_bytes + CHECKPOINT_AFTER
    }

    /// `None` unless the probes are pinned.
    pub fn checkpoint(&mut self, node: &NodeState) -> Option<Checkpoint> {
        let (position, _) = self.positions?;
        self.positions = Some((position, position));
        let mut lineages = BTreeMap::<_, Vec<_>>::new();
        for (&lineage, Known { descent, is_login, .. }) in &self.lineages {
            let moved = descent.moved.as_deref().map(str::to_owned);
            let saved = SavedLineage { lineage, moved, is_login: *is_login };
            lineages.entry(&descent.instance).or_default().push(saved);
        }
        let save = |(instance, facts): (&JobInstance, &JobFacts)| SavedJob {
            scheduler: instance.job.scheduler.name.to_owned(),
            name: instance.job.name.clone(),
            supervisor: instance.supervisor,
            id: facts.id.clone(),
            array_id: facts.array_id.clone(),
            may_be_in_array: facts.may_be_in_array
                || facts.script.is_some() && !facts.is_array_read && hides_its_array(instance),
            run_id: node.run_ids.latest_run(&instance.job).map(|run| run.name.clone()),
            users: facts.users().collect(),
            top: facts.top.as_ref().map(save_top),
            first: facts.first,
            script: facts.script,
            unseen: facts.unseen,
            untraced: facts.untraced.map(|(map, _)| map),
            lineages: lineages.remove(instance).unwrap_or_default(),
        };
        let name = |job: &JobKey| (job.scheduler.name.to_owned(), job.name.clone());
        Some(Checkpoint {
            position,
            traced_since: self.blind_spots.traced_since,
            misses: self.blind_spots.misses,
            has_gap: self.blind_spots.has_gap(),
            last_seed: self.last_seed,
            earlier_jobs: self.blind_spots.earlier_jobs.iter().map(name).collect(),
            jobs: self.instances.iter().map(save).collect(),
            prologs: self.prologs.save(),
        })
    }

    /// Takes the lineages that the probes on files count as some job's, if there are such probes.
    pub fn restore_checkpoint(
        &mut self,
        checkpoint: Checkpoint,
        job_lineages: Option<&[Lineage]>,
        schedulers: &Schedulers,
        now: Time,
    ) {
        let in_kernel = job_lineages.map(HashSet::<_>::from_iter);
        self.last_seed = checkpoint.last_seed;
        self.blind_spots.traced_since = checkpoint.traced_since;
        self.blind_spots.misses = checkpoint.misses;
        let earlier_jobs = checkpoint.earlier_jobs.into_iter();
        self.blind_spots.earlier_jobs =
            earlier_jobs.filter_map(|(of, name)| job_key(schedulers, &of, name)).collect();
        if checkpoint.has_gap {
            self.note_gap(now);
        }
        for (lineage, scheduler, name) in checkpoint.prologs {
            self.prologs.add(lineage, job_key(schedulers, &scheduler, name), now);
        }
        for saved in checkpoint.jobs {
            let job = job_key(schedulers, &saved.scheduler, saved.name);
            let Some(instance) = job.and_then(|job| JobInstance::new(job, saved.supervisor)) else {
                continue;
            };
            let mut facts = JobFacts {
                id: saved.id,
                array_id: saved.array_id,
                may_be_in_array: saved.may_be_in_array,
                is_array_read: !saved.may_be_in_array,
                users: saved.users.into_iter().collect(),
                top: saved.top.map(restore_top),
                last_life: None,
                first: saved.first,
                script: saved.script,
                unseen: saved.unseen,
                untraced: saved.untraced.map(|map| (map, now)),
                lineages: saved.lineages.len(),
            };
            for SavedLineage { lineage, moved, is_login } in saved.lineages {
                // The earlier daemon dropped it after its checkpoint, and its flags went with it.
                if in_kernel.as_ref().is_some_and(|all| !all.contains(&lineage)) {
                    facts.mark(Kept::Incomplete);
                }
                let descent = Descent { instance: instance.clone(), moved: moved.map(Into::into) };
                self.lineages.insert(lineage, Known { descent, used: now, is_login });
            }
            self.instances.insert(instance, facts);
        }
    }

    pub fn instances(&self) -> BTreeSet<JobInstance> {
        self.instances.keys().cloned().collect()
    }

    /// Call this once the events since the checkpoint have been applied, with the jobs that it had.
    pub fn finish_takeover(&mut self, saved: &BTreeSet<JobInstance>, job_lineages: &[Lineage]) {
        for (instance, facts) in self.instances.iter_mut().filter(|(it, _)| !saved.contains(it)) {
            facts.may_be_in_array = hides_its_array(instance);
        }
        self.find_users_with_unread_arrays();
        let unknown = job_lineages.iter().filter(|lineage| !self.lineages.contains_key(lineage));
        self.changes.extend(unknown.map(|&lineage| (lineage, None)));
    }

    pub(super) fn to_save(
        &self,
        entries: &[ProcessEntry],
        descents: &[Option<Descent>],
    ) -> Vec<SavedDescent> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (entry, descent) in entries.iter().zip(descents).filter(|(entry, _)| entry.is_loose()) {
            if let Some(descent) = descent {
                groups
                    .entry((descent, &entry.location.cgroups))
                    .or_default()
                    .push(entry.process.id);
            }
        }
        let save = |((descent, cgroups), processes): ((&Descent, &String), Vec<ProcessId>)| {
            let (JobInstance { job, supervisor }, facts) =
                (&descent.instance, self.facts(&descent.instance)?);
            Some(SavedDescent {
                scheduler: job.scheduler.name.to_owned(),
                name: job.name.clone(),
                supervisor: *supervisor,
                id: facts.id.clone(),
                users: facts.users().collect(),
                top: facts.top.as_ref().map(save_top),
                moved: descent.moved.as_deref().map(str::to_owned),
                cgroups: cgroups.clone(),
                processes,
            })
        };
        let by_id = self.instances.keys().filter(|instance| instance.supervisor.is_none());
        let (jobs, nowhere) = (Vec::from_iter(by_id.cloned().map(Descent::from)), String::new());
        let jobs = jobs.iter().map(|descent| ((descent, &nowhere), Vec::new()));
        groups.into_iter().chain(jobs).filter_map(save).collect()
    }

    /// New probes have seen none of the earlier daemon's jobs whole.
    pub fn on_new_probes(
        &mut self,
        traced_since: u64,
        saved: &[SavedDescent],
        schedulers: &Schedulers,
    ) {
        self.blind_spots.traced_since = traced_since;
        // Even maps that an earlier daemon has seeded have no seed as high as this.
        self.last_seed = traced_since << 24;
        let by_id = saved.iter().filter(|saved| saved.supervisor.is_none());
        self.blind_spots.earlier_jobs =
            by_id.filter_map(|it| job_key(schedulers, &it.scheduler, it.name.clone())).collect();
    }

    /// The processes that the kernel has no lineage for get these descents at the first reading.
    pub fn restore_processes(&mut self, saved: Vec<SavedDescent>, schedulers: &Schedulers) {
        for saved in saved.into_iter().filter(|saved| !saved.processes.is_empty()) {
            let job = job_key(schedulers, &saved.scheduler, saved.name);
            let Some(instance) = job.and_then(|job| JobInstance::new(job, saved.supervisor)) else {
                continue;
            };
            let facts = self.facts_mut(&instance);
            (facts.id, facts.top) = (saved.id, saved.top.map(restore_top));
            saved.users.into_iter().for_each(|user| facts.add_user(user));
            let known = (saved.cgroups, Descent { instance, moved: saved.moved.map(Into::into) });
            self.restored.extend(saved.processes.into_iter().map(|id| (id, known.clone())));
        }
    }
}

/// Whether only a task's environment tells the job's array.
fn hides_its_array(instance: &JobInstance) -> bool {
    let rules = instance.job.scheduler;
    rules.naming == Naming::Job && matches!(rules.life, SignOfLife::Supervisor(_))
}

/// `None` if the config no longer has the scheduler.
fn job_key(schedulers: &Schedulers, scheduler: &str, name: JobName) -> Option<JobKey> {
    Some(JobKey { scheduler: schedulers.named(scheduler)?, name })
}

fn save_top(top: &CgroupRef) -> (u32, String) {
    (top.hierarchy.0, String::from_utf8_lossy(top.path.as_bytes()).into_owned())
}

fn restore_top((hierarchy, path): (u32, String)) -> CgroupRef {
    CgroupRef { hierarchy: HierarchyId(hierarchy), path: CgroupPath::new(path) }
}
