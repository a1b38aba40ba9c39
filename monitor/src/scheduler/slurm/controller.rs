//! Asks Slurm's controller which jobs it counts as alive on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Slurm;
use super::cluster::Cluster;
use super::keys::Version;
use crate::domain::controller::{
    AWAITED, ControllerAnswer, ControllerQuery, REQUEUED, UsersAnswer,
};
use crate::domain::ids::Uid;
use crate::domain::text::Printable;
use crate::kernel;
use crate::scheduler::command::{self, jitter};

/// For more jobs than this, one listing of the node is the cheaper question.
const MAX_SINGLE_QUERIES: usize = 8;
/// A proof ages from the first question on, so a slow controller gets the one listing instead.
const SINGLE_QUERIES_TIME: Duration = Duration::from_secs(2);
const EVERY_JOB: [&str; 4] = ["--noheader", "--all", "--local", "--states=all"];
/// With one of these reasons, a job can be pending for ever. `BeginTime` is that of `scrontab`'s jobs.
const PUT_OFF: [&str; 4] = ["DependencyNeverSatisfied", "JobHeldUser", "JobHeldAdmin", "BeginTime"];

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

pub fn ask(config: &Slurm, trusted: &BTreeSet<Uid>, query: &ControllerQuery) -> ControllerAnswer {
    jitter(config.ask_interval);
    let asked = kernel::now();
    let ask_each = || {
        ensure!(kernel::is_root(), "only root sees every job");
        let mut unfinished = BTreeMap::new();
        for cluster in Cluster::all(config, trusted)? {
            let jobs = unfinished_jobs(&cluster, query)?;
            unfinished.extend(jobs.into_iter().map(|(id, state)| (id.to_string(), state)));
            if query.counts_requeued {
                for id in unfinished_anywhere(&cluster, &query.jobs)? {
                    unfinished.entry(id.to_string()).or_insert_with(|| REQUEUED.to_owned());
                }
            }
            let waiting = users_waiting_for_node(&cluster, query)?;
            for (id, _) in query.users.iter().filter(|(_, user)| waiting.contains(user)) {
                unfinished.entry(id.clone()).or_insert_with(|| AWAITED.to_owned());
            }
        }
        Ok(unfinished)
    };
    ControllerAnswer {
        asked,
        unfinished: ask_each().map_err(|error| format!("{error:#}")),
        query: query.clone(),
    }
}

pub fn users(config: &Slurm, trusted: &BTreeSet<Uid>) -> UsersAnswer {
    jitter(config.ask_interval);
    let asked = kernel::now();
    let users = users_of_jobs(config, trusted, |_| true).map_err(|error| format!("{error:#}"));
    UsersAnswer { asked, users }
}

/// The users of the unfinished jobs on this node whose line in the listing `counts`. `--user` would
/// be cheaper, but squeue drops a user that it cannot look up, and lists no job.
pub fn users_of_jobs(
    config: &Slurm,
    trusted: &BTreeSet<Uid>,
    counts: fn(&&str) -> bool,
) -> Result<BTreeSet<Uid>> {
    ensure!(kernel::is_root(), "only root sees every job");
    let mut users = BTreeSet::new();
    for cluster in Cluster::all(config, trusted)? {
        let nodes = format!("--nodelist={}", cluster.own_names()?.join(","));
        let listing = squeue(&cluster, "--format=%U %T", &nodes)?;
        let counted = Vec::from_iter(listing.lines().filter(counts)).join("\n");
        users.extend(parse_jobs(&counted)?.into_keys().map(Uid));
    }
    Ok(users)
}

/// A requeued job has no node while it is pending, so no listing of a node shows it. Without
/// `--array`, squeue would give the pending tasks of an array one line.
fn unfinished_anywhere(cluster: &Cluster, ids: &BTreeSet<String>) -> Result<Vec<u32>> {
    let jobs = format!("--jobs={}", Vec::from_iter(ids.iter().map(String::as_str)).join(","));
    match cluster.run("squeue", &[&EVERY_JOB[..], &["--array", "--format=%A %T", &jobs]].concat()) {
        Err(error) if error.to_string().contains("Invalid job id") => Ok(Vec::new()),
        listing => Ok(parse_jobs(&listing?)?.into_keys().collect()),
    }
}

/// Those of the query's users who have a pending job that names one of its nodes, as the next job of
/// a chain does to find the last one's files.
fn users_waiting_for_node(cluster: &Cluster, query: &ControllerQuery) -> Result<BTreeSet<Uid>> {
    let mut waiting = BTreeSet::new();
    if query.users.is_empty() {
        return Ok(waiting);
    }
    let pending = ["--noheader", "--all", "--local", "--states=PENDING", "--format=%U %n|%r"];
    let (listing, nodes) = (cluster.run("squeue", &pending)?, node_names(cluster, query)?);
    for user in BTreeSet::from_iter(query.users.values().copied()) {
        if names_any(cluster, &requested_nodes(&listing, user), &nodes)? {
            waiting.insert(user);
        }
    }
    Ok(waiting)
}

/// One hostlist of all that the user's pending jobs ask for, but for those that are not about to run.
fn requested_nodes(listing: &str, user: Uid) -> String {
    let prefix = format!("{} ", user.0);
    let jobs =
        listing.lines().filter_map(|line| line.trim().strip_prefix(&prefix)?.split_once('|'));
    let may_start = jobs.filter(|(_, reason)| !PUT_OFF.contains(reason));
    let hostlists = BTreeSet::from_iter(may_start.map(|(hostlist, _)| hostlist.trim()));
    Vec::from_iter(hostlists.into_iter().filter(|hostlist| !hostlist.is_empty())).join(",")
}

fn node_names(cluster: &Cluster, query: &ControllerQuery) -> Result<Vec<String>> {
    let mut nodes = Vec::new();
    for node in &query.nodes {
        nodes.extend(node.clone().map_or_else(|| cluster.own_names(), |name| Ok(vec![name]))?);
    }
    Ok(nodes)
}

fn names_any(cluster: &Cluster, hostlist: &str, nodes: &[String]) -> Result<bool> {
    let hosts = match hostlist.contains('[') {
        // This asks no controller.
        true => cluster.run("scontrol", &["show", "hostnames", hostlist])?,
        false => hostlist.to_owned(),
    };
    Ok(hosts.split([',', '\n']).any(|host| nodes.iter().any(|node| node == host)))
}

/// `squeue --nodelist` loads every job and node of the cluster, and filters them itself. So each
/// job's own record is tried first, which the controller looks up by its id.
fn unfinished_jobs(cluster: &Cluster, query: &ControllerQuery) -> Result<BTreeMap<u32, String>> {
    let nodes = node_names(cluster, query)?;
    if query.jobs.len() <= MAX_SINGLE_QUERIES {
        let deadline = kernel::now() + SINGLE_QUERIES_TIME;
        let state = |id: &String| match id.parse()? {
            id if kernel::now() < deadline => {
                Ok(state_on(cluster, id, &nodes)?.map(|state| (id, state)))
            }
            _ => Ok(None),
        };
        let states: Option<BTreeMap<_, _>> = query.jobs.iter().map(state).collect::<Result<_>>()?;
        if let Some(mut states) = states {
            states.retain(|_, state| !FINAL_STATES.contains(&state.as_str()));
            return Ok(states);
        }
    }
    parse_jobs(&squeue(cluster, "--format=%A %T", &format!("--nodelist={}", nodes.join(",")))?)
}

/// `None` unless the controller has one record of the job, which names one of these nodes.
fn state_on(cluster: &Cluster, id: u32, nodes: &[String]) -> Result<Option<String>> {
    let records = match squeue(cluster, "--format=%A %T %N", &format!("--jobs={id}")) {
        Err(error) if error.to_string().contains("Invalid job id") => return Ok(None),
        records => records?,
    };
    let prefix = format!("{id} ");
    let records: Vec<_> = records.lines().filter_map(|line| line.strip_prefix(&prefix)).collect();
    let [record] = records[..] else { return Ok(None) };
    let Some((state, hostlist)) = record.split_once(' ').filter(|(state, _)| is_state(state))
    else {
        return Ok(None);
    };
    Ok(names_any(cluster, hostlist, nodes)?.then(|| state.to_owned()))
}

/// `%A` is the number that names the cgroup, for array tasks and heterogeneous components too.
pub fn squeue(cluster: &Cluster, format: &str, filter: &str) -> Result<String> {
    cluster.run("squeue", &[&EVERY_JOB[..], &[format, filter]].concat())
}

/// slurmd answers this without reading its config, which may be the very thing that is broken.
pub fn version(config: &Slurm) -> Result<Version> {
    let sbin = config.bin_dir.as_ref().map(|bin| bin.with_file_name("sbin"));
    let sbin = sbin.filter(|sbin| sbin.join("slurmd").exists());
    let mut slurmd = command::new(sbin.as_deref(), "slurmd");
    slurmd.arg("-V");
    let banner = command::output(slurmd, config.timeout)?;
    banner.split_whitespace().next_back().unwrap_or_default().parse().map_err(anyhow::Error::msg)
}

fn is_state(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
}

/// A line that we cannot read could be the job in question, so it voids the listing.
pub fn parse_jobs(text: &str) -> Result<BTreeMap<u32, String>> {
    let mut unfinished = BTreeMap::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let row = line.split_once(' ').filter(|(_, state)| is_state(state));
        let row = row.and_then(|(id, state)| Some((id.parse().ok()?, state)));
        let start = Printable(&line.as_bytes()[..line.len().min(80)]);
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
    fn only_a_users_own_pending_jobs_that_can_start_ask_for_nodes() {
        let listing = "1000 n[1-2]|Dependency\n1000 |Priority\n10000 n3|None\n\
            1000 n4|JobHeldUser\n1000 n5|ReqNodeNotAvail, May be reserved\n";
        assert_eq!(requested_nodes(listing, Uid(1000)), "n5,n[1-2]");
    }

    #[test]
    fn a_line_that_is_not_a_job_voids_the_listing() {
        for text in ["1 FAILED\nslurm_load_jobs error", "3_5 RUNNING", "7", "7 \x1b[2J"] {
            assert!(parse_jobs(text).is_err(), "{text:?}");
        }
    }
}
