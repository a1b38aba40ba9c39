//! A real job is known by its user and its array id, and its end is explained.

use cgsteward_tests::fake::sleeper;
use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{kill, wait_for, wait_until};

#[test]
fn an_array_task_has_its_id_its_user_its_steps_series_and_its_oom_kill() {
    let names = "names = ['cgsteward', 'jobstats']";
    let config = format!(
        "grace = '1s'
        slurm = {{ ask_interval = '200ms', timeout = '5m' }}
        job_metrics = {{ enabled = true, steps = true, interval = '1s', {names} }}"
    );
    let (slurm, steward) = (Slurm::idle(), Steward::new(&config));
    // Slurm leaks a job's cgroup now and then, and its final peak is known only once that is removed.
    let daemon = steward.daemon("--enforce remove");
    let array = slurm.submit("--array=5 --mem=30M", "sleep 5701; ACT='eat 100' /guest/bin/actor");
    let (sleep, task) = (sleeper(5701), format!("{array}_5"));
    let shown = wait_for("its id", || {
        steward.json(&format!("status {task}")).list("jobs").first().cloned()
    });
    assert_eq!((text(&shown["user"]), text(&shown["array_id"])), ("alice", task.as_str()));
    assert!(steward.text("status").contains(&format!("{task} ({array})")));

    let series = [
        format!("cgroup_uid{{jobid='{array}'}} 1000"),
        format!("cgroup_cpu_total_seconds{{jobid='{array}',step='batch',task='0'}}"),
        format!("cgroup_memory_total_bytes{{jobid='{array}',step='',task=''}} 31457280"),
        format!("job_info{{array_id='{task}',job_id='{array}',scheduler='slurm',user='alice'}} 1"),
        format!("job_step_memory_bytes{{job_id='{array}',scheduler='slurm',step='batch',task=''}}"),
    ];
    wait_until("its series", || {
        let metrics = daemon.get("/metrics").replace('"', "'");
        series.iter().all(|line| metrics.contains(line))
    });
    daemon.assert_in_the_manual();

    kill(sleep);
    let job = steward
        .wait_for_history(&task, |job| job["ended"].is_string() && job["peak_bytes"].is_u64());
    assert_eq!((text(&job["user"]), text(&job["oom_kills"][0]["comm"])), ("alice", "actor"));
    let story = steward.text(&format!("history {array}"));
    assert!(story.contains("reached its memory limit of 30.0 MiB."), "{story}");
    println!("{story}{}", steward.text("history"));
}
