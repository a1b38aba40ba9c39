//! Lets a command that acts record the result of each intent before a signal ends it.

use std::io;
use std::sync::Arc;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::domain::ids::Pid;
use crate::execute::Shutdown;
use crate::kernel::process;

/// Those of the signals that the caller does not ignore, as nohup does SIGHUP.
pub fn unless_ignored(signals: &[i32]) -> io::Result<Vec<i32>> {
    let ignored = process::ignored_signals(Pid(std::process::id()))?;
    Ok(signals.iter().copied().filter(|signal| ignored & 1 << (signal - 1) == 0).collect())
}

/// At a signal, ends the actions under way and then calls `then` with that signal.
pub fn stop_actions(shutdown: Arc<Shutdown>, then: fn(i32)) -> io::Result<()> {
    let mut signals = Signals::new(unless_ignored(&[SIGHUP, SIGINT, SIGTERM])?)?;
    std::thread::spawn(move || {
        for signal in signals.forever() {
            shutdown.request();
            then(signal);
        }
    });
    Ok(())
}
