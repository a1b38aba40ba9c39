//! The command line: the flags that all commands share, and the exit status.

mod alloc;
mod bundle;
mod check;
mod check_config;
mod clean;
mod colour;
mod daemon;
mod devices;
mod doctor;
mod dying;
mod epilog;
mod events;
mod generate;
mod help;
mod history;
mod leftovers;
mod memory;
mod output;
mod progress;
mod ps;
mod reclaim;
mod reload;
mod report;
mod run;
mod scan;
mod service;
mod signals;
mod status;
mod table;
mod top;
mod unkillable;

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::colour::Tone;
use crate::domain::text::printable;
use crate::domain::values::parse_duration;
use crate::kernel::mounts;
use crate::node::config::{Config, DEFAULT_SOCKET};
use crate::serve::control::Unanswered;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;

/// An error that is the caller's to put right.
#[derive(Debug)]
struct BadInput(anyhow::Error);

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for BadInput {}

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    shared: Shared,
}

// Each description is one line of `--help`, in the group that `help.rs` puts the command in.
#[derive(Subcommand)]
enum Command {
    /// Show jobs, findings, memory, devices and events as they change
    Top(top::Flags),
    /// Show the jobs and findings that the running daemon knows
    Status(status::Flags),
    /// List jobs and findings from a fresh scan, changing nothing
    Scan,
    /// List the users' processes, each with its job and its devices
    Ps(ps::Flags),
    /// Show where the node's memory is, by owner and by kind
    Memory,
    /// List the GPUs and other devices, with their jobs and holders
    Devices,
    /// Say what became of the jobs that ran on this node
    History(history::Flags),
    /// Stream cgroup events, with the job and process that caused each
    Events(events::Flags),
    /// List the files, IPC objects and mounts that ended jobs left
    Leftovers,
    /// List dying memory cgroups by owner, with what they pin
    Dying,
    /// List the processes that outlive SIGKILL, and what each waits for
    Unkillable(unkillable::Flags),
    /// Remove leaked cgroups once
    Clean(clean::Flags),
    /// Drain dying memory cgroups, and say why any remain
    Reclaim(reclaim::Flags),
    /// Check how this node is set up, and give the fix for each problem
    Doctor(doctor::Flags),
    /// Check the config, and exit 2 if the daemon would refuse it
    CheckConfig(check_config::Flags),
    /// Watch the node, serve metrics, and repair what --enforce allows
    Daemon(daemon::Flags),
    /// Have the daemon read its config again, and fail if it refuses it
    Reload,
    /// Sum up repairs, made or only observed, on one node or many
    Report(report::Flags),
    /// Print one line for a health check
    #[command(
        after_help = "It exits 0 for healthy, 1 for warning, 2 for critical and 3 for unknown."
    )]
    Check(check::Flags),
    /// From a job's epilog, do the enforced repairs for that job now
    Epilog(epilog::Flags),
    /// Run a command as a job, clean up, and exit with its status
    Run(run::Flags),
    /// Allocate a job, for a scheduler's hooks
    Alloc(alloc::AllocFlags),
    /// Put a process, or a new command, into an allocated job
    Attach(alloc::AttachFlags),
    /// Kill what remains of a job, and free its resources
    Release(alloc::JobFlag),
    /// Write a file for a bug report, with names and paths replaced
    Bundle(bundle::Flags),
    /// Make shell completions or man pages
    #[command(subcommand)]
    Generate(generate::GenerateTarget),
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
    fn config(&self) -> Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        config.grace = self.grace.unwrap_or(config.grace);
        config.audit_log = self.audit_log.clone().unwrap_or(config.audit_log);
        config.socket = self.socket.clone().unwrap_or(config.socket);
        if !self.cgroup_roots.is_empty() {
            config.cgroup_roots.clone_from(&self.cgroup_roots);
        }
        if !config.cgroup_roots.is_empty() {
            mounts::discover(&config.cgroup_roots)?;
        }
        Ok(config)
    }

    /// For a command that judges processes or events without a `Node`.
    fn config_with_accounts(&self) -> Result<Config> {
        let mut config = self.config()?;
        config.look_up_accounts();
        Ok(config)
    }

    /// Asks the daemon even if the config file has a mistake, since the daemon then runs on with
    /// its old config. If no daemon is found, that mistake is the error.
    fn ask_daemon<T>(&self, ask: impl Fn(&Path) -> Result<T>) -> Result<T> {
        let named = self.socket.clone().or_else(|| Config::socket_in(self.config.as_deref()));
        let mut sockets = Vec::from_iter(named);
        // The node's own daemon stays on the default socket until a restart, whatever its file
        // says now. With either flag, the caller may mean another daemon.
        if self.socket.is_none() && self.config.is_none() {
            sockets.push(DEFAULT_SOCKET.into());
        }
        let mut first_error = None;
        for socket in sockets {
            match ask(&socket) {
                Err(error) if matches!(error.downcast_ref(), Some(Unanswered::NoDaemon(_))) => {
                    first_error.get_or_insert(error);
                }
                answer => return answer,
            }
        }
        let config = self.config().map_err(BadInput)?;
        first_error.map_or_else(|| ask(&config.socket), Err)
    }
}

pub fn main() -> ExitCode {
    let arguments = help::grouped(Cli::command()).get_matches();
    let Cli { command, shared } =
        Cli::from_arg_matches(&arguments).unwrap_or_else(|error| error.exit());
    if !shared.json {
        progress::enable();
    }
    let log = tracing_subscriber::fmt()
        .with_writer(|| progress::Stderr)
        .with_target(false)
        .log_internal_errors(false);
    match command {
        // A line would tear the screen.
        Command::Top(_) => {}
        // The journal has its own times.
        Command::Daemon(_) if std::env::var_os("NOTIFY_SOCKET").is_some() => {
            log.without_time().init()
        }
        _ => log.init(),
    }
    // Its timeout covers reading the config, which may be on a filesystem that hangs.
    if let Command::Epilog(flags) = command {
        return epilog::run(shared, flags);
    }
    let json = shared.json;
    let config = match command {
        Command::Events(_) | Command::Unkillable(_) => shared.config_with_accounts(),
        _ => shared.config(),
    };
    let result = match (command, config) {
        (Command::Epilog(_), _) => unreachable!("it has returned"),
        (Command::Check(flags), config) => return check::run(config, flags, json),
        (Command::Run(flags), config) => return run::run(config, &flags),
        (Command::Generate(product), _) => generate::run(Cli::command(), &product),
        (Command::Reload, _) => reload::run(&shared),
        (Command::CheckConfig(flags), _) => check_config::run(&shared, &flags),
        (Command::Bundle(flags), _) => bundle::run(&shared, &flags),
        (Command::Report(flags), _) => report::run(&shared, &flags),
        // The report says whether the daemon has refused the same mistake.
        (Command::Status(flags), config) => {
            status::run(&shared, &flags).and_then(|()| Ok(config.map(drop).map_err(BadInput)?))
        }
        (_, Err(error)) => Err(BadInput(error).into()),
        (Command::Daemon(flags), Ok(config)) => daemon::run(config, shared, flags),
        (Command::Alloc(flags), Ok(config)) => alloc::alloc(&config, &flags, json),
        (Command::Attach(flags), Ok(config)) => return alloc::attach(&config, flags),
        (Command::Release(flags), Ok(config)) => alloc::release(&config, &flags, json),
        (Command::Scan, Ok(config)) => scan::run(config, json),
        (Command::History(flags), Ok(config)) => history::run(config, flags, json),
        (Command::Unkillable(flags), Ok(config)) => unkillable::run(&config, flags, json),
        (Command::Ps(flags), Ok(config)) => ps::run(config, &flags, json),
        (Command::Clean(flags), Ok(config)) => clean::run(config, &flags, json),
        (Command::Events(flags), Ok(config)) => events::run(&config, &flags, json),
        (Command::Top(flags), Ok(config)) => top::run(config, &flags, json),
        (Command::Leftovers, Ok(config)) => leftovers::run(config, json),
        (Command::Memory, Ok(config)) => memory::run(config, json),
        (Command::Devices, Ok(config)) => devices::run(config, json),
        (Command::Dying, Ok(config)) => dying::run(config, json),
        (Command::Reclaim(flags), Ok(config)) => reclaim::run(config, flags, json),
        (Command::Doctor(flags), Ok(config)) => doctor::run(config, flags, json),
    };
    match result {
        Err(error) if error.is::<BadInput>() => fail(&error, BAD_USAGE),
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
    tell_in(Tone::Critical, &printable(&format!("{error:#}")));
    ExitCode::from(status)
}

/// Says something to the person, beside the output.
fn tell(message: &str) {
    tell_in(Tone::Plain, message);
}

fn tell_in(tone: Tone, message: &str) {
    let line = format!("{} {message}\n", tone.for_stderr("cgsteward:"));
    // There is nowhere left to report a failure of this.
    let _ = progress::Stderr.write_all(line.as_bytes());
}
