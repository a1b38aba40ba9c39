//! With the Epilog that we ship, what a job left is gone before the next one starts.

use cgsteward_tests::fake::sleeper;
use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{Job, Slurm};
use cgsteward_tests::{is_alive, kill, pids_of, read, sh, wait_until};

/// Without the Epilog, nothing would be done for an hour.
const CONFIG: &str = "grace = '1h'\nenforce = ['remove', 'kill', 'kill_orphans', 'reclaim']";
const EPILOG: &str = "$aEpilog=/usr/share/cgsteward/hooks/slurm-epilog";

/// A job with a step that has lost its stepd, and that step's task.
fn job_with_a_stray(slurm: &Slurm, seconds: u32) -> (Job, u32) {
    let script = format!("srun env sleep {seconds} & sleep 1000$SLURM_JOB_ID");
    let job = slurm.submit("--exclusive --mem=2000 --requeue", &script);
    let stray = sleeper(seconds);
    job.wait_for_sleep();
    pids_of(&format!("slurmstepd: [{job}.0]")).into_iter().for_each(kill);
    (job, stray)
}

/// Starts a job that needs the whole node, ends the one that has it, and returns what the new one
/// finds of that one.
fn found_by_the_next(slurm: &Slurm, (job, stray): (Job, u32), command: &str) -> String {
    let found = format!("/tmp/found.{job}");
    slurm.submit(
        "--exclusive --mem=2000",
        &format!(
            "(grep -s sleep /proc/{stray}/cmdline; find /sys/fs/cgroup -path '*job_{job}/step_0'; \
             echo done) >{found}.new; mv {found}.new {found}"
        ),
    );
    assert!(is_alive(stray));
    sh(&format!("{command} {job}"));
    wait_until("the next job", || std::path::Path::new(&found).exists());
    assert_eq!(crate::slurm::health::reason(), "none");
    read(found)
}

#[test]
fn a_requeued_jobs_stray_is_gone_before_the_next_job() {
    let (slurm, service) = (Slurm::idle(), Service::install());
    service.reload_with(CONFIG);
    let _config = slurm.edited(EPILOG);
    let left = job_with_a_stray(&slurm, 5601);
    let refusal = sh(&format!("cgsteward epilog --job {} 2>&1", left.0));
    assert!(refusal.contains("not part of an Epilog"), "{refusal}");
    assert_eq!(found_by_the_next(&slurm, left, "scontrol requeuehold"), "done");
    wait_until("its history", || {
        let story = sh(&format!("cgsteward history {}", left.0));
        story.contains("cgsteward killed slurm job")
            && story.contains("cgsteward removed slurm job")
    });
}

mod v2 {
    use cgsteward_tests::kernel::{Need, lacks};

    use super::*;

    #[test]
    fn an_epilog_inside_the_job_ends_the_other_steps_and_not_itself() {
        if lacks(&[Need::RunInJob]) {
            return;
        }
        let (slurm, service) = (Slurm::idle(), Service::install());
        service.reload_with(CONFIG);
        let _config = slurm.edited(&format!("s/^PrologFlags.*/&,RunInJob/; {EPILOG}"));
        let left = job_with_a_stray(&slurm, 5602);
        assert_eq!(found_by_the_next(&slurm, left, "scancel"), "done");
        wait_until("Slurm to remove the rest", || left.0.cgroups().is_empty());
    }
}
