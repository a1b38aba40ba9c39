//! Reads `slurm.conf` and `cgroup.conf`, and checks them against this node.

use std::path::Path;

use anyhow::Result;

use super::Clinic;
use super::hierarchy::read;
use super::slurm_settings::Settings;
use crate::domain::checkup::Status;
use crate::domain::job::Scheduler;
use crate::domain::report::{Finding, Kind};
use crate::domain::text::printable;
use crate::scheduler::slurm::cluster::{self, Cluster, USUAL_PLACES};
use crate::scheduler::slurm::conf::Conf;
use crate::scheduler::slurm::controller;
use crate::scheduler::slurm::keys::Version;

const SLURM: Scheduler = Scheduler::Slurm;

impl Clinic<'_> {
    pub(super) fn check_slurm(&mut self, ask_controller: bool) -> Result<()> {
        let config = &self.config.slurm;
        let Some(file) = cluster::conf_to_check(config, &self.config.trusted()) else {
            let detail = format!("no slurm.conf; looked for {}", USUAL_PLACES.join(", "));
            self.result.note("Slurm", self.status_without(SLURM), detail);
            return Ok(());
        };
        let beside = file.with_file_name("cgroup.conf");
        let files = Conf::read(&file).and_then(|slurm| {
            Ok((slurm, if beside.exists() { Conf::read(&beside)? } else { Conf::default() }))
        });
        let (slurm, cgroup) = match files {
            Ok(files) => files,
            Err(error) => {
                self.result.note("Slurm", Status::Failed, printable(&format!("{error:#}")));
                return if config.conf.is_some() { Err(error) } else { Ok(()) };
            }
        };
        let version = config.version.map_or_else(|| controller::version(config), Ok);
        match &version {
            Ok(version) => self.result.note(
                "Slurm",
                Status::Passed,
                format!("{version}, {}", printable(&file.to_string_lossy())),
            ),
            Err(error) => self.result.note(
                "Slurm version",
                Status::Unchecked,
                format!("{error:#}; give --slurm-version, or set `version` under [slurm]"),
            ),
        }
        for line in slurm.marked.iter().chain(&cgroup.marked) {
            let detail = format!(
                "{line} starts with a byte order mark, which Slurm refuses; save the file without one"
            );
            self.result.note("Slurm encoding", Status::Failed, detail);
        }

        let settings = Settings { slurm, cgroup, version: version.ok() };
        self.result.notes.extend(settings.ignored_keys());
        for (name, passed, found) in [
            ("Slurm keys", "slurmd takes each key of cgroup.conf", settings.key_findings()),
            (
                "Slurm kernel memory",
                "no limit is set on it",
                Vec::from_iter(settings.kmem_finding()),
            ),
            ("Slurm plugins", "they load, and enforce each limit", settings.plugin_findings()),
        ] {
            self.expect_none_for_version(&settings, name, passed, found);
        }
        if settings.uses_cgroups() {
            self.check_slurm_on_node(&settings);
        }
        self.check_allocation(&Cluster::of(config, &file), settings.version, ask_controller);
        Ok(())
    }

    fn expect_none_for_version(
        &mut self,
        settings: &Settings,
        name: &'static str,
        passed: &str,
        found: Vec<Finding>,
    ) {
        match settings.version {
            Some(_) => self.result.expect_none(name, passed, found),
            None => self.result.incomplete(name, "part of it needs Slurm's version", found),
        }
    }

    fn check_slurm_on_node(&mut self, settings: &Settings) {
        if self.config.cgroup_roots.is_empty() {
            let found = [self.mount_point_finding(settings), self.mode_finding(settings)];
            self.result.expect_none(
                "Slurm mounts",
                "they are as it expects",
                found.into_iter().flatten(),
            );
        } else {
            self.result.note("Slurm mounts", Status::Skipped, "--cgroup-root hides some of them");
        }
        let needed = settings.controllers();
        let mut found = self.missing_controllers(SLURM, &needed);
        found.extend(self.last_word_finding(settings, &needed));
        let passed = "those that it needs are enabled";
        self.expect_none_for_version(settings, "Slurm controllers", passed, found);

        if settings.constrains("ConstrainRAMSpace") && settings.schedules_memory() {
            let unlimited = self.unlimited_jobs(self.running_jobs(SLURM), "ConstrainRAMSpace=yes");
            self.result.expect_none(
                "Slurm limits",
                "each running job has a memory limit",
                unlimited,
            );
        }
        // On v2 its jobs live in a scope of their own, which it has delegated.
        if self.is_v1() {
            self.check_delegation(SLURM, "slurmd.service", self.config.slurm.timeout);
        }
        self.check_pam();
    }

    fn mount_point_finding(&self, settings: &Settings) -> Option<Finding> {
        let entry = settings.cgroup.entry("CgroupMountpoint");
        let default = if settings.is_before((16, 5)) { "/cgroup" } else { "/sys/fs/cgroup" };
        let expected = entry.map_or(default, |entry| &entry.value);
        let mounts = self.roots.iter().filter(|root| root.is_unified() != self.is_v1());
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
            Kind::Config,
            evidence,
            format!("set `CgroupMountpoint={right}` in cgroup.conf"),
        ))
    }

    fn mode_finding(&self, settings: &Settings) -> Option<Finding> {
        let entry = settings.cgroup.entry("CgroupPlugin")?;
        let (mode, other_way) = match (entry.value.to_lowercase().as_str(), self.is_v1()) {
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
        Some(SLURM.finding(Kind::Config, evidence, advice))
    }

    /// 22.05 and 23.02.0 keep the newline on the last word of the root's `cgroup.controllers`.
    fn last_word_finding(&self, settings: &Settings, needed: &[&str]) -> Option<Finding> {
        let affected = |version: &Version| {
            version.release == (22, 5) || version.release == (23, 2) && version.patch == Some(0)
        };
        let version = settings.version.filter(affected).filter(|_| !self.is_v1())?;
        let listed = self.roots.iter().find_map(|root| {
            read(
                root,
                if root.is_copy { &root.top } else { &root.mount_root },
                "cgroup.controllers",
            )
        })?;
        let last = listed.split_whitespace().next_back().filter(|last| needed.contains(last))?;
        let evidence = format!(
            "the {last} controller is enabled, but Slurm {version} will say that it is not: it misreads the last word of cgroup.controllers, {listed:?}"
        );
        let advice = "upgrade to Slurm 23.02.1 or later, or boot with a controller that is listed after it, such as pids";
        Some(SLURM.finding(Kind::Config, evidence, advice))
    }
}
