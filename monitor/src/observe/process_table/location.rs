//! Makes out a job, a container or a service from the cgroups of a process.

use crate::domain::evidence::Tree;
use crate::domain::layout::{JobDir, MAX_DEPTH, Role};
use crate::domain::path::CgroupPath;
use crate::domain::processes::{JobLocation, Location, Spared};
use crate::domain::roots::{CgroupRef, Roots};
use crate::domain::text::Printable;
use crate::kernel::dir::Dir;
use crate::kernel::process::{self, Membership};
use crate::observe::inspect::is_schedulers;
use crate::scheduler::Registry;

/// Without pam_systemd, as on most nodes with pam_slurm_adopt, a user's login stays in one of these.
const LOGIN_SERVICES: [&[u8]; 5] = [b"ssh", b"sshd", b"cron", b"crond", b"atd"];
const CONTAINER_ID_DIGITS: usize = 64;

/// `text` is a `/proc/PID/cgroup`.
pub fn locate(text: &[u8], roots: &Roots, registry: &Registry) -> Location {
    let lines = process::parse_cgroups(text);
    let jobs = lines.iter().filter_map(|Membership { cgroup, .. }| {
        job(registry.job_of(&cgroup.path)?, cgroup, roots, registry)
    });
    let of_systemd = (lines.iter().find(|line| line.controllers == "name=systemd"))
        .or_else(|| lines.iter().find(|line| line.controllers.is_empty()));
    let container = lines.iter().find_map(|line| container(&line.cgroup.path));
    Location {
        cgroups: Printable(text).to_string(),
        in_scope: lines.iter().any(|line| roots.of(&line.cgroup).is_some_and(|root| !root.is_copy)),
        job: jobs.max_by_key(|job| (job.user.is_some(), job.tree.is_some())),
        spared: container.or_else(|| service(&of_systemd?.cgroup.path, registry)),
    }
}

/// `None` only where a user is known to have built the layout.
fn job(dir: JobDir, own: &CgroupRef, roots: &Roots, registry: &Registry) -> Option<JobLocation> {
    let owners = registry.cgroup_owners(dir.key.scheduler);
    let mut job = JobLocation { key: dir.key, tree: None, user: None };
    let Some(root) = roots.holding(own.hierarchy, &dir.top) else { return Some(job) };
    if let Ok((parent, top)) = Dir::open(root, &dir.top).and_then(|top| Ok((top.parent()?, top))) {
        is_schedulers(root, &parent, owners).then_some(())?;
        job.tree = Some(Tree::new(root.cgroup(dir.top), top.id, None));
        let owner = Dir::open(root, &own.path).map(|own| own.owner);
        job.user = owner.ok().filter(|owner| !owners.contains(owner));
    }
    Some(job)
}

/// Docker, Podman, containerd and CRI-O all put the container's whole id in its cgroup's name.
fn container(path: &CgroupPath) -> Option<Spared> {
    let id = |name: &[u8]| {
        let mut words = name.split(|byte| !byte.is_ascii_hexdigit());
        let id = (words.find(|word| word.len() == CONTAINER_ID_DIGITS))
            .or_else(|| name.strip_prefix(b"lxc.payload."))
            .or_else(|| name.strip_prefix(b"machine-")?.strip_suffix(b".scope"))?;
        Some(Spared::Container(Printable(id).to_string()))
    };
    path.components().take(MAX_DEPTH).find_map(id)
}

fn service(path: &CgroupPath, registry: &Registry) -> Option<Spared> {
    let mut names = path.components().enumerate().skip_while(|(_, name)| name.ends_with(b".slice"));
    let (depth, unit) = names.next()?;
    if let Some(Role::Base(_)) = registry.classify(&path.truncate(depth + 1)) {
        return Some(Spared::InSchedulersUnit);
    }
    // logind names a session so when no login began it, as when a service runs `su -`.
    if unit.starts_with(b"session-c") {
        return Some(Spared::Service(Printable(unit).to_string()));
    }
    let name = unit.strip_suffix(b".service")?.split(|&byte| byte == b'@').next()?;
    let is_schedulers = registry.is_daemon(name)
        || registry
            .iter()
            .any(|one| registry.driver(one).account().map(str::as_bytes) == Some(name));
    match name {
        _ if is_schedulers => Some(Spared::InSchedulersUnit),
        _ if LOGIN_SERVICES.contains(&name) => None,
        // Only the user's manager is the system's. What runs below it is the user's.
        b"user" if names.next().is_some_and(|(_, below)| below != b"init.scope") => None,
        _ => Some(Spared::Service(Printable(unit).to_string())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::registry;

    #[test]
    fn services_and_containers_are_told_from_a_users_own_work() {
        let (registry, id) = (registry(), "0123456789abcdef".repeat(4));
        let user = "/user.slice/user-1000.slice";
        for (path, expected) in [
            (format!("{user}/session-3.scope"), ""),
            (format!("{user}/session-c3.scope"), "service session-c3.scope"),
            (format!("{user}/user@1000.service/app.slice/run-r1.service"), ""),
            (format!("{user}/user@1000.service/init.scope"), "service user@1000.service"),
            (
                format!("{user}/user@1000.service/user.slice/libpod-{id}.scope"),
                "container 0123456789ab",
            ),
            (format!("/docker/{id}"), "container 0123456789ab"),
            ("/lxc.payload.web/init.scope".into(), "container web"),
            ("/system.slice/run-r1.scope".into(), ""),
            ("/system.slice/sshd.service".into(), ""),
            ("/system.slice/system-sshd.slice/sshd@3-a.service".into(), ""),
            ("/system.slice/jupyter.service/below".into(), "service jupyter.service"),
            ("/system.slice/slurmd.service".into(), "in the scheduler's unit"),
            ("/system.slice/condor.service/leaf".into(), "in the scheduler's unit"),
            ("/system.slice/n1_slurmstepd.scope/system".into(), "in the scheduler's unit"),
            ("/".into(), ""),
        ] {
            for text in
                [format!("0::{path}\n"), format!("2:memory:/\n1:name=systemd:{path}\n0::/\n")]
            {
                let spared = locate(text.as_bytes(), &Roots::default(), &registry).spared;
                assert_eq!(
                    spared.map(|why| why.to_string()).unwrap_or_default(),
                    expected,
                    "{text}"
                );
            }
        }
    }
}
