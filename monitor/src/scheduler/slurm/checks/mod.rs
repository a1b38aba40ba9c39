//! Reads `slurm.conf` and `cgroup.conf`, and checks them against this node.

mod hooks;
mod logind;
mod memory;
mod pam;
mod phantom;
mod plugins;
mod settings;

use std::path::Path;

use anyhow::Result;

use self::settings::Settings;
use super::{SLURM, Slurm};
use crate::domain::checks::Status;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::{bytes, printable};
use crate::kernel::system;
use crate::scheduler::checks::{Checker, read};
use crate::scheduler::slurm::cluster::{self, Cluster, USUAL_PLACES};
use crate::scheduler::slurm::conf::Conf;
use crate::scheduler::slurm::controller;
use crate::scheduler::slurm::keys::Version;

pub fn check(config: &Slurm, checker: &mut Checker) -> Result<()> {
    let ask_controller = checker.options.always_ask_controller || config.check_allocation;
    if let Some(interval) = checker.options.repeats_every.filter(|_| ask_controller) {
        crate::scheduler::command::jitter(interval);
    }
    let Some(file) = cluster::conf_to_check(config, checker.trusted) else {
        let detail = format!("no slurm.conf; looked for {}", USUAL_PLACES.join(", "));
        checker.note_no_config("Slurm", controller::find_slurmd(config).is_some(), detail);
        return Ok(());
    };
    let beside = file.with_file_name("cgroup.conf");
    let files = Conf::read(&file).and_then(|slurm| {
        Ok((slurm, if beside.exists() { Conf::read(&beside)? } else { Conf::default() }))
    });
    let (slurm, cgroup) = match files {
        Ok(files) => files,
        Err(error) => {
            checker.result.note("Slurm", Status::Failed, printable(&format!("{error:#}")));
            return if config.conf.is_some() { Err(error) } else { Ok(()) };
        }
    };
    let version = config.version.map_or_else(|| controller::version(config), Ok);
    match &version {
        Ok(version) => checker.result.note(
            "Slurm",
            Status::Passed,
            format!("{version}, {}", printable(&file.to_string_lossy())),
        ),
        Err(error) => checker.result.note(
            "Slurm version",
            Status::Unchecked,
            format!("{error:#}; give --slurm-version, or set `version` under [slurm]"),
        ),
    }
    for line in slurm.marked.iter().chain(&cgroup.marked) {
        let detail = format!(
            "{line} starts with a byte order mark, which Slurm refuses; save the file without one"
        );
        checker.result.note("Slurm encoding", Status::Failed, detail);
    }

    let settings = Settings { slurm, cgroup, version: version.ok() };
    checker.result.notes.extend(settings.ignored_keys());
    let (plugins_checked, plugins) = plugins::check(config, checker, &settings);
    for (name, passed, found) in [
        ("Slurm keys", "slurmd takes each key of cgroup.conf", settings.key_findings()),
        ("Slurm kernel memory", "no limit is set on it", Vec::from_iter(settings.kmem_finding())),
        (
            "Slurm plugins",
            plugins_checked,
            settings.plugin_findings().into_iter().chain(plugins).collect(),
        ),
    ] {
        expect_none_for_version(checker, &settings, name, passed, found);
    }
    if settings.uses_cgroups() {
        check_node(config, checker, &settings);
    }
    memory::find_offer(config, checker, &settings);
    pam::check_adoption(checker);
    logind::check(checker);
    if checker.options.wants_hooks {
        hooks::check(checker, &settings, &file);
    }
    phantom::check_allocation(
        checker,
        &Cluster::of(config, &file),
        settings.version,
        ask_controller,
    );
    Ok(())
}

fn expect_none_for_version(
    checker: &mut Checker,
    settings: &Settings,
    name: &'static str,
    passed: &str,
    found: Vec<Finding>,
) {
    match settings.version {
        Some(_) => checker.result.expect_none(name, passed, found),
        None => checker.result.incomplete(name, "part of it needs Slurm's version", found),
    }
}

fn check_node(config: &Slurm, checker: &mut Checker, settings: &Settings) {
    if !checker.options.confined {
        let found = [mount_point_finding(checker, settings), mode_finding(checker, settings)];
        checker.result.expect_none(
            "Slurm mounts",
            "they are as it expects",
            found.into_iter().flatten(),
        );
    } else {
        checker.result.note("Slurm mounts", Status::Skipped, "--cgroup-root hides some of them");
    }
    let needed = settings.controllers();
    let mut found = checker.missing_controllers(&needed);
    found.extend(last_word_finding(checker, settings, &needed));
    let passed = "those that it needs are enabled";
    expect_none_for_version(checker, settings, "Slurm controllers", passed, found);

    if settings.constrains("ConstrainRAMSpace") && settings.schedules_memory() {
        let mut unlimited = checker.unlimited_jobs(checker.running_jobs(), "ConstrainRAMSpace=yes");
        unlimited.extend(swap_finding(checker, settings));
        checker.result.expect_none(
            "Slurm limits",
            "each running job has a memory limit",
            unlimited,
        );
    }
    // On v2 its jobs live in a scope of their own, which it has delegated.
    if checker.is_v1() {
        checker.check_delegation("slurmd.service", config.timeout);
    }
    pam::check(checker);
}

/// Without a limit on swap, a job that reaches its limit on RAM goes on in swap.
fn swap_finding(checker: &Checker, settings: &Settings) -> Option<Finding> {
    if checker.options.confined || settings.constrains("ConstrainSwapSpace") {
        return None;
    }
    let swap = system::meminfo("SwapTotal").filter(|&swap| swap > 0)?;
    let evidence = format!(
        "this node has {} of swap, and cgroup.conf has ConstrainRAMSpace without ConstrainSwapSpace, so a job can use all of that beyond its limit",
        bytes(swap)
    );
    Some(SLURM.finding(
        FindingKind::Unlimited,
        evidence,
        "set `ConstrainSwapSpace=yes` in cgroup.conf, or turn swap off",
    ))
}

fn mount_point_finding(checker: &Checker, settings: &Settings) -> Option<Finding> {
    let entry = settings.cgroup.entry("CgroupMountpoint");
    let default = if settings.is_before((16, 5)) { "/cgroup" } else { "/sys/fs/cgroup" };
    let expected = entry.map_or(default, |entry| &entry.value);
    let mounts = checker.roots.iter().filter(|root| root.is_unified() != checker.is_v1());
    let real: Vec<_> = mounts
        .filter_map(|root| {
            if root.is_unified() {
                Some(root.mount_point.as_path())
            } else {
                root.mount_point.parent()
            }
        })
        .collect();
    let right = real
        .first()
        .filter(|_| {
            !real.contains(&Path::new(expected).canonicalize().unwrap_or_default().as_path())
        })?
        .display();
    let source = entry.map_or_else(|| "its default".to_owned(), |entry| entry.line.to_string());
    let evidence = format!(
        "CgroupMountpoint is {expected} ({source}), but the cgroups are mounted at {right}"
    );
    Some(SLURM.finding(
        FindingKind::Config,
        evidence,
        format!("set `CgroupMountpoint={right}` in cgroup.conf"),
    ))
}

fn mode_finding(checker: &Checker, settings: &Settings) -> Option<Finding> {
    let entry = settings.cgroup.entry("CgroupPlugin")?;
    let (mode, other_way) = match (entry.value.to_lowercase().as_str(), checker.is_v1()) {
        ("cgroup/v2", true) => ("hybrid or v1", "1"),
        ("cgroup/v1", false) => ("v2", "0"),
        _ => return None,
    };
    let evidence = format!(
        "{} asks for {}, but this node is in {mode} mode, so slurmd will not start",
        entry.line, entry.value
    );
    let advice = format!(
        "set `CgroupPlugin=autodetect`, or boot with systemd.unified_cgroup_hierarchy={other_way}"
    );
    Some(SLURM.finding(FindingKind::Config, evidence, advice))
}

/// 22.05 and 23.02.0 keep the newline on the last word of the root's `cgroup.controllers`.
fn last_word_finding(checker: &Checker, settings: &Settings, needed: &[&str]) -> Option<Finding> {
    let affected = |version: &Version| {
        version.release == (22, 5) || version.release == (23, 2) && version.patch == Some(0)
    };
    let version = settings.version.filter(affected).filter(|_| !checker.is_v1())?;
    let listed = checker.roots.iter().find_map(|root| {
        read(root, if root.is_copy { &root.top } else { &root.mount_root }, "cgroup.controllers")
    })?;
    let last = listed.split_whitespace().next_back().filter(|last| needed.contains(last))?;
    let evidence = format!(
        "the {last} controller is enabled, but Slurm {version} will say that it is not: it misreads the last word of cgroup.controllers, {listed:?}"
    );
    let advice = "upgrade to Slurm 23.02.1 or later, or boot with a controller that is listed after it, such as pids";
    Some(SLURM.finding(FindingKind::Config, evidence, advice))
}
