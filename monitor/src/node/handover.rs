//! Takes over the last daemon's probes, and keeps what the next one needs to do the same.
//!
//! The pins keep the kernel's records. Only the daemon knows whose job each lineage is, so it writes that
//! in a checkpoint after each reading of the processes. A journal has the events since then.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use super::Node;
use super::descent::launch_event;
use crate::domain::checkpoint::{Checkpoint, Takeover};
use crate::kernel::boot_file;
use crate::kernel::ebpf::files::FileMap;
use crate::kernel::ebpf::journal::Journal;
use crate::kernel::ebpf::pins::{PinnedSet, Pins};
use crate::kernel::ebpf::{Batch, Feed, Programs, brief};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SavedFile {
    pinned: PinnedSet,
    checkpoint: Checkpoint,
}

/// The programs have been loaded with pins. Dropping this before it has finished removes the pins.
pub struct Succession {
    pins: Option<Pins>,
    /// `None` if the probes are new.
    earlier: Option<SavedFile>,
}

/// Writes the checkpoints.
pub struct Handover {
    pinned: PinnedSet,
    file: PathBuf,
    journal: Arc<Journal>,
}

/// What a daemon with pinned probes starts from.
pub struct Resumed {
    pub handover: Handover,
    /// `None` if the probes are new.
    pub takeover: Option<Takeover>,
    /// How many of the events for `takeover` were lost.
    pub lost: u64,
    /// The events so far that are no part of `takeover`.
    pub batch: Batch,
}

impl Succession {
    /// Loads the node's programs. After a failure they are loaded when first needed, with no pins.
    pub fn begin(node: &Node, directory: &Path) -> Result<Self> {
        let (pins, sizes) = (Pins::lock(directory)?, node.config.map_sizes());
        let mut succession = Self { pins: Some(pins.clone()), earlier: None };
        ensure!(node.config.ebpf.enabled, "eBPF is switched off");
        let take_over = || -> Result<_> {
            let saved = boot_file::load::<SavedFile>(&checkpoint_file(node), FORMAT)?;
            saved.map(|it| Ok((Programs::take_over(sizes, &pins, &it.pinned)?, it))).transpose()
        };
        let taken = take_over().inspect_err(|error| {
            info!(
                "not taking over the last daemon's probes, so the files of its jobs stay: {}",
                brief(error)
            );
        });
        let programs = match taken {
            Ok(Some((programs, saved))) => {
                succession.earlier = Some(saved);
                programs
            }
            _ => Programs::load_and_pin(sizes, &pins)?,
        };
        ensure!(node.programs.set(Ok(programs.into())).is_ok(), "the programs are loaded already");
        Ok(succession)
    }

    /// Call this once the probes are attached.
    pub fn finish(
        mut self,
        node: &Node,
        files: Option<&FileMap>,
        feed: &mut Feed,
    ) -> Result<Resumed> {
        let (pinned, earlier) = (node.programs()?.pinned_set()?, self.earlier.take());
        let path = node.config.socket.with_added_extension("journal");
        let old_journal = earlier.as_ref().and_then(|_| boot_file::open(&path).ok()?);
        let is_journal_lost = old_journal.is_none();
        let journal = old_journal.map_or_else(|| boot_file::create(&path), Ok)?;
        let from = earlier.as_ref().map(|saved| saved.checkpoint.position);
        let job_lineages = files.map(FileMap::job_lineages).transpose()?;
        let (mut batch, journal) = feed.resume(journal, from.unwrap_or_default())?;

        let lost = if earlier.is_some() { batch.lost } else { 0 };
        let takeover = earlier.map(|SavedFile { pinned: before, checkpoint }| {
            let rest = Batch { position: batch.position, ..Batch::default() };
            let Batch { launches, descents, .. } = std::mem::replace(&mut batch, rest);
            let has_gap =
                lost > 0 || is_journal_lost || pinned.traces_files() != before.traces_files();
            match has_gap {
                true => warn!(
                    "took over the last daemon's probes after a gap, so the files of its jobs stay"
                ),
                false => info!("took over the last daemon's probes"),
            }
            let launches = launches.into_iter().filter_map(|it| launch_event(&node.registry, it));
            Takeover {
                checkpoint,
                events: launches.chain(descents).collect(),
                has_gap,
                job_lineages,
            }
        });
        self.pins = None;
        let handover = Handover { pinned, file: checkpoint_file(node), journal };
        Ok(Resumed { handover, takeover, lost, batch })
    }
}

impl Drop for Succession {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.pins.as_ref().map(Pins::clear) {
            warn!("the probes stay in the kernel when the daemon stops: {error:#}");
        }
    }
}

impl Handover {
    /// After a failure the next daemon starts afresh, since this one goes on to change the kernel's maps.
    pub fn save(&self, checkpoint: Checkpoint) -> Result<()> {
        let covered = checkpoint.position.journal_bytes;
        boot_file::save(&self.file, FORMAT, SavedFile { pinned: self.pinned.clone(), checkpoint })
            .inspect_err(|_| drop(fs::remove_file(&self.file)))
            .with_context(|| format!("cannot write {:?}", self.file))?;
        self.journal.discard_until(covered).context("cannot shorten the journal of events")
    }
}

fn checkpoint_file(node: &Node) -> PathBuf {
    node.config.socket.with_added_extension("checkpoint")
}
