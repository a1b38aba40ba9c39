//! PBS's jobs end only by the word of a pbs_mom that has settled, and die only by its server's.

use std::fs;
use std::os::unix::fs::MetadataExt;

use cgsteward_tests::cgroup::{attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::{self, sleeper};
use cgsteward_tests::leftovers::Tmpfs;
use cgsteward_tests::pbs::{MOM_PRIV, Mom, Pbs, hook_script};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, read, sh, signal, stat, wait_until, write};
use rustix::process::Signal;

use super::Stall;

const REMOVED: &str = "repairs_total{action='remove',result='done'}";

#[test]
fn a_leak_goes_but_no_job_that_is_listed_starting_or_without_a_settled_mom() {
    let (pbs, task) = (Pbs::new(), fake::task());
    let steward = Steward::new(&Pbs::config("1h", "grace = '0s'"));
    let (leaked, running, empty, starting) = ("1.head", "2[3].head", "3.head", "4.head");
    pbs.plant_with(running, task.pid());
    [leaked, empty, starting].iter().for_each(|id| drop(pbs.plant(id)));
    [running, empty].iter().for_each(|id| pbs.set_listed(id, true));
    pbs.set_starting(starting, true);
    let all_unknown = |reason: &str| {
        let report = steward.json("scan");
        let reasons =
            report.list("jobs").iter().map(|job| (text(&job["state"]), text(&job["reason"])));
        assert_eq!(Vec::from_iter(reasons), [("unknown", reason); 4]);
    };

    // A fork of a pbs_mom that has gone has its name, and not its lock.
    let fork = fake::impostor("pbs_mom", "pbs_mom", 0);
    write(format!("{MOM_PRIV}/mom.lock"), fork.pid());
    all_unknown("pbs_mom is not running");
    let mom = Mom::start();
    all_unknown("pbs_mom is starting");
    let daemon = steward.daemon("--enforce remove,kill");
    signal(mom.0.pid(), Signal::STOP);
    wait_until("it to stop", || stat(mom.0.pid())[0] == "T");
    daemon.reload(&Pbs::config("0s", "grace = '0s'"));
    all_unknown("pbs_mom is stopped");
    assert!(steward.audit().is_empty());

    let memory = mount("memory");
    let others = [
        "docker/a/pbs_jobs.service/jobid/5.head",
        "other.service/jobid/6.head",
        "pbs_jobs.service/jobs/7.1",
        "pbs2.service/pbs_jobs/61.head",
    ];
    let others = others.map(|path| make(memory.join(path)));
    signal(mom.0.pid(), Signal::CONT);
    daemon.wait_for_metric(REMOVED, 1);
    daemon.wait_for_advice("leaked", "7.1", "only reports");
    assert_eq!(
        steward.json("scan").states()[..6],
        [
            "2[3].head running",
            "3.head running",
            "4.head running",
            "5.head unknown",
            "6.head unknown",
            "61.head unknown"
        ]
    );
    assert_eq!([leaked, running, empty, starting].map(|id| pbs.has(id)), [false, true, true, true]);
    assert!(others.iter().all(|dir| dir.exists()) && is_alive(task.pid()));
    assert_eq!(steward.audit().len(), 2);
    drop(daemon);
    ["docker", "other.service", "pbs2.service", "pbs_jobs.service"]
        .iter()
        .for_each(|top| destroy(&memory.join(top)));
}

#[test]
fn a_job_that_the_hook_is_making_or_that_is_listed_after_the_decision_stays() {
    let (pbs, _mom) = (Pbs::new(), Mom::start());
    let steward = pbs.steward("grace = '0s'");
    let (daemon, lock) = (steward.daemon("--enforce remove"), pbs.lock());
    pbs.plant("1.head");
    daemon.wait_for_finding("leaked", "1.head", &format!("pid {}", std::process::id()));
    pbs.set_starting("1.head", true);
    drop(lock);
    wait_until("it to run", || daemon.status().states() == ["1.head running"]);
    assert!(pbs.has("1.head") && daemon.metric(REMOVED) == 0.0);
    drop(daemon);

    let steward = pbs.steward("grace = '0s'");
    pbs.plant("2.head");
    let stall = Stall::at_audit(&steward, "clean");
    pbs.set_listed("2.head", true);
    let result = &stall.release(1)[0];
    assert!(text(&result["reason"]).contains("pbs_mom lists it"), "{result}");
    assert!(pbs.has("2.head"));
}

#[test]
fn a_stray_dies_on_the_servers_word_and_an_ended_jobs_orphan_and_file_go_too() {
    let (pbs, mut mom, tmpfs) = (Pbs::new(), Mom::start(), Tmpfs::at("/mnt"));
    let config = "grace = '0s'\nleftovers.keep_for = '0s'\njob_metrics = { enabled = true, interval = '200ms' }";
    let (steward, id) = (pbs.steward(config), "1[2].head");
    let daemon = steward.daemon("--enforce kill,kill_orphans,purge");
    pbs.set_listed(id, true);
    pbs.set_state(id, Some("R"));
    mom.run(&pbs.plant(id), "echo >/mnt/left; sleep 5701 & sleep 5702 &");
    let [stray, orphan] = [5701, 5702].map(sleeper);
    ["freezer", "memory"].iter().for_each(|name| attach(&mount(name), orphan));
    wait_until("its series", || {
        let named =
            |name: &String| name.contains(r#"job_id="1[2].head""#) && name.contains("alice");
        daemon.metrics().keys().any(named)
    });
    assert_eq!(steward.owners([stray, orphan])[0], "1[2].head running");

    pbs.set_listed(id, false);
    daemon.wait_for_finding("stray", id, "the controller lists it as R");
    pbs.set_server_down(true);
    pbs.set_state(id, None);
    daemon.wait_for_finding("stray", id, "cannot connect to server");
    assert!(
        is_alive(stray)
            && is_alive(orphan)
            && tmpfs.names() == "left"
            && steward.audit().is_empty()
    );

    pbs.set_server_down(false);
    wait_until("all of it to go", || !is_alive(orphan) && !pbs.has(id) && tmpfs.is_empty());
    let signalled = || ["kill", "kill_orphans"].map(|action| steward.signalled(action));
    wait_until("both results", || !signalled().iter().any(Vec::is_empty));
    assert_eq!(signalled(), [[stray], [orphan]]);
    let run = steward.wait_for_history(1, |run| !run["ended"].is_null());
    assert_eq!(["scheduler", "id", "user"].map(|key| text(&run[key])), ["pbs", id, "alice"]);
}

#[test]
fn only_a_jobs_own_epilogue_hook_has_it_cleaned_while_it_is_listed() {
    let (pbs, mut mom, [stray, other]) = (Pbs::new(), Mom::start(), [(); 2].map(|()| fake::task()));
    let steward = pbs.steward("grace = '1h'");
    let daemon = steward.daemon("--enforce kill");
    for (id, task) in [("1.head", &stray), ("2.head", &other)] {
        pbs.set_listed(id, true);
        pbs.plant_with(id, task.pid());
    }
    wait_until("both to run", || daemon.status().states() == ["1.head running", "2.head running"]);
    let config = steward.file("config");
    let call = format!("cgsteward --config {} epilog --timeout 10m --job 1.head", config.display());

    sh(&hook_script("execjob_epilogue", "1.head", &call));
    let not_moms = read("/tmp/pbs/said");
    mom.run(&[], &format!("{call} >/tmp/pbs/said 2>&1"));
    for (said, reason) in [
        (not_moms, "not part of an epilogue hook"),
        (read("/tmp/pbs/said"), "not part of an epilogue hook"),
        (mom.hook("execjob_prologue", "1.head", &call), "not part of an epilogue hook"),
        (mom.hook("execjob_epilogue", "2.head", &call), "another job's epilogue"),
    ] {
        assert!(said.contains(reason), "{said}");
    }
    assert!(steward.audit().is_empty());

    // Another pbs_mom on this host has a part of the job.
    let (part, reason) = match is_v1() {
        true => ("pbs2.service/jobid/1.head", "lacks the cgroup_prefix"),
        false => ("pbs2.service/pbs_jobs/1.head", "not in the unit"),
    };
    let elsewhere = make(mount("memory").join(part));
    wait_until("that part", || {
        daemon.status().list("jobs")[0]["cgroups"].to_string().contains("pbs2")
    });
    let said = mom.hook("execjob_epilogue", "1.head", &call);
    assert!(said.contains(reason) && is_alive(stray.pid()), "{said}");
    destroy(elsewhere.ancestors().nth(2).unwrap());

    let said = mom.hook("execjob_epilogue", "1.head", &call);
    assert_eq!([stray.pid(), other.pid()].map(is_alive), [false, true], "{said}");
    assert_eq!(["1.head", "2.head"].map(|id| pbs.has(id)), [false, true], "{said}");
}

#[test]
fn the_epilogue_leaves_the_files_that_pbs_has_yet_to_stage_out() {
    let (pbs, mut mom, tmpfs) = (Pbs::new(), Mom::start(), Tmpfs::at("/mnt"));
    let steward = pbs.steward("grace = '1h'\nleftovers.keep_for = '0s'");
    let _daemon = steward.daemon("--enforce kill,purge");
    pbs.set_listed("1.head", true);
    mom.run(&pbs.plant("1.head"), "echo >/mnt/result; sleep 5703 &");
    let stray = sleeper(5703);
    wait_until("its owner", || steward.owners([stray]) == ["1.head running"]);
    let config = steward.file("config");
    let call = format!("cgsteward --config {} epilog --timeout 10m --job 1.head", config.display());
    let said = mom.hook("execjob_epilogue", "1.head", &call);
    assert!(!is_alive(stray) && tmpfs.names() == "result", "{said}");
}

#[test]
fn an_epilogues_proof_ends_with_the_pbs_mom_that_waits_for_it() {
    let (pbs, mut mom, stray) = (Pbs::new(), Mom::start(), fake::task());
    let steward = pbs.steward("grace = '1h'\nweb.listen_address = '127.0.0.1:0'");
    pbs.set_listed("1.head", true);
    pbs.plant_with("1.head", stray.pid());
    let config = steward.file("config");
    let call = format!("cgsteward --config {} epilog --timeout 10m --job 1.head", config.display());
    let (stall, ()) = Stall::after(&steward, "daemon --enforce kill", || {
        steward.wait_for_daemon();
        mom.start_script(&[], &hook_script("execjob_epilogue", "1.head", &call));
    });
    drop(mom);
    let _next = Mom::start();
    let result = &stall.release(1)[0];
    assert!(result["result"] == "refused" && is_alive(stray.pid()), "{result}");
}

/// Launches jobs in the order of the hook's events, under few ids, and leaks some.
fn race(launches: u32) {
    let (pbs, _mom) = (Pbs::new(), Mom::start());
    let steward = pbs.steward("grace = '0s'\nbudget.remove = 1000000");
    let daemon = steward.daemon("--enforce remove");
    let inodes =
        |id: &str| Vec::from_iter(pbs.job(id).iter().map(|dir| Some(dir.metadata().ok()?.ino())));
    let (mut serial, mut reused) = (0, 0);
    while serial < launches || reused == 0 || daemon.metric(REMOVED) == 0.0 {
        serial += 1;
        let id = format!("{}.head", serial % [2, 3, 7, 31][serial as usize / 40 % 4]);
        let begin = pbs.lock();
        reused += u32::from(pbs.has(&id));
        pbs.plant(&id);
        let made = inodes(&id);
        pbs.set_starting(&id, true);
        drop(begin);
        if serial % 50 == 1 {
            steward.run("clean");
        }
        pbs.set_listed(&id, true);
        let launch = pbs.lock();
        pbs.set_starting(&id, false);
        assert!(made.iter().all(Option::is_some) && inodes(&id) == made, "launch {serial} broke");
        if serial % 5 != 0 {
            pbs.job(&id).iter().for_each(|dir| fs::remove_dir(dir).unwrap());
        }
        drop(launch);
        pbs.set_listed(&id, false);
    }
    wait_until("the leaks to go", || (0..31).all(|id| !pbs.has(&format!("{id}.head"))));
    println!(
        "{serial} launches, {reused} into a leaked cgroup; {} removals",
        daemon.metric(REMOVED)
    );
}

#[test]
fn two_hundred_launches_survive_and_their_leaks_go() {
    race(200);
}

mod slow {
    #[test]
    fn ten_thousand_launches_survive_and_their_leaks_go() {
        super::race(10_000);
    }
}

#[test]
fn doctor_names_the_events_and_the_cgroup_version_that_the_hook_lacks() {
    let (pbs, _mom) = (Pbs::new(), Mom::start());
    let events = "event=execjob_begin,execjob_launch,execjob_attach";
    write(format!("{MOM_PRIV}/hooks/pbs_cgroups.HK"), format!("hook_name=pbs_cgroups\n{events}\n"));
    write(format!("{MOM_PRIV}/hooks/pbs_cgroups.PY"), "import pbs\n");
    let report = pbs.steward("ebpf.enabled = false").json("doctor");
    let found = report.list("findings").iter().filter(|finding| finding["scheduler"] == "pbs");
    let expected = [
        "pbs_cgroups lacks the execjob_end event, so a job that runs no epilogue leaks its cgroups",
        "this node has cgroup v2, and pbs_cgroups knows only v1, so jobs get no cgroups",
    ];
    let found = Vec::from_iter(found.map(|finding| text(&finding["evidence"])));
    assert_eq!(found, expected[..if is_v1() { 1 } else { 2 }]);
}

/// Only v1 can rename a cgroup.
mod v1 {
    use super::*;

    fn rename(pbs: &Pbs, id: &str) {
        pbs.job(id)
            .iter()
            .for_each(|dir| fs::rename(dir, dir.with_added_extension("orphan")).unwrap());
    }

    #[test]
    fn a_renamed_leak_goes_and_a_job_that_starts_in_its_place_or_is_renamed_stays() {
        let (pbs, _mom, task) = (Pbs::new(), Mom::start(), fake::task());
        let steward = pbs.steward("grace = '0s'");
        pbs.plant("1.head");
        let stall = Stall::at_audit(&steward, "clean");
        rename(&pbs, "1.head");
        pbs.plant("1.head");
        let result = &stall.release(1)[0];
        assert!(result["result"] == "refused" && pbs.has("1.head"), "{result}");

        pbs.set_listed("1.head", true);
        pbs.set_listed("2.head", true);
        pbs.plant_with("2.head", task.pid());
        let steward = pbs.steward("grace = '0s'");
        let (daemon, sweep) = (steward.daemon("--enforce remove,kill"), pbs.lock());
        pbs.plant("3.head");
        daemon.wait_for_finding("leaked", "3.head", "holds the lock");
        ["2.head", "3.head"].iter().for_each(|id| rename(&pbs, id));
        drop(sweep);
        wait_until("the leak to go", || !pbs.has("3.head.orphan"));
        assert!(pbs.has("1.head") && pbs.has("2.head.orphan") && is_alive(task.pid()));
    }
}
