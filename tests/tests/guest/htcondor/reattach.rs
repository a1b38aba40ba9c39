//! Jobs that run outside their cgroups are found and put back.

use cgsteward_tests::cgroup::{attach, destroy, is_v1, mount};
use cgsteward_tests::htcondor::{Htcondor, Job};
use cgsteward_tests::steward::Steward;
use cgsteward_tests::{is_alive, pids_of, read, sh, wait_for, wait_until};

/// Under emulation, `condor_who` can take longer than the default timeout.
const CONFIG: &str = "grace = '2s'\nhtcondor.timeout = '60s'";
const DONE: &str = "repairs_total{action='reattach',result='done'}";

/// The starter's race cannot be provoked at will, so the child is put where that would leave it.
#[test]
fn an_early_child_that_is_in_no_job_cgroup_is_caught() {
    let condor = Htcondor::idle("");
    let cluster = condor.submit("sleep 3; (sleep 7777 &); exec sleep 1000$1 $2", 1, "");
    let job = Job::wait_for(cluster, 0);
    let child = wait_for("the child", || pids_of("sleep 7777").pop());
    for line in read(format!("/proc/{}/cgroup", job.starter)).lines() {
        let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        if !is_v1() || ["memory", "cpu,cpuacct", "freezer", "devices"].contains(&controllers) {
            attach(&mount(controllers).join(&path[1..]), child);
        }
    }
    let steward = Steward::new(CONFIG);
    wait_until("the finding", || {
        steward.json("scan").findings() == [format!("partial_attach {}", job.id)]
    });
    steward.daemon("--enforce reattach").wait_for_metric(DONE, 1);
    let [child, parent] = [child, job.sleep].map(|pid| read(format!("/proc/{pid}/cgroup")));
    assert_eq!(child, parent);
}

mod v1 {
    use super::*;

    /// Its cause was never established, so the state is made by hand from real jobs.
    #[test]
    fn case_d_gives_fourteen_findings_and_the_limits_come_back() {
        let condor = Htcondor::idle("BASE_CGROUP = system.slice/condor.service");
        let cluster = condor.submit("exec sleep 1000$1 $2", 16, "");
        let mut jobs: Vec<_> = (0..16).map(|process| Job::wait_for(cluster, process)).collect();
        sh("rm -f /run/cue && mkfifo -m 666 /run/cue");
        let hungry = condor.submit("exec bash -c \"ACT='eat 200' exec -a 'sleep 1000$1 $2' /guest/bin/actor </dev/null 0<>/run/cue\"", 1, "");
        jobs.push(Job::wait_for(hungry, 0));
        for job in &jobs[3..] {
            for controllers in ["memory", "cpu,cpuacct"] {
                attach(&mount(controllers).join("system.slice/condor.service"), job.sleep);
                job.cgroups()
                    .iter()
                    .filter(|dir| dir.starts_with(mount(controllers)))
                    .for_each(|dir| destroy(dir));
            }
        }

        let steward = Steward::new(&format!("{CONFIG}\nbudget.reattach = 20"));
        let mut expected: Vec<_> =
            jobs[3..].iter().map(|job| format!("partial_attach {}", job.id)).collect();
        expected.sort();
        wait_until("the findings", || {
            let mut findings = steward.json("scan").findings();
            findings.sort();
            findings == expected
        });
        let daemon = steward.daemon("--enforce reattach");
        for jobs in 1..=14 {
            wait_until("a reattachment", || daemon.metric(DONE) >= f64::from(jobs));
        }
        assert_eq!((daemon.metric(DONE), daemon.metric("findings{kind='unlimited'}")), (14.0, 0.0));
        assert!(steward.json("scan").findings().is_empty());
        let limits = |job: &Job| {
            let files = job
                .cgroups()
                .into_iter()
                .flat_map(|dir| ["memory.limit_in_bytes", "cpu.shares"].map(|file| dir.join(file)));
            files.filter(|file| file.exists()).map(read).collect::<Vec<_>>()
        };
        assert!(jobs.iter().all(|job| limits(job) == limits(&jobs[0]) && limits(job).len() == 2));

        sh("echo >/run/cue");
        wait_until("the kernel to stop the task", || !is_alive(jobs[16].sleep));
        daemon.wait_for_metric("oom_kills_total{scheduler='htcondor'}", 1);
        sh("condor_rm -all");
        wait_until("every cgroup to go", || jobs.iter().all(|job| job.cgroups().is_empty()));
    }
}
