//! The command line: the flags that all commands share, and the exit status.

mod clean;
mod daemon;
mod dying;
mod events;
mod output;
mod reclaim;
mod scan;
mod status;

use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::config::{Config, parse_duration};
use crate::domain::text::printable;
use crate::kernel::mounts;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;

/// Finds and repairs the cgroups that Slurm and HTCondor leak
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Subcommand)]
enum Command {
    /// Track every cgroup, serve metrics, and repair what --enforce allows
    Daemon(daemon::Flags),
    /// List jobs and findings, changing nothing
    Scan,
    /// Show what the running daemon knows
    Status,
    /// Remove leaked cgroups once
    Clean(clean::Flags),
    /// Stream cgroup events, with the job and the process that caused each
    Events(events::Flags),
    /// List dying memory cgroups by owner, with what they pin
    Dying,
    /// Drain dying memory cgroups, and say why any remain
    Reclaim(reclaim::Flags),
}

#[derive(Args)]
#[command(next_help_heading = "Shared options")]
struct Shared {
    /// The config file [default: /etc/cgsteward/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How long a job must lack a supervisor to count as ended [default: 60s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = parse_duration)]
    grace: Option<Duration>,
    /// Read and act only below this directory; may be repeated [default: every cgroup mount]
    #[arg(long = "cgroup-root", global = true, value_name = "DIR")]
    cgroup_roots: Vec<PathBuf>,
    /// Where each action is recorded [default: /var/log/cgsteward/audit.jsonl]
    #[arg(long, global = true, value_name = "FILE")]
    audit_log: Option<PathBuf>,
    /// The daemon's control socket [default: /run/cgsteward/control.sock]
    #[arg(long, global = true, value_name = "FILE")]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Shared {
    /// A flag overrides the file.
    fn config(self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.grace = self.grace.unwrap_or(config.grace);
        config.audit_log = self.audit_log.unwrap_or(config.audit_log);
        config.socket = self.socket.unwrap_or(config.socket);
        if !self.cgroup_roots.is_empty() {
            config.cgroup_roots = self.cgroup_roots;
        }
        if !config.cgroup_roots.is_empty() {
            mounts::discover(&config.cgroup_roots)?;
        }
        Ok(config)
    }
}

pub fn main() -> ExitCode {
    let Cli { command, shared } = Cli::parse();
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let json = shared.json;
    let config = match shared.config() {
        Ok(config) => config,
        Err(error) => return fail(&error, BAD_USAGE),
    };
    let result = match command {
        Command::Daemon(flags) => daemon::run(config, flags),
        Command::Scan => scan::run(config, json),
        Command::Status => status::run(&config, json),
        Command::Clean(flags) => clean::run(config, &flags, json),
        Command::Events(flags) => events::run(&config, &flags, json),
        Command::Dying => dying::run(config, json),
        Command::Reclaim(flags) => reclaim::run(config, flags, json),
    };
    match result {
        Err(error) if !is_closed_pipe(&error) => fail(&error, FAILURE),
        _ => ExitCode::SUCCESS,
    }
}

/// As after `| head`.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().count() == 1
        && error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

fn fail(error: &anyhow::Error, status: u8) -> ExitCode {
    tell(&printable(&format!("{error:#}")));
    ExitCode::from(status)
}

/// Says something to the person, beside the output.
fn tell(message: &str) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "cgsteward: {message}");
}
