//! What `doctor` says of the daemon, and of each scheduler's hooks.

use std::process::Command;

use cgsteward_tests::wait_for;
use serde_json::{Value, json};

use crate::{BINARY, Node};

const CALLS_EPILOG: &str = "#!/bin/sh\ncgsteward epilog || true\nexit 0\n";
const CALLS_CHECK: &str = "#!/bin/sh\nline=$(cgsteward check)\n";

impl Node {
    /// The status and the detail of one check, and then every finding and note.
    fn verdict(&self, name: &str) -> String {
        let report = wait_for("the daemon's answer, if there is one", || {
            let report = self.json("doctor");
            (!report["checks"].to_string().contains("in time")).then_some(report)
        });
        let checks = report["checks"].as_array().unwrap();
        let check = checks.iter().find(|check| check["name"] == name).expect(name);
        let status = check["status"].as_str().unwrap();
        format!("{status} {} {} {}", check["detail"], report["findings"], report["notes"])
    }

    #[track_caller]
    fn expect(&self, name: &str, status: &str, words: &str) {
        let verdict = self.verdict(name);
        assert!(verdict.starts_with(status) && verdict.contains(words), "{words}: {verdict}");
    }
}

#[test]
fn what_is_not_installed_is_a_note_with_the_line_to_paste() {
    let node = Node::new();
    let report = node.json("doctor");
    assert_eq!(report["findings"], json!([]));
    for line in [
        "`systemctl enable --now cgsteward`",
        "`Epilog=/usr/share/cgsteward/hooks/slurm-epilog`",
        "`HealthCheckInterval=300`",
        "`UnkillableStepProgram=",
    ] {
        assert!(report["notes"].to_string().contains(line), "{line}: {report}");
    }
    node.write("slurm.conf", "Epilog=own\n");
    node.write("own", "#!/bin/sh\n# cgsteward epilog\n");
    node.expect(
        "Slurm epilog",
        "unchecked",
        "add `/usr/bin/cgsteward epilog || true` to your Epilog",
    );
}

#[test]
fn an_epilog_that_cannot_work_is_a_problem_for_doctor_and_not_for_check() {
    let node = Node::new();
    node.write("config.d/a.toml", "check.critical = ['config']");
    node.write("slurm.conf", "Epilog=HERE/epilog.d/*.sh\nEpilog=HERE/another\n");
    node.write("epilog.d/ours.sh", CALLS_EPILOG);
    node.expect("Slurm epilog", "failed", "calls the daemon, which is not running");
    let _daemon = node.daemon(BINARY.as_ref());
    node.expect("Slurm epilog", "passed", "epilog.d/ours.sh");
    for (script, words) in [
        ("cgsteward epilog\n", "run `chmod +x "),
        ("#!/bin/sh\r\ncgsteward epilog\r\n", "CRLF"),
        ("#!/bin/sh\nexit 0\n\ncgsteward epilog\n", "exits just before"),
        ("#!/bin/sh\nHERE/gone/cgsteward epilog\n", "gone/cgsteward does not exist"),
    ] {
        node.write("epilog.d/ours.sh", script);
        node.expect("Slurm epilog", "failed", words);
    }
    assert_eq!(node.json("doctor")["findings"][0]["critical"], false);
    assert!(node.run("reload").status.success());
    assert_eq!(node.json("check --timeout 10m")["status"], "ok");
    // Before 24.05, only the last line counts.
    assert_eq!(node.json("doctor --slurm-version 23.11")["findings"], json!([]));
}

#[test]
fn slurms_health_check_needs_its_file_and_an_interval_but_no_daemon() {
    let node = Node::new();
    let with = |more: &str| {
        node.write(
            "slurm.conf",
            &format!("HealthCheckProgram=HERE/cgsteward/slurm-health-check\n{more}"),
        );
    };
    with("HealthCheckInterval=300");
    node.expect("Slurm health check", "failed", "slurm-health-check does not exist");
    node.write(
        "cgsteward/slurm-health-check",
        include_str!("../../health-checks/slurm-health-check"),
    );
    node.expect("Slurm health check", "passed", "every 300 s");
    for (more, fix) in [
        ("", "HealthCheckInterval=300"),
        ("HealthCheckInterval=0", "HealthCheckInterval=300"),
        ("HealthCheckInterval=60\nHealthCheckNodeState=START_ONLY", "HealthCheckNodeState=ANY"),
    ] {
        with(more);
        node.expect("Slurm health check", "failed", &format!("set `{fix}`"));
    }
}

#[test]
fn htcondors_hook_and_cron_job_are_followed_to_their_scripts() {
    let node = Node::new();
    let mock = "#!/bin/sh\nread -r value 2>/dev/null <HERE/condor/$3 || { echo Not defined >&2; exit 1; }\necho \"$value\"\n";
    node.write("bin/condor_config_val", mock);
    let set = |key: &str, value: &str| node.write(&format!("condor/{key}"), &format!("{value}\n"));
    set("CONDOR_VERSION", "23.9.6");
    node.expect("HTCondor job hook", "unchecked", "first upgrade to HTCondor 24.8");
    set("CONDOR_VERSION", "24.8.1");
    node.expect("HTCondor job hook", "unchecked", "60-cgsteward-hook.conf");
    set("STARTER_DEFAULT_JOB_HOOK_KEYWORD", "SITE");
    node.expect("HTCondor job hook", "unchecked", "have SITE_HOOK_PREPARE_JOB run");
    set("SITE_HOOK_PREPARE_JOB", "HERE/prepare");
    node.write("prepare", CALLS_EPILOG);
    node.expect("HTCondor job hook", "failed", "calls the daemon, which is not running");

    node.expect("HTCondor health check", "unchecked", "60-cgsteward-check.conf");
    set("STARTD_CRON_JOBLIST", "GPUS, OURS");
    set("STARTD_CRON_OURS_EXECUTABLE", "HERE/health");
    node.write("health", CALLS_CHECK);
    node.expect("HTCondor health check", "failed", "set `STARTD_CRON_OURS_PERIOD = 5m`");
    set("STARTD_CRON_OURS_PERIOD", "5m");
    node.expect("HTCondor health check", "passed", "every 5m; START does not use its result");
}

#[test]
fn pbs_hooks_are_found_under_any_name_and_need_their_event() {
    let node = Node::new();
    node.write("pbs.conf", "PBS_HOME=HERE\n");
    node.expect(
        "PBS epilogue",
        "unchecked",
        "create hook cgsteward_epilogue event=execjob_epilogue",
    );
    node.write("mom_priv/hooks/own.PY", "import pbs\nrun([\"cgsteward\", \"check\"])\n");
    for (attributes, status, words) in [
        ("enabled=false\nevent=exechost_periodic\n", "unchecked", "set hook own enabled = true"),
        ("event=execjob_begin\n", "failed", "set hook own event += exechost_periodic"),
        ("event=exechost_periodic\n", "passed", "own.PY"),
    ] {
        node.write("mom_priv/hooks/own.HK", attributes);
        node.expect("PBS health check", status, words);
    }
}

#[test]
fn a_refused_config_is_a_problem_until_a_reload_succeeds() {
    let node = Node::new();
    let _daemon = node.daemon(BINARY.as_ref());
    node.expect("daemon", "passed", "it answers");
    node.expect("daemon version", "passed", env!("CARGO_PKG_VERSION"));
    node.write("config.d/a.toml", "\nweb.config_file = 'gone.yml'");
    let refusal: Value = node.json("check-config")["error"].clone();
    let reload = node.run("reload");
    assert_eq!(reload.status.code(), Some(2));
    assert!(String::from_utf8(reload.stderr).unwrap().contains(refusal.as_str().unwrap()));
    node.expect("daemon config", "failed", "gone.yml");
    node.write("config.d/a.toml", "");
    assert!(node.run("reload").status.success());
    node.expect("daemon config", "passed", "");
}

#[test]
fn a_daemon_of_another_version_is_a_problem_even_once_its_binary_is_deleted() {
    let (node, version) = (Node::new(), env!("CARGO_PKG_VERSION"));
    let other = version.replace(|c: char| c.is_ascii_digit(), "9");
    // Another process writes the copy, since a file that any of our children has open cannot be run.
    let edit = format!("s/{}/{other}/g", version.replace('.', r"\."));
    let copy = format!("LC_ALL=C sed '{edit}' {BINARY} >other && chmod +x other");
    assert!(
        Command::new("sh").args(["-c", &copy]).current_dir(&node.0).status().unwrap().success()
    );
    let _daemon = node.daemon(&node.path("other"));
    std::fs::remove_file(node.path("other")).unwrap();
    node.expect("daemon version", "failed", &format!("the daemon is version {other}"));
}
