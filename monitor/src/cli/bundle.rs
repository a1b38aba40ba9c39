//! `cgsteward bundle`

mod aliases;
mod known;
mod parts;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use clap::Args;
use serde_json::{Map, Value, json};

use self::aliases::Aliases;
use super::{BadInput, Shared, output, tell};
use crate::domain::report::SCHEMA;
use crate::domain::text::printable;
use crate::domain::values::parse_duration;
use crate::kernel::system;

/// The most items that are kept of any list.
const MAX_ITEMS: usize = 200;

#[derive(Args)]
pub struct Flags {
    /// The file to write, which must not exist [default: cgsteward-bundle-TIME.json]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How long each part may take before it is left out
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "30s")]
    timeout: Duration,
}

pub fn run(shared: &Shared, flags: &Flags) -> Result<()> {
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let usual = || format!("cgsteward-bundle-{}.json", time.replace(['-', ':'], "")).into();
    let path = flags.output.clone().unwrap_or_else(usual);
    // A new file has our mode, and cannot be a link that another user has left in /tmp.
    let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
    let mut file = file.with_context(|| format!("cannot create {path:?}")).map_err(BadInput)?;

    let (mut collected, mut failed, mut shortened) = (Map::new(), Map::new(), Vec::new());
    for (name, part) in parts::collect(shared, flags.timeout) {
        match part {
            Ok(mut value) => {
                if shorten(&mut value) {
                    shortened.push(name);
                }
                collected.insert(name.to_owned(), value);
            }
            Err(error) => {
                let reason = printable(&format!("{error:#}"));
                tell(&format!("the bundle lacks its part `{name}`: {reason}"));
                failed.insert(name.to_owned(), reason.into());
            }
        }
    }
    let failed_names = Vec::from_iter(failed.keys().cloned());
    let mut bundle = Aliases::replace_in(json!({"failed": failed, "parts": collected}));
    bundle["about"] = json!({
        "time": time,
        "version": env!("CARGO_PKG_VERSION"),
        "kernel": system::release_and_machine(),
        "cpus": system::cpu_count(),
        "uptime_seconds": system::uptime().as_secs(),
        "shortened": shortened,
    });
    bundle["schema"] = SCHEMA.into();
    let mut text = Vec::new();
    write_readably(&mut text, &bundle, 0)?;
    text.push(b'\n');
    file.write_all(&text).with_context(|| format!("cannot write {path:?}"))?;

    let name = printable(&path.to_string_lossy());
    if shared.json {
        return output::json(&json!({"schema": SCHEMA, "file": name, "failed": failed_names}));
    }
    output::line(&format!("Wrote {name}. Read it before you send it."))
}

/// Keeps the end of each long list, where a log has its latest records. Returns whether any was long.
fn shorten(value: &mut Value) -> bool {
    let mut was_long = false;
    match value {
        Value::Array(items) => {
            was_long = items.len() > MAX_ITEMS;
            items.drain(..items.len().saturating_sub(MAX_ITEMS));
            items.iter_mut().for_each(|item| was_long |= shorten(item));
        }
        Value::Object(fields) => fields.values_mut().for_each(|field| was_long |= shorten(field)),
        _ => {}
    }
    was_long
}

/// Writes JSON with each item of a list on one line, so that a person can skim the records.
fn write_readably(out: &mut Vec<u8>, value: &Value, depth: usize) -> io::Result<()> {
    let (outer, inner) = ("  ".repeat(depth), "  ".repeat(depth + 1));
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            for (index, (key, field)) in fields.iter().enumerate() {
                let before = if index == 0 { '{' } else { ',' };
                write!(out, "{before}\n{inner}{}: ", json!(key))?;
                write_readably(out, field, depth + 1)?;
            }
            write!(out, "\n{outer}}}")
        }
        Value::Array(items) if !items.is_empty() => {
            let lines = Vec::from_iter(items.iter().map(|item| format!("{inner}{item}")));
            write!(out, "[\n{}\n{outer}]", lines.join(",\n"))
        }
        _ => write!(out, "{value}"),
    }
}
