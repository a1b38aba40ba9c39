//! Asks Slurm's controller which jobs it counts as alive on this node.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::keys::Version;
use crate::config::SlurmConfig;
use crate::domain::evidence::{Listing, Nodes};
use crate::domain::text::Escaped;
use crate::kernel;
use crate::scheduler::command;

/// Any other state, COMPLETING and those of later releases among them, may still own processes.
pub const FINAL_STATES: [&str; 9] = [
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
];

/// Whatever made one node ask may have made ten thousand ask, so each waits a part of its interval.
pub fn jitter(interval: Duration) {
    std::thread::sleep((interval / 4).min(Duration::from_secs(30)).mul_f64(fastrand::f64()));
}

pub fn list(config: &SlurmConfig, nodes: Nodes) -> Listing {
    jitter(config.ask_interval);
    let asked = kernel::now();
    let unfinished = unfinished_jobs(config, &nodes).map_err(|error| format!("{error:#}"));
    Listing { asked, nodes, unfinished }
}

fn unfinished_jobs(config: &SlurmConfig, nodes: &Nodes) -> Result<BTreeMap<u32, String>> {
    ensure!(kernel::is_root(), "only root sees every job");
    let names = nodes.iter().map(|node| node.clone().map_or_else(|| own_names(config), Ok));
    let nodes = format!("--nodelist={}", names.collect::<Result<Vec<_>>>()?.join(","));
    // %A is the number that names the cgroup, for array tasks and heterogeneous components too.
    let arguments = ["--noheader", "--all", "--local", "--states=all", "--format=%A %T", &nodes];
    parse_jobs(&run(config, "squeue", &arguments)?)
}

/// slurmd answers this without reading its config, which may be the very thing that is broken.
pub fn version(config: &SlurmConfig) -> Result<Version> {
    let sbin = config
        .bin_dir
        .as_ref()
        .map(|bin| bin.with_file_name("sbin"))
        .filter(|sbin| sbin.join("slurmd").exists());
    let banner = run(&SlurmConfig { bin_dir: sbin, ..config.clone() }, "slurmd", &["-V"])?;
    banner.split_whitespace().next_back().unwrap_or_default().parse().map_err(anyhow::Error::msg)
}

/// The names under which Slurm knows this host, with commas between them.
pub fn own_names(config: &SlurmConfig) -> Result<String> {
    let names = run(config, "scontrol", &["show", "aliases"]);
    if let Some(name) = &config.node_name {
        // A config that was cloned from another node would prove every job here absent.
        let known = names.unwrap_or_default();
        let known: Vec<_> = known.split_whitespace().collect();
        ensure!(
            known.is_empty() || known.contains(&name.as_str()),
            "`node_name` is {name:?}, but Slurm calls this host {:?}",
            known.join(",")
        );
        return Ok(name.clone());
    }
    let names = names?;
    let names: Vec<_> = names.split_whitespace().collect();
    ensure!(!names.is_empty(), "Slurm has no node on this host: set `node_name` under [slurm]");
    Ok(names.join(","))
}

pub fn run(config: &SlurmConfig, program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(config.bin_dir.clone().unwrap_or_default().join(program));
    command.args(arguments);
    // These would filter the answer, change its form, or fetch it from another cluster.
    for (name, _) in env::vars_os() {
        let starts = |prefix: &str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
        if ["SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS", "SLURM_JSON", "SLURM_YAML"]
            .into_iter()
            .any(starts)
        {
            command.env_remove(name);
        }
    }
    command::output(command, config.timeout)
}

/// A line that we cannot read could be the job in question, so it voids the listing.
pub fn parse_jobs(text: &str) -> Result<BTreeMap<u32, String>> {
    let mut unfinished = BTreeMap::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let is_state =
            |word: &str| word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_');
        let row = line.split_once(' ').filter(|(_, state)| is_state(state));
        let row = row.and_then(|(id, state)| Some((id.parse().ok()?, state)));
        let start = Escaped(&line.as_bytes()[..line.len().min(80)]);
        let (id, state) = row.with_context(|| format!("squeue printed \"{start}\""))?;
        if !FINAL_STATES.contains(&state) {
            unfinished.insert(id, state.to_owned());
        }
    }
    Ok(unfinished)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_final_states_count_as_ended() {
        let jobs =
            parse_jobs("1 CANCELLED\n2 COMPLETING\n3 NEW_STATE\n4 RUNNING\n4 FAILED\n").unwrap();
        assert_eq!(jobs.into_keys().collect::<Vec<_>>(), [2, 3, 4]);
    }

    #[test]
    fn a_line_that_is_not_a_job_voids_the_listing() {
        for text in ["1 FAILED\nslurm_load_jobs error", "3_5 RUNNING", "7", "7 \x1b[2J"] {
            assert!(parse_jobs(text).is_err(), "{text:?}");
        }
    }
}
