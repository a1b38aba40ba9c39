//! `doctor`'s checks of our own installation: the daemon, and the hooks that the schedulers run.
//!
//! Only `doctor` makes these checks, so none of them can make `check` warn or drain a node.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use strum::IntoEnumIterator;

use crate::cli::service;
use crate::domain::blindness::Blindness;
use crate::domain::checks::{CheckResults, Hook, HookState, Status};
use crate::domain::ids::{Pid, Uid};
use crate::domain::report::{Finding, FindingKind, Report};
use crate::domain::text::printable;
use crate::kernel::process;
use crate::node::acceptance::{RELOAD_FAILED, WEB_REFRESH_FAILED};
use crate::node::config::Config;
use crate::scheduler::command;
use crate::serve::control::{self, Unanswered};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const VERSION_TIMEOUT: Duration = Duration::from_secs(30);
const START: &str = "run `systemctl enable --now cgsteward`";

pub fn check(config: &Config, hooks: Vec<Hook>) -> CheckResults {
    let mut results = CheckResults::default();
    let answer = control::status(&config.socket);
    let lacks_daemon = answer
        .as_ref()
        .is_err_and(|error| matches!(error.downcast_ref(), Some(Unanswered::NoDaemon(_))));
    match answer {
        Ok(report) => check_running_daemon(&mut results, config, &report),
        Err(error) => match service::missing_daemon(config, &error) {
            Some(finding) => results.expect_none("daemon", "", [finding]),
            None if lacks_daemon => {
                results.note("daemon", Status::Skipped, "it is not running");
                results.notes.push(format!("to have this node watched, {START}"));
            }
            None => results.note("daemon", Status::Unchecked, printable(&format!("{error:#}"))),
        },
    }
    hooks.into_iter().for_each(|hook| check_hook(&mut results, hook, lacks_daemon));
    results
}

fn problem(evidence: String, advice: &str) -> Finding {
    Finding::of_node(FindingKind::Config, evidence, advice.to_owned())
}

fn check_running_daemon(results: &mut CheckResults, config: &Config, report: &Report) {
    let is_blind = |entry: &&String| Blindness::iter().any(|cause| cause.is_cause_of(entry));
    let blind_spots = Vec::from_iter(report.unchecked.iter().filter(is_blind));
    if blind_spots.is_empty() {
        results.note("daemon", Status::Passed, format!("it answers on {:?}", config.socket));
    }
    blind_spots.into_iter().for_each(|entry| results.note("daemon", Status::Failed, entry));

    check_version(results, &config.socket);
    let refusals = report
        .unchecked
        .iter()
        .filter(|entry| entry.starts_with(RELOAD_FAILED) || entry.starts_with(WEB_REFRESH_FAILED));
    let advice = "correct the config until `cgsteward check-config` passes, then run `systemctl reload cgsteward`";
    let found =
        refusals.map(|entry| problem(entry.trim_start_matches("config: ").to_owned(), advice));
    results.expect_none("daemon config", "it has refused none since its last good reload", found);
}

fn check_version(results: &mut CheckResults, socket: &Path) {
    const NAME: &str = "daemon version";
    const RESTART: &str = "run `systemctl restart cgsteward`, which ends no job";
    match daemon_binary(socket) {
        Ok(Binary { version, .. }) if version != VERSION => {
            let evidence =
                format!("the daemon is version {version}, and this command is {VERSION}");
            results.expect_none(NAME, "", [problem(evidence, RESTART)]);
        }
        Ok(Binary { is_replaced, .. }) => {
            results.note(NAME, Status::Passed, format!("{VERSION}, as this command"));
            if is_replaced {
                let note = "the daemon's binary has been replaced since it started";
                results.notes.push(format!("{note}; to use the new one, {RESTART}"));
            }
        }
        Err(error) => results.note(NAME, Status::Unchecked, printable(&format!("{error:#}"))),
    }
}

struct Binary {
    version: String,
    is_replaced: bool,
}

/// Asks the binary that the daemon runs, which the kernel keeps even after an upgrade has deleted it.
fn daemon_binary(socket: &Path) -> Result<Binary> {
    let pid = listener_of(socket)?.context("the daemon is in another PID namespace")?;
    let (owner, ours) = (process::real_uid(pid)?, process::real_uid(Pid(std::process::id()))?);
    ensure!(owner == ours || owner == Uid::ROOT, "it is another user's, so its binary is not run");
    let link = format!("/proc/{pid}/exe");
    let target = fs::read_link(&link).context("only root can see the daemon's binary")?;
    let mut ask = command::new(None, &link);
    ask.arg("--version");
    let answer = command::output(ask, VERSION_TIMEOUT)?;
    let version = answer.split_whitespace().nth(1).context("its binary gives no version")?;
    let is_replaced = target.to_string_lossy().ends_with(" (deleted)");
    Ok(Binary { version: printable(version), is_replaced })
}

fn listener_of(socket: &Path) -> io::Result<Option<Pid>> {
    let stream = UnixStream::connect(socket)?;
    stream.set_nonblocking(true)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    let pid = tokio::net::UnixStream::from_std(stream)?.peer_cred()?.pid();
    Ok(pid.and_then(|pid| pid.try_into().ok()).filter(|&pid| pid != 0).map(Pid))
}

fn check_hook(results: &mut CheckResults, hook: Hook, lacks_daemon: bool) {
    let Hook { name, scheduler, needs_daemon, state } = hook;
    let (evidence, advice) = match state {
        HookState::Working(script) if needs_daemon && lacks_daemon => {
            (format!("{script} calls the daemon, which is not running"), START.to_owned())
        }
        HookState::Working(detail) => return results.note(name, Status::Passed, detail),
        HookState::Unknown(why) => return results.note(name, Status::Unchecked, why),
        HookState::Absent(how) => {
            results.notes.push(how);
            return results.note(
                name,
                Status::Skipped,
                "it is optional, and not set up: see the notes",
            );
        }
        HookState::Broken { evidence, advice } => (evidence, advice),
    };
    let evidence = format!("the {name} cannot work: {evidence}");
    results.expect_none(name, "", [scheduler.finding(FindingKind::Config, evidence, advice)]);
}
