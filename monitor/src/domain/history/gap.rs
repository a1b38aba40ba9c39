//! The stretches of time in which an OOM kill, or a whole job, would not have reached the history.

use serde::{Deserialize, Serialize};

/// The names are a stored format and a public interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    /// The job was already running when the daemon began to watch.
    FoundRunning,
    DaemonStopped,
    /// The daemon ended without recording a stop, as it does in a crash or a power cut.
    DaemonLost,
    /// The daemon ran without the `oom_kill` probe.
    NoProbe,
    EventsLost,
    /// Some of the run's entries were never written, or have left the file.
    NotRecorded,
}

impl GapReason {
    /// Whether an entry with this reason marks the start of its gap. The others mark the end.
    pub fn is_recorded_at_start(self) -> bool {
        matches!(self, Self::DaemonStopped | Self::DaemonLost | Self::NoProbe)
    }
}

/// The field names are a public interface.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gap {
    /// The earliest time at which the gap can have begun, if that is known.
    pub from: Option<String>,
    /// `None` if no daemon has watched since.
    pub until: Option<String>,
    pub reason: GapReason,
}
