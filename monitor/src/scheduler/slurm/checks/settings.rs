//! Judges `slurm.conf` and `cgroup.conf` against each other and against the release of Slurm.

use crate::domain::report::{Finding, FindingKind};
use crate::scheduler::slurm::SLURM;
use crate::scheduler::slurm::conf::{Conf, Entry};
use crate::scheduler::slurm::keys::{self, Verdict, Version};

const CONSTRAINTS: [&str; 4] =
    ["ConstrainCores", "ConstrainDevices", "ConstrainRAMSpace", "ConstrainSwapSpace"];
const CGROUP_PLUGINS: [&str; 3] = ["ProctrackType", "TaskPlugin", "JobAcctGatherType"];
const MAX_KEY_FINDINGS: usize = 20;

pub struct Settings {
    pub slurm: Conf,
    pub cgroup: Conf,
    pub version: Option<Version>,
}

impl Settings {
    pub fn is_before(&self, release: (u8, u8)) -> bool {
        self.version.is_some_and(|version| version.release < release)
    }

    pub fn is_since(&self, release: (u8, u8)) -> bool {
        self.version.is_some_and(|version| version.release >= release)
    }

    /// `proctrack/cgroup` has been the default since 17.11.
    fn loads(&self, key: &str) -> bool {
        let by_default = key == "ProctrackType" && !self.is_before((17, 11));
        self.names(key, "cgroup") || by_default && self.slurm.entry(key).is_none()
    }

    /// Whether a list in `slurm.conf` has this item, which for a plugin may be given with its type.
    fn names(&self, key: &str, item: &str) -> bool {
        self.slurm.word(key).split(',').any(|found| found.rsplit('/').next() == Some(item))
    }

    /// With no parameters `select/cons_tres` does, which has been the default since 23.11.
    pub fn schedules_memory(&self) -> bool {
        let linear = self.names("SelectType", "linear")
            || self.slurm.entry("SelectType").is_none() && self.is_before((23, 11));
        match self.slurm.word("SelectTypeParameters").as_str() {
            "" => !linear,
            parameters => parameters.contains("memory"),
        }
    }

    fn constrains_memory(&self) -> bool {
        self.constrains("ConstrainRAMSpace") || self.constrains("ConstrainSwapSpace")
    }

    pub fn uses_cgroups(&self) -> bool {
        CGROUP_PLUGINS.iter().any(|key| self.loads(key))
    }

    pub fn constrains(&self, key: &str) -> bool {
        self.loads("TaskPlugin") && self.cgroup.is_on(key)
    }

    pub fn controllers(&self) -> Vec<&'static str> {
        let accounts = self.loads("JobAcctGatherType");
        let memory = accounts || self.constrains_memory();
        let needs =
            [("cpuset", self.constrains("ConstrainCores")), ("cpu", accounts), ("memory", memory)];
        needs.into_iter().filter_map(|(controller, needed)| needed.then_some(controller)).collect()
    }

    fn slurm_name(&self) -> String {
        self.version.map_or_else(|| "Slurm".to_owned(), |version| format!("Slurm {version}"))
    }

    /// slurmd starts with these, so they are no finding.
    pub fn ignored_keys(&self) -> Vec<String> {
        let ignored = |entry: &&Entry| keys::judge(entry, self.version) == Verdict::Ignored;
        let note = |Entry { key, line, .. }: &Entry| {
            format!("{line}: {} ignores {key}, which can be removed", self.slurm_name())
        };
        self.cgroup.entries.iter().filter(ignored).take(MAX_KEY_FINDINGS).map(note).collect()
    }

    pub fn key_findings(&self) -> Vec<Finding> {
        let slurm = self.slurm_name();
        // From 25.05 this flag makes Slurm pass over such an include, in any file but slurm.conf.
        let is_silenced = self.names("DebugFlags", "glob_silence") && !self.is_before((25, 5));
        let cgroup = self
            .cgroup
            .refusals
            .iter()
            .filter(|(line, _)| !is_silenced || !self.cgroup.patterns.contains(line));
        let syntax = self.slurm.refusals.iter().chain(cgroup).map(|(line, reason)| {
            SLURM.finding(
                FindingKind::Config,
                format!("{line}: {slurm} will not start: {reason}"),
                format!("correct {line}"),
            )
        });
        let keys = self.cgroup.entries.iter().filter_map(|entry @ Entry { key, value, line }| {
            let (effect, advice) = match keys::judge(entry, self.version) {
                Verdict::Fine | Verdict::Ignored => return None,
                Verdict::FatalKey => (
                    format!("{slurm} will not start: it does not take {key}"),
                    format!("remove {key} from {line}"),
                ),
                Verdict::FatalValue(form) => (
                    format!("{slurm} will not start: {key} cannot be {value:?}"),
                    format!("make {key} {form}"),
                ),
            };
            Some(SLURM.finding(FindingKind::Config, format!("{line}: {effect}"), advice))
        });
        syntax.chain(keys).take(MAX_KEY_FINDINGS).collect()
    }

    /// Only task/cgroup sets that limit, along with the others on memory. From 23.11 on, the key
    /// itself is the finding.
    pub fn kmem_finding(&self) -> Option<Finding> {
        if !self.constrains_memory() {
            return None;
        }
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
        Some(SLURM.finding(FindingKind::Config, evidence, advice))
    }

    pub fn plugin_findings(&self) -> Vec<Finding> {
        let found = [
            self.task_plugin_finding(),
            self.proctrack_finding(),
            self.select_finding(),
            self.consumable_memory_finding(),
            self.over_memory_kill_finding(),
            self.disabled_finding(),
        ];
        found.into_iter().flatten().collect()
    }

    fn proctrack_finding(&self) -> Option<Finding> {
        let loose = ["linuxproc", "pgid"].iter().any(|name| self.names("ProctrackType", name));
        let Entry { value, line, .. } = self.slurm.entry("ProctrackType").filter(|_| loose)?;
        Some(SLURM.finding(
            FindingKind::Config,
            format!(
                "{line}: {value} loses a process that detaches, so processes can outlive their job"
            ),
            "set `ProctrackType=proctrack/cgroup` in slurm.conf, and restart Slurm",
        ))
    }

    fn select_finding(&self) -> Option<Finding> {
        let removed = self.names("SelectType", "cons_res") && self.is_since((23, 11));
        let Entry { value, line, .. } = self.slurm.entry("SelectType").filter(|_| removed)?;
        Some(SLURM.finding(
            FindingKind::Config,
            format!("{line}: {} will not start: {value} was removed in 23.11", self.slurm_name()),
            "set `SelectType=select/cons_tres` in slurm.conf",
        ))
    }

    /// Up to 22.05, task/cgroup sets a limit whatever is scheduled.
    fn consumable_memory_finding(&self) -> Option<Finding> {
        let unlimited =
            self.constrains_memory() && !self.schedules_memory() && self.is_since((23, 2));
        unlimited.then(|| SLURM.finding(
            FindingKind::Unlimited,
            "cgroup.conf asks for a memory limit, but memory is not a consumable resource in \
             SelectTypeParameters, so no job gets one",
            "use a `SelectTypeParameters` with memory in it, such as CR_Core_Memory, and set DefMemPerCPU",
        ))
    }

    fn over_memory_kill_finding(&self) -> Option<Finding> {
        let both = self.names("JobAcctGatherParams", "overmemorykill")
            && self.constrains_memory()
            && !self.is_before((18, 8));
        let line = &self.slurm.entry("JobAcctGatherParams").filter(|_| both)?.line;
        Some(SLURM.finding(
            FindingKind::Config,
            format!(
                "{line}: {} will not start: OverMemoryKill and task/cgroup cannot both limit memory",
                self.slurm_name()
            ),
            format!("remove OverMemoryKill from {line}"),
        ))
    }

    fn disabled_finding(&self) -> Option<Finding> {
        let disabled = self.cgroup.word("CgroupPlugin") == "disabled";
        let needs = CGROUP_PLUGINS.iter().find(|key| disabled && self.loads(key))?;
        let line = &self.cgroup.entry("CgroupPlugin")?.line;
        Some(SLURM.finding(
            FindingKind::Config,
            format!(
                "{line}: {} will not start: cgroups are disabled, and {needs} needs them",
                self.slurm_name()
            ),
            "set `CgroupPlugin=autodetect` in cgroup.conf",
        ))
    }

    fn task_plugin_finding(&self) -> Option<Finding> {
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
                FindingKind::Unlimited,
                evidence,
                format!("set `TaskPlugin={plugins}` in slurm.conf, and restart Slurm"),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn glob_silence_allows_a_pattern_from_25_05_and_only_outside_slurm_conf() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let findings = |slurm, cgroup, version: &str| {
            let read = |text: &str| {
                std::fs::write(&file, text).unwrap();
                Conf::read(file.path()).unwrap()
            };
            Settings { slurm: read(slurm), cgroup: read(cgroup), version: version.parse().ok() }
                .key_findings()
                .len()
        };
        let (flag, pattern) = ("DebugFlags=Steps,GLOB_SILENCE", "Include cgroup.d/*.conf");
        assert_eq!(findings(flag, pattern, "25.05"), 0);
        assert_eq!(findings(flag, pattern, "24.11"), 1);
        assert_eq!(findings("", pattern, "25.05"), 1);
        assert_eq!(findings(flag, "Include gone.conf", "25.05"), 1);
        assert_eq!(findings("DebugFlags=GLOB_SILENCE\nInclude *.conf", "", "25.05"), 1);
    }
}
