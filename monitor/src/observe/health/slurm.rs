//! Checks `slurm.conf` and `cgroup.conf` against each other, this release of Slurm, and this node.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Clinic;
use super::hierarchy::read;
use crate::domain::checkup::Status;
use crate::domain::job::Scheduler;
use crate::domain::report::{Finding, Kind};
use crate::domain::text::printable;
use crate::scheduler::slurm::conf::{Conf, Entry};
use crate::scheduler::slurm::controller;
use crate::scheduler::slurm::keys::{self, Verdict, Version};

const SLURM: Scheduler = Scheduler::Slurm;
/// The last is where a configless slurmd keeps what it was sent.
const USUAL_PLACES: [&str; 4] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
    "/run/slurm/conf/slurm.conf",
];
const CONSTRAINTS: [&str; 4] =
    ["ConstrainCores", "ConstrainDevices", "ConstrainRAMSpace", "ConstrainSwapSpace"];
const MAX_KEY_FINDINGS: usize = 20;

struct Settings {
    slurm: Conf,
    cgroup: Conf,
    version: Option<Version>,
}

impl Clinic<'_> {
    /// False if there is no Slurm to check.
    pub(super) fn check_slurm(&mut self) -> Result<bool> {
        let named = self.config.slurm.conf.clone();
        let usual = || USUAL_PLACES.iter().map(PathBuf::from).find(|file| file.exists());
        let Some(file) = named
            .clone()
            .or_else(|| std::env::var_os("SLURM_CONF").map(PathBuf::from))
            .or_else(usual)
        else {
            self.result.note(
                "Slurm",
                Status::Unchecked,
                format!("no slurm.conf; looked for {}", USUAL_PLACES.join(", ")),
            );
            return Ok(false);
        };
        let beside = file.with_file_name("cgroup.conf");
        let files = Conf::read(&file).and_then(|slurm| {
            Ok((slurm, if beside.exists() { Conf::read(&beside)? } else { Conf::default() }))
        });
        let (slurm, cgroup) = match files {
            Err(error) if named.is_none() => {
                self.result.note("Slurm", Status::Failed, printable(&format!("{error:#}")));
                return Ok(false);
            }
            files => files?,
        };
        let version =
            self.config.slurm.version.map_or_else(|| controller::version(&self.config.slurm), Ok);
        match &version {
            Ok(version) => self.result.note(
                "Slurm",
                Status::Passed,
                format!("{version}, {}", printable(&file.to_string_lossy())),
            ),
            Err(error) => self.result.note(
                "Slurm version",
                Status::Unchecked,
                format!("{error:#}; give --slurm-version"),
            ),
        }
        for line in slurm.marked.iter().chain(&cgroup.marked) {
            let detail = format!(
                "{line} starts with a byte order mark, which Slurm refuses; save the file without one"
            );
            self.result.note("Slurm encoding", Status::Failed, detail);
        }

        let settings = Settings { slurm, cgroup, version: version.ok() };
        self.result.expect_none("Slurm keys", "each is understood", settings.key_findings());
        self.result.expect_none(
            "Slurm kernel memory",
            "ConstrainKmemSpace is off",
            settings.kmem_finding(),
        );
        self.result.expect_none(
            "Slurm plugins",
            "each limit that is asked for has its plugin",
            settings.plugin_finding(),
        );
        if settings.uses_cgroups() {
            self.check_slurm_on_node(&settings);
        }
        Ok(true)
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
            self.result.note("Slurm mounts", Status::Unchecked, "--cgroup-root hides some of them");
        }
        let needed = settings.controllers();
        let mut found = self.missing_controllers(SLURM, &needed);
        found.extend(self.last_word_finding(settings, &needed));
        self.result.expect_none("Slurm controllers", "those that it needs are enabled", found);

        // Where memory is not scheduled, recent releases set no limit.
        let selection = settings.slurm.word("SelectTypeParameters");
        if settings.constrains("ConstrainRAMSpace")
            && (selection.is_empty() || selection.contains("memory"))
        {
            let unlimited = self.unlimited_jobs(SLURM, "ConstrainRAMSpace=yes");
            self.result.expect_none(
                "Slurm limits",
                "each running job has a memory limit",
                unlimited,
            );
        }
        // On v2 its jobs live in a scope of their own, which it has delegated.
        if self.is_v1() {
            self.check_delegation(SLURM, "slurmd.service");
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
        let evidence =
            format!("{} asks for {}, but this node is in {mode} mode", entry.line, entry.value);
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

impl Settings {
    fn is_before(&self, release: (u8, u8)) -> bool {
        self.version.is_some_and(|version| version.release < release)
    }

    fn loads(&self, key: &str) -> bool {
        self.slurm.word(key).split(',').any(|plugin| plugin.rsplit('/').next() == Some("cgroup"))
    }

    fn uses_cgroups(&self) -> bool {
        ["ProctrackType", "TaskPlugin", "JobAcctGatherType"].iter().any(|key| self.loads(key))
    }

    fn constrains(&self, key: &str) -> bool {
        self.loads("TaskPlugin") && self.cgroup.is_on(key)
    }

    fn controllers(&self) -> Vec<&'static str> {
        let accounts = self.loads("JobAcctGatherType");
        let memory = accounts
            || self.constrains("ConstrainRAMSpace")
            || self.constrains("ConstrainSwapSpace");
        let needs =
            [("cpuset", self.constrains("ConstrainCores")), ("cpu", accounts), ("memory", memory)];
        needs.into_iter().filter_map(|(controller, needed)| needed.then_some(controller)).collect()
    }

    fn key_findings(&self) -> Vec<Finding> {
        let slurm =
            self.version.map_or_else(|| "Slurm".to_owned(), |version| format!("Slurm {version}"));
        let syntax =
            self.slurm.refusals.iter().chain(&self.cgroup.refusals).map(|(line, reason)| {
                SLURM.finding(
                    Kind::Config,
                    format!("{line}: {slurm} will not start: {reason}"),
                    format!("correct {line}"),
                )
            });
        let keys = self.cgroup.entries.iter().filter_map(|entry @ Entry { key, value, line }| {
            let (effect, advice) = match keys::judge(entry, self.version) {
                Verdict::Fine => return None,
                Verdict::Ignored => {
                    (format!("{slurm} ignores {key}"), format!("remove {key} from {line}"))
                }
                Verdict::FatalKey => (
                    format!("{slurm} will not start: it does not take {key}"),
                    format!("remove {key} from {line}"),
                ),
                Verdict::FatalValue(form) => (
                    format!("{slurm} will not start: {key} cannot be {value:?}"),
                    format!("make {key} {form}"),
                ),
            };
            Some(SLURM.finding(Kind::Config, format!("{line}: {effect}"), advice))
        });
        syntax.chain(keys).take(MAX_KEY_FINDINGS).collect()
    }

    /// From 23.11 on, the key itself is the finding.
    fn kmem_finding(&self) -> Option<Finding> {
        let by_default = self.is_before((18, 8)) && !self.is_before((17, 2));
        let source = match self.cgroup.entry("ConstrainKmemSpace") {
            Some(entry)
                if self.cgroup.is_on(&entry.key)
                    && keys::judge(entry, self.version) == Verdict::Fine =>
            {
                format!("set in {}", entry.line)
            }
            None if by_default => "this release's default".to_owned(),
            _ => return None,
        };
        let advice = match self.version {
            _ if self.is_before((18, 8)) => {
                "set `ConstrainKmemSpace=no` in cgroup.conf; remove the line before upgrading to 23.11"
            }
            Some(_) => {
                "remove ConstrainKmemSpace from cgroup.conf: it is off by default, and 23.11 will not start with the key"
            }
            None => {
                "remove ConstrainKmemSpace from cgroup.conf; only on 17.02 and 17.11, set it to no instead"
            }
        };
        let evidence = format!(
            "ConstrainKmemSpace is on ({source}), which keeps removed memory cgroups alive until mkdir fails with ENOSPC"
        );
        Some(SLURM.finding(Kind::Config, evidence, advice))
    }

    fn plugin_finding(&self) -> Option<Finding> {
        let asked: Vec<_> = CONSTRAINTS
            .into_iter()
            .filter(|key| self.cgroup.is_on(key) && !self.loads("TaskPlugin"))
            .collect();
        let plugins = match self.slurm.word("TaskPlugin").as_str() {
            "" | "task/none" | "none" => "task/cgroup".to_owned(),
            others => format!("task/cgroup,{others}"),
        };
        let evidence = format!(
            "cgroup.conf turns on {}, but TaskPlugin in slurm.conf does not load task/cgroup",
            asked.join(" and ")
        );
        (!asked.is_empty()).then(|| {
            SLURM.finding(
                Kind::Unlimited,
                evidence,
                format!("set `TaskPlugin={plugins}` in slurm.conf, and restart Slurm"),
            )
        })
    }
}
