//! HTCondor's own commands work inside the unit's sandbox.

mod v1 {
    use cgsteward_tests::cgroup::{attach, destroy, mount};
    use cgsteward_tests::htcondor::Htcondor;
    use cgsteward_tests::service::Service;
    use cgsteward_tests::{read, wait_until};

    #[test]
    fn the_packaged_daemon_gets_a_slots_limits_from_the_startd() {
        let jobs = Htcondor::idle("").sleepers(2);
        let slot =
            jobs[0].cgroups().into_iter().find(|dir| dir.starts_with(mount("memory"))).unwrap();
        // The starter writes the limit after it has attached the job.
        let limit = (128 << 20).to_string();
        wait_until("its limit", || read(slot.join("memory.limit_in_bytes")) == limit);
        attach(&mount("memory"), jobs[0].sleep);
        destroy(&slot);

        let service = Service::install();
        service.reload_with("grace = '2s'\nhtcondor.timeout = '60s'\nenforce = ['reattach']\njob_metrics = { enabled = true, interval = '1s' }");
        service.wait_until_done("reattach");
        let series = format!(
            "job_memory_limit_bytes{{job_id=\"{}\",scheduler=\"htcondor\"}} {limit}",
            jobs[0].id
        );
        wait_until("the job's series", || service.metrics().contains(&series));
    }
}
