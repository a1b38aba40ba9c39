//! Checks HTCondor's settings, as the starters of each slot type read them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Clinic;
use crate::domain::checkup::Tenant;
use crate::domain::job::Scheduler;
use crate::domain::layout::is_systemd_unit;
use crate::domain::report::{Finding, Kind};
use crate::scheduler::htcondor::local_name;
use crate::scheduler::htcondor::query::{self, POLICY};

const HTCONDOR: Scheduler = Scheduler::Htcondor;

/// The memory policy of the starters that have one local name, or none.
struct SlotType<'a> {
    policy: String,
    /// The policy as a line of config.
    setting: String,
    jobs: Vec<&'a Tenant>,
}

impl<'a> Clinic<'a> {
    pub(super) fn check_htcondor(&mut self) {
        if let Err(error) = self.try_check_htcondor() {
            self.result.note("HTCondor", self.status_without(HTCONDOR), format!("{error:#}"));
        }
    }

    fn try_check_htcondor(&mut self) -> Result<()> {
        let config = &self.config.htcondor;
        let (base, types) = (query::setting(config, None, "BASE_CGROUP")?, self.slot_types()?);
        let is = |kind: &SlotType, policies: &[&str]| policies.contains(&kind.policy.as_str());
        let limited = types.iter().find(|kind| is(kind, &["hard", "custom"]));
        let odd = |kind: &&SlotType| {
            !is(kind, &["hard", "custom", ""]) && !kind.policy.eq_ignore_ascii_case("none")
        };
        let odd = types.iter().find(odd);
        let ignored = odd.map(|_| query::is_strict(config)).transpose()? == Some(true);

        let found = self.base_finding(&base, limited);
        self.result.expect_none("HTCondor base", format!("BASE_CGROUP = {base}"), found);
        self.check_delegation(HTCONDOR, "condor.service", config.timeout);
        if limited.is_some() && !base.is_empty() {
            let missing = self.missing_controllers(HTCONDOR, &["memory"]);
            self.result.expect_none("HTCondor controllers", "memory is enabled", missing);
        }
        let mut unlimited = Vec::from_iter(odd.filter(|_| ignored).map(|kind| {
            HTCONDOR.finding(
                Kind::Unlimited,
                format!("{} sets no limit in this release of HTCondor", kind.setting),
                "set it to `hard`, in lower case, or to `none` if no limit is meant",
            )
        }));
        for kind in types.iter().filter(|kind| is(kind, &["hard"])) {
            unlimited.extend(self.unlimited_jobs(kind.jobs.iter().copied(), &kind.setting));
        }
        self.result.expect_none("HTCondor limits", "each that is asked for is in force", unlimited);
        Ok(())
    }

    /// Those of the running jobs, and the settings for starters in general.
    fn slot_types(&self) -> Result<Vec<SlotType<'a>>> {
        let mut names = BTreeMap::from([(None, Vec::new())]);
        for job in self.patient.jobs.iter().filter(|job| job.key.scheduler() == HTCONDOR) {
            // A starter that cannot be read has just ended, or is stuck.
            if let Some(Ok(name)) = job.supervisor.map(local_name) {
                names.entry(name).or_default().push(job);
            }
        }
        let ask = |(name, jobs): (Option<String>, _)| {
            let policy = query::setting(&self.config.htcondor, name.as_deref(), POLICY)?;
            let scope = name.map(|name| format!(" for {name}")).unwrap_or_default();
            Ok(SlotType { setting: format!("{POLICY} = {policy}{scope}"), policy, jobs })
        };
        names.into_iter().map(ask).collect()
    }

    fn base_finding(&self, base: &str, limited: Option<&SlotType>) -> Option<Finding> {
        let advice = "set `BASE_CGROUP = htcondor`, and restart HTCondor";
        if base.is_empty() {
            let evidence = format!(
                "{} asks for a limit, but BASE_CGROUP is empty, which turns cgroups off",
                limited?.setting
            );
            return Some(HTCONDOR.finding(Kind::Unlimited, evidence, advice));
        }
        // On v2 the base lies below HTCondor's own unit, whatever it is called.
        let managed = self.is_v1() && base.split('/').any(|name| is_systemd_unit(name.as_bytes()));
        let evidence = format!(
            "BASE_CGROUP = {base} lies in a subtree that systemd manages, where it moves tasks and removes cgroups"
        );
        managed.then(|| HTCONDOR.finding(Kind::Config, evidence, advice))
    }
}
