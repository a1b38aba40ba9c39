//! Asks HTCondor's own commands about its settings and its slots.

use std::process::Command;

use anyhow::{Result, bail};

use crate::config::HtcondorConfig;
use crate::domain::job::JobKey;
use crate::domain::placement::Limits;
use crate::domain::roots::Root;
use crate::domain::text::printable;
use crate::scheduler::command;

fn run(config: &HtcondorConfig, program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(config.bin_dir.clone().unwrap_or_default().join(program));
    command.args(arguments);
    command::output(command, config.timeout)
}

/// The values of these settings. One that is not set comes back empty.
pub fn settings<const N: usize>(config: &HtcondorConfig, names: [&str; N]) -> Result<[String; N]> {
    let mut values = names.map(str::to_owned);
    for value in &mut values {
        *value = match run(config, "condor_config_val", &[value]) {
            Err(error) if error.to_string().contains("Not defined") => String::new(),
            answer => printable(answer?.trim()),
        };
    }
    Ok(values)
}

/// The limits that the starter gives a slot's cgroup, from the startd's own account of the slot.
pub fn limits(config: &HtcondorConfig, slot: &JobKey, root: &Root) -> Result<Limits> {
    let slots = run(config, "condor_who", &["-af", "Name", "Memory", "Cpus"])?;
    let row = |line: &str| {
        let [name, memory, cpus] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        (name.split('@').next()? == slot.to_string())
            .then_some((memory.parse::<u32>().ok()?, cpus.parse::<u32>().ok()?))
    };
    let rows: Vec<_> = slots.lines().filter_map(row).collect();
    let [(mebibytes, cpus)] = rows[..] else { bail!("condor_who does not list {slot} just once") };
    let (bytes, weight) =
        ((u64::from(mebibytes) << 20).to_string(), (u64::from(cpus) * 100).to_string());

    let [policy, no_swap] =
        settings(config, ["CGROUP_MEMORY_LIMIT_POLICY", "DISABLE_SWAP_FOR_JOB"])?;
    let (hard, no_swap) = match policy.to_lowercase().as_str() {
        "hard" => (true, no_swap.eq_ignore_ascii_case("true")),
        "" | "none" => (false, false),
        _ => bail!("its memory policy is {policy}, whose limit only the starter can work out"),
    };
    let candidates = match root.label.as_str() {
        "unified" => vec![
            (true, "cpu.weight", weight),
            (hard, "memory.max", bytes),
            (hard, "memory.oom.group", "1".to_owned()),
            (no_swap, "memory.swap.max", "0".to_owned()),
        ],
        "memory" => vec![
            (hard, "memory.limit_in_bytes", bytes.clone()),
            (no_swap, "memory.memsw.limit_in_bytes", bytes),
        ],
        "cpu" | "cpu,cpuacct" => vec![(true, "cpu.shares", weight)],
        "freezer" | "cpuacct" => vec![],
        other => bail!("HTCondor does not say what it sets in {other}"),
    };
    Ok(candidates
        .into_iter()
        .filter(|(wanted, ..)| *wanted)
        .map(|(_, file, value)| (file, value))
        .collect())
}
