//! Checks that HTCondor's config has our hook and our health check run, and that they can be.

use std::path::PathBuf;

use anyhow::Result;

use super::{Htcondor, query};
use crate::domain::checks::{Hook, HookState};
use crate::scheduler::checks::Checker;
use crate::scheduler::checks::scripts::{self, Call, SHARE};

const PREPARE_JOB: Call = Call { command: "epilog", scripts: &["htcondor-prepare-job"] };
const HEALTH_CHECK: Call = Call { command: "check", scripts: &["htcondor-health-check"] };
const MAX_CRON_JOBS: usize = 64;

pub fn check(config: &Htcondor, checker: &mut Checker) {
    for (name, needs_daemon, state) in [
        ("HTCondor job hook", true, judge_job_hook(config)),
        ("HTCondor health check", false, judge_health_check(config)),
    ] {
        let state = state.unwrap_or_else(scripts::unknown);
        checker.result.hooks.push(Hook { name, scheduler: checker.scheduler, needs_daemon, state });
    }
}

/// The keyword of the hooks that a job gets unless it names its own. Empty if there is none.
pub fn keyword(config: &Htcondor) -> Result<String> {
    match query::setting(config, None, "STARTER_JOB_HOOK_KEYWORD")? {
        forced if forced.is_empty() => {
            query::setting(config, None, "STARTER_DEFAULT_JOB_HOOK_KEYWORD")
        }
        forced => Ok(forced),
    }
}

/// Judges the program that a key names. It is `Absent`, with that advice, if it is not ours.
fn judge(config: &Htcondor, key: &str, call: Call, advice: String) -> Result<HookState> {
    let program = PathBuf::from(query::setting(config, None, key)?);
    Ok(scripts::bounded(move || {
        Ok(call.judge_program(&program)?.unwrap_or(HookState::Absent(advice)))
    }))
}

fn judge_job_hook(config: &Htcondor) -> Result<HookState> {
    let keyword = keyword(config)?;
    let key = format!("{keyword}_HOOK_PREPARE_JOB");
    let how = if query::release(config)? < (24, 8) {
        "first upgrade to HTCondor 24.8".to_owned()
    } else if keyword.is_empty() {
        format!("run `cp {SHARE}/hooks/htcondor.conf /etc/condor/config.d/60-cgsteward-hook.conf`")
    } else {
        format!("have {key} run `{SHARE}/hooks/htcondor-prepare-job`")
    };
    let advice = format!("to have the repairs done before the next job starts, {how}");
    if keyword.is_empty() {
        return Ok(HookState::Absent(advice));
    }
    judge(config, &key, PREPARE_JOB, advice)
}

fn judge_health_check(config: &Htcondor) -> Result<HookState> {
    let advice = format!(
        "to keep jobs off this node during a fault that would harm them, run `cp \
         {SHARE}/health-checks/htcondor.conf /etc/condor/config.d/60-cgsteward-check.conf`, and add \
         the line that it has for sudoers"
    );
    let read = |key: &str| query::setting(config, None, key);
    let jobs = read("STARTD_CRON_JOBLIST")?;
    for job in jobs.split([',', ' ']).filter(|job| !job.is_empty()).take(MAX_CRON_JOBS) {
        let key = |name| format!("STARTD_CRON_{job}_{name}");
        let detail = match judge(config, &key("EXECUTABLE"), HEALTH_CHECK, String::new())? {
            HookState::Absent(_) => continue,
            HookState::Working(detail) => detail,
            other => return Ok(other),
        };
        let period = read(&key("PERIOD"))?;
        if period.trim_start_matches('0').trim_end_matches(char::is_alphabetic).is_empty() {
            return Ok(HookState::Broken {
                evidence: format!(
                    "there is no {}, so the health check is not repeated",
                    key("PERIOD")
                ),
                advice: format!("set `{} = 5m`, and run `condor_reconfig`", key("PERIOD")),
            });
        }
        let is_obeyed = read("START")?.to_lowercase().contains("cgsteward");
        let remark = if is_obeyed { "" } else { "; START does not use its result" };
        return Ok(HookState::Working(format!("{detail}, every {period}{remark}")));
    }
    Ok(HookState::Absent(advice))
}
