//! The layouts of all schedulers together, since the outermost match wins.

use proptest::prelude::*;

use crate::domain::layout::JobDir;
use crate::domain::path::CgroupPath;
use crate::testing::{schedulers, seeded};

fn job_of(path: &CgroupPath) -> Option<JobDir> {
    schedulers().job_of(path)
}

/// `|` marks the end of the job's directory, and `^` the end of the one that Slurm locks.
#[test]
fn every_layout_maps_to_its_job() {
    for (marked, id, node) in [
        ("^/slurm/uid_1419/job_8|/step_0/task_1", "8", None),
        ("^/slurm_n_1.a/uid_0/job_8|", "8", Some("n_1.a")),
        ("/system.slice/slurmstepd.scope^/job_8|/step_0+1/user", "8", None),
        ("/pod/hpc.slice/n1_slurmstepd.scope^/job_8|", "8", Some("n1")),
        ("/system.slice/slurmstepd.scope^/s8FXKTA79XAR00|/step_0", "s8FXKTA79XAR00", None),
        ("/htcondor/condor_var_lib_condor_execute_slot1_4@h.org|", "slot1_4", None),
        ("/system.slice/condor.service/condor_x_slot9_y_slot2@a@h|/sshd", "slot2", None),
        ("/a/htcondor/_var_x_slot1_4@h.slice|/_var_x_slot1_4@h.scope", "slot1_4", None),
        ("/htcondor/condor_var_execute_gpu2_7@h|", "gpu2_7", None),
        ("/htcondor/condor_var_execute_big_a100_1_12@h|", "a100_1_12", None),
        ("/slurmstepd.scope^/job_8|/slurmstepd.scope/job_9", "8", None),
        ("/cgsteward.jobs/job_a.1|/slurm/uid_1/job_2", "a.1", None),
        ("/pbs_jobs.service/jobid/12.head.example|/own", "12.head.example", None),
        ("/site\\x2djobs.service/jobid/12[3].head-1|", "12[3].head-1", None),
        ("/pbs_jobs.service/jobid/12[3].head.orphan|", "12[3].head", None),
        ("/pbs_jobs.service/jobs/12.3|", "12.3", None),
        ("/system.slice/pbs-mom.service/pbs_jobs/12.head|", "12.head", None),
        ("/htcondor/_x_slot1@h|/slurm/uid_1/job_2", "slot1", None),
    ] {
        let plain = |text: &str| CgroupPath::new(text.replace(['|', '^'], ""));
        let up_to = |mark| marked.split_once(mark).map(|(head, _)| head);
        let job = job_of(&plain(marked)).expect(marked);
        assert_eq!(job.key.name.to_string(), id);
        assert_eq!(Some(job.top), up_to('|').map(plain));
        let lock = up_to('^').map(|head| if head.is_empty() { "/" } else { head });
        assert_eq!(job.lock.directory(), lock.map(plain).as_ref());
        assert_eq!(job.node.as_deref(), node);
    }
}

#[test]
fn each_example_is_a_job_of_its_scheduler() {
    for scheduler in schedulers().iter() {
        for &example in scheduler.examples {
            let job = job_of(&CgroupPath::new(example)).expect(example);
            assert_eq!((job.key.scheduler, job.top.as_bytes()), (scheduler, example.as_bytes()));
        }
    }
}

#[test]
fn permanent_and_unfamiliar_directories_are_not_jobs() {
    for path in [
        "/slurm",
        "/slurm/system",
        "/system.slice/cgsteward-jobs.scope/holder",
        "/slurm/uid_1",
        "/slurm/uid_1/job_",
        "/slurm/uid_1/job_08",
        "/slurm/uid_1/job_+8",
        "/slurm/uid_1/job_99999999999",
        "/slurmd.service/uid_1/job_8",
        "/other/job_8",
        "/system.slice/slurmstepd.scope/system",
        "/system.slice/slurmstepd.scope/slurmd/job_8",
        "/system.slice/slurmstepd.scope/s8FXKTA79XAR0I",
        "/pbs_jobs.service",
        "/pbs_jobs.service/jobid",
        "/pbs_jobs.service/jobid/12",
        "/pbs_jobs.service/jobid/12.orphan",
        "/pbs_jobs.service/jobid/12[].head",
        "/pbs_jobs.service/jobid/12.head@other",
        "/pbs_jobs.service/jobid/-f.head",
        "/pbs_jobs.service/jobs/12.head",
        "/web.service/jobs/12",
        "/htcondor",
        "/htcondor/STARTER_slot1_1@h.slice",
        "/htcondor/condor_x_slot1@",
        "/htcondor/condor_var_lib_condor_spool_local_univ_execute_4242",
        "/system.slice/condor_x_slot1@h.service",
    ] {
        assert_eq!(job_of(&CgroupPath::new(path)), None, "{path}");
    }
}

proptest! {
    #![proptest_config(seeded(4000))]

    #[test]
    fn any_bytes_give_a_job_that_holds_the_path_or_none(
        pieces in prop::collection::vec(prop_oneof![
            prop::collection::vec(any::<u8>(), 0..4),
            prop::sample::select(vec![
                "/", "/slurm", "/uid_1", "/job_2", "/slurmstepd.scope", "/condor", "/_", "_slot",
                "1", "@", ".slice", "/s8FXKTA79XAR00", "/pbs_jobs.service/jobid", "/1.h", ".orphan",
            ]).prop_map(Vec::from),
        ], 0..12)
    ) {
        let whole = CgroupPath::new(pieces.concat());
        schedulers().classify(&whole);
        let path = whole.components().fold(CgroupPath::root(), |path, name| path.join(name));
        if let Some(job) = job_of(&path) {
            prop_assert!(path.is_within(&job.top));
            prop_assert_eq!(job_of(&job.top), Some(job));
        }
    }
}
