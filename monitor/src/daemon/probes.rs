//! Attaches the probes, or takes over the last daemon's, and says what cannot be done without the missing ones.

use std::collections::BTreeMap;
use std::thread;

use anyhow::Result;
use tokio::sync::mpsc;
use tracing::warn;

use crate::domain::action::Repair;
use crate::domain::descent::RestoredDescent;
use crate::kernel;
use crate::kernel::ebpf::descent::DESCENT_PROBES;
use crate::kernel::ebpf::exits::SIGNAL_PROBE;
use crate::kernel::ebpf::files::FILES_PROBE;
use crate::kernel::ebpf::probes::PROBES;
use crate::kernel::ebpf::{Batch, Feed, brief};
use crate::node::Node;
use crate::node::descent::Descent;
use crate::node::handover::{Resumed, Succession};
use crate::serve::metrics::Metrics;

/// What the daemon can see with the probes that are attached.
#[derive(Default)]
pub struct Sight {
    /// The events tell of every change to the cgroup tree.
    pub has_events: bool,
    pub sees_oom_kills: bool,
    pub restored: RestoredDescent,
    /// It comes before those that are sent.
    pub first_batch: Batch,
}

/// Each probe has a series, whether or not it attaches later.
pub fn publish_as_detached(node: &Node, metrics: &Metrics) {
    let files = (node.config.leftovers.max_files > 0).then_some(FILES_PROBE);
    let names = PROBES
        .iter()
        .map(|probe| probe.name)
        .chain(DESCENT_PROBES)
        .chain([SIGNAL_PROBE])
        .chain(files);
    names.for_each(|name| metrics.set_probe(name, false));
}

/// A daemon that does not have the socket leaves the pins, like the jobs, to the one that has it.
pub fn attach(
    node: &Node,
    metrics: &Metrics,
    sender: mpsc::Sender<Result<Batch>>,
    has_socket: bool,
) -> Result<Sight> {
    let directory = node.config.ebpf.pin_directory.as_ref().filter(|_| has_socket);
    let succession = directory.and_then(|directory| or_warn(Succession::begin(node, directory)));
    let mut attached = node.programs()?.attach()?;
    for (probe, reason) in attached.missing() {
        let remedy = if probe.follows_the_tree() { ", and scanning more often" } else { "" };
        warn!("running without the probe {}{remedy}: {reason}", probe.name);
    }
    attached.probes.iter().for_each(|(probe, hook)| metrics.set_probe(probe.name, hook.is_ok()));
    let mut sight = Sight {
        has_events: attached.sees_every_change(),
        sees_oom_kills: attached.missing().all(|(probe, _)| probe.name != "oom_kill"),
        ..Sight::default()
    };
    match Descent::start(node, &attached, has_socket) {
        Ok(mut descent) => {
            match &descent.files {
                _ if node.config.leftovers.max_files == 0 => {}
                Ok(_) => metrics.set_probe(FILES_PROBE, true),
                Err(reason) => {
                    warn!("running without the probes on files, and so purging none: {reason}")
                }
            }
            match node.programs()?.watch_signals() {
                Ok(()) => metrics.set_probe(SIGNAL_PROBE, true),
                Err(error) => warn!("running without the probe {SIGNAL_PROBE}: {}", brief(&error)),
            }
            (sight.restored, sight.first_batch) =
                restore(node, metrics, &mut descent, succession, &mut attached.feed);
            node.descent.get_or_init(|| descent);
            DESCENT_PROBES.iter().for_each(|name| metrics.set_probe(name, true));
        }
        Err(error) => {
            warn!("running without descent, and so finding no orphans: {}", brief(&error))
        }
    }
    thread::spawn(move || while sender.blocking_send(attached.feed.wait()).is_ok() {});
    Ok(sight)
}

fn restore(
    node: &Node,
    metrics: &Metrics,
    descent: &mut Descent,
    succession: Option<Succession>,
    feed: &mut Feed,
) -> (RestoredDescent, Batch) {
    let Some(succession) = succession else { return (descent.restore(None), Batch::default()) };
    match or_warn(succession.finish(node, descent.files.as_ref().ok(), feed)) {
        Some(Resumed { handover, takeover, lost, batch }) => {
            metrics.events_lost.inc_by(lost);
            descent.handover = Some(handover);
            (descent.restore(takeover), batch)
        }
        // It may have taken some events with it.
        None => (descent.restore(None), Batch { lost: 1, ..Batch::default() }),
    }
}

fn or_warn<T>(result: Result<T>) -> Option<T> {
    let failure = "the probes are not pinned, so a restart will forget whose each file is";
    result.inspect_err(|error| warn!("{failure}: {}", brief(error))).ok()
}

/// Why each of the repairs that cannot work here cannot. Call it once the probes are attached.
pub fn lacks(node: &Node) -> BTreeMap<Repair, String> {
    let mut lacks = BTreeMap::new();
    let mut note = |repairs: &[Repair], lack: &str| {
        lacks.extend(repairs.iter().map(|&repair| (repair, lack.to_owned())))
    };
    match node.descent.get().map(|descent| &descent.files) {
        None => note(
            &[Repair::KillOrphans, Repair::KillContainers, Repair::Purge],
            "the daemon runs without the probes that follow descent",
        ),
        Some(Err(reason)) => note(&[Repair::Purge], &format!("no file is traced: {reason}")),
        Some(Ok(_)) => {}
    }
    if node.config.leftovers.scratch_paths.is_empty() {
        note(&[Repair::PurgeScratch], "`scratch_paths` under [leftovers] names no directory");
    }
    if !node.config.cgroup_roots.is_empty() {
        note(
            &[Repair::PurgeIpc, Repair::PurgeScratch],
            "`--cgroup-root` hides which users have a job",
        );
    }
    if !kernel::task::can_signal() {
        note(
            &[Repair::Kill, Repair::KillOrphans, Repair::KillOutside, Repair::KillContainers],
            "this kernel cannot signal a process by a handle",
        );
    }
    lacks
}
