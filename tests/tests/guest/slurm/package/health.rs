//! What `check` and `doctor` say of the packaged service.

use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Report, text};
use cgsteward_tests::{sh, wait_until, write};

#[test]
fn a_stopped_daemon_is_a_warning_only_where_the_service_is_enabled() {
    let (_slurm, _service) = (Slurm::idle(), Service::install());
    let check = || sh("cgsteward check --timeout 10m || true");
    wait_until("it to be OK", || check().starts_with("OK: "));
    write("/etc/cgsteward/config.toml", "ebpf.enabled = false\ncheck.critical = ['config']");
    sh("systemctl stop cgsteward");
    let line = check();
    assert!(line.starts_with("WARNING: no findings, 0 running; the daemon is enabled"), "{line}");
    let report = Report(serde_json::from_str(&sh("cgsteward doctor --json")).unwrap());
    let finding = report.finding("config", "").unwrap();
    assert!(text(&finding["evidence"]).contains("no daemon answers"), "{finding}");
    assert_eq!(finding["critical"], false);
    sh("systemctl disable cgsteward");
    assert!(check().starts_with("OK: "));
}
