//! Starts following descent, and hands what is known of it to `ps` and to the next daemon.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use tracing::warn;

use super::Node;
use super::handover::Handover;
use crate::domain::checkpoint::Takeover;
use crate::domain::descent::{DescentEvent, DescentRecord, JobLabel, Lineage, RestoredDescent};
use crate::domain::ids::ProcessId;
use crate::kernel::ebpf::brief;
use crate::kernel::ebpf::descent::DescentMap;
use crate::kernel::ebpf::exits::ExitedMap;
use crate::kernel::ebpf::feed::Launch;
use crate::kernel::ebpf::files::FileMap;
use crate::kernel::ebpf::probes::Attached;
use crate::kernel::process;
use crate::observe;
use crate::scheduler::Registry;

pub struct Descent {
    pub map: DescentMap,
    /// The map of traced files, or the reason why files are not traced.
    pub files: Result<FileMap>,
    /// `None` on a kernel that does not keep the counters.
    pub exited: Option<ExitedMap>,
    /// `None` where another daemon has the socket, and so the file beside it.
    file: Option<PathBuf>,
    traced_since: u64,
    /// `None` unless the probes are pinned.
    pub handover: Option<Handover>,
}

impl Descent {
    pub fn start(node: &Node, attached: &Attached, has_socket: bool) -> Result<Self> {
        let map =
            node.programs()?.follow_descent(attached, &node.registry, &node.registry.trusted)?;
        let files = node.programs()?.trace_files(attached, map.shares.clone());
        let exited = node.programs()?.count_exited_threads().ok();
        Ok(Self {
            map,
            exited,
            files: files.map_err(|error| brief(&error)),
            file: has_socket.then(|| node.config.socket.with_added_extension("descent")),
            traced_since: process::ticks_now(),
            handover: None,
        })
    }

    pub fn restore(&self, takeover: Option<Takeover>) -> RestoredDescent {
        let load = |file: &PathBuf| {
            let saved = observe::descent::load(file);
            saved.inspect_err(|error| warn!("ignoring the descent in {file:?}: {error:#}")).ok()
        };
        let saved = self.file.as_ref().and_then(load).unwrap_or_default();
        RestoredDescent { saved, traced_since: self.traced_since, takeover }
    }

    /// The checkpoint comes first, so that the next daemon knows each seed that is in the kernel.
    pub fn record(&self, DescentRecord { seeds, unmarked, saved, checkpoint }: DescentRecord) {
        if let Some((handover, checkpoint)) = self.handover.as_ref().zip(checkpoint)
            && let Err(error) = handover.save(checkpoint)
        {
            warn!("a restart may forget whose each file is: {error:#}");
        }
        unmarked.into_iter().for_each(|lineage| self.map.shares.unmark(lineage));
        for (entry, lineage) in &seeds {
            observe::descent::seed(&self.map, entry, *lineage);
        }
        if let Some((file, saved)) = self.file.as_ref().zip(saved)
            && let Err(error) = observe::descent::save(file, saved)
        {
            warn!("a restart will forget descent, since {file:?} cannot be written: {error:#}");
        }
    }

    /// The processes of each lineage that has a job.
    pub fn processes(
        &self,
        mut jobs: HashMap<Lineage, JobLabel>,
    ) -> Vec<(JobLabel, Vec<ProcessId>)> {
        self.map
            .by_lineage()
            .into_iter()
            .filter_map(|(lineage, all)| Some((jobs.remove(&lineage)?, all)))
            .collect()
    }
}

/// `None` if the supervisor's title names no job.
pub fn launch_event(registry: &Registry, launch: Launch) -> Option<DescentEvent> {
    let Launch { lineage, supervisor, program, arguments, time } = launch;
    let job = registry.job_of_supervisor(&program, &arguments)?;
    Some(DescentEvent::Launch { lineage, job, supervisor, time })
}
