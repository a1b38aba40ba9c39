//! Asks the kernel to reclaim, in a way that can be stopped at any moment.
//!
//! A write in progress blocks an rmdir of its cgroup, and that blocks all cgroup operations.

use std::io;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use super::protection::SavedMinimums;
use crate::domain::outcome::ReclaimStop;
use crate::execute::OpenCgroup;
use crate::kernel::dir::value_of;
use crate::kernel::{Errno, is_errno, now, task};

const SMALLEST_STEP: u64 = 1 << 20;
const LARGEST_STEP: u64 = 64 << 20;
/// Steps grow while they take less than this.
const STEP_TIME: Duration = Duration::from_millis(10);
const POLL: Duration = Duration::from_millis(2);

/// Gives a reason to stop, if there is one.
pub type StopCheck<'a> = dyn FnMut() -> io::Result<Option<ReclaimStop>> + 'a;

pub fn charged(top: &OpenCgroup) -> io::Result<u64> {
    let file = if top.root.is_unified() { "memory.current" } else { "memory.usage_in_bytes" };
    top.dir.read(file)?.parse().map_err(io::Error::other)
}

/// v2 has had `memory.reclaim` since Linux 5.19, RHEL 8.8 and RHEL 9.2.
pub fn is_supported(top: &OpenCgroup) -> bool {
    !top.root.is_unified() || top.dir.has("memory.reclaim")
}

/// The kernel's counts can lag by 2 s.
pub fn has_unwritten_pages(top: &OpenCgroup) -> io::Result<bool> {
    let stat = top.dir.read("memory.stat")?;
    let keys = ["file_dirty", "file_writeback", "total_dirty", "total_writeback"];
    Ok(keys.into_iter().any(|key| value_of(&stat, key) > Some(0)))
}

/// Returns why it stopped before the kernel had nothing more to give.
pub fn drain(
    top: &OpenCgroup,
    protection: Option<&SavedMinimums>,
    time_limit: Duration,
    should_stop: &mut StopCheck,
) -> io::Result<Option<ReclaimStop>> {
    let deadline = now() + time_limit;
    let mut should_stop =
        || Ok(should_stop()?.or((now() > deadline).then_some(ReclaimStop::TimeUp)));
    if top.root.is_unified() {
        in_steps(top, protection, &mut should_stop)
    } else {
        in_a_child(top, &mut should_stop)
    }
}

fn in_steps(
    top: &OpenCgroup,
    protection: Option<&SavedMinimums>,
    should_stop: &mut StopCheck,
) -> io::Result<Option<ReclaimStop>> {
    let mut step = SMALLEST_STEP;
    loop {
        if let Some(reason) = should_stop()? {
            return Ok(Some(reason));
        }
        let raised = protection.map(SavedMinimums::raise).transpose()?;
        let started = now();
        let result = top.dir.write("memory.reclaim", &step.to_string());
        let quick = now().since(started) < STEP_TIME;
        drop(raised);
        match result {
            Ok(()) => {
                step = if quick { step * 2 } else { step / 2 }.clamp(SMALLEST_STEP, LARGEST_STEP)
            }
            Err(error) if is_errno(&error, Errno::AGAIN) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}

/// v1's `memory.force_empty` has no steps, but gives up when its writer gets a signal.
fn in_a_child(top: &OpenCgroup, should_stop: &mut StopCheck) -> io::Result<Option<ReclaimStop>> {
    if let Some(reason) = should_stop()? {
        return Ok(Some(reason));
    }
    let file = top.dir.writer("memory.force_empty")?;
    let mut echo = Command::new("echo");
    // If we are killed, nothing would stop it when a job arrives.
    let mut child =
        task::die_with_us(&mut echo).arg("0").stdout(file).stderr(Stdio::null()).spawn()?;
    loop {
        sleep(POLL);
        if let Some(status) = child.try_wait()? {
            return status
                .success()
                .then_some(None)
                .ok_or_else(|| io::Error::other("memory.force_empty failed"));
        }
        if let stop @ (Ok(Some(_)) | Err(_)) = should_stop() {
            child.kill()?;
            child.wait()?;
            return stop;
        }
    }
}
