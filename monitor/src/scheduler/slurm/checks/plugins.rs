//! Checks that slurmd can load the plugins that concern cgroups, and that cgroup/v2 can reach systemd.

use std::fs;
use std::path::{Path, PathBuf};

use super::settings::Settings;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::printable;
use crate::scheduler::checks::Checker;
use crate::scheduler::slurm::conf::Entry;
use crate::scheduler::slurm::{SLURM, Slurm, controller};

/// Each key of slurm.conf, its type of plugin, and the plugins of that type that some release has had.
const PLUGINS: [(&str, &str, &[&str]); 3] = [
    (
        "ProctrackType",
        "proctrack",
        &["cgroup", "linuxproc", "pgid", "cray", "cray_aries", "lua", "sgi_job"],
    ),
    ("TaskPlugin", "task", &["cgroup", "affinity", "cray", "cray_aries"]),
    ("JobAcctGatherType", "jobacct_gather", &["cgroup", "linux"]),
];
const CGROUP_PLUGINS: [&str; 4] = ["autodetect", "cgroup/v1", "cgroup/v2", "disabled"];
/// Where the plugins are below the prefix that slurmd is installed in.
const LIBRARIES: [&str; 4] = [
    "lib/slurm",
    "lib64/slurm",
    "lib/x86_64-linux-gnu/slurm-wlm",
    "lib/aarch64-linux-gnu/slurm-wlm",
];
const BUS: &str = "/run/dbus/system_bus_socket";

/// Gives what it has been able to check, and what is wrong.
pub fn check(
    config: &Slurm,
    checker: &Checker,
    settings: &Settings,
) -> (&'static str, Vec<Finding>) {
    let directories = directories(config, settings);
    let mut found = name_findings(settings, &directories);
    if directories.is_empty() {
        return (
            "their names are known, and they suit the limits; their files were not found",
            found,
        );
    }
    // From 22.05 the version of cgroups has a plugin of its own.
    let wanted = settings.cgroup.word("CgroupPlugin");
    if settings.uses_cgroups() && settings.is_since((22, 5)) && !checker.options.confined {
        let version = if checker.is_v1() { "v1" } else { "v2" };
        if ["", "autodetect", &format!("cgroup/{version}")].contains(&wanted.as_str()) {
            found.extend(file_finding(&directories, "cgroup", version, "this node's cgroups need"));
            found.extend(bus_finding(settings).filter(|_| !checker.is_v1()));
        }
    }
    ("their files are there, and they suit the limits", found)
}

/// The directories that slurmd would search, of those that exist.
fn directories(config: &Slurm, settings: &Settings) -> Vec<PathBuf> {
    if let Some(entry) = settings.slurm.entry("PluginDir") {
        let all = Vec::from_iter(entry.value.split(':').map(PathBuf::from));
        // The config may be another machine's.
        let is_for_here =
            controller::find_slurmd(config).is_some() || all.iter().any(|it| it.is_dir());
        return if is_for_here { all } else { Vec::new() };
    }
    let slurmd = controller::find_slurmd(config).and_then(|file| fs::canonicalize(file).ok());
    let prefix = slurmd.as_deref().and_then(|file| file.ancestors().nth(2));
    let all = prefix.into_iter().flat_map(|prefix| LIBRARIES.map(|library| prefix.join(library)));
    all.filter(|directory| directory.is_dir()).collect()
}

fn name_findings(settings: &Settings, directories: &[PathBuf]) -> Vec<Finding> {
    let unknown = |Entry { key, line, .. }: &Entry, name: &str, known: &[&str]| {
        let evidence =
            format!("{line}: slurmd will not start: there is no plugin {name:?} for {key}");
        SLURM.finding(
            FindingKind::Config,
            evidence,
            format!("correct {line}; the usual ones are {}", known.join(", ")),
        )
    };
    let mut found = Vec::new();
    if let Some(entry) = settings.cgroup.entry("CgroupPlugin")
        && !CGROUP_PLUGINS.contains(&entry.value.as_str())
    {
        found.push(unknown(entry, &entry.value, &CGROUP_PLUGINS));
    }
    for (key, kind, known) in PLUGINS {
        let Some(entry) = settings.slurm.entry(key) else { continue };
        for item in entry.value.split(',').filter(|item| !item.is_empty()) {
            let name = item.strip_prefix(&format!("{kind}/")).unwrap_or(item).to_lowercase();
            if name == "none" || has_file(directories, kind, &name) {
                continue;
            }
            if known.contains(&name.as_str()) {
                found.extend(file_finding(
                    directories,
                    kind,
                    &name,
                    &format!("{} asks for", entry.line),
                ));
            } else {
                found.push(unknown(entry, item, &known[..2]));
            }
        }
    }
    found
}

fn has_file(directories: &[PathBuf], kind: &str, name: &str) -> bool {
    directories.iter().any(|directory| directory.join(format!("{kind}_{name}.so")).exists())
}

fn file_finding(
    directories: &[PathBuf],
    kind: &str,
    name: &str,
    wanted_by: &str,
) -> Option<Finding> {
    let searched = printable(&directories.first()?.to_string_lossy());
    let evidence = format!(
        "{wanted_by} {kind}/{name}, and {searched} has no {kind}_{name}.so, so slurmd will not start"
    );
    let advice = "install the package that has the plugin; a build of Slurm makes cgroup/v2 only if it finds the headers of dbus and BPF";
    (!has_file(directories, kind, name))
        .then(|| SLURM.finding(FindingKind::Config, evidence, advice))
}

fn bus_finding(settings: &Settings) -> Option<Finding> {
    let does_without =
        ["IgnoreSystemd", "IgnoreSystemdOnFailure"].iter().any(|key| settings.cgroup.is_on(key));
    (!does_without && !Path::new(BUS).exists()).then(|| {
        SLURM.finding(
            FindingKind::Config,
            format!("cgroup/v2 asks systemd for its scope over D-Bus, and there is no {BUS}, so slurmd will not start"),
            "install and start dbus, or on a node without systemd set `IgnoreSystemd=yes` in cgroup.conf",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::slurm::conf::Conf;

    fn evidence(slurm: &str, cgroup: &str, files: &[&str]) -> String {
        let directory = tempfile::tempdir().unwrap();
        let read = |text| {
            fs::write(directory.path().join("conf"), text).unwrap();
            Conf::read(&directory.path().join("conf")).unwrap()
        };
        let settings = Settings { slurm: read(slurm), cgroup: read(cgroup), version: None };
        files.iter().for_each(|file| fs::write(directory.path().join(file), "").unwrap());
        let directories = Vec::from_iter((!files.is_empty()).then(|| directory.path().to_owned()));
        name_findings(&settings, &directories).into_iter().map(|it| it.evidence).collect()
    }

    #[test]
    fn a_misspelt_name_and_a_missing_file_are_found_and_a_sites_own_plugin_is_not() {
        assert!(evidence("", "CgroupPlugin=v2", &[]).contains("no plugin \"v2\""));
        assert!(evidence("TaskPlugin=affinity,task/cgroups", "", &[]).contains("task/cgroups"));
        assert!(
            evidence("TaskPlugin=task/cgroup", "", &["task_affinity.so"])
                .contains("no task_cgroup.so")
        );
        assert_eq!(
            evidence(
                "TaskPlugin=task/ours,cgroup\nJobAcctGatherType=jobacct_gather/none",
                "CgroupPlugin=cgroup/v2",
                &["task_ours.so", "task_cgroup.so"]
            ),
            ""
        );
        assert_eq!(evidence("ProctrackType=proctrack/cgroup", "", &[]), "");
    }
}
