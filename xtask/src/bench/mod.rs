//! Measures cgsteward beside its peers. It prints figures, and asserts no time.

mod accounting;
mod commands;
mod daemon;
mod exporter;
mod guest;
mod processes;
mod scratch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use self::scratch::Scratch;
use crate::arch::{Arch, Profile};
use crate::{package, setup};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Row {
    /// A million mkdirs and rmdirs, and how many events are lost
    Events,
    /// The probes' own time
    Probes,
    /// What following descent adds to fork, exec and exit
    Forks,
    /// CPU of `ps` with 5,000 processes
    Ps,
    /// CPU of an idle daemon
    Idle,
    /// From the end of a grace period to the removal
    Latency,
    /// The same, beside a huge job that its user churns
    Hoard,
    /// CPU of `clean` on jobs of unlike shapes
    Clean,
    /// Slurm's lock, and `clean` beside 5,000 processes
    Lock,
    /// Scrape time, and memory with many leaks
    Exporter,
    /// Memory with every feature on, and 5,000 processes
    Memory,
    /// CPU and memory with 256 running jobs of 16 threads
    Accounting,
    /// `scan` and `clean` at three sizes
    Scale,
    /// `run`, in a guest
    Run,
    /// `epilog` after a clean job, in a guest with Slurm
    Epilog,
    /// 256 epilogs of leaked jobs at once, in a guest
    Epilogs,
    /// `purge_scratch` of 100,000 files from an epilog, in a guest with Slurm
    Scratch,
    /// What the probes add to a build, to a start of Python and to unpacking, in a guest
    Files,
    /// The census at three sizes, in a guest
    Census,
}

struct Bench {
    binary: PathBuf,
    rounds: usize,
}

/// With no `rows`, measures all of them.
pub fn run(rows: &[Row], rounds: usize, binary: Option<PathBuf>) -> Result<()> {
    setup::require_debian_root("the benchmark")?;
    setup::install(&[("time", "time")])?;
    let binary = binary.map_or_else(|| package::binary(Arch::Amd64, Profile::Release), Ok)?;
    let bench = Bench { binary, rounds };
    for row in if rows.is_empty() { Row::value_variants() } else { rows } {
        match row {
            Row::Events => bench.events(&Scratch::new()?),
            Row::Probes => bench.probes(&Scratch::new()?),
            Row::Forks => bench.forks(&Scratch::new()?),
            Row::Ps => bench.ps(&Scratch::new()?),
            Row::Idle => bench.idle(&Scratch::new()?),
            Row::Latency => bench.latency(&Scratch::new()?),
            Row::Hoard => bench.hoard(&Scratch::new()?),
            Row::Clean => bench.clean(&Scratch::new()?),
            Row::Lock => bench.lock(&Scratch::new()?),
            Row::Exporter => bench.exporter(&Scratch::new()?),
            Row::Memory => bench.memory(&Scratch::new()?),
            Row::Accounting => bench.accounting(&Scratch::new()?),
            Row::Scale => bench.scale(&Scratch::new()?),
            Row::Run => bench.launch(),
            Row::Epilog => bench.epilog(),
            Row::Epilogs => bench.epilogs(),
            Row::Scratch => bench.scratch_purge(),
            Row::Files => bench.files(),
            Row::Census => bench.census(),
        }?;
    }
    Ok(())
}

impl Bench {
    /// Each round gives our figure and the peer's, taken one after the other.
    fn compare(
        &self,
        what: &str,
        target: f64,
        round: impl FnMut(usize) -> Result<(f64, f64)>,
    ) -> Result<()> {
        let pairs: Vec<_> = (0..self.rounds).map(round).collect::<Result<_>>()?;
        print_ratio(what, target, &pairs);
        Ok(())
    }
}

fn print_ratio(what: &str, target: f64, pairs: &[(f64, f64)]) {
    let of = |pick: fn(&(f64, f64)) -> f64| Sample::new(pairs.iter().map(pick));
    let (ours, theirs, ratio) = (of(|pair| pair.0), of(|pair| pair.1), of(|pair| pair.0 / pair.1));
    println!(
        "{what}: {:.3} beside {:.3}; ratio {:.4} ({:.4} to {:.4}), target {target}: {}",
        ours.percentile(50),
        theirs.percentile(50),
        ratio.percentile(50),
        ratio.percentile(0),
        ratio.percentile(100),
        verdict(ratio.percentile(50) <= target),
    );
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

struct Sample(Vec<f64>);

impl Sample {
    fn new(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }

    /// By nearest rank.
    fn percentile(&self, percent: usize) -> f64 {
        let rank = (self.0.len() * percent).div_ceil(100);
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }
}

impl std::fmt::Display for Sample {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [median, high, most] = [50, 99, 100].map(|percent| self.percentile(percent));
        write!(f, "median {median:.1}, p99 {high:.1}, most {most:.1}, of {}", self.0.len())
    }
}
