//! `cgsteward check-config`

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::{BadInput, Shared, output, service};
use crate::domain::report::SCHEMA;
use crate::domain::text::printable;
use crate::kernel;
use crate::node::acceptance::accept;
use crate::node::config::Config;
use crate::node::config_files::{DEFAULT_PATH, Setting, Skipped};

#[derive(Args)]
pub struct Flags {}

/// What there is to say of a config that the daemon would accept.
#[derive(Serialize)]
struct Summary {
    schema: u32,
    valid: bool,
    files: Vec<String>,
    skipped: Vec<Skipped>,
    enforce: Vec<String>,
    replaced: Vec<Replaced>,
    warnings: Vec<String>,
}

/// A key that several files set.
#[derive(Serialize)]
struct Replaced {
    key: String,
    /// The file whose value counts.
    by: String,
    earlier: Vec<String>,
}

pub fn run(shared: &Shared, _flags: &Flags) -> Result<()> {
    match check(shared) {
        Ok(config) if shared.json => output::json(&summarise(&config)),
        Ok(config) => print(&summarise(&config)),
        Err(error) => {
            if shared.json {
                let reason = printable(&format!("{error:#}"));
                // The exit status carries the verdict even if the line cannot be written.
                let _ = output::json(&json!({"schema": SCHEMA, "valid": false, "error": reason}));
            }
            Err(BadInput(error.context("the daemon would refuse this config")).into())
        }
    }
}

fn check(shared: &Shared) -> Result<Config> {
    // A pipe is empty the second time, and an empty config is valid.
    let is_pipe = |file| fs::metadata(file).is_ok_and(|found| found.file_type().is_fifo());
    ensure!(!shared.config.as_ref().is_some_and(is_pipe), "a reload cannot read a pipe again");
    Ok(accept(shared.config()?, None)?.config)
}

fn show(path: impl AsRef<Path>) -> String {
    printable(&path.as_ref().to_string_lossy())
}

fn summarise(config: &Config) -> Summary {
    let mut warnings = [config.account_problems(), config.idle_repairs()].concat();
    if !config.enforce.is_empty() {
        warnings.extend(service::audit_log_warning(config));
        if !kernel::is_root() {
            warnings.push("only root can check that the audit log can be written".to_owned());
        }
    }
    let replaced = |(key, setting): (&String, &Setting)| {
        let (last, earlier) = setting.files.split_last()?;
        if earlier.is_empty() || key == "layout" {
            return None;
        }
        Some(Replaced {
            key: key.clone(),
            by: show(last),
            earlier: earlier.iter().map(show).collect(),
        })
    };
    Summary {
        schema: SCHEMA,
        valid: true,
        files: config.sources.files.iter().map(show).collect(),
        skipped: config.sources.skipped.clone(),
        enforce: config.enforce.iter().map(ToString::to_string).collect(),
        replaced: config.sources.settings.iter().filter_map(replaced).collect(),
        warnings,
    }
}

fn print(summary: &Summary) -> Result<()> {
    let mut lines = Vec::from_iter(summary.files.iter().map(|file| format!("read {file}")));
    if lines.is_empty() {
        lines.push(format!("{DEFAULT_PATH} does not exist, so every key has its default"));
    }
    for Skipped { path, reason } in &summary.skipped {
        lines.push(format!("did not read {path}: {reason}"));
    }
    for Replaced { key, by, earlier } in &summary.replaced {
        lines.push(format!("note: `{key}` in {by} replaces the one in {}", earlier.join(", ")));
    }
    lines.extend(summary.warnings.iter().map(|warning| format!("warning: {warning}")));
    lines.push(match summary.enforce.join(", ").as_str() {
        "" => "The config is valid. The daemon would only observe.".to_owned(),
        repairs => format!("The config is valid. The daemon would enforce {repairs}."),
    });
    lines.iter().try_for_each(|line| output::line(line))
}
