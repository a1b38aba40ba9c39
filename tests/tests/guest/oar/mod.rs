//! The stanza that we ship, beside Debian's OAR.

use cgsteward_tests::fake::sleeper;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{read, sh};

#[test]
fn a_real_job_is_named_with_its_user_and_ends_in_the_history() {
    sh(r#"set -e
        sed -i 's/^DB_BASE_PASSWD\(_RO\)\?=""/DB_BASE_PASSWD\1="oar"/' /etc/oar/oar.conf
        systemctl start postgresql@17-main
        oar-database --create --db-is-local --force-yes
        systemctl start oar-server oar-node
        oarnodesetting -a -h n1 -p cpuset=0"#);
    let steward = Steward::new(&read("/guest/layouts/oar.toml"));
    let daemon = steward.daemon("--enforce remove,kill");
    sh(r#"su alice -c "cd; oarsub 'sleep 7001'""#);
    assert_eq!(steward.owners([sleeper(7001)]), ["1 running"]);
    steward.wait_for_history(1, |run| run["user"] == "alice");
    let job = daemon.status().list("jobs")[0].clone();
    assert_eq!(
        ["scheduler", "reason"].map(|key| text(&job[key])),
        ["oar", "/var/lib/oar/1 exists"]
    );

    sh("oardel 1");
    steward.wait_for_history(1, |run| !run["ended"].is_null());
    daemon.wait_for_metric("jobs", 0);
    assert!(steward.audit().is_empty() && daemon.status().findings().is_empty());
}
