//! The host's System V semaphore sets, message queues and segments, by their owners.

use std::{fs, io};

use super::segments;
use crate::domain::ids::{Pid, Uid};

/// Only this many of a set's semaphores are asked who last changed them.
const MAX_SEMAPHORES_ASKED: i32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum IpcKind {
    Semaphores,
    MessageQueue,
    Segment,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct IpcObject {
    pub kind: IpcKind,
    pub id: i32,
    pub uid: Uid,
    /// A queue's messages, or a segment's pages.
    pub bytes: u64,
    /// When it was last changed or used, in seconds since 1970.
    pub last_used: u64,
    pub is_attached: bool,
    /// Whether its mode lets another user use it.
    is_public: bool,
    /// The processes that last sent to a queue and received from it.
    last_users: Vec<Pid>,
    pub semaphores: i32,
}

pub fn list() -> io::Result<Vec<IpcObject>> {
    segments::check_namespace()?;
    let mut all = Vec::new();
    for (kind, file) in
        [(IpcKind::Semaphores, "sem"), (IpcKind::MessageQueue, "msg"), (IpcKind::Segment, "shm")]
    {
        all.extend(parse(kind, &fs::read_to_string(format!("/proc/sysvipc/{file}"))?));
    }
    Ok(all)
}

fn parse(kind: IpcKind, table: &str) -> Vec<IpcObject> {
    let mut lines = table.lines();
    let header = Vec::from_iter(lines.next().unwrap_or_default().split_whitespace());
    let object = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let word = |name: &str| words.get(header.iter().position(|it| *it == name)?);
        let number = |name: &str| word(name)?.parse::<u64>().ok();
        let times = ["otime", "stime", "rtime", "atime", "dtime", "ctime"];
        let pid = |name| word(name)?.parse().ok().filter(|&pid| pid != 0).map(Pid);
        Some(IpcObject {
            kind,
            id: words.get(1)?.parse().ok()?,
            uid: Uid(word("uid")?.parse().ok()?),
            bytes: ["cbytes", "rss", "swap"].into_iter().filter_map(number).sum(),
            last_used: times.into_iter().filter_map(number).max()?,
            is_attached: number("nattch").is_some_and(|count| count > 0),
            is_public: u32::from_str_radix(word("perms")?, 8).ok()? & 0o066 != 0,
            last_users: ["lspid", "lrpid"].into_iter().filter_map(pid).collect(),
            semaphores: word("nsems").and_then(|count| count.parse().ok()).unwrap_or_default(),
        })
    };
    lines.filter_map(object).collect()
}

#[allow(unsafe_code, reason = "semctl and msgctl have no safe wrapper")]
impl IpcObject {
    /// Nothing holds a queue or a semaphore open. So one that others may use counts as in use while
    /// its last user lives, or a process waits for it.
    pub fn is_in_use(&self) -> bool {
        let is_alive = |pid: Pid| super::process::effective_uid(pid).is_ok();
        let is_semaphore_in_use = |index: i32| {
            // SAFETY: these commands read and write no buffer.
            let ask = |command| unsafe { libc::semctl(self.id, index, command) };
            let last_user = u32::try_from(ask(libc::GETPID)).ok().filter(|&pid| pid != 0);
            last_user.map(Pid).is_some_and(is_alive)
                || ask(libc::GETNCNT) > 0
                || ask(libc::GETZCNT) > 0
        };
        self.is_attached
            || self.is_public
                && (self.last_users.iter().copied().any(is_alive)
                    || (0..self.semaphores.min(MAX_SEMAPHORES_ASKED)).any(is_semaphore_in_use))
    }

    /// An id has a sequence number in it, so no later object is removed in its place.
    pub fn remove(&self) -> io::Result<()> {
        let status = match self.kind {
            // SAFETY: this command reads and writes no buffer.
            IpcKind::Semaphores => unsafe { libc::semctl(self.id, 0, libc::IPC_RMID) },
            // SAFETY: as above.
            IpcKind::MessageQueue => unsafe {
                libc::msgctl(self.id, libc::IPC_RMID, std::ptr::null_mut())
            },
            IpcKind::Segment => return segments::remove(self.id),
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// One of the numbers in a file under `/proc/sys`.
pub fn limit(file: &str, index: usize) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/sys/{file}")).ok()?;
    text.split_whitespace().nth(index)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_read_by_the_names_of_its_columns() {
        let table = "key msqid perms cbytes qnum lspid lrpid uid gid cuid cgid stime rtime ctime
            -5 32768 660 12 1 9 0 1234567 100 0 0 70 0 60";
        let expected = IpcObject {
            kind: IpcKind::MessageQueue,
            id: 32768,
            uid: Uid(1_234_567),
            bytes: 12,
            last_used: 70,
            is_attached: false,
            is_public: true,
            last_users: vec![Pid(9)],
            semaphores: 0,
        };
        assert_eq!(parse(IpcKind::MessageQueue, table), [expected]);
    }
}
