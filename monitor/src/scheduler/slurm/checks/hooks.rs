//! Checks that `slurm.conf` has our Epilog, health check and UnkillableStepProgram run, and that they can be.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::settings::Settings;
use crate::domain::checks::{Hook, HookState};
use crate::scheduler::checks::Checker;
use crate::scheduler::checks::scripts::{self, Call, SHARE, show};

const EPILOG: Call = Call { command: "epilog", scripts: &["slurm-epilog"] };
const HEALTH_CHECK: Call =
    Call { command: "check", scripts: &["slurm-health-check", "slurm-health-check-resuming"] };
const UNKILLABLE: Call = Call { command: "unkillable", scripts: &["slurm-unkillable-step"] };
const NHC_DIRECTORY: &str = "/etc/nhc";

pub fn check(checker: &mut Checker, settings: &Settings, file: &Path) {
    let program = |key| settings.slurm.entry(key).map(|entry| PathBuf::from(&entry.value));
    let (epilogs, health_check) = (epilog_patterns(settings, file), program("HealthCheckProgram"));
    let unkillable = program("UnkillableStepProgram");
    let health = match scripts::bounded(move || judge_health_check(health_check)) {
        HookState::Working(detail) => with_schedule(settings, detail),
        other => other,
    };
    for (name, needs_daemon, state) in [
        ("Slurm epilog", true, scripts::bounded(move || judge_epilogs(&epilogs))),
        ("Slurm health check", false, health),
        ("Slurm unkillable step", false, scripts::bounded(move || judge_unkillable(unkillable))),
    ] {
        checker.result.hooks.push(Hook { name, scheduler: checker.scheduler, needs_daemon, state });
    }
}

/// From 24.05 each `Epilog` line counts, and before that only the last. A relative path starts at `slurm.conf`.
fn epilog_patterns(settings: &Settings, file: &Path) -> Vec<PathBuf> {
    let entries = settings.slurm.entries.iter().rev();
    let epilogs = entries.filter(|entry| entry.key.eq_ignore_ascii_case("Epilog"));
    let in_force = epilogs.take(if settings.is_before((24, 5)) { 1 } else { usize::MAX });
    in_force.map(|entry| file.with_file_name("").join(&entry.value)).collect()
}

fn judge_epilogs(patterns: &[PathBuf]) -> Result<HookState> {
    for pattern in patterns {
        for script in expand(pattern)? {
            if let Some(state) = EPILOG.judge_program(&script)? {
                return Ok(state);
            }
        }
    }
    let how = match patterns.first() {
        None => format!("add `Epilog={SHARE}/hooks/slurm-epilog` to slurm.conf"),
        Some(own) => format!(
            "add `/usr/bin/cgsteward epilog || true` to your Epilog, {}, before its final `exit`",
            show(own)
        ),
    };
    Ok(HookState::Absent(format!("to have the repairs done before the next job starts, {how}")))
}

/// The files that an `Epilog` names, which Slurm takes as a glob pattern.
fn expand(pattern: &Path) -> Result<Vec<PathBuf>> {
    let text = pattern.to_string_lossy();
    if !text.contains(['*', '?', '[']) {
        return Ok(vec![pattern.to_owned()]);
    }
    let (directory, wanted) = text.rsplit_once('/').unwrap_or((".", &text));
    ensure!(
        !directory.contains('*') && !text.contains(['?', '[']),
        "cgsteward expands only a `*` in the file name, and the pattern is {text}"
    );
    let mut files =
        scripts::entries(directory.as_ref()).with_context(|| format!("cannot list {directory}"))?;
    files.retain(|file| {
        file.file_name().is_some_and(|name| matches(wanted, &name.to_string_lossy()))
    });
    Ok(files)
}

/// As with glob(3), a `*` does not match the dot that starts a hidden file's name.
fn matches(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let (first, last) = (parts.next().unwrap_or_default(), parts.next_back().unwrap_or_default());
    let middle = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let rest =
        middle.and_then(|all| parts.try_fold(all, |rest, part| Some(rest.split_once(part)?.1)));
    rest.is_some() && name.starts_with('.') == pattern.starts_with('.')
}

fn judge_health_check(program: Option<PathBuf>) -> Result<HookState> {
    let ours = format!("{SHARE}/health-checks/slurm-health-check");
    let how = match program {
        None => {
            format!("add `HealthCheckProgram={ours}` and `HealthCheckInterval=300` to slurm.conf")
        }
        Some(nhc) if nhc.ends_with("nhc") || nhc.ends_with("nhc-wrapper") => {
            return judge_nhc(NHC_DIRECTORY.as_ref());
        }
        Some(own) => match HEALTH_CHECK.judge_program(&own)? {
            Some(state) => return Ok(state),
            None => format!("add `{ours}` to your HealthCheckProgram, {}", show(&own)),
        },
    };
    Ok(HookState::Absent(format!(
        "to drain this node for a fault that would harm the next job, {how}"
    )))
}

/// NHC runs the checks in `nhc.conf`, which are functions from the files `scripts/*.nhc`.
fn judge_nhc(directory: &Path) -> Result<HookState> {
    let mentions = |file: &Path| {
        anyhow::Ok(scripts::code_of(file)?.iter().any(|line| line.contains("check_cgsteward")))
    };
    let (conf, functions) = (directory.join("nhc.conf"), directory.join("scripts"));
    let copy = format!("run `cp {SHARE}/health-checks/cgsteward.nhc {}/`", show(&functions));
    if !mentions(&conf)? {
        let how = format!("{copy}, and add `* || check_cgsteward` to {}", show(&conf));
        return Ok(HookState::Absent(format!("to have NHC run cgsteward's check, {how}")));
    }
    for file in scripts::entries(&functions)? {
        if file.extension().is_some_and(|suffix| suffix == "nhc") && mentions(&file)? {
            return Ok(HookState::Working(format!("NHC, by {}", show(&conf))));
        }
    }
    let evidence =
        format!("{} has check_cgsteward, but no script of NHC's defines it", show(&conf));
    Ok(HookState::Broken { evidence, advice: copy })
}

/// A health check has to run again and again, and on a drained node too.
fn with_schedule(settings: &Settings, detail: String) -> HookState {
    let broken = |evidence: &str, advice: &str| HookState::Broken {
        evidence: evidence.to_owned(),
        advice: format!("set `{advice}` in slurm.conf, and run `scontrol reconfigure`"),
    };
    let (states, interval) =
        (settings.slurm.word("HealthCheckNodeState"), settings.slurm.word("HealthCheckInterval"));
    if states.contains("_only") {
        let evidence =
            "HealthCheckNodeState has Slurm run the health check only when slurmd starts";
        return broken(evidence, "HealthCheckNodeState=ANY");
    }
    if interval.trim_start_matches('0').is_empty() {
        let evidence = "there is no HealthCheckInterval, so Slurm does not repeat the health check";
        return broken(evidence, "HealthCheckInterval=300");
    }
    HookState::Working(format!("{detail}, every {interval} s"))
}

fn judge_unkillable(program: Option<PathBuf>) -> Result<HookState> {
    let ours = format!("{SHARE}/hooks/slurm-unkillable-step");
    let how = match program {
        None => format!("add `UnkillableStepProgram={ours}` to slurm.conf"),
        Some(own) => match UNKILLABLE.judge_program(&own)? {
            Some(state) => return Ok(state),
            None => format!("add `{ours}` to your UnkillableStepProgram, {}", show(&own)),
        },
    };
    Ok(HookState::Absent(format!(
        "to record what is stuck when Slurm says \"Kill task failed\", {how}"
    )))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_star_matches_as_in_the_shell() {
        let names = ["10-a.sh", "10-a.sh~", ".10-a.sh", "b.sh"];
        assert_eq!(names.map(|name| matches("*.sh", name)), [true, false, false, true]);
        assert_eq!(names.map(|name| matches("1*-*", name)), [true, true, false, false]);
    }

    #[test]
    fn nhc_needs_both_the_line_and_the_function() {
        let nhc = tempfile::tempdir().unwrap();
        fs::create_dir(nhc.path().join("scripts")).unwrap();
        let after = |name, text| {
            fs::write(nhc.path().join(name), text).unwrap();
            judge_nhc(nhc.path()).unwrap()
        };
        let function = include_str!("../../../../health-checks/cgsteward.nhc");
        assert!(matches!(after("nhc.conf", "# * || check_cgsteward"), HookState::Absent(_)));
        assert!(matches!(after("nhc.conf", "* || check_cgsteward"), HookState::Broken { .. }));
        assert!(matches!(after("scripts/ours.nhc.old", function), HookState::Broken { .. }));
        assert!(matches!(after("scripts/ours.nhc", function), HookState::Working(_)));
    }
}
