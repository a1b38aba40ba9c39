//! Says why a process outside the jobs' cgroups must never be signalled.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use crate::domain::ids::{Pid, Uid};
use crate::domain::processes::{Location, Spared};
use crate::kernel::process::{self, Credentials, Stat};
use crate::kernel::{self, accounts};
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
const CONTAINER_RUNTIMES: [&str; 12] = [
    "catatonit",
    "conmon",
    "containerd",
    "containerd-shim",
    "crun",
    "dockerd",
    "fuse-overlayfs",
    "pasta",
    "podman",
    "rootlesskit",
    "runc",
    "slirp4netns",
];

pub struct Exemptions {
    users: BTreeSet<Uid>,
    /// Whole paths, or bare file names.
    executables: Vec<PathBuf>,
    groups: Vec<u32>,
    first_user: Uid,
    by_user: HashMap<Uid, Option<Spared>>,
}

impl Exemptions {
    pub fn new(users: BTreeSet<Uid>, executables: Vec<PathBuf>, groups: Vec<u32>) -> Self {
        let first_user = accounts::first_user();
        Self { users, executables, groups, first_user, by_user: HashMap::new() }
    }

    pub fn is_system(&self, uid: Uid) -> bool {
        uid == Uid::ROOT || uid < self.first_user || uid == accounts::NOBODY
    }

    pub fn covers_files_of(&self, uid: Uid) -> bool {
        self.is_system(uid) || self.users.contains(&uid)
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
        } else if CONTAINER_RUNTIMES.contains(&name) {
            Some(Spared::ContainerRuntime)
        } else if credentials.groups.iter().any(|group| self.groups.contains(group)) {
            Some(Spared::ExemptGroup)
        } else {
            (self.of_user(uid).or_else(|| self.of_executable(thread)))
                .or_else(|| location.spared.clone())
                .or_else(|| self.of_login(stat.id.pid, uid))
        }
    }

    fn of_user(&mut self, uid: Uid) -> Option<Spared> {
        let look_up = || match self.groups.is_empty() {
            _ if self.users.contains(&uid) => Some(Spared::ExemptUser),
            true => None,
            false => accounts::groups_of(uid).map_or(Some(Spared::Unreadable("groups")), |own| {
                own.iter().any(|group| self.groups.contains(group)).then_some(Spared::ExemptGroup)
            }),
        };
        self.by_user.entry(uid).or_insert_with(look_up).clone()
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

/// Whether one of the names is the program's whole path, or its file name.
pub fn is_listed(program: &Path, names: &[PathBuf]) -> bool {
    names.iter().any(|name| program == name || program.file_name() == Some(name.as_os_str()))
}
