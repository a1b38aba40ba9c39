//! Tries each feature that depends on the kernel. A version says little, since vendors backport.

use anyhow::{Context, Result, anyhow, ensure};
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
    /// How the feature works here, or what it lacks.
    pub detail: String,
    /// What follows from that lack.
    pub consequence: Option<&'static str>,
}

/// How a feature works here. The error says what it lacks.
type Support = Result<String>;

pub const NO_EBPF: &str = "it needs eBPF: see the probes check";

pub fn probe(
    roots: &Roots,
    mut programs: Option<&mut Programs>,
    attached: Option<&Attached>,
    descent: Support,
) -> Vec<Feature> {
    let reparents = programs.as_ref().is_some_and(|programs| programs.reparents_pages());
    let mut check = |check: fn(&mut Programs) -> Result<()>, how: &str| -> Support {
        let programs = programs.as_mut().context(NO_EBPF)?;
        check(programs).map(|()| how.to_owned()).map_err(|error| ebpf::brief(&error))
    };
    let census = check(Programs::check_census, "a program run on demand");
    let lists = match reparents {
        true => "nothing: this kernel hands a removed cgroup's pages to its parent",
        false => "the kernel's page lists",
    };
    let page_counts = check(Programs::check_page_counts, lists);
    let by_file = check(Programs::check_cached_files, "file by file");
    let memory = memory_root(roots);
    // The census says where to reclaim.
    let (reclaim, beside_jobs) = match (&memory, &census) {
        (Ok(root), Ok(_)) => reclaim(root, by_file),
        (Err(lack), _) | (_, Err(lack)) => (Err(anyhow!("{lack}")), Err(anyhow!("{lack}"))),
    };
    let files = match (&descent, attached.map(|attached| &attached.files)) {
        (Err(lack), _) | (_, Some(Err(lack))) => Err(anyhow!("{lack}")),
        (Ok(_), Some(Ok(hooks))) => Ok(hooks.name().to_owned()),
        (Ok(_), None) => Err(anyhow!(NO_EBPF)),
    };
    let hooks = |names: &[&str]| hooks(attached.context(NO_EBPF)?, names);
    let feature = |name, support: Support, consequence| Feature {
        name,
        available: support.is_ok(),
        consequence: support.is_err().then_some(consequence),
        detail: support.unwrap_or_else(|lack| lack.to_string()),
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
        kind = hook.as_ref().map_err(|reason| anyhow!("{}: {reason}", probe.name))?;
    }
    Ok(kind.to_owned())
}

/// How memory is reclaimed on an idle node, and how beside running jobs.
fn reclaim(root: &Root, by_file: Support) -> (Support, Support) {
    if !root.is_unified() {
        return (Ok("memory.force_empty".to_owned()), by_file);
    }
    if !has_file(root, "memory.reclaim") {
        return (Err(anyhow!("there is no memory.reclaim")), by_file);
    }
    let beside_jobs = match (root.recursive_protection, by_file) {
        (true, _) => Ok("memory.min".to_owned()),
        (false, Ok(how)) => Ok(format!("{how}, since the mount lacks memory_recursiveprot")),
        (false, Err(lack)) => Err(anyhow!("the mount lacks memory_recursiveprot, and {lack}")),
    };
    (Ok("memory.reclaim".to_owned()), beside_jobs)
}

fn kill(roots: &Roots) -> Support {
    ensure!(task::can_signal(), "there is no pidfd_send_signal");
    let at_once = memory_root(roots).is_ok_and(|root| has_file(root, "cgroup.kill"));
    Ok(if at_once { "cgroup.kill" } else { task::handle_kind() }.to_owned())
}

fn peak_memory(root: &Root) -> Support {
    let file = if root.is_unified() { "memory.peak" } else { "memory.max_usage_in_bytes" };
    ensure!(has_file(root, file), "no cgroup has {file}");
    Ok(file.to_owned())
}

fn pressure(roots: &Roots) -> Support {
    let root = memory_root(roots).ok().filter(|root| root.is_unified());
    ensure!(
        any_cgroup(root.context("it needs cgroup v2")?, |dir| dir.read("cpu.pressure").is_ok()),
        "no cgroup's cpu.pressure can be read; RHEL needs psi=1 at boot"
    );
    Ok("pressure stall information".to_owned())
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
