//! Jobs in a layout from the config are named and judged, and never repaired.

use cgsteward_tests::cgroup::{attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::{self, ALICE};
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{is_alive, read, sh, wait_until, write};

#[test]
fn the_shipped_stanzas_give_owners_history_and_findings_and_no_repair() {
    let memory = mount("memory");
    let apps = make(memory.join("user@990.service/app.slice"));
    let oar = |id| make(memory.join(format!("oar.slice/oar-u1000.slice/oar-u1000-j{id}.slice")));
    let [running, stray, leaked] = [7, 8, 9].map(oar);
    let flux = make(apps.join("imp-shell-0-fPY66.service"));
    // Alice owns this parent, so what is in it is no job.
    let forged = make(memory.join("user@1000.service/app.slice/shell-0-fAAAA.service"));
    sh(&format!("chown 990 {apps:?}; chown {ALICE} {forged:?}/..; mkdir -p /var/lib/oar"));
    if !is_v1() {
        let levels = Vec::from_iter(running.ancestors().skip(1).take(2));
        levels
            .iter()
            .rev()
            .for_each(|level| write(level.join("cgroup.subtree_control"), "+memory"));
    }
    // OAR's own account starts each job, from inside it.
    let oarexec = fake::impostor("task", "oarexec", 990);
    attach(&running, oarexec.pid());
    let ([task, left], shell) =
        ([(); 2].map(|()| fake::task()), fake::impostor("flux-shell", "flux-shell", ALICE));
    let pids = [task.pid(), left.pid(), shell.pid()];
    [&running, &stray, &flux].iter().zip(pids).for_each(|(dir, pid)| attach(dir, pid));
    write("/var/lib/oar/7", "");

    let notes = Steward::new("ebpf.enabled = false").json("doctor").list("notes").to_vec();
    let hint = "path = 'oar.slice/oar-u*.slice/oar-u*-j{job}.slice'";
    assert_eq!(notes.iter().filter(|note| text(note).contains(hint)).count(), 1, "{notes:?}");

    let stanzas =
        ["oar", "flux"].map(|name| read(format!("/guest/layouts/{name}.toml"))).join("\n");
    let stanzas = stanzas.replace("account = ", "account = 990 # ");
    let steward = Steward::new(&format!(
        "grace = '0s'\njob_metrics = {{ enabled = true, interval = '200ms' }}\n{stanzas}"
    ));
    let daemon = steward.daemon("--enforce remove,kill,reclaim,kill_orphans");
    daemon.wait_for_advice("stray", 8, "only reports");
    daemon.wait_for_advice("leaked", 9, "only reports");
    assert_eq!(daemon.status().states(), ["7 running", "8 unknown", "9 ended", "fPY66 running"]);
    assert_eq!(steward.owners([pids[0], pids[2]]), ["7 running", "fPY66 running"]);
    wait_until("its series", || {
        daemon.metrics().keys().any(|name| name.contains(r#"job_id="7""#) && name.contains("alice"))
    });

    sh("rm /var/lib/oar/7");
    drop((shell, task, oarexec));
    for (id, scheduler) in [("7", "oar"), ("fPY66", "flux")] {
        let run = steward.wait_for_history(id, |run| !run["ended"].is_null());
        assert_eq!([text(&run["scheduler"]), text(&run["user"])], [scheduler, "alice"]);
    }
    let clean = steward.run("clean --kill");
    assert!(steward.audit().is_empty() && leaked.exists() && is_alive(left.pid()), "{clean:?}");
    drop(daemon);
    ["oar.slice", "user@990.service", "user@1000.service"]
        .iter()
        .for_each(|top| destroy(&memory.join(top)));
}
