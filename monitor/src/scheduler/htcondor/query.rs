//! Asks HTCondor's own commands about its settings and its slots.

use std::env;

use anyhow::{Context, Result, bail};

use super::{Htcondor, layout, starter};
use crate::domain::ids::ProcessId;
use crate::domain::job::JobName;
use crate::domain::placement::Limits;
use crate::domain::roots::Root;
use crate::domain::text::printable;
use crate::scheduler::{JobLimits, command};

pub const POLICY: &str = "CGROUP_MEMORY_LIMIT_POLICY";
/// The kernel refuses a higher `cpu.weight`, and the starter then leaves the default.
const MAX_WEIGHT: u64 = 10_000;

fn run(config: &Htcondor, program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = command::new(config.bin_dir.as_deref(), program);
    let conf = config.conf.clone().map(Into::into).or_else(|| env::var_os("CONDOR_CONFIG"));
    command.args(arguments).envs(conf.map(|file| ("CONDOR_CONFIG", file)));
    command::output(command, config.timeout)
}

/// A setting as a starter with this local name reads it. One that is not set comes back empty.
pub fn setting(config: &Htcondor, local_name: Option<&str>, key: &str) -> Result<String> {
    let mut arguments = vec!["-subsystem", "STARTER"];
    arguments.extend(local_name.into_iter().flat_map(|name| ["-local-name", name]));
    arguments.push(key);
    match run(config, "condor_config_val", &arguments) {
        Err(error) if error.to_string().contains("Not defined") => Ok(String::new()),
        answer => Ok(printable(answer?.trim())),
    }
}

/// Whether the starter reads its memory policy as it has since 10.5: it compares it with `hard`
/// in that letter case, and no longer knows `soft`.
pub fn is_strict(config: &Htcondor) -> Result<bool> {
    Ok(release(config)? >= (10, 5))
}

/// Its major and minor version.
pub fn release(config: &Htcondor) -> Result<(u32, u32)> {
    let version = setting(config, None, "CONDOR_VERSION")?;
    let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
    let release = numbers.next().flatten().zip(numbers.next().flatten());
    release.with_context(|| format!("its CONDOR_VERSION is {version:?}"))
}

/// The limits that the starter gives a slot's cgroup, from the startd's own account of the slot.
pub fn limits(config: &Htcondor, slot: &JobName, starter: ProcessId) -> Result<JobLimits> {
    let slots = run(config, "condor_who", &["-af", "Name", "Memory", "Cpus"])?;
    let row = |line: &str| {
        let [name, memory, cpus] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        (layout::slot(name.split('@').next()?.as_bytes())? == *slot)
            .then_some((memory.parse::<u32>().ok()?, cpus.parse::<u32>().ok()?))
    };
    let rows: Vec<_> = slots.lines().filter_map(row).collect();
    let [(mebibytes, cpus)] = rows[..] else { bail!("condor_who does not list {slot} just once") };
    let (bytes, weight) = (u64::from(mebibytes) << 20, u64::from(cpus) * 100);

    let local_name = starter::local_name(starter)?;
    let read = |key| setting(config, local_name.as_deref(), key);
    let (hard, no_swap) = match read(POLICY)?.as_str() {
        "hard" => (true, read("DISABLE_SWAP_FOR_JOB")?.eq_ignore_ascii_case("true")),
        other if other.is_empty() || other.eq_ignore_ascii_case("none") => (false, false),
        other if other != "custom" && is_strict(config)? => (false, false),
        other => bail!("its memory policy is {other}, whose limit only the starter can work out"),
    };
    Ok(Box::new(move |root| files(root, &SlotLimits { bytes, weight, hard, no_swap })))
}

struct SlotLimits {
    bytes: u64,
    weight: u64,
    hard: bool,
    no_swap: bool,
}

fn files(root: &Root, &SlotLimits { bytes, weight, hard, no_swap }: &SlotLimits) -> Result<Limits> {
    let bytes = bytes.to_string();
    let candidates = match root.label.as_str() {
        "unified" => vec![
            (weight <= MAX_WEIGHT, "cpu.weight", weight.to_string()),
            (hard, "memory.max", bytes),
            (hard, "memory.oom.group", "1".to_owned()),
            (no_swap, "memory.swap.max", "0".to_owned()),
        ],
        "memory" => vec![
            (hard, "memory.limit_in_bytes", bytes.clone()),
            (no_swap, "memory.memsw.limit_in_bytes", bytes),
        ],
        "cpu" | "cpu,cpuacct" => vec![(true, "cpu.shares", weight.to_string())],
        "freezer" | "cpuacct" => vec![],
        other => bail!("HTCondor does not say what it sets in {other}"),
    };
    Ok(candidates
        .into_iter()
        .filter(|(wanted, ..)| *wanted)
        .map(|(_, file, value)| (file, value))
        .collect())
}
