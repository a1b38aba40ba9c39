//! `doctor` and `check` beside real HTCondor.

use cgsteward_tests::cgroup::{attach, destroy, exhaust_own_limit, is_v1, make, mount};
use cgsteward_tests::health::{Installed, SNIPPETS};
use cgsteward_tests::htcondor::Htcondor;
use cgsteward_tests::steward::{Report, Steward, text};
use cgsteward_tests::{fake, pids_of, read, sh, wait_until, write};

const PATIENT: &str = "htcondor.timeout = '5m'";

/// With the snippet and its line for sudoers, as they are shipped.
fn with_health_check() -> Htcondor {
    let snippet = read(format!("{SNIPPETS}/htcondor.conf"));
    let sudoers = snippet.lines().find_map(|line| line.strip_prefix("#   ")).unwrap();
    write("/etc/sudoers.d/cgsteward", format!("{sudoers}\n"));
    Htcondor::idle(&format!("{snippet}\nSTARTD_CRON_CGSTEWARD_PERIOD = 3s\nUPDATE_INTERVAL = 5"))
}

fn wait_for_ad(start: &str) {
    wait_until(start, || {
        let ad = sh(
            "condor_status -constraint PartitionableSlot -af Start CgstewardStatus CgstewardSummary CgstewardReason",
        );
        ad.starts_with(start)
    });
}

fn only_a_real_fault_stops_new_jobs(jobs: usize) {
    let steward = Steward::new(&format!("grace = '5s'\n{PATIENT}"));
    let (_installed, condor) = (Installed::with(&steward), with_health_check());
    let daemon = steward.daemon("");
    let delegated = make(mount("memory").join("delegated"));
    if !is_v1() {
        write(delegated.join("cgroup.subtree_control"), "+memory");
    }
    exhaust_own_limit(&delegated);
    wait_until("the failure", || daemon.metric("mkdir_failures_total{errno='ENOMEM'}") > 0.0);
    let cluster = condor.submit("true", jobs, "request_cpus = 10");
    for ended in 1..=jobs {
        wait_until("a job to end", || {
            assert!(!sh("condor_status -constraint PartitionableSlot -af Start").contains("false"));
            read(format!("/home/alice/{cluster}.log")).matches("(return value 0)").count() >= ended
        });
    }
    destroy(&delegated);
    wait_for_ad("true 0 OK: no findings");

    let (stray, slot) = (fake::task(), make(mount("freezer").join("condor_x_slot9@n1")));
    attach(&slot, stray.pid());
    wait_for_ad("false 2 CRITICAL: 1 stray stray (cgsteward: CRITICAL: 1 stray)");
    // With no daemon the stray is only provisional, as it is after a restart.
    assert!(daemon.stop().success());
    wait_for_ad("false 2 WARNING: 1 stray");
    destroy(&slot);
    wait_for_ad("true 0 OK: no findings");
}

#[test]
fn the_health_check_stops_new_jobs_only_for_a_real_fault() {
    only_a_real_fault_stops_new_jobs(4);
}

#[test]
fn a_healthy_node_raises_no_alarm() {
    let (condor, steward) = (Htcondor::idle(""), Steward::new(PATIENT));
    for jobs in [0, 2] {
        if jobs > 0 {
            condor.sleepers(jobs);
        }
        let report = steward.json("doctor");
        assert_eq!((report.findings(), report.states().len()), (vec![], jobs));
        assert!(
            report
                .list("checks")
                .iter()
                .any(|check| check["name"] == "HTCondor limits" && check["status"] == "passed")
        );
        assert_eq!(steward.check(), format!("OK: no findings, {jobs} running"));
    }
}

#[test]
fn the_memory_policy_is_judged_as_the_starter_reads_it() {
    let condor = Htcondor::idle("");
    let job = condor.sleepers(1).remove(0);
    let limit = cgsteward_tests::cgroup::limit_file();
    let limited = job.cgroups().into_iter().map(|dir| dir.join(limit)).find(|file| file.exists());
    wait_until("its limit", || read(limited.as_ref().unwrap()) == (128 << 20).to_string());
    write(limited.unwrap(), if is_v1() { "-1" } else { "max" });
    let steward = Steward::new(&format!("{PATIENT}\nebpf.enabled = false"));
    for (line, finding) in [
        ("", Some(format!("unlimited {}", job.id))),
        ("STARTER.CGROUP_MEMORY_LIMIT_POLICY = none", None),
        ("SLOT_TYPE_1.CGROUP_MEMORY_LIMIT_POLICY = none", None),
        ("CGROUP_MEMORY_LIMIT_POLICY = soft", Some("unlimited".to_owned())),
        ("CGROUP_MEMORY_LIMIT_POLICY = HARD", Some("unlimited".to_owned())),
    ] {
        write("/tmp/condor_config", format!("{}\n{line}\n", read("/guest/condor_config")));
        let mut doctor = steward.command("doctor --json");
        let output = doctor.env("CONDOR_CONFIG", "/tmp/condor_config").output().unwrap();
        let report = Report(serde_json::from_slice(&output.stdout).unwrap());
        assert_eq!(report.findings(), Vec::from_iter(finding), "{line}");
    }
}

#[test]
fn the_shipped_health_check_is_found_in_htcondors_config() {
    Htcondor::idle("");
    let steward = Steward::new(&format!("{PATIENT}\nebpf.enabled = false"));
    let snippet = read(format!("{SNIPPETS}/htcondor.conf"));
    write("/tmp/condor_config", format!("{}\n{snippet}\n", read("/guest/condor_config")));
    let doctor = || {
        let output = steward.command("doctor").env("CONDOR_CONFIG", "/tmp/condor_config").output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    let said = doctor();
    assert!(said.contains("htcondor-health-check does not exist"), "{said}");
    let _installed = Installed::with(&steward);
    let said = doctor();
    assert!(said.contains("htcondor-health-check, every 5m\n"), "{said}");
}

#[test]
fn renamed_slots_and_a_local_universe_job_leave_no_slot_unknown() {
    let condor = Htcondor::idle("SLOT_TYPE_1_NAME_PREFIX = big_gpu");
    condor.submit("exec sleep 4343", 1, "universe = local");
    let job = condor.sleepers(1).remove(0);
    wait_until("the local job", || !pids_of("sleep 4343").is_empty());
    let leaked = make(job.cgroups()[0].with_file_name("condor_x_big_gpu1_9@n1"));
    let states = Steward::new("grace = '0s'").json("scan").states();
    destroy(&leaked);
    assert_eq!(states, [format!("{} running", job.id), "gpu1_9 ended".to_owned()]);
}

mod slow {
    #[test]
    fn a_hundred_healthy_jobs_stop_no_new_ones() {
        super::only_a_real_fault_stops_new_jobs(100);
    }
}

mod v1 {
    use super::*;

    #[test]
    fn the_base_of_case_d_is_named_and_its_fix_clears_it() {
        Htcondor::idle("BASE_CGROUP = system.slice/condor.service");
        let steward = Steward::new(PATIENT);
        let finding = steward.json("doctor").finding("config", "").unwrap();
        assert!(text(&finding["evidence"]).contains("a subtree that systemd manages"));
        Htcondor::idle(text(&finding["advice"]).split('`').nth(1).unwrap());
        assert!(steward.json("doctor").findings().is_empty());
    }
}
