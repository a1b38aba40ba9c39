//! Launches race a cleaner that has no grace period.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use cgsteward_tests::cgroup::{SlurmTree, directories};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::wait_until;

/// Runs `cleaner` over and over. Returns the launches that broke, and those that reused a tree.
fn race(tree: &SlurmTree, launches: u32, cleaner: &str) -> (u32, u32) {
    let _cleaner = Running::start(
        Command::new("sh").args(["-c", &format!("while :; do {cleaner}; done >/dev/null 2>&1")]),
    );
    let launcher = |first_job| {
        let part = format!(
            "launch {} {first_job} {} {}",
            launches / 2,
            tree.lock().display(),
            tree.bases[0].display()
        );
        let mut command = Command::new(fake::program("slurmstepd"));
        command
            .arg0("a launcher, with room for a title")
            .env("ACT", part)
            .env("CLEANER", cleaner)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    [1000, 2000].map(launcher).into_iter().fold((0, 0), |(broken, reused), launcher| {
        let output = String::from_utf8(launcher.wait_with_output().unwrap().stdout).unwrap();
        let counts: Vec<u32> =
            output.split_whitespace().map(|count| count.parse().unwrap()).collect();
        (broken + counts[0], reused + counts[1])
    })
}

/// A job that was removed twice was launched again in between, so the first was during the race.
fn removed_between_launches(steward: &Steward) -> bool {
    let mut seen = BTreeSet::new();
    let mut removals = steward.audit().into_iter().filter(|record| record["result"] == "done");
    removals.any(|record| record["action"] == "remove" && !seen.insert(record["job"].to_string()))
}

fn survive(launches: u32) {
    let tree = SlurmTree::new();
    let (steward, permanent) =
        (Steward::new("grace = '0s'\nbudget.remove = 1000000"), directories(&tree.bases[0]));
    let _daemon = steward.daemon("--enforce remove");
    let cleaner = format!("cgsteward --config {:?} clean", steward.file("config"));
    let mut reused = 0;
    wait_until("a race in which trees were both reused and removed", || {
        let (broken, again) = race(&tree, launches, &cleaner);
        assert_eq!(broken, 0);
        reused += again;
        reused > 0 && removed_between_launches(&steward)
    });
    wait_until("the leaks to go", || {
        steward.run("clean");
        directories(&tree.bases[0]) == permanent
    });
    let audit = steward.audit();
    let [done, refused] = ["done", "refused"]
        .map(|result| audit.iter().filter(|record| record["result"] == result).count());
    println!(
        "{reused} launches reused a leaked tree; {done} removals, {refused} refused inside the lock"
    );
}

#[test]
fn five_hundred_launches_survive_and_their_leaks_go() {
    survive(500);
}

mod slow {
    #[test]
    fn ten_thousand_launches_survive_and_their_leaks_go() {
        super::survive(10_000);
    }
}

#[test]
fn find_and_rmdir_break_launches_in_the_same_race() {
    let tree = SlurmTree::new();
    let find =
        format!("find {:?} -depth -type d -path '*/job_*' -exec rmdir {{}} +", tree.bases[0]);
    let mut launches = 0;
    wait_until("a broken launch", || {
        launches += 100;
        race(&tree, 100, &find).0 > 0
    });
    println!("find broke a launch within {launches}");
}
