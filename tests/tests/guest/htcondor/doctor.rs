//! `doctor` and `check` beside real HTCondor.

use cgsteward_tests::htcondor::Htcondor;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{sh, wait_until, write};

#[test]
fn a_healthy_node_raises_no_alarm_and_says_so_in_its_ad() {
    write("/tmp/health", include_str!("../../../../monitor/health-checks/htcondor-health-check"));
    // The guest has no sudo.
    sh(
        "chmod +x /tmp/health; cp /guest/bin/cgsteward /usr/local/bin/as-root; chmod u+s /usr/local/bin/as-root",
    );
    let snippet = include_str!("../../../../monitor/health-checks/htcondor.conf")
        .replace("/usr/local/sbin/htcondor-health-check", "/tmp/health");
    let condor = Htcondor::idle(&format!(
        "{snippet}\nSTARTD_CRON_CGSTEWARD_PERIOD = 10s\nSTARTD_CRON_CGSTEWARD_ENV = CGSTEWARD=/usr/local/bin/as-root"
    ));
    let steward = Steward::new("");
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
        assert_eq!(steward.text("check"), format!("OK: no findings, {jobs} running\n"));
    }
    wait_until("the ad", || {
        sh("condor_status -af CgstewardStatus CgstewardSummary").starts_with("0 OK: no findings")
    });
}

mod v1 {
    use super::*;

    #[test]
    fn the_base_of_case_d_is_named_and_its_fix_clears_it() {
        Htcondor::idle("BASE_CGROUP = system.slice/condor.service");
        let steward = Steward::new("");
        let finding = steward.json("doctor").finding("config", "").unwrap();
        assert!(text(&finding["evidence"]).contains("a subtree that systemd manages"));
        Htcondor::idle(text(&finding["advice"]).split('`').nth(1).unwrap());
        assert!(steward.json("doctor").findings().is_empty());
    }
}
