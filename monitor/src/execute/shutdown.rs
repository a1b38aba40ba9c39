//! Lets the process end only once each action that has recorded its intent has recorded its result.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::Attempt;
use crate::domain::outcome::Busy;

/// Each action checks between its steps, so only one that is blocked in the kernel takes this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Shutdown {
    requested: AtomicBool,
    actions: Mutex<usize>,
    finished: Condvar,
}

/// Held from before an intent is written until after its result is.
pub struct InFlight<'a>(&'a Shutdown);

impl Shutdown {
    pub fn check(&self) -> Attempt {
        match self.requested.load(Ordering::Relaxed) {
            true => Err(Busy::Stopping.into()),
            false => Ok(()),
        }
    }

    pub fn begin_action(&self) -> Attempt<InFlight<'_>> {
        let mut actions = self.actions();
        self.check()?;
        *actions += 1;
        Ok(InFlight(self))
    }

    /// Tells the actions under way to end, and waits for them. No other starts after this.
    pub fn request(&self) {
        self.requested.store(true, Ordering::Relaxed);
        drop(self.finished.wait_timeout_while(self.actions(), TIMEOUT, |actions| *actions > 0));
    }

    fn actions(&self) -> MutexGuard<'_, usize> {
        self.actions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        *self.0.actions() -= 1;
        self.0.finished.notify_all();
    }
}
