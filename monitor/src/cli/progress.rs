//! Shows a long wait on one line of a terminal's stderr, and clears that line afterwards.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use nix::unistd::{getpgrp, tcgetpgrp};

use crate::domain::text::printable;

/// A wait that is shorter than this shows nothing.
const DELAY: Duration = Duration::from_millis(500);
const TICK: Duration = Duration::from_millis(200);

static IS_ENABLED: AtomicBool = AtomicBool::new(false);
/// The line of the wait that is under way.
static CURRENT: Mutex<Option<ProgressBar>> = Mutex::new(None);

/// Until this is called, no wait is shown.
pub fn enable() {
    IS_ENABLED.store(true, Ordering::Relaxed);
}

/// Shows what `work` is doing, and for how long it has done so.
pub fn during<T>(message: &str, work: impl FnOnce() -> T) -> T {
    show("{spinner} {elapsed} {wide_msg}", None, message, work)
}

/// Sleeps, and shows how much of the time has passed.
pub fn sleep(message: &str, duration: Duration) {
    let seconds = duration.saturating_add(Duration::from_millis(500)).as_secs().max(1);
    show("[{bar:20}] {pos}s of {len}s {wide_msg}", Some(seconds), message, || {
        thread::sleep(duration)
    });
}

/// Changes the message of the wait that is under way. Returns false if none is being shown.
pub fn update(message: &str) -> bool {
    current().inspect(|bar| bar.set_message(printable(message))).is_some()
}

/// The standard error stream, for messages that must not run into the line of a wait.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        let write = || io::stderr().write_all(text).map(|()| text.len());
        match current() {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

fn current() -> Option<ProgressBar> {
    CURRENT.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

fn set_current(bar: Option<ProgressBar>) {
    *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = bar;
}

fn show<T>(template: &str, seconds: Option<u64>, message: &str, work: impl FnOnce() -> T) -> T {
    if !IS_ENABLED.load(Ordering::Relaxed) || ProgressDrawTarget::stderr().is_hidden() {
        return work();
    }
    let style = ProgressStyle::with_template(template).expect("the templates above are valid");
    let bar = &ProgressBar::with_draw_target(seconds, ProgressDrawTarget::hidden())
        .with_style(style.tick_chars(r"|/-\ ").progress_chars("=> "))
        .with_message(printable(message));
    set_current(Some(bar.clone()));
    let result = thread::scope(|scope| {
        let (_working, finished) = mpsc::channel();
        // If no thread can be started, the work is still done.
        let _ = thread::Builder::new().spawn_scoped(scope, move || draw_until(&finished, bar));
        work()
    });
    set_current(None);
    bar.finish_and_clear();
    result
}

/// Draws until the other end of `finished` is dropped.
fn draw_until(finished: &Receiver<()>, bar: &ProgressBar) {
    let mut pause = DELAY;
    while finished.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
        // A command that is queued with `&` must not write over the shell's prompt.
        if tcgetpgrp(io::stderr()).is_ok_and(|foreground| foreground != getpgrp()) {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        } else if bar.is_hidden() {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.set_position(bar.elapsed().as_secs());
        pause = TICK;
    }
}
