//! Runs the shell health checks that we ship, with stand-ins for cgsteward and the schedulers.
#![cfg(test)]

use std::fs;
use std::process::Command;

use tempfile::TempDir;

/// The checks are sourced, so that these functions stand in for the commands.
const STAND_INS: &str = r#"
cgsteward() {
  echo "$LINE"
  case $LINE in OK:*) return 0 ;; WARNING:*) return 1 ;; CRITICAL:*) return 2 ;; *) return 3 ;; esac
}
timeout() { shift; "$@"; }
sinfo() { cat "$STATE/sinfo"; }
scontrol() {
  case $3 in State=DRAIN) echo "drained ${4#Reason=}" ;; *) echo "idle ${4#Reason=}" ;; esac >"$STATE/sinfo"
}
die() { shift; eval printf %s "'$*'"; }
"#;

const CRITICAL: &str = "CRITICAL: 1 device_held, 2 leaked; not checked: history";
const REASON: &str = "device_held (cgsteward: CRITICAL: 1 device_held, 2 leaked)";
const OK: &str = "OK: no findings, 0 running";
/// These neither confirm a fault nor rule it out. The last is what a crash prints.
const INCONCLUSIVE: [&str; 5] = [
    "WARNING: 1 stray; undecided: stray, stuck, device_held",
    "WARNING: 1 device_held; undecided: device_held",
    "OK: no findings, 0 running; not checked: processes; undecided: leaked, orphan",
    "UNKNOWN: no result in 4s",
    "",
];

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        node.set_slurm_state("idle none");
        node
    }

    fn set_slurm_state(&self, state: &str) {
        fs::write(self.0.path().join("sinfo"), state).unwrap();
    }

    fn run(&self, shell: &str, script: &str, line: &str) -> String {
        let output = Command::new(shell)
            .args(["-c", &format!("{STAND_INS}{script}")])
            .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/health-checks"))
            .envs([("LINE", line), ("CGSTEWARD", "cgsteward"), ("SLURMD_NODENAME", "n1")])
            .envs([("STATE", self.0.path()), ("CGSTEWARD_STATE_DIR", self.0.path())])
            .output()
            .unwrap();
        assert!(output.stderr.is_empty(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }
}

/// Runs one check while `cgsteward check` prints the line. Returns why the node is then out of service.
type HealthCheck = fn(&Node, &str) -> Option<String>;

fn slurm(node: &Node, line: &str) -> Option<String> {
    let state = node.run("sh", "(. ./slurm-health-check); sinfo", line);
    state.trim_end().strip_prefix("drained ").map(str::to_owned)
}

fn nhc(node: &Node, line: &str) -> Option<String> {
    let outcome = node.run("bash", ". ./cgsteward.nhc; check_cgsteward && printf passed", line);
    (outcome != "passed").then_some(outcome)
}

fn htcondor(node: &Node, line: &str) -> Option<String> {
    let ad = node.run("sh", r#"set -- "$STATE"; . ./htcondor-health-check"#, line);
    assert!(ad.contains(&format!("CgstewardSummary = \"{line}\"\n")), "{ad}");
    let reason = ad.lines().find_map(|line| line.strip_prefix("CgstewardReason = ")).unwrap();
    ad.contains("CgstewardStatus = 2\n").then(|| reason.trim_matches('"').to_owned())
}

fn drains_only_if_critical_and_until_the_fault_is_seen_gone(check: HealthCheck) {
    // A finding that is not undecided has an excuse. A doubt about another kind holds no node back.
    for healthy in
        [OK, "WARNING: 1 stray, 1 device_held", "OK: no findings, 0 running; undecided: orphan"]
    {
        let node = Node::new();
        for line in INCONCLUSIVE.into_iter().chain([healthy]) {
            assert_eq!(check(&node, line), None, "{line}");
        }
        for line in [CRITICAL].into_iter().chain(INCONCLUSIVE) {
            assert_eq!(check(&node, line).as_deref(), Some(REASON), "{line}");
        }
        for line in [healthy].into_iter().chain(INCONCLUSIVE) {
            assert_eq!(check(&node, line), None, "{line}");
        }
    }
}

#[test]
fn slurms_check_drains_only_if_critical_and_until_the_fault_is_seen_gone() {
    drains_only_if_critical_and_until_the_fault_is_seen_gone(slurm);
}

#[test]
fn nhcs_check_drains_only_if_critical_and_until_the_fault_is_seen_gone() {
    drains_only_if_critical_and_until_the_fault_is_seen_gone(nhc);
}

#[test]
fn htcondors_check_drains_only_if_critical_and_until_the_fault_is_seen_gone() {
    drains_only_if_critical_and_until_the_fault_is_seen_gone(htcondor);
}

#[test]
fn a_drain_by_the_first_release_loses_its_evidence_and_is_undone() {
    let node = Node::new();
    let old = "cgsteward: CRITICAL: 1 stray (slurm job 1: 9 (x, uid 1002))";
    for (line, reason) in [(CRITICAL, Some(REASON)), (INCONCLUSIVE[0], Some(old)), (OK, None)] {
        node.set_slurm_state(&format!("drained {old}"));
        assert_eq!(slurm(&node, line).as_deref(), reason);
    }
}

#[test]
fn a_node_that_slurm_reboots_is_resumed_only_afterwards() {
    let node = Node::new();
    for (state, is_resumed) in [("draining@", false), ("reboot^", false), ("drained", true)] {
        node.set_slurm_state(&format!("{state} {REASON} : reboot issued"));
        let state = node.run("sh", "(. ./slurm-health-check); sinfo", OK);
        assert_eq!(state.starts_with("idle"), is_resumed, "{state}");
    }
}

#[test]
fn a_drain_by_a_person_is_neither_undone_nor_reworded() {
    let node = Node::new();
    let (before, after) = (format!("bad DIMM, was {REASON}"), format!("{REASON} keep out (Bob)"));
    for reason in ["bad DIMM", "cgsteward: on trial", &before, &after] {
        node.set_slurm_state(&format!("drained {reason}"));
        for line in [CRITICAL, OK] {
            assert_eq!(slurm(&node, line).as_deref(), Some(reason));
        }
    }
}

#[test]
fn slurms_scripts_find_its_commands_beside_the_daemon_that_runs_them() {
    let prefix = TempDir::new().unwrap();
    // Another test's child would keep a file that this process writes busy, so a shell writes them.
    let install = r#"
mkdir sbin bin own && cp /bin/sh sbin/slurmd
stand_in() { printf '#!/bin/sh\n%s\n' "$2" >"$1" && chmod +x "$1"; }
stand_in own/cgsteward "echo '$LINE'"
stand_in bin/sinfo 'echo idle none'
stand_in bin/scontrol 'echo "$3"'
PATH=$PWD/own sbin/slurmd -c '"$CHECK"; true'
"#;
    let check = concat!(env!("CARGO_MANIFEST_DIR"), "/health-checks/slurm-health-check");
    let mut shell = Command::new("sh");
    shell.args(["-c", install]).current_dir(&prefix);
    shell.envs([("CHECK", check), ("LINE", CRITICAL), ("SLURMD_NODENAME", "n1")]);
    let output = shell.output().unwrap();
    assert_eq!(output.stdout, b"State=DRAIN\n", "{output:?}");

    let script = fs::read_to_string(check).unwrap();
    let search = script.split("\n\n").find(|part| part.contains("ancestor=$PPID")).unwrap();
    assert!(include_str!("../hooks/slurm-unkillable-step").contains(search));
}

#[test]
fn the_service_sees_a_host_name_that_is_set_after_its_start() {
    let mut unit = include_str!("../packaging/cgsteward.service").lines();
    assert!(!unit.any(|line| line.starts_with("ProtectHostname")));
}
