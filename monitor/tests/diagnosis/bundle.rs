//! What a bundle holds, and what it must not.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::time::SystemTime;

use cgsteward_tests::read;
use serde_json::{Value, json};

use crate::{BINARY, Node};

/// Every planted name, path, address and secret has one of these in it.
const PLANTED: [&str; 5] = ["zq", "4242424", "10.9.8.7", "caf", "$2y$"];

fn plant(node: &Node) {
    node.write(
        "config.d/zqsite.toml",
        "kill = { exempt_users = ['zqexempt', 42424241], exempt_executables = ['zqserver', '/opt/zq/x'] }
         outside.exempt_groups = ['zqstaff']
         leftovers.exempt_paths = ['/dev/shm/zq data']
         slurm.node_name = 'zqnode'
         web.config_file = 'HERE/zqweb.yml'",
    );
    let hash = bcrypt::hash_with_result("zqpassword", 4)
        .unwrap()
        .format_for_version(bcrypt::Version::TwoY);
    node.write("zqweb.yml", &format!("basic_auth_users: {{zqscraper: '{hash}'}}"));
    node.write(
        "slurm.conf",
        "Epilog=/zqapps/epilog\nHealthCheckProgram=/zqapps/cgsteward/slurm-health-check\n",
    );
    node.write("cgroup.conf", "zq 10.9.8.7 caf\u{e9}\n");
    node.write("tree/zqnode_slurmstepd.scope/job_4000000008/step_0/zq own/cgroup.procs", "");

    let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
    let record = json!({
        "schema": 1, "time": time, "action": "purge", "phase": "result", "result": "done",
        "scheduler": "cgsteward", "job": "zq thesis", "user": "zqalice", "zqfield": {"zqkey": 1},
        "evidence": "zqalice (uid 42424242) left /dev/shm/zq a b, and zqbob's \"/zq c/d\" on zqhost:/export, 10.9.8.7",
        "processes": [{"pid": 7, "uid": 42_424_242, "comm": "zq\u{1b}[2J sim"}],
        "files": [{"kind": "tmpfs", "path": "/dev/shm/zq a b", "uid": 42_424_242, "bytes": 4096}],
    });
    node.write("audit", &format!("{record}\n{{\"torn\": \"zqcarol\n"));
    let facts = [
        json!({"event": "started", "supervisor": null}),
        json!({"event": "described", "uid": 42_424_242, "user": "zqalice", "array_id": "zqarray"}),
        json!({"event": "moved", "pid": 9, "by": "pid 8 (zqmover, uid 42424243)", "to": "/user.slice/user-42424243.slice/zq.scope"}),
        json!({"event": "finding", "kind": "stray", "evidence": "9 (zqtool, uid 42424242) holds /home/zqalice/x"}),
        json!({"event": "ended"}),
    ];
    let lines = facts.map(|mut fact| {
        (fact["format"], fact["time"]) = (json!(1), json!(time));
        (fact["scheduler"], fact["job"]) = (json!("slurm"), json!("7"));
        format!("{fact}\n")
    });
    node.write("history.jsonl", &lines.concat());
    node.write("bin/journalctl", "#!/bin/sh\necho 'WARN stray: zqdave runs ./zq.sh'\n");
}

/// Writes a bundle, and checks that nothing planted is in it.
fn bundle(node: &Node, timeout: &str) -> Value {
    let answer = node.json(&format!("bundle --timeout {timeout}"));
    let file = node.path(answer["file"].as_str().unwrap());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    let text = read(&file);
    let directory = node.0.path().file_name().unwrap().to_str().unwrap();
    for planted in PLANTED.into_iter().chain([directory]) {
        assert_eq!(text.lines().find(|line| line.contains(planted)), None, "{planted}");
    }
    serde_json::from_str(&text).unwrap()
}

#[test]
fn no_planted_name_survives_and_each_has_one_alias() {
    let node = Node::new();
    plant(&node);
    let _daemon = node.daemon(BINARY.as_ref());
    let bundle = bundle(&node, "10m");
    let parts = &bundle["parts"];
    for part in ["config", "mounts", "check-config", "doctor", "status", "history", "log"] {
        assert!(!parts[part].is_null(), "{part}: {}", bundle["failed"]);
    }
    assert_eq!(bundle["about"]["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(parts["config"]["ebpf.enabled"], false);
    assert_eq!(parts["doctor"]["jobs"][0]["id"], "4000000008");

    let [record] = &parts["audit"].as_array().unwrap()[..] else { panic!("{}", parts["audit"]) };
    let alias = |value: &Value| value.as_str().unwrap().to_owned();
    let (user, file) = (alias(&record["user"]), &record["files"][0]);
    let (uid, path) = (alias(&file["uid"]), alias(&file["path"]));
    assert!(user.starts_with("user") && path.starts_with("/dev/shm/path"), "{record}");
    assert!(
        alias(&record["evidence"]).starts_with(&format!("{user} (uid {uid}) left {path}, and"))
    );
    let jobs = parts["history"]["jobs"].as_array().unwrap();
    let job = jobs.iter().find(|job| job["id"] == "7").unwrap();
    assert_eq!((alias(&job["user"]), alias(&job["uid"])), (user, uid));
}

#[test]
fn our_own_messages_stay_readable() {
    let node = Node::new();
    let (bundle, doctor) = (bundle(&node, "10m"), node.json("doctor"));
    let is_plain = |note: &&Value| !note.to_string().contains(node.0.path().to_str().unwrap());
    let notes = Vec::from_iter(doctor["notes"].as_array().unwrap().iter().filter(is_plain));
    let kept = &bundle["parts"]["doctor"];
    assert!(notes.len() >= 4, "{doctor}");
    assert!(notes.iter().all(|note| kept["notes"].as_array().unwrap().contains(note)), "{kept}");

    let kinds = |memory: &Value| {
        Vec::from_iter(memory["by_kind"].as_array().unwrap().iter().map(|it| it["kind"].clone()))
    };
    assert_eq!(kinds(&bundle["parts"]["memory"]), kinds(&node.json("memory")));
    let text = bundle.to_string();
    let mut fields = text.split("\":").filter_map(|before| before.rsplit('"').next());
    assert_eq!(fields.find(|field| field.starts_with("word")), None);
}

#[test]
fn a_part_that_fails_or_hangs_is_named_and_stops_nothing() {
    let node = Node::new();
    node.write("config.d/zq.toml", "zqkey = 'zqsecret'");
    assert!(Command::new("mkfifo").arg(node.path("audit")).status().unwrap().success());
    let bundle = bundle(&node, "2s");
    assert_eq!(bundle["failed"]["audit"], "no result in 2s");
    assert!(bundle["failed"]["config"].as_str().unwrap().contains("line 1: unknown field"));
    assert!(bundle["failed"]["doctor"].is_string() && bundle["parts"]["mounts"].is_array());
}

#[test]
fn a_command_that_hangs_is_given_up() {
    let node = Node::new();
    assert!(Command::new("mkfifo").arg(node.path("web.yml")).status().unwrap().success());
    node.write("config.d/a.toml", "web.config_file = 'web.yml'");
    assert_eq!(bundle(&node, "2s")["failed"]["check-config"], "no result in 2s");
}

#[test]
fn it_writes_through_no_link_and_over_no_file() {
    let node = Node::new();
    symlink("target", node.path("link")).unwrap();
    for name in ["link", "config"] {
        assert_eq!(node.run(&format!("bundle --output {name}")).status.code(), Some(2));
    }
    assert!(!node.path("target").exists());
}
