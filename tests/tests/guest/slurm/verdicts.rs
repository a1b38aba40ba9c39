//! Real jobs get the verdicts that they were built to earn and no others, and their ends are explained.

use cgsteward_tests::cgroup::{attach, is_v1, mount};
use cgsteward_tests::slurm::{AS_ALICE, Job, Slurm};
use cgsteward_tests::steward::{Daemon, Steward, text};
use cgsteward_tests::{kill, pids_of, read, sh, try_sh, wait_for, wait_until, write};
use serde_json::{Value, json};

/// Slurm leaks a job's cgroup now and then, and its final peak is known only once that is removed.
/// So each daemon here enforces `remove`.
const CONFIG: &str = "grace = '1s'
history.sample_interval = '2s'
slurm = { ask_interval = '200ms', timeout = '5m' }";
const SPIN: &str = "while :; do :; done";
const PAUSE: &str = "sleep 1000$SLURM_JOB_ID";

struct Node<'a> {
    steward: &'a Steward,
    daemon: Daemon<'a>,
}

fn verdicts(used: &Value) -> Vec<&str> {
    let all = used["verdicts"].as_array().into_iter().flatten();
    all.map(|verdict| text(&verdict["kind"])).collect()
}

fn script_of(job: Job) -> u32 {
    let title = format!("/bin/sh /var/lib/slurm/slurmd/job{:05}/slurm_script", job.0);
    wait_for("its script", || pids_of(&title).into_iter().min())
}

impl Node<'_> {
    /// Waits until `status` gives the running job this verdict, or with none has judged it for long enough.
    fn wait_for_verdict(&self, job: Job, wanted: Option<&str>) -> Value {
        wait_for(&format!("job {job} to be {wanted:?}"), || {
            let status = self.daemon.status();
            let used = &status.list("jobs").iter().find(|it| it["id"] == job.to_string())?["used"];
            let judged: f64 =
                used["samples"].as_array()?.iter().filter_map(|it| it[0].as_f64()).sum();
            let is_done = wanted.map_or(judged > 8.0, |kind| verdicts(used).contains(&kind));
            is_done.then(|| used.clone())
        })
    }

    /// Asserts the verdict and the exit of a job that has been told to end.
    #[track_caller]
    fn assert_history(&self, job: Job, verdict: Option<&str>, exit: &Value) -> Value {
        let run = self
            .steward
            .wait_for_history(job, |run| run["read_bytes"].is_u64() && run["exit"].is_object());
        let story = self.steward.text(&format!("history {job}"));
        assert_eq!((verdicts(&run), &run["exit"]), (Vec::from_iter(verdict), exit), "{story}");
        println!("{story}");
        run
    }

    /// Cancels the job once it has its verdict. Its script must be busy itself, and not waiting for a child.
    #[track_caller]
    fn assert_earns(&self, job: Job, verdict: &str) -> Value {
        self.wait_for_verdict(job, Some(verdict));
        sh(&format!("scancel {job}"));
        self.assert_history(job, Some(verdict), &json!({"signal": 15, "by": "scheduler"}))
    }
}

/// Stops the service and the swap that the test starts.
struct Planted;

impl Drop for Planted {
    fn drop(&mut self) {
        try_sh("systemctl stop hog; swapoff /var/tmp/swap; rm -f /var/tmp/swap");
    }
}

#[test]
fn each_verdict_goes_to_the_job_that_earns_it() {
    let (slurm, steward, _planted) = (Slurm::idle(), Steward::new(CONFIG), Planted);
    let node = Node { daemon: steward.daemon("--enforce remove"), steward: &steward };
    let (idle, _) = slurm.sleeper("--oversubscribe -c 2");

    let crowded =
        slurm.submit("--oversubscribe", &format!("for n in 1 2 3; do {SPIN} & done; {SPIN}"));
    let run = node.assert_earns(crowded, "oversubscribed");
    assert!(run["cpu_wait_seconds"].as_f64() > run["cpu_seconds"].as_f64(), "{run}");

    // The service has a greater weight than all of Slurm's jobs, and takes their one CPU.
    let robbed = slurm.submit("--oversubscribe", &format!("{PAUSE}; {SPIN}"));
    let pause = robbed.wait_for_sleep();
    let cpu = sh(&format!("awk '/Cpus_allowed_list/ {{ print $2 }}' /proc/{pause}/status"));
    let weight = if is_v1() { "--nice=-5" } else { "-p CPUWeight=400" };
    sh(&format!(
        "systemd-run -q -u hog --service-type=exec {weight} taskset -c {cpu} sh -c '{SPIN}'"
    ));
    if is_v1() {
        attach(&mount("cpu,cpuacct"), sh("systemctl show --value -p MainPID hog").parse().unwrap());
    }
    kill(pause);
    let is_named =
        |used: &Value| text(&used["verdicts"][0]["evidence"]).contains("service hog.service (sh)");
    wait_for("its name", || {
        Some(node.wait_for_verdict(robbed, Some("contended"))).filter(is_named)
    });
    assert!(steward.text("status").contains("Verdict contended: "));
    node.assert_earns(robbed, "contended");
    sh("systemctl stop hog");
    let socket = steward.file("socket");
    sh(&format!("chmod 755 {:?}", steward.file("")));
    let own =
        sh(&format!("{AS_ALICE} /guest/bin/cgsteward --socket {socket:?} --json history {robbed}"));
    // A kernel thread may have been seen on that CPU too.
    let seen = own.split_once("seen there: ").and_then(|(_, rest)| rest.split('"').next());
    assert!(seen.is_some_and(|kinds| kinds.contains("a service")) && !own.contains("hog"), "{own}");

    let limited = slurm.submit("--oversubscribe", &format!("{PAUSE}; {SPIN}"));
    let pause = limited.wait_for_sleep();
    let file = if is_v1() { "cpu.cfs_quota_us" } else { "cpu.max" };
    let quota = limited.cgroups().into_iter().map(|top| top.join(file)).find(|file| file.exists());
    write(quota.unwrap(), 20_000);
    kill(pause);
    node.assert_earns(limited, "throttled");

    sh("cd /var/tmp; fallocate -l 200M swap; chmod 600 swap; mkswap -q swap; swapon swap");
    let touch = "data = bytearray(80 << 20)\nwhile True:\n  for at in range(0, len(data), 4096): data[at * 7919 % len(data)] = 1";
    let swapping =
        slurm.submit("--oversubscribe --mem=40M", &format!("exec python3 -Sc '{touch}'"));
    node.assert_earns(swapping, "thrashing");
    let run = steward.wait_for_history(swapping, |run| run["peak_bytes"].is_u64());
    assert!(run["peak_swap_bytes"].as_u64() > Some(30 << 20), "{run}");
    assert!(run["would_fit"]["memory_bytes"].as_u64() > Some(80 << 20), "{run}");

    node.wait_for_verdict(idle, Some("idle_cpus"));
    sh(&format!("{AS_ALICE} kill -USR1 {}", script_of(idle)));
    let run = node.assert_history(idle, Some("idle_cpus"), &json!({"signal": 10, "by": "user"}));
    assert_eq!(run["would_fit"]["cpus"], 1);
}

#[test]
fn healthy_jobs_get_no_verdict_and_their_cpu_time_is_the_kernels() {
    let (slurm, steward) = (Slurm::idle(), Steward::new(CONFIG));
    let node = Node { daemon: steward.daemon("--enforce remove,kill"), steward: &steward };
    let short = slurm.submit_as("bob", "-c 2", "exit 3");
    node.assert_history(short, None, &json!({"code": 3}));

    // It copies the kernel's count as its last deed, long after some sample.
    let busy = slurm
        .submit("", &format!("{SPIN} & {PAUSE}; kill $!; wait; cat $(cat /tmp/counter) >counted"));
    let pause = busy.wait_for_sleep();
    let file = if is_v1() { "cpuacct.usage" } else { "cpu.stat" };
    let counter = busy.cgroups().into_iter().map(|top| top.join(file)).find(|file| file.exists());
    let counter = counter.unwrap();
    write("/tmp/counter", counter.display());
    node.wait_for_verdict(busy, None);
    let mut latest = read(&counter);
    kill(pause);
    // The count still grows while the job's processes and its stepds exit.
    wait_until("its cgroup to go", || {
        std::fs::read_to_string(&counter).map(|text| latest = text).is_err()
    });
    let run = node.assert_history(busy, None, &json!({"code": 0}));
    let count =
        |text: &str| text.split_whitespace().find_map(|word| word.parse::<f64>().ok()).unwrap();
    let ours = run["cpu_seconds"].as_f64().unwrap() * if is_v1() { 1e9 } else { 1e6 };
    let at_last_deed = count(&read("/home/alice/counted"));
    let at_removal = at_last_deed.max(count(&latest));
    // On v2 the stepds tear the job down from inside its cgroup. Of that work, the daemon counts
    // only what a sample happens to see.
    let ratio = ours / ours.clamp(at_last_deed, at_removal);
    println!("its CPU time is {ratio:.4} of the kernel's");
    assert!((0.98..1.02).contains(&ratio), "{ours} against {at_last_deed} to {at_removal}");

    // Its threads all exit at once, and each has written a mebibyte.
    let work = "def work(n):\n  with open(f\"part{n}\", \"wb\") as f: f.write(bytes(1 << 20))\n  done.wait(); threading.Event().wait()";
    let start = "for n in range(8): threading.Thread(target=work, args=[n]).start()";
    let program = format!(
        "import os, threading\ndone = threading.Barrier(9)\n{work}\n{start}\ndata = b\"1\" * (60 << 20); done.wait(); os._exit(0)"
    );
    let threaded = slurm.submit("-c 2 --mem=150M", &format!("python3 -Sc '{program}'; rm part?"));
    let run = node.steward.wait_for_history(threaded, |run| run["written_bytes"].is_u64());
    assert!(run["written_bytes"].as_u64() >= Some(8 << 20), "{run}");

    let fill = "truncate -s 200M hole; cat hole >/dev/null";
    let wait = "exec dd if=/dev/zero of=synced bs=512 oflag=dsync";
    let copier = slurm.submit("--mem=50M", &format!("{fill}; {wait}"));
    let writer = wait_for("it to write", || pids_of("dd if=/dev/zero of=synced").pop());
    wait_for("a sample of that", || {
        Some(node.wait_for_verdict(copier, None))
            .filter(|used| used["peak_cache_bytes"].as_u64() > Some(35 << 20))
    });
    kill(writer);
    let run = node.assert_history(copier, None, &json!({"signal": 9, "by": "root"}));
    let size = |field: &str| run[field].as_u64().unwrap();
    assert!(size("peak_resident_bytes") < 15 << 20 && size("written_bytes") > 0, "{run}");
    sh("rm /home/alice/hole /home/alice/synced /home/alice/counted");

    let lost = slurm.submit("", &format!("exec {PAUSE}"));
    lost.wait_for_sleep();
    lost.lose_stepds();
    sh(&format!("scancel {lost}"));
    node.assert_history(lost, None, &json!({"signal": 9, "by": "cgsteward"}));

    let ids = |flags: &str| {
        let history = steward.json(&format!("history {flags}"));
        Vec::from_iter(history.list("jobs").iter().map(|run| text(&run["id"]).to_owned()))
    };
    assert_eq!(ids("--user 1001"), [short.to_string()]);
    assert_eq!(
        ids("--user alice --since 1h"),
        [busy, threaded, copier, lost].map(|job| job.to_string())
    );
    assert_eq!(ids("--since 0s"), [""; 0]);
    println!("{}", steward.text("history"));
}
