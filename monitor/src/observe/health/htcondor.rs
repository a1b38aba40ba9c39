//! Checks HTCondor's settings.

use super::Clinic;
use crate::domain::checkup::Status;
use crate::domain::job::Scheduler;
use crate::domain::layout::is_systemd_unit;
use crate::domain::report::Kind;
use crate::scheduler::htcondor::query;

const HTCONDOR: Scheduler = Scheduler::Htcondor;

impl Clinic<'_> {
    pub(super) fn check_htcondor(&mut self) {
        let [base, policy] = match query::settings(
            &self.config.htcondor,
            ["BASE_CGROUP", "CGROUP_MEMORY_LIMIT_POLICY"],
        ) {
            Ok(settings) => settings,
            Err(error) => {
                return self.result.note("HTCondor", Status::Unchecked, format!("{error:#}"));
            }
        };
        let setting = format!("CGROUP_MEMORY_LIMIT_POLICY = {policy}");
        let limits = ["hard", "custom"].contains(&policy.to_lowercase().as_str());
        let advice = "set `BASE_CGROUP = htcondor`, and restart HTCondor";
        let found = if base.is_empty() {
            limits.then(|| HTCONDOR.finding(Kind::Unlimited, format!("{setting} asks for a limit, but BASE_CGROUP is empty, which turns cgroups off"), advice))
        } else {
            // On v2 the base lies below HTCondor's own unit, whatever it is called.
            let managed =
                self.is_v1() && base.split('/').any(|name| is_systemd_unit(name.as_bytes()));
            let evidence = format!(
                "BASE_CGROUP = {base} lies in a subtree that systemd manages, where it moves tasks and removes cgroups"
            );
            managed.then(|| HTCONDOR.finding(Kind::Config, evidence, advice))
        };
        self.result.expect_none("HTCondor base", format!("BASE_CGROUP = {base}"), found);
        self.check_delegation(HTCONDOR, "condor.service");
        if limits && !base.is_empty() {
            let missing = self.missing_controllers(HTCONDOR, &["memory"]);
            self.result.expect_none("HTCondor controllers", "memory is enabled", missing);
        }
        if policy.eq_ignore_ascii_case("hard") {
            let unlimited = self.unlimited_jobs(HTCONDOR, &setting);
            self.result.expect_none(
                "HTCondor limits",
                "each running job has a memory limit",
                unlimited,
            );
        }
    }
}
