//! Real tasks are taken out of a real job, and put back.

use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::{Steward, text};
use cgsteward_tests::{read, sh, wait_until};

mod v1 {
    use super::*;

    #[test]
    fn systemd_is_named_and_the_tasks_that_it_moved_are_put_back() {
        let slurm = Slurm::idle();
        let drop_in = "/run/systemd/system/slurmd.service.d";
        sh(&format!(
            "mkdir -p {drop_in} && printf '[Service]\\nDelegate=no\\n' >{drop_in}/test.conf"
        ));
        sh("systemctl daemon-reload && systemctl restart slurmd");
        let (job, sleep) = slurm.sleeper("");
        let home = read(format!("/proc/{sleep}/cgroup"));
        let in_job = |text: &str| {
            text.lines().filter(|line| line.contains("/job_")).collect::<Vec<_>>().join("\n")
        };
        let steward = Steward::new("grace = '2s'");
        let daemon = steward.daemon("--enforce reattach");

        let has_left = || in_job(&read(format!("/proc/{sleep}/cgroup"))) != in_job(&home);
        // systemd moves the tasks one by one, and a second reattachment would come after a back-off.
        daemon.paused(|| {
            sh("systemd-run --quiet --unit=quota -p CPUQuota=10% sleep 1000");
            wait_until("systemd to move it", has_left);
        });
        daemon.wait_for_metric("repairs_total{action='reattach',result='done'}", 1);
        assert!(text(&steward.audit()[0]["evidence"]).contains("pid 1 (systemd, uid 0) moved"));
        assert_eq!(in_job(&read(format!("/proc/{sleep}/cgroup"))), in_job(&home));
        drop(daemon);

        // systemd 239 lets go of the hierarchy only at a reload.
        sh("systemctl stop quota && systemctl daemon-reload");
        wait_until("systemd to move it again", has_left);
        assert_eq!(steward.json("scan").findings(), [format!("escaped {job}")]);
        sh(&format!("rm -r {drop_in} && systemctl daemon-reload && systemctl restart slurmd"));
    }
}

mod v2 {
    use super::*;

    #[test]
    fn a_task_that_left_before_we_started_is_found_by_its_stepd_and_put_back() {
        let slurm = Slurm::idle();
        let job = slurm.submit("", "exec sleep 1000$SLURM_JOB_ID");
        let sleep = job.wait_for_sleep();
        let home = read(format!("/proc/{sleep}/cgroup"));
        sh(&format!("echo {sleep} >/sys/fs/cgroup/init.scope/cgroup.procs"));
        let steward = Steward::new("grace = '2s'");
        wait_until("the scan to find it", || {
            steward.json("scan").findings() == [format!("escaped {job}")]
        });
        let daemon = steward.daemon("--enforce reattach");
        daemon.wait_for_metric("repairs_total{action='reattach',result='done'}", 1);
        assert_eq!(read(format!("/proc/{sleep}/cgroup")), home);
        assert!(text(&steward.audit()[0]["evidence"]).contains("is in /sys/fs/cgroup/init.scope"));
    }
}
