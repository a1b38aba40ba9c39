//! The probes report exactly what happened.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cgsteward_tests::cgroup::{attach, destroy, is_v1, make, mount};
use cgsteward_tests::steward::{Steward, json_lines, text};
use cgsteward_tests::{fake, sh, wait_for, wait_until};

#[test]
fn a_known_sequence_gives_exactly_those_events() {
    let root = make(mount("freezer").join("watched"));
    let steward = Steward::new("");
    let _events = steward.start(&format!("events --json --cgroup-root {}", root.display()));
    wait_until("the probes", || steward.log().contains("watching"));

    let outside = make(mount("freezer").join("outside"));
    let task = fake::task();
    let (job, odd) = (make(root.join("_x_slot1@h")), make(root.join("a\x1b[2J\u{e9}")));
    let inodes = [&root, &job, &odd].map(|dir| dir.metadata().unwrap().ino());
    attach(&job, task.pid());
    attach(&odd, task.pid());
    attach(&outside, task.pid());
    [&job, &odd].iter().for_each(|dir| fs::remove_dir(dir).unwrap());

    let [top, job, odd] = ["/watched", "/watched/_x_slot1@h", r"/watched/a\x1b[2J\xc3\xa9"];
    let expected = [
        ("mkdir", job),
        ("mkdir", odd),
        ("populated", job),
        ("populated", top),
        ("attach", job),
        ("populated", odd),
        ("emptied", job),
        ("attach", odd),
        ("emptied", odd),
        ("emptied", top),
        ("attach", "/outside"),
        ("rmdir", job),
        ("rmdir", odd),
    ];
    let events = wait_for("the last event", || {
        let events = json_lines(&fs::read_to_string(steward.file("out")).unwrap());
        events
            .last()
            .is_some_and(|last| last["event"] == "rmdir" && last["path"] == odd)
            .then_some(events)
    });
    let seen: Vec<_> =
        events.iter().map(|event| (text(&event["event"]), text(&event["path"]))).collect();
    assert_eq!(seen, expected);
    for event in events.iter().filter(|event| event["path"] != "/outside") {
        assert_eq!(
            event["id"],
            inodes[[top, job, odd].iter().position(|path| event["path"] == *path).unwrap()]
        );
        assert_eq!(event["hierarchy"], if is_v1() { "freezer" } else { "unified" });
        assert_eq!(event["pid"], std::process::id());
        assert_eq!(event["job"] == "slot1", event["path"] == job || event["from"] == job);
    }
    assert_eq!((&events[7]["task"], text(&events[7]["from"])), (&task.pid().into(), job));
    [root, outside].iter().for_each(|dir| destroy(dir));
}

#[test]
fn a_closed_pipe_ends_the_stream_quietly() {
    let dir = mount("freezer").join("piped").display().to_string();
    let churn = format!("until [ -s /tmp/status ]; do mkdir {dir}; rmdir {dir}; sleep 0.2; done");
    sh(&format!(
        "rm -f /tmp/status; (cgsteward events 2>/tmp/said; echo $? >/tmp/status) | head -1 & {churn}"
    ));
    assert_eq!(sh("cat /tmp/status /tmp/said"), "0\ncgsteward: watching cgroup events");
}
