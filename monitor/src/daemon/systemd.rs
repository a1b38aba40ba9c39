//! Tells systemd that we are ready, and that the loop still turns. Without systemd it does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

use crate::domain::ids::Time;

pub struct Notifier {
    ready: bool,
    /// The time between two signs of life, and when the next is due.
    watchdog: Option<(Duration, Time)>,
}

impl Notifier {
    pub fn new(now: Time) -> Self {
        Self { ready: false, watchdog: sd_notify::watchdog_enabled().map(|limit| (limit / 3, now)) }
    }

    /// Returns when it has to be called again.
    pub fn report(&mut self, ready: bool, now: Time) -> Option<Time> {
        if ready && !std::mem::replace(&mut self.ready, true) {
            notify(NotifyState::Ready);
        }
        let (interval, due) = self.watchdog.as_mut()?;
        if *due <= now {
            notify(NotifyState::Watchdog);
            *due = now + *interval;
        }
        Some(*due)
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot notify systemd: {error}");
    }
}
