//! Checks HTCondor's settings, as the starters of each slot type read them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{HTCONDOR, Htcondor, hooks};
use crate::domain::checks::JobSummary;
use crate::domain::layout::is_systemd_unit;
use crate::domain::report::{Finding, FindingKind};
use crate::scheduler::checks::Checker;
use crate::scheduler::command;
use crate::scheduler::htcondor::query::{self, POLICY};
use crate::scheduler::htcondor::starter::local_name;

/// The memory policy of the starters that have one local name, or none.
struct SlotType<'a> {
    policy: String,
    /// The policy as a line of config.
    setting: String,
    jobs: Vec<&'a JobSummary>,
}

pub fn check(config: &Htcondor, checker: &mut Checker) {
    if let Err(error) = try_check(config, checker) {
        let is_installed = command::find(config.bin_dir.as_deref(), "condor_config_val").is_some();
        checker.note_no_config("HTCondor", is_installed, format!("{error:#}"));
    }
}

fn try_check(config: &Htcondor, checker: &mut Checker) -> Result<()> {
    let (base, types) =
        (query::setting(config, None, "BASE_CGROUP")?, slot_types(config, checker)?);
    let is = |kind: &SlotType, policies: &[&str]| policies.contains(&kind.policy.as_str());
    let limited = types.iter().find(|kind| is(kind, &["hard", "custom"]));
    let odd = |kind: &&SlotType| {
        !is(kind, &["hard", "custom", ""]) && !kind.policy.eq_ignore_ascii_case("none")
    };
    let odd = types.iter().find(odd);
    let ignored = odd.map(|_| query::is_strict(config)).transpose()? == Some(true);

    let found = base_finding(checker, &base, limited);
    checker.result.expect_none("HTCondor base", format!("BASE_CGROUP = {base}"), found);
    if !base.is_empty() {
        let found = hook_finding(config)?;
        checker.result.expect_none("HTCondor hooks", "none keeps jobs out of their cgroups", found);
    }
    checker.check_delegation("condor.service", config.timeout);
    if limited.is_some() && !base.is_empty() {
        let missing = checker.missing_controllers(&["memory"]);
        checker.result.expect_none("HTCondor controllers", "memory is enabled", missing);
    }
    let mut unlimited = Vec::from_iter(odd.filter(|_| ignored).map(|kind| {
        HTCONDOR.finding(
            FindingKind::Unlimited,
            format!("{} sets no limit in this release of HTCondor", kind.setting),
            "set it to `hard`, in lower case, or to `none` if no limit is meant",
        )
    }));
    for kind in types.iter().filter(|kind| is(kind, &["hard"])) {
        unlimited.extend(checker.unlimited_jobs(kind.jobs.iter().copied(), &kind.setting));
    }
    checker.result.expect_none("HTCondor limits", "each that is asked for is in force", unlimited);
    if checker.options.wants_hooks {
        hooks::check(config, checker);
    }
    Ok(())
}

/// Those of the running jobs, and the settings for starters in general.
fn slot_types<'a>(config: &Htcondor, checker: &Checker<'a>) -> Result<Vec<SlotType<'a>>> {
    let mut names = BTreeMap::from([(None, Vec::new())]);
    for job in checker.input.jobs.iter().filter(|job| job.key.scheduler == checker.scheduler) {
        // A starter that cannot be read has just ended, or is stuck.
        if let Some(Ok(name)) = job.supervisor.map(local_name) {
            names.entry(name).or_default().push(job);
        }
    }
    let ask = |(name, jobs): (Option<String>, _)| {
        let policy = query::setting(config, name.as_deref(), POLICY)?;
        let scope = name.map(|name| format!(" for {name}")).unwrap_or_default();
        Ok(SlotType { setting: format!("{POLICY} = {policy}{scope}"), policy, jobs })
    };
    names.into_iter().map(ask).collect()
}

/// In these releases, a starter tracks all of its children as it does the first, and it gives a
/// hook no cgroup.
fn hook_finding(config: &Htcondor) -> Result<Option<Finding>> {
    let read = |key: &str| query::setting(config, None, key);
    let keyword = hooks::keyword(config)?;
    if keyword.is_empty() || !((23, 0)..(24, 8)).contains(&query::release(config)?) {
        return Ok(None);
    }
    for event in ["PREPARE_JOB", "PREPARE_JOB_BEFORE_TRANSFER"] {
        let hook = format!("{keyword}_HOOK_{event}");
        if !read(&hook)?.is_empty() {
            return Ok(Some(HTCONDOR.finding(
                FindingKind::Config,
                format!(
                    "{hook} is set, and in this release a job that runs after a hook gets no cgroup"
                ),
                "upgrade to HTCondor 24.8, or do without that hook",
            )));
        }
    }
    Ok(None)
}

fn base_finding(checker: &Checker, base: &str, limited: Option<&SlotType>) -> Option<Finding> {
    let advice = "set `BASE_CGROUP = htcondor`, and restart HTCondor";
    if base.is_empty() {
        let evidence = format!(
            "{} asks for a limit, but BASE_CGROUP is empty, which turns cgroups off",
            limited?.setting
        );
        return Some(HTCONDOR.finding(FindingKind::Unlimited, evidence, advice));
    }
    // On v2 the base lies below HTCondor's own unit, whatever it is called.
    let managed = checker.is_v1() && base.split('/').any(|name| is_systemd_unit(name.as_bytes()));
    let evidence = format!(
        "BASE_CGROUP = {base} lies in a subtree that systemd manages, where it moves tasks and removes cgroups"
    );
    managed.then(|| HTCONDOR.finding(FindingKind::Config, evidence, advice))
}
