//! The jobs with no sign of life that have made tmpfs files or segments, and what each has left.

use std::collections::BTreeMap;

use crate::domain::controller::JobAnswer;
use crate::domain::descent::JobInstance;
use crate::domain::error::TaskError;
use crate::domain::ids::Time;
use crate::domain::job::JobKey;
use crate::domain::leftovers::LeftoverSummary;
use crate::domain::memory::MemcgReading;
use crate::domain::model::jobs::NodeState;
use crate::domain::model::memory::MemoryState;
use crate::domain::model::processes::{ProcessState, Reading, SilentJob, UnownedGroup};
use crate::domain::proof::victims::keeps_its_jobs_files;

#[derive(Default)]
pub struct LeftoverState {
    /// The processes of each job's group are its living descendants.
    pub jobs: BTreeMap<JobInstance, UnownedGroup>,
    /// The last survey of each job's files, and when it began.
    pub surveys: BTreeMap<JobInstance, (Time, LeftoverSummary)>,
    /// The tmpfs pages of the dying cgroups of each job whose files were not traced.
    pub charged: BTreeMap<JobKey, u64>,
    /// Why the last survey failed.
    pub failure: Option<TaskError>,
}

impl LeftoverState {
    pub fn silent_jobs(&self) -> impl Iterator<Item = SilentJob<'_>> {
        self.jobs.iter().map(SilentJob::files)
    }

    pub fn last_summary(&self, instance: &JobInstance) -> Option<&LeftoverSummary> {
        self.surveys.get(instance).map(|(_, summary)| summary)
    }

    /// `None` until the job's files have been surveyed since its end, and since the last purge.
    pub fn current_summary(&self, job: SilentJob) -> Option<&LeftoverSummary> {
        let changed = job.group.attempts.last_ended().unwrap_or(job.group.silence.since);
        let (began, summary) = self.surveys.get(job.instance)?;
        (*began >= changed).then_some(summary)
    }

    /// The jobs that each purge would cover. The tasks of an array can each write one part of a data
    /// set, so their files go or stay together. A task that has left nothing holds no other back.
    pub fn purge_groups<'a>(&'a self, processes: &ProcessState) -> Vec<Vec<SilentJob<'a>>> {
        let (mut groups, mut arrays) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for job in self.silent_jobs() {
            let has_left_nothing = self
                .current_summary(job)
                .is_some_and(|left| left.deletable == 0 && left.kept.is_none());
            match processes.descent.array_of(job.instance) {
                Some(array) if !has_left_nothing => arrays.entry(array).or_default().push(job),
                _ => groups.push(vec![job]),
            }
        }
        groups.extend(arrays.into_values());
        groups
    }

    /// Finds the jobs that have files and no sign of life, by a reading of the processes.
    pub fn on_processes(&mut self, node: &NodeState, processes: &ProcessState, reading: &Reading) {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for &lineage in reading.table.kernel.iter().flat_map(|kernel| &kernel.of_files) {
            if let Some(descent) = processes.descent.get(Some(lineage))
                && reading.has_no_life(node, &processes.descent, &descent.instance)
            {
                found.entry(descent.instance.clone()).or_default();
            }
        }
        for (entry, descent) in reading.entries().filter(|(entry, _)| keeps_its_jobs_files(entry)) {
            if let Some(descendants) = descent.and_then(|descent| found.get_mut(&descent.instance))
            {
                descendants.push(entry);
            }
        }
        self.jobs =
            UnownedGroup::follow(std::mem::take(&mut self.jobs), found, &reading.table, |_, _| {
                true
            });
        for (instance, group) in &mut self.jobs {
            group.clear_since = processes.clear_since(SilentJob::files((instance, group)), reading);
        }
    }

    /// An allocation with no step here shows in no reading. `keep_for` then counts from the first answer
    /// that no longer lists it.
    pub fn on_controller_answer(&mut self, node: &NodeState, processes: &ProcessState) {
        for (instance, group) in &mut self.jobs {
            let answer = processes.answer(node, SilentJob::files((instance, group)));
            group.note_unlisted(answer.filter(JobAnswer::has_ended).map(|answer| answer.asked));
            // An earlier answer can list the user for this very job.
            if let Some(answer) =
                group.unlisted_since.and_then(|ended| node.controllers.users(ended))
                && let Ok(users) = &answer.users
            {
                let is_listed =
                    processes.user_of(instance).is_some_and(|user| users.all.contains(&user));
                if group.is_user_listed && !is_listed {
                    group.clear_since = group.clear_since.map(|since| since.max(answer.asked));
                }
                group.is_user_listed = is_listed;
            }
        }
    }

    /// A page tells only who first touched it, so this is all that is known of a job that made its files
    /// before the daemon started.
    pub fn on_census(&mut self, node: &NodeState, processes: &ProcessState, memory: &MemoryState) {
        self.charged.clear();
        let Some(MemcgReading { census: Ok(census), .. }) = &memory.reading else { return };
        for dying in &census.dying {
            if let Some(tmpfs @ 1..) = dying.split.map(|split| split.tmpfs_bytes)
                && let Some(job) = dying.job_key(&node.policy.schedulers)
            {
                *self.charged.entry(job).or_default() += tmpfs;
            }
        }
        self.charged.retain(|job, bytes| {
            *bytes > node.policy.leftovers.report_above
                && node.cgroups_of(job).is_none()
                && !processes.descent.has_job(job)
        });
    }
}

/// `keep_for` counts from the latest of three: the controller's word that the job has ended, the end
/// of its last descendant, and the end of its user's last job here. A chain of jobs can hand a file
/// from its first job to its last. Gives `None` while a descendant or such a job is there.
pub fn kept_until(node: &NodeState, group: &UnownedGroup) -> Option<Time> {
    let ended = group.unlisted_since.unwrap_or(group.silence.since);
    Some(group.clear_since?.max(ended) + node.policy.leftovers.keep_for)
}
