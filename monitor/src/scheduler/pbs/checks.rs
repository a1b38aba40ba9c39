//! Checks pbs_mom, and the settings of the hook that makes its cgroups.

use std::collections::BTreeSet;
use std::io::ErrorKind;

use anyhow::Result;

use super::conf::{self, Conf};
use super::hook::{self, HookConfig};
use super::{PBS, Pbs, layout, mom, own_hooks};
use crate::domain::checks::Status;
use crate::domain::report::{Finding, FindingKind};
use crate::domain::text::{list, printable};
use crate::scheduler::checks::Checker;

/// Each event that OpenPBS's hook needs, and what follows without it.
const EVENTS: [(&str, &str); 4] = [
    ("execjob_begin", "jobs get no cgroups"),
    ("execjob_launch", "jobs' processes are not put into their cgroups"),
    ("execjob_attach", "what pbs_attach adopts runs outside its job's cgroups"),
    ("execjob_end", "a job that runs no epilogue leaks its cgroups"),
];

pub fn check(config: &Pbs, checker: &mut Checker) {
    if let Err(error) = try_check(config, checker) {
        let is_missing =
            conf::read_text(&config.conf).is_err_and(|it| it.kind() == ErrorKind::NotFound);
        checker.note_no_config("PBS", !is_missing, printable(&format!("{error:#}")));
    }
}

fn try_check(config: &Pbs, checker: &mut Checker) -> Result<()> {
    let conf = Conf::read(&config.conf)?;
    anyhow::ensure!(conf.starts_mom, "pbs.conf has PBS_START_MOM=0");
    if checker.options.wants_hooks {
        own_hooks::check(&conf, checker);
    }
    mom::job_ids(&conf)?;
    let mom = mom::check(config, &conf);
    let mom = mom.map_err(|doubt| anyhow::anyhow!("{doubt}, so its jobs are unknown"))?;
    let (events, hook) =
        (hook::events(&conf, &config.hook)?, HookConfig::read(&conf, &config.hook)?);
    let spool = format!("pbs_mom {} keeps its jobs in {:?}", mom.id.pid, conf.mom_priv);
    checker.result.note("PBS", Status::Passed, spool);

    match &events {
        Some(_) if hook::makes_slices(&conf, &config.hook)? => {
            let detail = "it is older than OpenPBS 20, so its jobs' cgroups are not recognised";
            checker.result.note("PBS hook", Status::Unchecked, detail);
        }
        Some(events) => {
            let on_v2 = !checker.is_v1() && !checker.options.confined;
            let works = !on_v2 || hook::knows_v2(&conf, &config.hook)?;
            let found = hook_findings(&config.hook, events, works);
            let detail = format!("{} makes cgroups in {}", config.hook, hook.unit());
            checker.result.expect_none("PBS hook", printable(&detail), found);
        }
        None => {
            let detail = format!("no hook named {:?} is enabled", config.hook);
            checker.result.note("PBS hook", Status::Skipped, detail);
        }
    }
    checker.check_delegation("pbs.service", config.timeout);
    if checker.input.bases.iter().any(|(_, owner)| *owner == checker.scheduler) {
        let missing = checker.missing_controllers(&["memory"]);
        checker.result.expect_none("PBS controllers", "memory is enabled", missing);
    }
    let hides_script = events.is_some_and(|events| events.contains("execjob_epilogue"));
    if hides_script && conf.mom_priv.join("epilogue").exists() {
        let note =
            "pbs_mom does not run mom_priv/epilogue while a hook has the execjob_epilogue event";
        checker.result.notes.push(note.to_owned());
    }
    note_renamed(checker);
    Ok(())
}

fn hook_findings(name: &str, events: &BTreeSet<String>, works_here: bool) -> Vec<Finding> {
    let name = printable(name);
    let missing = EVENTS.iter().filter(|(event, _)| !events.contains(*event));
    let missing = missing.map(|(event, harm)| {
        let advice = format!("run `qmgr -c 'set hook {name} event += {event}'`");
        PBS.finding(
            FindingKind::Config,
            format!("{name} lacks the {event} event, so {harm}"),
            advice,
        )
    });
    let on_v2 = (!works_here).then(|| {
        PBS.finding(
            FindingKind::Config,
            format!("this node has cgroup v2, and {name} knows only v1, so jobs get no cgroups"),
            "boot with systemd.unified_cgroup_hierarchy=0, or use a hook that is made for v2",
        )
    });
    missing.chain(on_v2).collect()
}

fn note_renamed(checker: &mut Checker) {
    let jobs = checker.input.jobs.iter().filter(|job| {
        job.key.scheduler == checker.scheduler
            && job.tops.iter().any(|top| top.path.name().ends_with(layout::ORPHAN.as_bytes()))
    });
    let ids = Vec::from_iter(jobs.map(|job| &job.id));
    if !ids.is_empty() {
        checker.result.notes.push(format!(
            "PBS has renamed the cgroups of {} as orphans, and keeps the node offline while they hold a process",
            list(ids.iter().take(3), ids.len())
        ));
    }
}
