//! Who may ask the daemon for what.

use std::ffi::CString;

use anyhow::{Result, ensure};
use nix::unistd::{User, geteuid, getgrouplist};
use tokio::net::unix::UCred;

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
    /// `None` if it is in a PID namespace that we cannot see into.
    pub pid: Option<Pid>,
    /// Whether the caller is root, or the daemon's own user.
    pub is_privileged: bool,
    allocates: bool,
    pub reads_all: bool,
}

impl Caller {
    /// Makes a caller with no more rights than its uid gives it.
    pub(super) fn new(credentials: UCred) -> Self {
        let uid = Uid(credentials.uid());
        let is_privileged = uid == Uid::ROOT || uid.0 == geteuid().as_raw();
        let pid = credentials.pid().and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0);
        let (allocates, reads_all) = (is_privileged, is_privileged);
        Self { uid, pid: pid.map(Pid), is_privileged, allocates, reads_all }
    }

    /// Adds the rights that the caller's groups give. This blocks, since looking up an account can wait on the network.
    pub(super) fn with_groups(self, gid: u32, groups: Groups) -> Self {
        let others = || {
            let user = User::from_uid(self.uid.0.into()).ok()??;
            getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()
        };
        let is_in =
            |group: u32| group == gid || others().is_some_and(|all| all.contains(&group.into()));
        let [allocates, reads_all] =
            [groups.allocators, groups.readers].map(|group| group.is_some_and(is_in));
        Self { allocates, reads_all, ..self }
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
            Request::Descent | Request::Leftovers => {
                (self.reads_all, "root and `reader_group` may ask the daemon that")
            }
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
            pid: None,
            is_privileged: false,
            allocates,
            reads_all,
        };
        let (allocator, reader) = (member(true, false), member(false, true));
        for request in [Request::Descent, Request::Leftovers] {
            assert!(allocator.check(&request).is_err() && reader.check(&request).is_ok());
        }
        assert!(member(true, true).check(&Request::Reload).is_err());
    }
}
