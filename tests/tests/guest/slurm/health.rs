//! The health checks that we ship drain a node for a real fault, and for nothing else.

use std::sync::atomic::{AtomicBool, Ordering};

use cgsteward_tests::cgroup::{
    destroy, directories, exhaust_own_limit, is_v1, make, members, mount,
};
use cgsteward_tests::health::{Installed, SNIPPETS, nhc};
use cgsteward_tests::slurm::{AS_ALICE, Slurm};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{fake, kill, pids_of, read, sh, wait_for, wait_until, write};

/// Why the node is out of service. Slurm may keep an old reason for one that is not.
pub fn reason() -> String {
    let line = sh("sinfo -h -p p -o '%T %E'");
    let (state, reason) = line.split_once(' ').unwrap();
    let is_out = ["drain", "down", "fail"].iter().any(|start| state.starts_with(start));
    if is_out { reason } else { "none" }.to_owned()
}

/// Runs both snippets over and over while `work` does, and asserts that neither drains the node.
pub fn assert_never_drained_during(work: impl FnOnce()) {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for round in 1.. {
                let last = done.load(Ordering::Relaxed);
                sh(&format!("{SNIPPETS}/slurm-health-check"));
                assert_eq!(
                    (nhc(), reason().as_str()),
                    (None, "none"),
                    "{}",
                    sh("grep -h error /var/log/slurm/slurm*d.log | tail -n 20")
                );
                if last {
                    return println!("{round} rounds of each health check drained nothing");
                }
            }
        });
        let _done = Done(&done);
        work();
    });
}

#[test]
fn a_user_who_meets_their_own_limits_and_a_job_that_is_starting_drain_nothing() {
    let (slurm, steward) = (Slurm::idle(), Steward::new("grace = '1h'"));
    let (_installed, daemon) = (Installed::with(&steward), steward.daemon(""));
    let (job, sleep) = slurm.sleeper("");
    let top = job.cgroups().into_iter().find(|top| top.starts_with(mount("memory"))).unwrap();
    let home = directories(&top).into_iter().find(|dir| members(dir).contains(&sleep)).unwrap();
    let starting = top.with_file_name("job_999999");
    assert_never_drained_during(|| {
        // On v2 a cgroup that holds a process cannot pass the controller down.
        let delegated = if is_v1() { home } else { make(home.with_file_name("delegated")) };
        if !is_v1() {
            write(delegated.join("cgroup.subtree_control"), "+memory");
        }
        exhaust_own_limit(&delegated);
        wait_until("the failure", || daemon.metric("mkdir_failures_total{errno='ENOMEM'}") > 0.0);
        slurm.submit("--mem=30M", "ACT='eat 100' /guest/bin/actor");
        wait_until("the OOM kill", || daemon.metric("oom_kills_total") > 0.0);
        make(&starting);
        wait_until("a provisional finding", || {
            daemon.status().findings().contains(&"leaked 999999?".into())
        });
    });
    destroy(&starting);
}

#[test]
fn a_stray_drains_the_node_with_its_reason_and_only_that_drain_is_undone() {
    let (slurm, steward) =
        (Slurm::idle(), Steward::new("grace = '1s'\nslurm.ask_interval = '200ms'"));
    let _installed = Installed::with(&steward);
    let snippet = read(format!("{SNIPPETS}/slurm-health-check"));
    let program =
        snippet.lines().find_map(|line| line.strip_prefix("#   HealthCheckProgram=")).unwrap();
    sh(&format!(
        "printf 'HealthCheckProgram={program}\\nHealthCheckInterval=5\\n' >>/etc/slurm/slurm.conf"
    ));
    sh("systemctl reset-failed; systemctl restart slurmctld slurmd");
    let daemon = steward.daemon("--no-ebpf");

    let hostile = fake::program("';echo PWN;'");
    let job = slurm.submit("", &format!("{hostile:?} & exec sleep 1000$SLURM_JOB_ID"));
    job.wait_for_sleep();
    wait_for("its child", || pids_of("/tmp/';echo").pop());
    job.lose_stepds();
    sh(&format!("scancel {job}"));
    let drained = "stray (cgsteward: CRITICAL: 1 stray)";
    wait_until("the node to be drained", || reason() != "none");
    assert_eq!([reason(), wait_for("NHC to fail", nhc)], [drained; 2]);
    assert!(sh("sinfo -h -R").starts_with("stray "));
    assert!(steward.check_with("--evidence").contains("echo PWN"));

    let assert_still_drained = || {
        sh(program);
        assert_eq!((reason().as_str(), nhc().as_deref()), (drained, Some(drained)));
    };
    assert!(daemon.stop().success());
    assert_still_drained();
    let _restarted = steward.daemon("--no-ebpf --grace 1h");
    assert_still_drained();
    wait_until("the strays to go", || steward.json("clean --kill").findings().is_empty());
    wait_until("NHC to pass", || nhc().is_none());
    wait_until("the node to be resumed", || !sh("sinfo -h -p p -o %T").contains("drain"));

    // From here on the test runs the script itself, and slurmd's own runs would undo its drains.
    sh("cp /guest/slurm.conf /etc/slurm/; systemctl restart slurmctld slurmd");
    wait_until("slurmd's last check to end", || pids_of(&format!("/bin/sh {program}")).is_empty());
    Slurm::idle();
    fake::script("/tmp/critical/cgsteward", "echo 'CRITICAL: 1 stuck'");
    wait_until("a second drain", || {
        sh(&format!("PATH=/tmp/critical {program}"));
        reason() == "stuck (cgsteward: CRITICAL: 1 stuck)"
    });

    for mine in ["mine", "cgsteward: on trial"] {
        sh(&format!("scontrol update nodename=n1 state=drain reason='{mine}'; {program}"));
        assert_eq!(reason(), mine);
    }
}

#[test]
fn an_allocation_between_steps_drains_nothing_although_a_step_left_a_daemon() {
    let slurm = Slurm::idle();
    let _config = slurm.edited("s#proctrack/cgroup#proctrack/linuxproc#; /^PrologFlags/d");
    let steward = Steward::new("grace = '0s'\nslurm = { ask_interval = '200ms', timeout = '5m' }");
    let _installed = Installed::with(&steward);
    sh(&format!("{AS_ALICE} salloc --no-shell"));
    let job = sh("squeue -h -o %A");
    sh(&format!(
        "{AS_ALICE} srun --jobid {job} sh -c '(setsid sleep 5301 </dev/null >/dev/null 2>&1 &)'"
    ));
    let server = fake::sleeper(5301);
    wait_until("its stepd to end", || steward.json("scan").finding("stray", &job).is_some());
    let mut daemon = None;
    assert_never_drained_during(|| {
        let daemon = daemon.insert(steward.daemon("--no-ebpf"));
        daemon.wait_for_finding("stray", &job, "lists it as RUNNING");
    });

    sh(&format!("scancel {job}"));
    wait_until("it to be critical", || steward.check().starts_with("CRITICAL: 1 stray"));
    let finding = steward.json("status").finding("stray", &job).unwrap();
    assert_eq!(
        finding["advice"],
        "run `cgsteward clean --kill`, or add \"kill\" to `enforce` in the config file"
    );
    kill(server);
}

#[test]
fn a_cancelled_job_that_cannot_die_is_stuck_before_slurm_drains_and_is_recorded_then() {
    let (slurm, steward) = (Slurm::idle(), Steward::new("kill.stuck_after = '2s'"));
    let _installed = Installed::with(&steward);
    let _config = slurm.edited("$aUnkillableStepProgram=/guest/hooks/slurm-unkillable-step");
    let daemon = steward.daemon("--no-ebpf");
    sh("mkdir -p /mnt/scratch && mount /dev/namespace2 /mnt/scratch && chmod 777 /mnt/scratch");
    sh("fsfreeze --freeze /mnt/scratch");
    let job = slurm.submit("", "touch /mnt/scratch/file");
    wait_until("it to block", || {
        pids_of("touch /mnt")
            .iter()
            .any(|pid| read(format!("/proc/{pid}/wchan")).contains("percpu"))
    });
    assert!(daemon.status().findings().is_empty());
    sh(&format!("scancel {job}"));
    daemon.wait_for_finding("stuck", job, "is alive");
    wait_until("it to be critical", || steward.check().starts_with("CRITICAL: 1 stuck"));
    assert_eq!(reason(), "none");

    wait_until("Slurm to give up", || reason().starts_with("Kill task failed"));
    let recorded = steward.wait_for_history(job, |job| job["unkillable"][0].is_object());
    let stuck = recorded["unkillable"][0]["processes"][0].to_string();
    assert!(
        stuck.contains("(touch, uid 1000)") && stuck.contains("percpu_rwsem_wait <"),
        "{stuck}"
    );
    let after = |check: &str| {
        sh(&format!("{SNIPPETS}/{check}"));
        reason()
    };
    assert!(after("slurm-health-check-resuming").starts_with("Kill task failed"));
    sh("fsfreeze --unfreeze /mnt/scratch");
    // Each step has a timeout of its own, at which its stepd drains the node again.
    wait_until("its stepds to end", || job.stepds().is_empty());
    daemon.wait_for_metric("findings{kind='stuck'}", 0);
    steward.text("clean --grace 0s");
    wait_until("it to be OK", || steward.check().starts_with("OK"));
    assert!(after("slurm-health-check").starts_with("Kill task failed"));
    wait_until("it to be resumed", || after("slurm-health-check-resuming") == "none");

    sh("scontrol update nodename=n1 state=drain reason='bad DIMM'; : >/run/cgsteward/failed-kill
        SLURM_JOB_ID=1 /guest/hooks/slurm-unkillable-step
        scontrol update nodename=n1 state=drain reason='Kill task failed'");
    assert_eq!(after("slurm-health-check-resuming"), "Kill task failed");
    sh("scontrol update nodename=n1 state=resume");
}
