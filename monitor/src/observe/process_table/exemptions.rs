//! Says why a process outside the jobs' cgroups must never be signalled.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::domain::ids::{Pid, Uid};
use crate::domain::processes::{Location, ProcessEntry, Rootless, Spared};
use crate::kernel::accounts::{GroupName, Membership, UserName, UserSet};
use crate::kernel::process::{self, Credentials, Stat};
use crate::kernel::{self, accounts, user_namespace};
use crate::scheduler::Registry;

/// The starts of their names. They keep devices open for as long as the node is up.
const VENDOR_SERVICES: [&str; 9] = [
    "nvidia-",
    "nv-hostengine",
    "nv-fabricmanage",
    "nvsm",
    "dcgm",
    "rdcd",
    "amd-metrics",
    "amdgpu-exporter",
    "xpumd",
];
const CONTAINER_RUNTIMES: [&str; 16] = [
    "aardvark-dns",
    "catatonit",
    "conmon",
    "containerd",
    "containerd-shim",
    "crun",
    "dockerd",
    "fuse-overlayfs",
    "pasta",
    "pasta.avx2",
    "podman",
    "podman pause",
    "rootlesskit",
    "rootlessport",
    "runc",
    "slirp4netns",
];

pub struct Exemptions {
    users: UserSet,
    /// Whole paths, or bare file names.
    executables: Vec<PathBuf>,
    groups: Vec<u32>,
    /// Whether an exempt group cannot be looked up. Any user may be one of its members.
    has_unresolved_group: bool,
    /// Whether a scheduler's account is unknown. Any user may then have a job that we do not see.
    may_overlook_jobs: bool,
    first_user: Uid,
    by_user: HashMap<Uid, Option<Spared>>,
}

impl Exemptions {
    pub fn new(
        users: &[UserName],
        executables: Vec<PathBuf>,
        groups: &[GroupName],
        may_overlook_jobs: bool,
    ) -> Self {
        Self {
            users: UserSet::new(users),
            executables,
            groups: groups.iter().filter_map(GroupName::gid).collect(),
            has_unresolved_group: groups.iter().any(|group| !group.is_found()),
            may_overlook_jobs,
            first_user: accounts::first_user(),
            by_user: HashMap::new(),
        }
    }

    pub fn is_system(&self, uid: Uid) -> bool {
        uid == Uid::ROOT || uid < self.first_user || uid == accounts::NOBODY
    }

    /// While an exempt user is unknown, the first call for each uid makes a lookup.
    pub fn covers_files_of(&self, uid: Uid) -> bool {
        self.is_system(uid)
            || self.may_overlook_jobs
            || self.users.membership(uid) != Membership::NotMember
    }

    /// A name is enough here, since one that is forged can only spare the process that has it.
    pub(super) fn of(
        &mut self,
        registry: &Registry,
        (stat, thread): (&Stat, Pid),
        credentials: &Credentials,
        location: &Location,
    ) -> Option<Spared> {
        let (uid, name) = (credentials.uid, stat.comm.as_str());
        let is_trusted = registry.trusted.contains(&uid);
        let is_schedulers = registry.is_daemon(name.as_bytes())
            || registry.iter().any(|one| one.is_supervisor(name.as_bytes()));
        let is_system = is_trusted || self.is_system(uid);
        if is_trusted && is_schedulers {
            Some(Spared::SchedulerDaemon)
        } else if is_system && VENDOR_SERVICES.iter().any(|start| name.starts_with(start)) {
            Some(Spared::VendorService)
        } else if location.spared.as_ref().is_some_and(Spared::covers_orphans) {
            location.spared.clone()
        } else if is_system {
            Some(Spared::SystemAccount)
        } else if is_container_runtime(name) {
            Some(Spared::ContainerRuntime)
        } else if credentials.groups.iter().any(|group| self.groups.contains(group)) {
            Some(Spared::ExemptGroup)
        } else {
            (self.of_user(uid).or_else(|| self.of_executable(thread)))
                .or_else(|| location.spared.clone())
                .or_else(|| self.of_login(stat.id.pid, uid))
        }
    }

    /// A container is rootless if a user has made its user namespace. Parts of a runtime, such as its
    /// network's, run outside that namespace under the user's own uid.
    pub(super) fn rootless(&mut self, entry: &ProcessEntry) -> Option<Rootless> {
        let is_runtime = is_container_runtime(&entry.process.comm);
        match &entry.spared {
            Some(Spared::Container(_) | Spared::ContainerRuntime) => {}
            Some(Spared::ExemptExecutable) if entry.lineage.is_some() => {}
            Some(spared) if spared.covers_orphans() => return None,
            _ if entry.lineage.is_none() => return None,
            _ => {}
        }
        let user = match user_namespace::owner(entry.thread).ok()? {
            Some(owner) => owner,
            None if entry.spared == Some(Spared::ContainerRuntime) => entry.process.uid,
            None => return None,
        };
        if self.is_system(user) {
            return None;
        }
        let is_exempt = self.of_user(user).is_some() || self.of_executable(entry.thread).is_some();
        Some(Rootless { user, is_runtime, is_exempt })
    }

    fn of_user(&mut self, uid: Uid) -> Option<Spared> {
        if let Some(known) = self.by_user.get(&uid) {
            return known.clone();
        }
        let spared = match self.users.membership(uid) {
            Membership::Member => Some(Spared::ExemptUser),
            Membership::Possible => Some(Spared::Unresolved("an exempt user")),
            Membership::NotMember if self.may_overlook_jobs => {
                Some(Spared::Unresolved("a scheduler's account"))
            }
            Membership::NotMember => self.of_groups(uid),
        };
        self.by_user.insert(uid, spared.clone());
        spared
    }

    fn of_groups(&self, uid: Uid) -> Option<Spared> {
        if self.has_unresolved_group {
            return Some(Spared::Unresolved("an exempt group"));
        } else if self.groups.is_empty() {
            return None;
        }
        let Some(own) = accounts::groups_of(uid) else { return Some(Spared::Unreadable("groups")) };
        own.iter().any(|group| self.groups.contains(group)).then_some(Spared::ExemptGroup)
    }

    fn of_executable(&self, thread: Pid) -> Option<Spared> {
        (!self.executables.is_empty() && kernel::is_root()).then_some(())?;
        let Ok(program) = process::executable(thread) else {
            return Some(Spared::Unreadable("executable"));
        };
        is_listed(&program, &self.executables).then_some(Spared::ExemptExecutable)
    }

    fn of_login(&mut self, pid: Pid, uid: Uid) -> Option<Spared> {
        let login = process::login_uid(pid).filter(|&login| login != uid)?;
        let is_admin = self.is_system(login) || self.of_user(login).is_some();
        Some(if is_admin { Spared::AdminLogin } else { Spared::OtherLogin })
    }
}

pub fn is_container_runtime(name: &str) -> bool {
    CONTAINER_RUNTIMES.contains(&name)
}

/// Whether one of the names is the program's whole path, or its file name.
pub fn is_listed(program: &Path, names: &[PathBuf]) -> bool {
    names.iter().any(|name| program == name || program.file_name() == Some(name.as_os_str()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::config::Config;
    use crate::testing::stall::in_own_process;

    #[test]
    fn an_unresolved_name_spares_the_processes_that_it_may_cover() {
        // Root stands for a user whose uid has a name.
        let spared = |text: &str| {
            let mut config = Config::parse(text.as_bytes()).unwrap();
            config.look_up_accounts();
            [Uid::ROOT, Uid(4_000_000_123)].map(|uid| config.exemptions().of_user(uid))
        };
        let unresolved = |what| Some(Spared::Unresolved(what));
        assert_eq!(spared(""), [None, None]);
        assert_eq!(spared("kill.exempt_users = ['no one']"), [None, unresolved("an exempt user")]);
        for (text, what) in [
            ("outside.exempt_groups = ['no one']", "an exempt group"),
            ("scheduler_accounts = ['no one']", "a scheduler's account"),
        ] {
            assert_eq!(spared(text), [unresolved(what), unresolved(what)]);
        }
    }

    #[test]
    fn a_user_who_may_be_exempt_is_spared_while_the_directory_hangs() {
        in_own_process(|stall| {
            let spared = |text: &str| {
                let mut config = Config::parse(text.as_bytes()).unwrap();
                config.look_up_accounts();
                config.exemptions().of_user(Uid::ROOT)
            };
            let texts = ["outside.exempt_groups = [4000000123]", "kill.exempt_users = ['no one']"];
            assert_eq!(texts.map(spared), [None, None]);
            stall.begin();
            let expected = [Spared::Unreadable("groups"), Spared::Unresolved("an exempt user")];
            assert_eq!(texts.map(spared), expected.map(Some));
        });
    }
}
