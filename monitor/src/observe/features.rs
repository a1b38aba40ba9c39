//! Tries each feature that depends on the kernel. A version says little, since vendors backport.

use serde::Serialize;

use super::memory::memory_root;
use crate::domain::roots::{Root, Roots};
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::probes::Attached;
use crate::kernel::ebpf::{self, Programs};
use crate::kernel::task;

#[derive(Serialize)]
pub struct Feature {
    pub name: &'static str,
    pub available: bool,
    /// How it works here, or what it lacks.
    pub detail: String,
    /// What follows from that lack.
    pub consequence: Option<&'static str>,
}

/// How a feature works, or what it lacks.
type Support = Result<String, String>;

pub fn probe(
    roots: &Roots,
    mut programs: Result<&mut Programs, &str>,
    attached: Result<&Attached, &str>,
    descent: Support,
) -> Vec<Feature> {
    let reparents = programs.as_ref().is_ok_and(|programs| programs.reparents_pages());
    let mut check = |check: fn(&mut Programs) -> anyhow::Result<()>, how: &str| -> Support {
        let programs = programs.as_mut().map_err(|reason| reason.to_string())?;
        check(programs).map(|()| how.to_owned()).map_err(|error| ebpf::brief(&error))
    };
    let census = check(Programs::check_census, "a program run on demand");
    let lists = match reparents {
        true => "nothing: this kernel hands a removed cgroup's pages to its parent",
        false => "the kernel's page lists",
    };
    let page_counts = check(Programs::check_page_counts, lists);
    let by_file = check(Programs::check_cached_files, "file by file");
    let memory = memory_root(roots).map_err(|error| error.to_string());
    // The census says where to reclaim.
    let (reclaim, beside_jobs) = match (&memory, &census) {
        (Ok(root), Ok(_)) => reclaim(root, by_file),
        (Err(lack), _) | (_, Err(lack)) => (Err(lack.clone()), Err(lack.clone())),
    };
    let traced = attached.map_err(str::to_owned).and_then(|attached| attached.files.clone());
    let files = descent.clone().and(traced).map(|hooks| hooks.name().to_owned());
    let hooks = |names: &[&str]| hooks(attached?, names);
    let feature = |name, support: Support, consequence| Feature {
        name,
        available: support.is_ok(),
        consequence: support.is_err().then_some(consequence),
        detail: support.unwrap_or_else(|lack| lack),
    };
    vec![
        feature(
            "events",
            hooks(&["mkdir", "rmdir", "attach", "populated"]),
            "the daemon scans every 30 s for what it misses",
        ),
        feature(
            "who moved a task",
            hooks(&["attach_origin"]),
            "an escape is found later, and its evidence does not say by whom",
        ),
        feature(
            "OOM kills",
            hooks(&["oom_kill"]),
            "oom_kills_total stays at 0, and only a job's own counter shows them",
        ),
        feature("failed mkdirs", hooks(&["mkdir_failure"]), "mkdir_failures_total stays at 0"),
        feature(
            "descent",
            descent,
            "a process outside the cgroups is never known as a job's orphan",
        ),
        feature(
            "who made a file",
            files,
            "tmpfs files and segments are listed by user, and none is purged",
        ),
        feature("naming dying cgroups", census, "they are only counted, and cannot be reclaimed"),
        feature("what pins them", page_counts, "their cause is unknown"),
        feature(
            "reclaim",
            reclaim,
            "a dying cgroup that kernel memory pins stays until memory runs short",
        ),
        feature(
            "reclaim beside jobs",
            beside_jobs,
            "only the kernel's own reclaim is left, on an idle node",
        ),
        feature("kill", kill(roots), "no stray is killed, and no process that `run` leaves"),
        feature("peak memory", memory.and_then(peak_memory), "jobs have no figure for it"),
        feature("pressure", pressure(roots), "jobs have no pressure series"),
    ]
}

fn hooks(attached: &Attached, names: &[&str]) -> Support {
    let mut kind = "";
    for (probe, hook) in attached.probes.iter().filter(|(probe, _)| names.contains(&probe.name)) {
        kind = hook.clone().map_err(|reason| format!("{}: {reason}", probe.name))?;
    }
    Ok(kind.to_owned())
}

/// On an idle node, and beside running jobs.
fn reclaim(root: &Root, by_file: Support) -> (Support, Support) {
    if !root.is_unified() {
        return (Ok("memory.force_empty".to_owned()), by_file);
    }
    if !has_file(root, "memory.reclaim") {
        return (Err("there is no memory.reclaim".to_owned()), by_file);
    }
    let beside_jobs = match (root.recursive_protection, by_file) {
        (true, _) => Ok("memory.min".to_owned()),
        (false, Ok(how)) => Ok(format!("{how}, since the mount lacks memory_recursiveprot")),
        (false, Err(lack)) => Err(format!("the mount lacks memory_recursiveprot, and {lack}")),
    };
    (Ok("memory.reclaim".to_owned()), beside_jobs)
}

fn kill(roots: &Roots) -> Support {
    if !task::can_signal() {
        return Err("there is no pidfd_send_signal".to_owned());
    }
    let at_once = memory_root(roots).is_ok_and(|root| has_file(root, "cgroup.kill"));
    Ok(if at_once { "cgroup.kill" } else { task::handle_kind() }.to_owned())
}

fn peak_memory(root: &Root) -> Support {
    let file = if root.is_unified() { "memory.peak" } else { "memory.max_usage_in_bytes" };
    has_file(root, file).then(|| file.to_owned()).ok_or_else(|| format!("no cgroup has {file}"))
}

fn pressure(roots: &Roots) -> Support {
    let root = memory_root(roots).ok().filter(|root| root.is_unified());
    let readable =
        any_cgroup(root.ok_or("it needs cgroup v2")?, |dir| dir.read("cpu.pressure").is_ok());
    let lack = "no cgroup's cpu.pressure can be read; RHEL needs psi=1 at boot";
    readable.then(|| "pressure stall information".to_owned()).ok_or_else(|| lack.to_owned())
}

fn has_file(root: &Root, file: &str) -> bool {
    any_cgroup(root, |dir| dir.has(file))
}

/// The hierarchy's root lacks most control files, so its children are tried too.
fn any_cgroup(root: &Root, test: impl Fn(&Dir) -> bool) -> bool {
    Dir::open(root, &root.mount_root).is_ok_and(|top| {
        let names = top.children().unwrap_or_default();
        test(&top) || names.iter().any(|name| top.child(name).is_ok_and(|child| test(&child)))
    })
}
