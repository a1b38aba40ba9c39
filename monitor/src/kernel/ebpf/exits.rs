//! The counters of the threads that have exited, and the probe that sees who sends a signal.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::exits::Exited;
use zerocopy::transmute;

use super::Programs;
use crate::domain::descent::Lineage;
use crate::domain::sample::{ExitedThreads, ThreadTimes};

/// Its name, as a program and in `probe_attached`.
pub const SIGNAL_PROBE: &str = "signal";
pub(super) const THREAD_TIMES: &[Field] = &[Field::TaskRuntime, Field::TaskRunDelay];
pub(super) const THREAD_IO: &[Field] = &[Field::TaskReadBytes, Field::TaskWriteBytes];

pub struct ExitedMap(Mutex<HashMap<MapData, u64, [u8; size_of::<Exited>()]>>);

impl Programs {
    /// Fails on a kernel that does not keep the counters. Nothing is counted without descent.
    pub fn count_exited_threads(&mut self) -> Result<ExitedMap> {
        self.layout.require(&[THREAD_TIMES, THREAD_IO])?;
        Ok(ExitedMap(Mutex::new(self.take_map("EXITED")?)))
    }

    pub fn watch_signals(&mut self) -> Result<()> {
        self.attach_tracepoint(SIGNAL_PROBE, "signal_generate")
    }
}

impl ExitedMap {
    /// The sums for the threads of these lineages that have exited since they were last taken.
    pub fn take(&self, lineages: &[Lineage]) -> ExitedThreads {
        let mut map = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut all = ExitedThreads::default();
        for Lineage(lineage) in lineages {
            let Ok(bytes) = map.get(lineage, 0) else { continue };
            // It may have been evicted since.
            map.remove(lineage).ok();
            let Exited { runtime_ns, wait_ns, read_bytes, written_bytes } = transmute!(bytes);
            let [run, wait] =
                [runtime_ns, wait_ns].map(|ns| Duration::from_nanos(ns.cast_unsigned()));
            all += ExitedThreads {
                times: ThreadTimes { run, wait },
                read_bytes: read_bytes.cast_unsigned(),
                written_bytes: written_bytes.cast_unsigned(),
            };
        }
        all
    }
}
