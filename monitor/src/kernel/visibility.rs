//! Tells whether this process sees every other as it is.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use super::{OrGone, process};
use crate::domain::ids::Pid;

/// Each with the inode number that the kernel gives its first one.
const NAMESPACES: [(&str, u64, &str); 2] = [
    ("/proc/self/ns/pid", 0xEFFF_FFFC, "a PID namespace hides the real pids of processes"),
    ("/proc/self/ns/cgroup", 0xEFFF_FFFB, "a cgroup namespace hides the real paths of cgroups"),
];
const HIDDEN: &str = "/proc hides processes (hidepid, or a PID namespace)";

/// Why /proc may not show every process as it is, if that is so.
pub fn hidden_processes() -> Option<String> {
    // kthreadd is pid 2 in the first PID namespace, and hidepid hides it.
    let hidden = process::stat(Pid(2)).or_gone().and_then(|found| match found {
        Some(stat) if stat.is_kernel_thread() => hidden_by_namespace(),
        _ => Ok(Some(HIDDEN)),
    });
    match hidden {
        Ok(reason) => reason.map(str::to_owned),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Some(HIDDEN.to_owned()),
        Err(error) => Some(format!("cannot read /proc: {error}")),
    }
}

fn hidden_by_namespace() -> io::Result<Option<&'static str>> {
    // We never leave these, so one good answer lasts.
    static IS_IN_FIRST: AtomicBool = AtomicBool::new(false);
    if !IS_IN_FIRST.load(Ordering::Relaxed) {
        for (file, first, reason) in NAMESPACES {
            // A kernel that is built without one kind has no file for it.
            if fs::metadata(file).or_gone()?.is_some_and(|namespace| namespace.ino() != first) {
                return Ok(Some(reason));
            }
        }
        IS_IN_FIRST.store(true, Ordering::Relaxed);
    }
    Ok(None)
}
