//! Which job's prolog each lineage descends from.
//!
//! This only names the holders of devices. It is kept apart from descent, so that no repair reaches what
//! a site's prolog starts or makes.

use std::collections::HashMap;

use crate::domain::descent::Lineage;
use crate::domain::ids::Time;
use crate::domain::job::{JobKey, JobName};
use crate::domain::processes::ProcessTable;
use crate::domain::scheduler::{Scheduler, Schedulers};

const MAX_LINEAGES: usize = 8192;

/// Each job comes with when its lineage was last known to have a process.
#[derive(Default)]
pub struct Prologs(HashMap<Lineage, (JobKey, Time)>);

impl Prologs {
    /// Each lineage with the scheduler and the name of its job, for a checkpoint.
    pub fn save(&self) -> Vec<(Lineage, String, JobName)> {
        let save = |(&lineage, (job, _)): (_, &(JobKey, _))| {
            (lineage, job.scheduler.name.to_owned(), job.name.clone())
        };
        self.0.iter().map(save).collect()
    }

    pub fn job_of(&self, lineage: Option<Lineage>) -> Option<&JobKey> {
        self.0.get(&lineage?).map(|(job, _)| job)
    }

    pub fn on_script(
        &mut self,
        lineage: Lineage,
        environment: &[Vec<u8>],
        schedulers: &Schedulers,
        now: Time,
    ) {
        let job = |scheduler: Scheduler| {
            Some(JobKey { scheduler, name: (scheduler.prolog?.job)(environment)? })
        };
        self.add(lineage, schedulers.iter().find_map(job), now);
    }

    /// `su` and `sudo` can move what they start into a session.
    pub fn on_move(&mut self, old: Option<Lineage>, lineage: Lineage, now: Time) {
        self.add(lineage, self.job_of(old).cloned(), now);
    }

    pub fn add(&mut self, lineage: Lineage, job: Option<JobKey>, now: Time) {
        if let Some(job) = job.filter(|_| self.0.len() < MAX_LINEAGES) {
            self.0.insert(lineage, (job, now));
        }
    }

    /// Forgets the lineages that neither this reading nor the one that began at `before` found.
    pub fn forget_unused(&mut self, table: &ProcessTable, before: Time) {
        self.0.retain(|lineage, (_, used)| {
            if table.kernel.as_ref().is_some_and(|kernel| kernel.in_use.contains(lineage)) {
                *used = table.began;
            }
            *used >= before
        });
    }
}
