//! Epilogs that call at once fail neither on each other nor on the default budgets.

use cgsteward_tests::cgroup::SlurmTree;
use cgsteward_tests::epilog_storm::{CONFIG, DAEMON_FLAGS, Failures, LeakedJobs};
use cgsteward_tests::read;
use cgsteward_tests::steward::Steward;

#[test]
fn sixty_four_epilogs_at_once_all_succeed_and_leave_nothing() {
    let (tree, steward) = (SlurmTree::new(), Steward::new(CONFIG));
    let daemon = steward.daemon(DAEMON_FLAGS);
    let jobs = LeakedJobs::plant(&tree, &daemon, 1..65);
    let failures = jobs.call_epilogs(&steward, &daemon, "epilog --strict --timeout 10m");
    assert_eq!(failures, Failures::default(), "{}", read(steward.file("epilogs")));
}
