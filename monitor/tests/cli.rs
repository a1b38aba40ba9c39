//! The command line, on files alone. No test here reads or changes this machine's cgroups.
#![cfg(test)]

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

struct Site(TempDir);

impl Site {
    fn new(files: &[(&str, &str)]) -> Self {
        let site = Self(TempDir::new().unwrap());
        for (name, text) in [
            ("config", "ebpf.enabled = false\nslurm.bin_dir = 'none'\nhtcondor.bin_dir = 'none'"),
            ("tree/cgroup.procs", ""),
        ]
        .iter()
        .chain(files)
        {
            let file = site.0.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        site
    }

    /// The exit status, and both outputs together.
    fn run(&self, arguments: &str) -> (i32, String) {
        let shared = "--config config --cgroup-root tree --socket socket --audit-log audit";
        let mut command = Command::new(env!("CARGO_BIN_EXE_cgsteward"));
        let output = command
            .args(arguments.split(' ').chain(shared.split(' ')))
            .current_dir(&self.0)
            .output()
            .unwrap();
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }

    fn findings(&self, version: &str) -> Vec<String> {
        let (_, output) =
            self.run(&format!("doctor --json --slurm-conf slurm.conf --slurm-version {version}"));
        let report: Value = serde_json::from_str(&output).unwrap();
        let brief = |finding: &Value| {
            ["kind", "evidence", "advice"].map(|field| finding[field].as_str().unwrap()).join(" | ")
        };
        report["findings"].as_array().unwrap().iter().map(brief).collect()
    }
}

const SLURM_CONF: (&str, &str) = ("slurm.conf", "TaskPlugin=task/affinity,task/cgroup\n");

#[test]
fn a_copied_tree_is_scanned_and_never_changed() {
    let procs = "tree/n\x1b[2J_slurmstepd.scope/job_4000000008/step_0/cgroup.procs";
    let site = Site::new(&[(procs, "")]);
    let (status, output) = site.run("scan");
    assert!(
        status == 0
            && output.contains(r"n\x1b[2J_slurmstepd.scope/job_4000000008")
            && !output.contains('\x1b')
    );
    let (status, output) = site.run("clean --grace 0s");
    assert!(status == 1 && output.contains("it can be scanned, but not changed"), "{output}");
    assert!(site.0.path().join(procs).exists());
}

#[test]
fn an_empty_node_says_where_we_looked() {
    let site = Site::new(&[]);
    let tree = site.0.path().canonicalize().unwrap().join("tree");
    assert!(
        site.run("scan")
            .1
            .contains(&format!("no scheduler tree found; looked in {}", tree.display()))
    );
}

#[test]
fn bad_usage_and_bad_config_exit_2_but_make_check_unknown() {
    let site = Site::new(&[("slurm.conf", "Include slurm.conf\n")]);
    for arguments in [
        "scan --grace soon",
        "scan --grace 1M",
        "daemon --enforce all",
        "scan --cgroup-root gone",
        "doctor --slurm-conf gone",
        "doctor --slurm-conf slurm.conf",
    ] {
        assert_eq!(site.run(arguments).0, 2, "{arguments}");
    }
    let site = Site::new(&[("config", "\ngrase = '1s'")]);
    let (status, output) = site.run("scan");
    assert!(status == 2 && output.contains("line 2: unknown field `grase`"), "{output}");
    assert_eq!(site.run("check"), (3, "UNKNOWN: the config or a flag is not valid\n".to_owned()));
    assert!(site.run("check --evidence").1.contains("line 2: unknown field `grase`"));
    for arguments in ["status", "reload"] {
        let (status, output) = site.run(arguments);
        assert!(status == 2 && output.contains("line 2: unknown field `grase`"), "{output}");
    }
}

#[test]
fn a_misspelt_account_is_named_and_stops_no_command() {
    let settings = "ebpf.enabled = false\nslurm.bin_dir = 'none'\nhtcondor.bin_dir = 'none'";
    let site = Site::new(&[("config", &format!("{settings}\nkill.exempt_users = ['rooot']"))]);
    for arguments in ["scan", "doctor", "doctor --json"] {
        let (status, output) = site.run(arguments);
        assert!(status == 0 && output.contains("config: no user"), "{arguments}: {output}");
        assert!(output.contains("rooot"), "{arguments}: {output}");
    }
}

#[test]
fn the_advice_for_case_b_depends_on_the_release() {
    let defaulted = Site::new(&[SLURM_CONF, ("cgroup.conf", "ConstrainRAMSpace=yes\n")]);
    assert!(defaulted.findings("17.11")[0].contains("set `ConstrainKmemSpace=no`"));
    assert!(defaulted.findings("18.08").is_empty());

    let set = Site::new(&[
        SLURM_CONF,
        ("cgroup.conf", "ConstrainKmemSpace=no\nconstrainkmemspace=YES\nConstrainRAMSpace=yes"),
    ]);
    assert!(set.findings("22.05")[0].contains("cgroup.conf line 2"));
    let fatal = set.findings("23.11");
    assert!(
        fatal.len() == 2
            && fatal
                .iter()
                .all(|finding| finding.contains("will not start") && !finding.contains("=no"))
    );
}

#[test]
fn the_highest_level_that_lacks_a_controller_is_named() {
    let site = Site::new(&[
        SLURM_CONF,
        ("cgroup.conf", "ConstrainRAMSpace=yes\n"),
        ("tree/cgroup.controllers", "cpuset cpu io memory\n"),
        ("tree/system.slice/cgroup.controllers", "cpu\n"),
        ("tree/system.slice/slurmstepd.scope/cgroup.controllers", "cpu\n"),
    ]);
    let [finding] = &site.findings("24.11")[..] else { panic!("{:?}", site.findings("24.11")) };
    assert!(
        finding.starts_with("controller_missing") && finding.contains("tree/system.slice, whose")
    );
}

#[test]
fn configs_that_sites_publish_are_judged_as_slurm_would() {
    const RAM: &str = "ConstrainRAMSpace=yes";
    const CR_CORE: &str = "TaskPlugin=task/cgroup\nSelectTypeParameters=CR_Core";
    for (version, slurm, cgroup, expected) in [
        (
            "24.11",
            "ProctrackType=proctrack/linuxproc",
            "",
            Some(("config", "can outlive their job")),
        ),
        ("24.11", CR_CORE, RAM, Some(("unlimited", "not a consumable resource"))),
        ("23.02", "TaskPlugin=task/cgroup", RAM, Some(("unlimited", "not a consumable resource"))),
        ("24.11", "TaskPlugin=task/cgroup", RAM, None),
        ("22.05", CR_CORE, RAM, None),
        (
            "24.11",
            "TaskPlugin=task/cgroup\nJobAcctGatherParams=UsePss,OverMemoryKill",
            RAM,
            Some(("config", "will not start: OverMemoryKill")),
        ),
        ("24.11", "JobAcctGatherParams=OverMemoryKill", "", None),
        (
            "24.11",
            "SelectType=select/cons_res",
            "",
            Some(("config", "will not start: select/cons_res")),
        ),
        ("23.02", "SelectType=select/cons_res", "", None),
        ("24.11", "", "CgroupPlugin=disabled", Some(("config", "ProctrackType needs them"))),
        ("17.11", "TaskPlugin=task/none", "", None),
        ("24.11", "", "CgroupAutomount=yes", None),
        ("26.05", "PowerAction=off Location=slurmd Program=/sbin/poweroff", "", None),
    ] {
        let found = Site::new(&[("slurm.conf", slurm), ("cgroup.conf", cgroup)]).findings(version);
        let agrees = match (&found[..], expected) {
            ([finding], Some((kind, words))) => {
                finding.starts_with(kind) && finding.contains(words)
            }
            (found, expected) => found.is_empty() && expected.is_none(),
        };
        assert!(agrees, "{version} {slurm} {cgroup}: {found:?}");
    }
}

#[test]
fn a_key_that_slurm_ignores_is_a_note() {
    let site = Site::new(&[SLURM_CONF, ("cgroup.conf", "CgroupAutomount=yes")]);
    let (_, output) = site.run("doctor --slurm-conf slurm.conf --slurm-version 24.11");
    assert!(
        output.contains("note: cgroup.conf line 1: Slurm 24.11 ignores CgroupAutomount"),
        "{output}"
    );
}

#[test]
fn every_released_command_keeps_its_name() {
    let commands = "daemon scan status clean events dying reclaim doctor check run alloc attach release reload top generate";
    for command in commands.split(' ') {
        assert_eq!(Site::new(&[]).run(&format!("{command} --help")).0, 0, "{command}");
    }
}
