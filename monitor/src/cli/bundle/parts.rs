//! Collects the parts of a bundle, as they are. Each has its own time limit, and may fail alone.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::{Map, Value, json};

use super::MAX_ITEMS;
use crate::cli::Shared;
use crate::kernel::mounts;
use crate::node::config::Config;
use crate::scheduler::command;

/// The commands whose JSON is a part. None of them changes anything.
const COMMANDS: [(&str, &[&str]); 10] = [
    ("check-config", &[]),
    ("doctor", &[]),
    ("status", &[]),
    ("report", &["--since", "7d"]),
    ("history", &["--since", "7d"]),
    ("ps", &[]),
    ("memory", &[]),
    ("dying", &[]),
    ("devices", &[]),
    ("leftovers", &[]),
];
/// How much of the end of the audit log is read.
const AUDIT_BYTES: u64 = 1 << 20;

pub fn collect(shared: &Shared, timeout: Duration) -> Vec<(&'static str, Result<Value>)> {
    let (file, named_log) = (shared.config.clone(), shared.audit_log.clone());
    let config_file = file.clone();
    let audit = move || match named_log {
        Some(log) => audit_records(&log),
        // A daemon runs on when its config has gone bad, most likely with the usual log.
        None => audit_records(&Config::load(file.as_deref()).unwrap_or_default().audit_log),
    };
    let mut parts = vec![
        ("config", on_a_thread(timeout, move || settings(config_file.as_deref()))),
        ("mounts", on_a_thread(timeout, mount_table)),
        ("audit", on_a_thread(timeout, audit)),
        ("log", journal(timeout)),
    ];
    for (name, arguments) in COMMANDS {
        parts.push((name, own_command(shared, name, arguments, timeout)));
    }
    parts
}

fn late(timeout: Duration) -> anyhow::Error {
    anyhow!("no result in {}", humantime::format_duration(timeout))
}

/// A thread that hangs is left behind, and ends with the process.
fn on_a_thread(
    timeout: Duration,
    read: impl FnOnce() -> Result<Value> + Send + 'static,
) -> Result<Value> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(read()).ok())?;
    receiver.recv_timeout(timeout).unwrap_or_else(|_| Err(late(timeout)))
}

/// The keys that the files set, after merging. The web config, which holds the secrets, is not among them.
fn settings(file: Option<&Path>) -> Result<Value> {
    let mut settings = Map::new();
    for (key, setting) in Config::load(file)?.sources.settings {
        settings.insert(key, serde_json::to_value(setting.value)?);
    }
    Ok(settings.into())
}

/// A mount's source and options can hold servers' names and credentials, so only a cgroup mount has its options.
fn mount_table() -> Result<Value> {
    let describe = |line: &str| {
        let mount = mounts::all(line.as_bytes()).pop()?;
        let kind = String::from_utf8_lossy(&mount.kind).into_owned();
        let options = line.rsplit(' ').next().filter(|_| kind.starts_with("cgroup"));
        Some(json!({"path": mount.mount_point.to_string_lossy(), "type": kind, "options": options}))
    };
    let table = fs::read("/proc/self/mountinfo")?;
    let mut mounts = Vec::from_iter(String::from_utf8_lossy(&table).lines().filter_map(describe));
    // If the list is too long, its end is kept.
    mounts.sort_by_key(|mount| !mount["options"].is_null());
    Ok(mounts.into())
}

/// A torn line is left out, as is the line that the reading starts in.
fn audit_records(log: &Path) -> Result<Value> {
    let read = || {
        let (mut file, mut bytes) = (File::open(log)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(AUDIT_BYTES)))?;
        file.take(AUDIT_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = read().with_context(|| format!("cannot read {log:?}"))?;
    let records = bytes.split(|&byte| byte == b'\n').map(serde_json::from_slice::<Value>);
    Ok(records.flatten().filter(Value::is_object).collect())
}

fn journal(timeout: Duration) -> Result<Value> {
    let mut read = command::new(None, "journalctl");
    read.args(["--unit=cgsteward", "--output=short-iso", "--no-hostname", "--utc", "--quiet"]);
    read.arg(format!("--lines={MAX_ITEMS}"));
    Ok(command::output(read, timeout)?.lines().collect())
}

/// A command that prints its JSON has answered, even if it then exits 2 for a bad config.
fn own_command(
    shared: &Shared,
    name: &str,
    arguments: &[&str],
    timeout: Duration,
) -> Result<Value> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([name, "--json"]).args(arguments).stdin(Stdio::null());
    let files = [
        ("--config", &shared.config),
        ("--audit-log", &shared.audit_log),
        ("--socket", &shared.socket),
    ];
    let files = files.into_iter().filter_map(|(flag, file)| Some((flag, file.as_ref()?)));
    for (flag, path) in files.chain(shared.cgroup_roots.iter().map(|root| ("--cgroup-root", root)))
    {
        command.arg(flag).arg(path);
    }
    command
        .args(shared.grace.map(|grace| format!("--grace={}", humantime::format_duration(grace))));

    let mut command = tokio::process::Command::from(command);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let finish = async { tokio::time::timeout(timeout, command.kill_on_drop(true).output()).await };
    let output = runtime.block_on(finish).map_err(|_| late(timeout))??;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let last = complaint.lines().last().map(|line| line.trim_start_matches("cgsteward: "));
        anyhow!("{} ({})", last.unwrap_or("it failed"), output.status)
    })
}
