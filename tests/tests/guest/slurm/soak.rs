//! Twenty minutes of jobs and faults at random, with every repair enforced.

mod slow {
    use std::collections::BTreeMap;
    use std::path::Path;
    use std::process::Command;
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use cgsteward_tests::cgroup::{attach, mount, picture};
    use cgsteward_tests::fake::{self, Running};
    use cgsteward_tests::slurm::{Job, Slurm};
    use cgsteward_tests::steward::{Steward, text};
    use cgsteward_tests::{is_alive, pids_of, sh, try_sh, wait_until};

    const LENGTH: Duration = Duration::from_mins(20);
    const CONFIG: &str = "grace = '3s'
slurm.ask_interval = '1s'
memory.reclaim_above = 5
outside = { enabled = true, after = '3s' }
leftovers.keep_for = '0s'";
    const ENFORCE: &str = "--enforce remove,kill,reattach,reclaim,kill_orphans,kill_outside,purge";
    /// The user of the other jobs always has one here, and so keeps all files.
    const AS_BOB: &str = "setpriv --reuid=bob --regid=bob --init-groups env -C /";
    /// Orphans, too, stay while their user has a job.
    const DAVE: u32 = 1003;
    const LEFT: &str = "/dev/shm/left";
    const SCRIPTS: [&str; 5] = [
        "sleep 15",
        "srun sleep 3",
        "setsid sleep 100 & sleep 1",
        "head -c 1000000 /dev/zero >out.$SLURM_JOB_ID && sleep 5",
        "echo kept >/dev/shm/$SLURM_JOB_ID && sleep 10 && rm /dev/shm/$SLURM_JOB_ID",
    ];

    /// Of a job that the controller has never heard of. In the tests' own service it would be spared.
    fn leave_orphan(job: u32) -> u32 {
        let mut supervisor = fake::Supervisor::of_user(job, DAVE);
        for root in sh("findmnt -ln -t cgroup,cgroup2 -o target").lines() {
            attach(Path::new(root), supervisor.0.pid());
        }
        supervisor.leave_daemon(5500)
    }

    #[test]
    fn no_healthy_job_is_harmed_nothing_is_left_and_memory_is_flat() {
        let (slurm, mut dice) = (Slurm::idle(), fastrand::Rng::with_seed(10906));
        // The one that enforces is killed too often for its memory to show a trend.
        let (steward, witness) = (Steward::new(CONFIG), Steward::new(CONFIG));
        let (mut daemon, watching) = (steward.daemon(ENFORCE), witness.daemon(""));
        let (long, task) = slurm.sleeper("");
        let untouched = picture(&long.cgroups());

        let (mut healthy, mut broken, mut resident) = (Vec::new(), Vec::new(), Vec::new());
        let (mut orphan, mut tally) = (None::<(Job, u32)>, BTreeMap::<_, u32>::new());
        let (began, mut unowned) = (Instant::now(), Vec::new());
        while began.elapsed() < LENGTH {
            sleep(Duration::from_millis(dice.u64(..2000)));
            resident.push(watching.resident_kibibytes());
            assert!(is_alive(task) && orphan.is_none_or(|(_, task)| is_alive(task)));
            let has_room = sh("squeue -h").lines().count() < 4;
            let deed = match dice.u8(..15) {
                0..4 if has_room => {
                    healthy.push(slurm.submit("", SCRIPTS[dice.usize(..SCRIPTS.len())]));
                    "healthy jobs"
                }
                4 if has_room => {
                    broken.push(slurm.leak());
                    "leaks"
                }
                5 if has_room && orphan.is_none() => {
                    let (job, _) = *orphan.insert(slurm.sleeper(""));
                    job.lose_stepds();
                    broken.push(job);
                    "lost stepds"
                }
                6 if let Some((job, _)) = orphan.take() => {
                    sh(&format!("scancel {job}"));
                    "cancellations"
                }
                7 => {
                    let job = healthy.last().filter(|_| dice.bool()).unwrap_or(&long);
                    if !try_sh(&format!("scontrol suspend {job}")).status.success() {
                        continue;
                    }
                    sleep(Duration::from_secs(dice.u64(3..8)));
                    // It may have ended just before it was frozen.
                    try_sh(&format!("scontrol resume {job}"));
                    "suspensions"
                }
                8 | 9 => {
                    drop(daemon);
                    daemon = steward.daemon(ENFORCE);
                    "kills of the daemon"
                }
                10 => {
                    attach(&mount("memory"), task);
                    "escapes"
                }
                11 => {
                    let left = leave_orphan(900_000 + dice.u32(..100_000));
                    wait_until("the orphan to die", || !is_alive(left));
                    unowned.push(left);
                    "orphans"
                }
                12 => {
                    let mut login = Command::new("systemd-run");
                    let _login = Running::start(
                        login.args("-q --scope --uid=carol env sleep 5501".split(' ')),
                    );
                    let loose = fake::sleeper(5501);
                    wait_until("the user with no job to die", || !is_alive(loose));
                    unowned.push(loose);
                    "users with no job"
                }
                13 if sh("squeue -h").lines().count() < 3 && orphan.is_none() => {
                    sh(&format!("{AS_BOB} sbatch --wait -o /dev/null --wrap 'echo x >{LEFT}'"));
                    wait_until("the purge", || !Path::new(LEFT).exists());
                    "leftover files"
                }
                _ => continue,
            };
            *tally.entry(deed).or_default() += 1;
        }

        // A daemon does not fight over a task that keeps escaping. A new one puts it back once.
        drop(daemon);
        let daemon = steward.daemon(ENFORCE);
        wait_until("the long job to be as it was", || picture(&long.cgroups()) == untouched);
        assert_eq!(long.state(), "RUNNING");
        orphan
            .into_iter()
            .map(|(job, _)| job)
            .chain([long])
            .for_each(|job| drop(sh(&format!("scancel {job}"))));
        slurm.wait_for_empty_queue();
        daemon.wait_for_metric("jobs", 0);
        assert!(healthy.iter().chain(&broken).all(|job| job.cgroups().is_empty()));
        assert_eq!(pids_of("sleep 100"), [0; 0]);

        let outcomes = BTreeMap::from_iter(slurm.outcomes());
        for job in &healthy {
            assert_eq!(outcomes[&job.0], "COMPLETED", "job {job}");
        }
        let mut repairs = BTreeMap::<_, u32>::new();
        for record in steward.audit().iter().filter(|record| record["result"] == "done") {
            let was_broken = broken.iter().any(|job| record["job"] == job.to_string());
            assert!(record["action"] != "kill" || was_broken, "{record}");
            *repairs.entry(text(&record["action"]).to_owned()).or_default() += 1;
        }
        let mut signalled =
            ["kill_orphans", "kill_outside"].map(|it| steward.signalled(it)).concat();
        signalled.retain(|pid| !unowned.contains(pid));
        assert_eq!((signalled, sh("ls /dev/shm")), (vec![], String::new()));
        let (early, late) = (resident[resident.len() / 4], resident[resident.len() - 1]);
        println!(
            "{tally:?}\n{repairs:?}\nresident: {early} KiB after a quarter, {late} KiB at the end"
        );
        let wanted = ["remove", "kill", "reattach", "kill_orphans", "kill_outside", "purge"];
        assert!(wanted.iter().all(|&action| repairs.contains_key(action)));
        assert!(late < early + 2048);
    }
}
