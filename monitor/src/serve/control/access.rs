//! Who may ask the daemon for what.

use anyhow::{Result, ensure};
use nix::unistd::geteuid;

use super::Request;
use crate::domain::ids::{Pid, Uid};

/// The gids that the config names.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Groups {
    pub allocators: Option<u32>,
    pub readers: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: Uid,
    gid: u32,
    /// `None` if it is in a PID namespace that we cannot see into.
    pub pid: Option<Pid>,
    /// Whether the caller is root, or the daemon's own user.
    pub is_privileged: bool,
    allocates: bool,
    pub reads_all: bool,
}

impl Caller {
    /// Makes a caller with no more rights than its uid gives it.
    pub(super) fn new(uid: Uid, gid: u32, pid: Option<i32>) -> Self {
        let is_privileged = uid == Uid::ROOT || uid.0 == geteuid().as_raw();
        let pid = pid.and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0);
        let (allocates, reads_all) = (is_privileged, is_privileged);
        Self { uid, gid, pid: pid.map(Pid), is_privileged, allocates, reads_all }
    }

    /// Gives the caller the rights of its process's group, and of these groups of its account.
    pub(super) fn grant(&mut self, groups: Groups, own: &[u32]) {
        let is_in = |group: u32| group == self.gid || own.contains(&group);
        [self.allocates, self.reads_all] =
            [groups.allocators, groups.readers].map(|group| group.is_some_and(is_in));
    }

    /// Whether the groups of its account could give it a right that it lacks.
    pub(super) fn may_gain_from(&self, groups: Groups) -> bool {
        groups.allocators.is_some() && !self.allocates
            || groups.readers.is_some() && !self.reads_all
    }

    pub(super) fn is_in_a_group(&self) -> bool {
        self.allocates || self.reads_all
    }

    pub(super) fn check(&self, request: &Request) -> Result<()> {
        let (may, who) = match request {
            Request::History { .. } | Request::EarlierJobs { .. } => return Ok(()),
            // A caller who only allocates is answered with their own allocations.
            Request::Status => (
                self.is_in_a_group(),
                "root, `reader_group`, and the group that `group` under [allocator] names, may ask the daemon that",
            ),
            Request::Descent | Request::Leftovers | Request::Memory => {
                (self.reads_all, "root and `reader_group` may ask the daemon that")
            }
            Request::Unkillable { .. } => (self.is_privileged, "root may ask the daemon that"),
            Request::Reload => (self.is_privileged, "root may reload the daemon"),
            Request::Alloc { .. } | Request::Attach { .. } | Request::Release { .. } => (
                self.allocates,
                "root, and the group that `group` under [allocator] names, may use the allocator",
            ),
            Request::Epilog { .. } => (self.is_privileged, "root can be a scheduler's epilog"),
        };
        ensure!(may, "permission denied: only {who}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_reader_may_list_processes_or_files_and_neither_group_may_reload() {
        let member = |allocates, reads_all| Caller {
            uid: Uid(1000),
            gid: 1000,
            pid: None,
            is_privileged: false,
            allocates,
            reads_all,
        };
        let (allocator, reader) = (member(true, false), member(false, true));
        for request in [Request::Descent, Request::Leftovers, Request::Memory] {
            assert!(allocator.check(&request).is_err() && reader.check(&request).is_ok());
        }
        assert!(member(true, true).check(&Request::Reload).is_err());
        let record = Request::Unkillable { record: Some(1), run_id: None };
        assert!(member(true, true).check(&record).is_err());
    }
}
