//! Finds the processes that the site has exempted under `[kill]`, so that they drain no node.

use std::path::{Path, PathBuf};

use super::process_table::is_listed;
use crate::domain::evidence::ExemptShare;
use crate::domain::ids::Pid;
use crate::domain::outcome::Exemption;
use crate::domain::processes::ProcessTable;
use crate::domain::text::Printable;
use crate::kernel::accounts::{Membership, UserName, UserSet};
use crate::kernel::process;

pub struct SiteExemptions {
    /// `None` if no user is exempt, which saves reading each process's uid.
    users: Option<UserSet>,
    /// Whole paths, or bare file names.
    executables: Vec<PathBuf>,
}

impl SiteExemptions {
    pub fn new(users: &[UserName], executables: &[PathBuf]) -> Self {
        let users = if users.is_empty() { None } else { Some(UserSet::new(users)) };
        Self { users, executables: executables.to_vec() }
    }

    /// A user who may be an exempt one that cannot be looked up counts as exempt.
    fn cover(&self, pid: Pid) -> bool {
        let mut membership = Membership::NotMember;
        if let Some(users) = &self.users
            && let Ok(uid) = process::real_uid(pid)
        {
            membership = users.membership(uid);
        }
        let program =
            if self.executables.is_empty() { None } else { process::executable(pid).ok() };
        site_exemption(membership, &program.unwrap_or_default(), &self.executables).is_some()
    }

    /// Says how many of a job's processes are exempt. A process that has just exited is left out.
    pub(super) fn among(&self, processes: impl Iterator<Item = Pid>) -> ExemptShare {
        let (exempt, others): (Vec<_>, Vec<_>) = processes.partition(|&pid| self.cover(pid));
        let is_alive =
            |&pid: &Pid| process::stat(pid).is_ok_and(|stat| !process::has_ended(stat.id));
        if exempt.is_empty() {
            ExemptShare::None
        } else if others.iter().any(is_alive) {
            ExemptShare::Some
        } else {
            ExemptShare::All
        }
    }

    /// Sets `is_exempt` for each process that may be an orphan or that holds a device.
    pub fn mark(&self, table: &mut ProcessTable) {
        for entry in &mut table.entries {
            if entry.is_loose() && entry.lineage.is_some() || !entry.devices.is_empty() {
                entry.is_exempt = self.cover(entry.thread);
            }
        }
    }
}

/// Why `[kill]` exempts a process that runs this program, if it does. `membership` says whether its
/// user is one of the exempt ones.
pub fn site_exemption(
    membership: Membership,
    program: &Path,
    executables: &[PathBuf],
) -> Option<Exemption> {
    match membership {
        Membership::Member => Some(Exemption::User),
        Membership::Possible => Some(Exemption::UnresolvedUser),
        Membership::NotMember => is_listed(program, executables).then(|| {
            Exemption::Executable(Printable(program.as_os_str().as_encoded_bytes()).to_string())
        }),
    }
}
