//! Real jobs leave dying cgroups, under their own ids.

use cgsteward_tests::slurm::Slurm;
use cgsteward_tests::steward::Steward;

#[test]
fn jobs_that_wrote_files_show_up_under_their_ids() {
    let slurm = Slurm::idle();
    let jobs =
        [(); 2].map(|()| slurm.submit("", "head -c 1000000 /dev/zero >written.$SLURM_JOB_ID"));
    slurm.wait_for_empty_queue();
    let dying = Steward::new("").json("dying");
    for job in jobs {
        let own = dying
            .list("cgroups")
            .iter()
            .filter(|entry| entry["job"] == job.to_string() && entry["scheduler"] == "slurm");
        assert!(own.map(|entry| entry["file_bytes"].as_u64().unwrap()).sum::<u64>() >= 1_000_000);
    }
}
