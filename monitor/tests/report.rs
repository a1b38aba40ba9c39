//! `report` over the files of many nodes.
#![cfg(test)]

use std::fs;
use std::process::{Command, Output};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

/// A node that has watched for a week. On `n7` a purge would have taken a file that was used again.
fn node(name: &str) -> Value {
    let sum = |action: &str, count: u64, later_alive: u64| {
        let names = |top: &str| {
            Value::Object((0..100).map(|n| (format!("{top}/{name}-{n}"), 1.into())).collect())
        };
        let case = json!({
            "node": name, "time": "2027-01-01T06:00:00.000Z", "subject": "slurm job 1", "user": "al",
            "evidence": "another job or a login later used some of /dev/shm/al\u{1b}[2J",
        });
        let if_used = |item: Value| if later_alive > 0 { vec![item] } else { Vec::new() };
        json!({
            "action": action, "enforced": false, "count": count, "users": ["al", name],
            "later_alive": later_alive, "exempted_since": 0, "pending": 1, "partly_followed": 0,
            "freed": {"bytes": 1024}, "programs": names("/opt"), "paths": names("/dev/shm"),
            "cases": if_used(case),
            "would_spare": {"exempt_executables": [], "exempt_paths": if_used("/dev/shm/${USER}".into())},
        })
    };
    let enforce = if name == "n1" { json!(["remove", "reclaim"]) } else { json!(["remove"]) };
    json!({
        "schema": 1, "from": "2026-12-26T00:00:00.000Z", "until": "2027-01-02T00:00:00.000Z",
        "repairs": [sum("kill", 3, 0), sum("purge", 2, (name == "n7").into())],
        "nodes": {name: {"watched_seconds": 604_800, "is_watching": true, "enforce": enforce, "unjudged": {}, "has_dropped": false}},
        "findings": {"stray": 3},
        "exemptions": {"exempt_executables": ["tmux"], "exempt_paths": ["/dev/shm/site"]},
    })
}

fn report(files: &[(String, String)], flags: &[&str]) -> Output {
    let dir = TempDir::new().unwrap();
    files.iter().for_each(|(name, text)| fs::write(dir.path().join(name), text).unwrap());
    let mut command = Command::new(env!("CARGO_BIN_EXE_cgsteward"));
    command.arg("report").args(flags).args(files.iter().map(|(name, _)| name));
    command.current_dir(&dir).output().unwrap()
}

fn json_of(files: &[(String, String)]) -> Value {
    serde_json::from_slice(&report(files, &["--json"]).stdout).unwrap()
}

fn file(name: &str, text: impl ToString) -> (String, String) {
    (name.to_owned(), text.to_string())
}

fn fleet(nodes: u32) -> Vec<(String, String)> {
    (1..=nodes).map(|n| file(&format!("n{n}.json"), node(&format!("n{n}")))).collect()
}

/// The CPU time of this process's children that have ended, which a busy machine does not stretch.
fn cpu_of_children() -> Duration {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    Duration::from_millis(ticks.map(|ticks| ticks.parse::<u64>().unwrap() * 10).sum())
}

#[test]
fn five_hundred_nodes_are_summed_within_a_second_and_one_use_holds_a_repair_back() {
    let (files, before) = (fleet(500), cpu_of_children());
    let sum = json_of(&files);
    let cpu = cpu_of_children() - before;
    assert!(cpu <= Duration::from_secs(1), "{cpu:?}");
    let [kill, purge] = &sum["repairs"].as_array().unwrap()[..] else { panic!("{sum}") };
    assert_eq!([&kill["count"], &kill["later_alive"], &kill["freed"]["bytes"]], [1500, 0, 512_000]);
    assert_eq!(
        [&purge["count"], &purge["later_alive"], &sum["findings"]["stray"]],
        [1000, 1, 1500]
    );
    assert_eq!(kill["users"].as_array().unwrap().len(), 501);
    assert_eq!(sum["advice"]["enforce"], json!(["remove", "kill"]));
}

#[test]
fn the_report_ends_with_a_config_that_keeps_the_sites_own_exemptions() {
    let text = String::from_utf8(report(&fleet(8), &[]).stdout).unwrap();
    for said in [
        "Each was watched for 7days.",
        "Not yet: purge, since 1 of 16",
        "Before you enforce kill, ",
        "would stop reclaim on n1.",
        r"/dev/shm/al\u{1b}[2J",
    ] {
        assert!(text.contains(said), "{text}");
    }
    let config: toml::Table = text.rsplit_once("\n\n").unwrap().1.parse().unwrap();
    let expected = "enforce = ['remove', 'kill']\nleftovers.exempt_paths = ['/dev/shm/${USER}', '/dev/shm/site']";
    assert_eq!(config, expected.parse().unwrap());
}

#[test]
fn each_way_of_gathering_and_saving_gives_the_same_sum() {
    let nodes = || (1..=8).map(|n| format!("n{n}"));
    let each = |line: &dyn Fn(&str) -> String| {
        vec![file("all", String::from_iter(nodes().map(|it| line(&it))))]
    };
    let rule = "-".repeat(15);
    let indented =
        nodes().map(|it| file(&it, format!("\u{feff}{:#}\n", node(&it)).replace('\n', "\r\n")));
    let racks = fleet(8).chunks(4).map(json_of).collect::<Vec<_>>();
    let expected = json_of(&fleet(8));
    for files in [
        each(&|name| format!("{}\n\n", node(name))),
        each(&|name| format!("{name}: {}\r\n", node(name))),
        each(&|name| {
            format!(
                "{name}: {}\n",
                node(name).to_string().replace(&format!("{{\"{name}\":"), "{\"localhost\":")
            )
        }),
        each(&|name| format!("{rule}\n{name}\n{rule}\n{}\n", node(name))),
        indented.collect(),
        vec![file("a", &racks[0]), file("b", &racks[1])],
    ] {
        assert!(json_of(&files) == expected, "{}", &files[0].1[..60]);
    }
}

#[test]
fn a_torn_or_foreign_file_is_named_and_skipped() {
    let whole = node("n9").to_string();
    let bad = [
        file("torn", &whole[..500]),
        file("scan", r#"{"schema": 1, "jobs": [], "findings": []}"#),
        file("later", whole.replace(r#""schema":1"#, r#""schema":2"#)),
        file("empty", ""),
        file("notes", "a\nb\nc\nd\n"),
        file("twice", node("n1")),
        file("clush", format!("n3: {}\nn4: ssh: no route\nn5: {}", node("n3"), &whole[..500])),
    ];
    let output = report(&[fleet(2), bad.to_vec()].concat(), &["--json"]);
    let expected = [
        "torn, line 1: it is cut short",
        "scan: it is not what `cgsteward report --json` prints",
        "later: it has schema 2, not 1",
        "empty: it is empty",
        "notes: it is not JSON: expected value at line 1 column 1",
        "twice: an earlier report has node n1 already",
        "clush, line 2: it is no report: n4: ssh: no route",
        "clush, line 3 (n5): it is cut short",
    ];
    let said = String::from_iter(expected.map(|reason| format!("cgsteward: skipped {reason}\n")));
    assert_eq!((output.status.code(), String::from_utf8(output.stderr).unwrap()), (Some(0), said));
    let sum: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&sum["repairs"][0]["count"], &sum["skipped"]), (&json!(9), &json!(expected)));
    assert_eq!(report(&bad[..5], &[]).status.code(), Some(1));
}
