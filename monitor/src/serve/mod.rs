//! What the daemon shows to others. Nothing here reads a cgroup.

pub mod config;
pub mod control;
pub mod file;
pub mod http;
pub mod metrics;

use std::time::Duration;

/// The wait after a failed accept, which is mostly for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
