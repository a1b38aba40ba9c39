//! The series for each job, and the node's budget of series.

use std::process::Stdio;

use cgsteward_tests::cgroup::{SlurmTree, attach, destroy, is_v1, make, mount};
use cgsteward_tests::fake::{self, Running};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{sh, wait_until, write};

#[test]
fn each_schedulers_jobs_have_series_up_to_the_cap_and_until_they_end() {
    let config = "job_metrics = { enabled = true, interval = '200ms', max_jobs = 3, names = ['cgsteward', 'jobstats'] }";
    let (tree, steward) = (SlurmTree::new(), Steward::new(config));
    let (stepd, mut eater) =
        (fake::stepd(8), Running::start(fake::actor("eat 20").stdin(Stdio::piped())));
    tree.plant_with(8, eater.pid());
    write(
        tree.job(8).pop().unwrap().join(if is_v1() {
            "memory.limit_in_bytes"
        } else {
            "memory.max"
        }),
        50 << 20,
    );
    drop(eater.0.stdin.take());
    let (_starter, task) = (fake::starter("-f -a slot1 host"), fake::task());
    let slot = make(mount("memory").join("condor_x_slot1@n1"));
    attach(&slot, task.pid());
    let daemon = steward.daemon("");
    steward.text("alloc --job 8 --cpus 1 --mem 64M");
    sh(&format!(
        "cgsteward --config {:?} attach --job 8 -- seq 20000 >/dev/null",
        steward.file("config")
    ));

    let value = |series: &str| {
        let (text, series) = (daemon.get("/metrics"), format!("{} ", series.replace('\'', "\"")));
        text.lines().find_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok())
    };
    let mebibytes = |amount: i32| Some(f64::from(amount << 20));
    let (slurms, ours) = ("{job_id='8',scheduler='slurm'}", "{job_id='8',scheduler='cgsteward'}");
    wait_until("the series", || {
        value("cgroup_memory_rss_bytes{jobid='8'}") >= mebibytes(20)
            && value(&format!("cgsteward_job_cpu_seconds_total{ours}")) > Some(0.0)
    });
    assert!(value(&format!("cgsteward_job_memory_peak_bytes{slurms}")) >= mebibytes(20));
    assert_eq!(value(&format!("cgsteward_job_memory_limit_bytes{slurms}")), mebibytes(50));
    assert_eq!(value("cgroup_memory_total_bytes{jobid='cgsteward-8'}"), mebibytes(64));
    assert_eq!(value("cgroup_cpus{jobid='cgsteward-8'}"), Some(1.0));
    assert!(value("cgroup_cpu_user_seconds{jobid='cgsteward-8'}").is_some());
    assert!(value("cgsteward_job_memory_bytes{job_id='slot1',scheduler='htcondor'}").is_some());
    assert_eq!(
        value("cgsteward_job_memory_limit_bytes{job_id='slot1',scheduler='htcondor'}"),
        None
    );
    let no_limit = if is_v1() { 2f64.powi(62)..f64::MAX } else { -1.0..0.0 };
    assert!(no_limit.contains(&value("cgroup_memory_total_bytes{jobid='slot1'}").unwrap()));
    daemon.assert_in_the_manual();

    steward.text("alloc --job 9");
    daemon.wait_for_metric("job_metrics_omitted", 1);
    assert!(!daemon.get("/metrics").contains("job_id=\"9\""));
    ["8", "9"].iter().for_each(|job| drop(steward.text(&format!("release --job {job}"))));
    drop(stepd);
    wait_until("their series to end", || !daemon.get("/metrics").contains("8\""));
    destroy(&slot);
}

#[test]
fn a_thousand_jobs_make_at_most_two_hundred_series() {
    let tree = SlurmTree::new();
    (1..=1000).for_each(|job| drop(make(&tree.job(job)[0])));
    let steward = Steward::new("");
    let daemon = steward.daemon("--grace 0s");
    daemon.wait_for_metric("jobs{scheduler='slurm',state='ended'}", 1000);
    wait_until("the census", || daemon.metrics().contains_key("memcg_live"));
    let text = daemon.get("/metrics");
    let (_, body) = text.split_once("\r\n\r\n").unwrap();
    let series = body.lines().filter(|line| !line.starts_with('#')).count();
    println!("{series} series");
    assert!(series <= 200 && body.contains("\nprocess_resident_memory_bytes "));
    daemon.assert_in_the_manual();
    drop(daemon);
    steward.text("clean --grace 0s");
}
