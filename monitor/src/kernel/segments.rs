//! The host's System V shared memory segments.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use cgsteward_ebpf::files::INITIAL_IPC_NAMESPACE;

use crate::domain::ids::Uid;

#[derive(Debug, PartialEq, Eq)]
pub struct Segment {
    pub shmid: i32,
    pub uid: Uid,
    /// Resident or swapped out.
    pub bytes: u64,
    pub is_attached: bool,
    /// The pid that last attached or detached it, and the seconds of its last attach and its last change.
    pub last_use: [u64; 3],
}

pub fn list() -> io::Result<Vec<Segment>> {
    check_namespace()?;
    Ok(parse(&fs::read_to_string("/proc/sysvipc/shm")?))
}

/// The procfs crate reads these uids as 16 bits.
fn parse(table: &str) -> Vec<Segment> {
    let segment = |line: &str| {
        let columns = Vec::from_iter(line.split_whitespace());
        let [_, shmid, _, _, _, pid, attaches, uid, .., attached, _, changed, resident, swapped] =
            columns[..]
        else {
            return None;
        };
        Some(Segment {
            shmid: shmid.parse().ok()?,
            uid: Uid(uid.parse().ok()?),
            bytes: resident.parse::<u64>().ok()? + swapped.parse::<u64>().ok()?,
            is_attached: attaches != "0",
            last_use: [pid.parse().ok()?, attached.parse().ok()?, changed.parse().ok()?],
        })
    };
    table.lines().filter_map(segment).collect()
}

/// A process that has just attached it keeps it until it detaches.
#[allow(unsafe_code, reason = "shmctl has no safe wrapper")]
pub fn remove(shmid: i32) -> io::Result<()> {
    check_namespace()?;
    // SAFETY: this command reads and writes no buffer.
    match unsafe { libc::shmctl(shmid, libc::IPC_RMID, std::ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn check_namespace() -> io::Result<()> {
    match fs::metadata("/proc/self/ns/ipc")?.ino() == u64::from(INITIAL_IPC_NAMESPACE) {
        true => Ok(()),
        false => Err(io::Error::other("an IPC namespace hides the host's segments")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_uid_and_swapped_pages_are_read() {
        let table =
            "key shmid perms size cpid lpid nattch uid gid cuid cgid atime dtime ctime rss swap
            -5 32768 600 65536 9 9 2 1234567 100 1000 100 0 0 1 4096 8192";
        let expected = Segment {
            shmid: 32768,
            uid: Uid(1_234_567),
            bytes: 12288,
            is_attached: true,
            last_use: [9, 0, 1],
        };
        assert_eq!(parse(table), [expected]);
    }
}
