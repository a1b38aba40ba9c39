//! What the schedulers' checks of their settings share.

mod hierarchy;
pub mod scripts;
mod systemd;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

pub use self::hierarchy::read;
use super::Registry;
use crate::domain::checks::{CheckInput, CheckResults, Status};
use crate::domain::ids::Uid;
use crate::domain::roots::Roots;
use crate::domain::scheduler::Scheduler;

#[derive(Clone, Copy, Default)]
pub struct CheckOptions {
    /// Even where the config does not ask for that.
    pub always_ask_controller: bool,
    /// For a daemon, whose questions to a controller must not all come at once.
    pub repeats_every: Option<Duration>,
    /// `--cgroup-root` may hide some mounts.
    pub confined: bool,
    /// Whether to look at how the schedulers are set to run us.
    pub wants_hooks: bool,
}

/// What one scheduler's checks have to hand.
pub struct Checker<'a> {
    pub scheduler: Scheduler,
    pub options: CheckOptions,
    pub trusted: &'a BTreeSet<Uid>,
    pub roots: &'a Roots,
    pub input: &'a CheckInput,
    pub result: &'a mut CheckResults,
}

/// The error is that of a config file that was named and cannot be read. The other checks still run.
pub fn check_all(
    registry: &Registry,
    roots: &Roots,
    input: &CheckInput,
    options: CheckOptions,
) -> (CheckResults, Result<()>) {
    let (mut results, mut read) = (CheckResults::default(), Ok(()));
    hierarchy::check_release_agents(roots, input, &mut results);
    for scheduler in registry.iter() {
        let (trusted, result) = (&registry.trusted, &mut results);
        let mut checker = Checker { scheduler, options, trusted, roots, input, result };
        read = read.and(registry.driver(scheduler).check_settings(&mut checker));
    }
    (results, read)
}

impl Checker<'_> {
    /// Notes that its config is not to be had. Nothing is said of a scheduler that has neither an
    /// installation nor a cgroup here.
    pub fn note_no_config(&mut self, name: &'static str, is_installed: bool, detail: String) {
        let runs_here = self.input.bases.iter().any(|(_, owner)| *owner == self.scheduler)
            || self.input.jobs.iter().any(|job| job.key.scheduler == self.scheduler);
        if runs_here {
            self.result.note(name, Status::Unchecked, detail);
        } else if is_installed {
            self.result.note(name, Status::Skipped, detail);
        }
    }
}
