//! The settings for what jobs leave in memory, and the node's tasks that concern it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Deserializer, de};

use super::Node;

use crate::domain::descent::JobInstance;
use crate::domain::ids::{CgroupId, Uid};
use crate::domain::job::JobKey;
use crate::domain::leftovers::{
    FileCreator, LeftoverObject, LeftoverSummary, ListedJob, Listing, ObjectId,
};
use crate::domain::memory::{Cause, Census};
use crate::domain::model::{Input, LeftoverPolicy, Task};

use crate::domain::roots::Roots;
use crate::domain::supervisors::Liveness;
use crate::domain::values::{duration, mebibytes};

use crate::kernel::ebpf::files::FileMap;
use crate::kernel::system::cpu_count;
use crate::observe::leftovers::{ExemptPaths, LeftoverReader};
use crate::observe::user_leftovers::ScratchPaths;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LeftoversConfig {
    #[serde(rename = "report_above", deserialize_with = "mebibytes")]
    report_above_mebibytes: u64,
    #[serde(deserialize_with = "duration")]
    keep_for: Duration,
    pub(super) exempt_paths: ExemptPaths,
    pub scratch_paths: ScratchPaths,
    #[serde(deserialize_with = "max_files")]
    pub max_files: u32,
}

impl Default for LeftoversConfig {
    fn default() -> Self {
        let keep_for = Duration::from_mins(10);
        Self {
            report_above_mebibytes: 64,
            keep_for,
            exempt_paths: ExemptPaths::default(),
            scratch_paths: ScratchPaths::default(),
            max_files: default_max_files(cpu_count()),
        }
    }
}

/// A purge takes about 1 KiB for each file, and the unit gives the daemon 1 GiB.
pub(super) fn default_max_files(cpus: u32) -> u32 {
    cpus.saturating_mul(2048).clamp(1 << 17, 1 << 18)
}

impl LeftoversConfig {
    pub fn policy(&self, covers_users: bool) -> LeftoverPolicy {
        LeftoverPolicy {
            report_above: self.report_above_mebibytes << 20,
            keep_for: self.keep_for,
            covers_users,
        }
    }
}

fn max_files<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let size = Some(u32::deserialize(input)?).filter(|&size| size <= 1 << 22);
    size.ok_or_else(|| de::Error::custom("this must be from 0 to 4194304"))
}

impl Node {
    pub fn file_map(&self) -> Option<&FileMap> {
        self.descent.get()?.files.as_ref().ok()
    }

    pub(super) fn leftover_reader(&self) -> Result<LeftoverReader<'_>> {
        let (paths, exemptions) = (&self.config.leftovers.exempt_paths, self.config.exemptions());
        LeftoverReader::new(self.file_map(), Box::new(|| self.programs()), paths, exemptions)
    }

    pub fn read_leftovers(
        &self,
        jobs: &[(JobInstance, FileCreator)],
    ) -> Result<Vec<(JobInstance, LeftoverSummary)>> {
        let summary = self
            .leftover_reader()?
            .summary(&Vec::from_iter(jobs.iter().map(|(_, creator)| creator)))?;
        Ok(jobs.iter().map(|(instance, _)| instance.clone()).zip(summary).collect())
    }

    /// For dying cgroups, the largest of the files and segments that pin each.
    pub fn pinning_files(
        &self,
        census: &Census,
    ) -> Result<BTreeMap<CgroupId, Vec<LeftoverObject>>> {
        if census.dying.iter().all(|dying| dying.cause != Cause::Tmpfs) {
            return Ok(BTreeMap::new());
        }
        let pinning = self.leftover_reader()?.pinning()?.into_iter();
        Ok(pinning.map(|(id, all)| (id, all.into_iter().map(|one| one.object).collect())).collect())
    }

    pub fn list_leftovers(&self, roots: &Roots, creators: &[ListedJob]) -> Result<Listing> {
        let reader = self.leftover_reader()?;
        // Without a census, these files are listed by user like any other.
        let charged = self.charged_to_ended_jobs(roots, &reader).unwrap_or_default();
        let mut listing = reader.list(creators, &charged)?;
        if let Some(Err(reason)) = self.descent.get().map(|descent| &descent.files) {
            listing.notes.push(format!("no file is traced to the job that made it: {reason}"));
        }
        if let Err(error) = self.add_what_users_own(roots, &mut listing) {
            listing.notes.push(format!("only tmpfs files and segments are listed: {error:#}"));
        }
        Ok(listing)
    }

    fn charged_to_ended_jobs(
        &self,
        roots: &Roots,
        reader: &LeftoverReader,
    ) -> Option<Vec<(ObjectId, JobKey)>> {
        let mut pinning = reader.pinning().ok().filter(|pinning| !pinning.is_empty())?;
        let Input::Memory(reading) =
            self.perform(Task::ReadMemory { census: true, bases: Vec::new() }, roots)
        else {
            return None;
        };
        let (supervisors, mut charged) = (self.supervisors(), Vec::new());
        let mut census = reading.ok()?.census.ok()?;
        self.replace_run_ids_from_history(&mut census);
        for dying in census.dying {
            let job =
                dying.job_key(&self.registry).filter(|job| supervisors.of(job) == Liveness::Absent);
            if let Some((job, files)) = job.zip(pinning.remove(&dying.id)) {
                let users = files.iter().filter(|file| file.object.uid != Uid::ROOT);
                charged.extend(users.map(|file| (file.id, job.clone())));
            }
        }
        Some(charged)
    }
}
