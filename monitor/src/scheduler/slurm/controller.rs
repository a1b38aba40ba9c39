//! Asks Slurm's controller which jobs it counts as alive on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::cluster::{Cluster, conf_to_check};
use super::keys::Version;
use super::layout::sluid;
use super::{Slurm, pending};
use crate::domain::controller::{
    ControllerAnswer, ControllerQuery, ListedUsers, PendingJobs, Scope, Verdict,
};
use crate::domain::error::TaskError;
use crate::domain::ids::Uid;
use crate::domain::scheduler::Nodes;
use crate::domain::text::Printable;
use crate::kernel;
use crate::scheduler::command::{self, jitter};

/// For more jobs than this, one listing of the node is the cheaper question.
const MAX_SINGLE_QUERIES: usize = 8;
/// A proof ages from the first question on, so a slow controller gets the one listing instead.
const SINGLE_QUERIES_TIME: Duration = Duration::from_secs(2);
const EVERY_JOB: [&str; 4] = ["--noheader", "--all", "--local", "--states=all"];
/// With one of these reasons, a job can be pending for ever. `BeginTime` is that of `scrontab`'s jobs.
pub(super) const PUT_OFF: [&str; 4] =
    ["DependencyNeverSatisfied", "JobHeldUser", "JobHeldAdmin", "BeginTime"];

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

/// What a question calls its jobs by.
#[derive(Clone, Copy)]
enum Column {
    Id,
    /// squeue prints a SLUID from 25.11. An older one prints something else, or nothing, and succeeds.
    Sluid,
}

impl Column {
    fn format(self) -> &'static str {
        match self {
            Self::Id => "--format=%A %T",
            Self::Sluid => "--format=%s %T",
        }
    }

    /// Gives the state of each unfinished job in a listing of that format.
    fn parse(self, listing: &str) -> Result<BTreeMap<String, String>> {
        let with_text = |(id, state): (u32, String)| (id.to_string(), state);
        match self {
            Self::Id => Ok(parse_jobs(listing)?.into_iter().map(with_text).collect()),
            Self::Sluid => parse_listing(listing, |word| Some(sluid(word.as_bytes())?.to_string()))
                .context("cannot list the jobs by SLUID"),
        }
    }
}

pub fn ask(config: &Slurm, trusted: &BTreeSet<Uid>, query: ControllerQuery) -> ControllerAnswer {
    let lists_users = query.asks_for_users
        && (config.bin_dir.is_some() || conf_to_check(config, trusted).is_some());
    if !lists_users && query.jobs.is_empty() {
        return ControllerAnswer {
            asked: kernel::now(),
            query,
            verdicts: BTreeMap::new(),
            users: None,
        };
    }
    if !query.is_urgent {
        jitter(config.ask_interval);
    }
    let asked = kernel::now();
    let scopes = query.scopes();
    // Every job starts as ended. A listing or an error overrides that.
    let mut verdicts =
        BTreeMap::from_iter(scopes.keys().map(|&id| (id.to_owned(), Verdict::Ended)));
    let pending = query.asks_for_pending.then(PendingJobs::default);
    let mut users = ListedUsers { pending, ..ListedUsers::default() };
    let mut ask_each = || {
        ensure!(kernel::is_root(), "only root sees every job");
        for cluster in Cluster::all(config, trusted)? {
            let nodes = node_names(&cluster, &query.nodes())?;
            let unfinished = if lists_users {
                jobs_and_users(&cluster, &nodes, &mut users)?
            } else {
                let ids = scopes.keys().copied().filter(|id| !is_sluid(id));
                unfinished_jobs(&cluster, Column::Id, &Vec::from_iter(ids), &nodes)?
            };
            for (id, state) in unfinished {
                verdicts.entry(id).and_modify(|verdict| *verdict = Verdict::Listed(state));
            }
            if let Some(so_far) = users.pending.take() {
                // A failure here leaves the rest of the answer as it is.
                users.pending = pending::list(&cluster)
                    .inspect_err(|error| tracing::warn!("cannot list the pending jobs: {error:#}"))
                    .ok()
                    .map(|more| so_far.join(more));
            }
            find_by_sluid(&cluster, &query, &nodes, &mut verdicts);
            find_comebacks(&cluster, &scopes, &nodes, &mut verdicts);
        }
        Ok(())
    };
    let users = ask_each().map(|()| users).map_err(TaskError::new);
    if let Err(error) = &users {
        verdicts.values_mut().for_each(|verdict| *verdict = Verdict::NoAnswer(error.clone()));
    }
    ControllerAnswer { asked, query, verdicts, users: lists_users.then_some(users) }
}

/// Gives the unfinished jobs on this host and on these nodes, and adds their users, from one listing.
/// `--user` would be cheaper, but squeue drops a user that it cannot look up, and lists no job.
fn jobs_and_users(
    cluster: &Cluster,
    nodes: &[String],
    users: &mut ListedUsers,
) -> Result<BTreeMap<String, String>> {
    let nodes = BTreeSet::from_iter(cluster.own_names()?.into_iter().chain(nodes.iter().cloned()));
    let nodelist = format!("--nodelist={}", Vec::from_iter(nodes).join(","));
    parse_jobs_and_users(&squeue(cluster, "--format=%A %T %U", &nodelist)?, users)
}

fn parse_jobs_and_users(
    listing: &str,
    users: &mut ListedUsers,
) -> Result<BTreeMap<String, String>> {
    let mut unfinished = BTreeMap::new();
    for line in listing.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let row =
            line.rsplit_once(' ').and_then(|(job, user)| Some((job, Uid(user.parse().ok()?))));
        let (job, user) = row.with_context(|| unreadable(line))?;
        for (id, state) in Column::Id.parse(job)? {
            users.all.insert(user);
            if state != "COMPLETING" {
                users.active.insert(user);
            }
            users.of_jobs.insert((super::SLURM.name, id.clone()), user);
            unfinished.insert(id, state);
        }
    }
    Ok(unfinished)
}

fn is_sluid(name: &str) -> bool {
    sluid(name.as_bytes()).is_some()
}

/// A job whose directory is named by a SLUID has ended only if it is listed under neither name. Its id
/// is often not known, and is otherwise only inferred from a stepd's title. A failure here leaves the
/// other jobs' verdicts as they are.
fn find_by_sluid(
    cluster: &Cluster,
    query: &ControllerQuery,
    nodes: &[String],
    verdicts: &mut BTreeMap<String, Verdict>,
) {
    let mut ids = BTreeMap::new();
    for (key, question) in &query.jobs {
        let is_settled =
            matches!(verdicts.get(&question.id), Some(Verdict::Listed(_) | Verdict::NoAnswer(_)));
        if key.is_run_id() && !is_settled {
            ids.insert(key.name.to_string(), &question.id);
        }
    }
    let sluids = Vec::from_iter(ids.keys().map(String::as_str));
    let found = unfinished_jobs(cluster, Column::Sluid, &sluids, nodes).map_err(TaskError::new);
    for (sluid, &id) in &ids {
        let verdict = match found.as_ref().map(|unfinished| unfinished.get(sluid)) {
            Err(error) => Verdict::NoAnswer(error.clone()),
            Ok(Some(state)) => Verdict::Listed(state.clone()),
            Ok(None) => continue,
        };
        verdicts.insert(id.clone(), verdict);
    }
}

/// Finds which of the ended jobs are requeued or awaited, where that is asked. A failure here leaves the
/// other jobs' verdicts as they are.
fn find_comebacks(
    cluster: &Cluster,
    scopes: &BTreeMap<&str, Scope>,
    nodes: &[String],
    verdicts: &mut BTreeMap<String, Verdict>,
) {
    let mut wanted = scopes.clone();
    wanted.retain(|&id, scope| *scope > Scope::Here && verdicts.get(id) == Some(&Verdict::Ended));
    for (id, _) in wanted.extract_if(.., |id, _| is_sluid(id)) {
        let error = TaskError::new("the job's id is not known, and a requeued job has a new SLUID");
        verdicts.insert(id.to_owned(), Verdict::NoAnswer(error));
    }
    if wanted.is_empty() {
        return;
    }
    let user_of =
        |scope: &Scope| if let Scope::PendingJobsOf(user) = *scope { Some(user) } else { None };
    let ask = || {
        let requeued = unfinished_anywhere(cluster, wanted.keys().copied())?;
        let users = wanted.values().filter_map(user_of).collect();
        anyhow::Ok((requeued, users_waiting_for_node(cluster, users, nodes)?))
    };
    let found = ask().map_err(TaskError::new);
    for (&id, scope) in &wanted {
        let verdict = match &found {
            Err(error) => Verdict::MayComeBack(error.clone()),
            Ok((requeued, _)) if requeued.contains(id) => Verdict::Requeued,
            Ok((_, waiting)) if user_of(scope).is_some_and(|user| waiting.contains(&user)) => {
                Verdict::Awaited
            }
            Ok(_) => Verdict::Ended,
        };
        verdicts.insert(id.to_owned(), verdict);
    }
}

/// A requeued job has no node while it is pending, so no listing of a node shows it. Without
/// `--array`, squeue would give the pending tasks of an array one line.
fn unfinished_anywhere<'a>(
    cluster: &Cluster,
    ids: impl Iterator<Item = &'a str>,
) -> Result<BTreeSet<String>> {
    let jobs = format!("--jobs={}", Vec::from_iter(ids).join(","));
    match cluster.run("squeue", &[&EVERY_JOB[..], &["--array", "--format=%A %T", &jobs]].concat()) {
        Err(error) if error.to_string().contains("Invalid job id") => Ok(BTreeSet::new()),
        listing => Ok(parse_jobs(&listing?)?.keys().map(u32::to_string).collect()),
    }
}

/// Gives each of the users who has a pending job that names one of the nodes, as the next job of a
/// chain does to find the last one's files.
fn users_waiting_for_node(
    cluster: &Cluster,
    users: BTreeSet<Uid>,
    nodes: &[String],
) -> Result<BTreeSet<Uid>> {
    let mut waiting = BTreeSet::new();
    if users.is_empty() {
        return Ok(waiting);
    }
    let pending = ["--noheader", "--all", "--local", "--states=PENDING", "--format=%U %n|%r"];
    let listing = cluster.run("squeue", &pending)?;
    for user in users {
        if names_any(cluster, &requested_nodes(&listing, user), nodes)? {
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

fn node_names(cluster: &Cluster, wanted: &Nodes) -> Result<Vec<String>> {
    let mut nodes = Vec::new();
    for node in wanted {
        nodes.extend(node.clone().map_or_else(|| cluster.own_names(), |name| Ok(vec![name]))?);
    }
    Ok(nodes)
}

pub(super) fn names_any(cluster: &Cluster, hostlist: &str, nodes: &[String]) -> Result<bool> {
    let hosts = match hostlist.contains('[') {
        // This asks no controller.
        true => cluster.run("scontrol", &["show", "hostnames", hostlist])?,
        false => hostlist.to_owned(),
    };
    Ok(hosts.split([',', '\n']).any(|host| nodes.iter().any(|node| node == host)))
}

/// `squeue --nodelist` loads every job and node of the cluster, and filters them itself. So each
/// job's own record is tried first, which the controller looks up by its id or its SLUID.
fn unfinished_jobs(
    cluster: &Cluster,
    column: Column,
    jobs: &[&str],
    nodes: &[String],
) -> Result<BTreeMap<String, String>> {
    if jobs.len() <= MAX_SINGLE_QUERIES {
        let deadline = kernel::now() + SINGLE_QUERIES_TIME;
        let state = |&job: &&str| {
            if kernel::now() >= deadline {
                return Ok(None);
            }
            Ok(state_on(cluster, column, job, nodes)?.map(|state| (job.to_owned(), state)))
        };
        // If any one job gives `None`, the node's listing is taken for all.
        let states: Option<BTreeMap<_, _>> = jobs.iter().map(state).collect::<Result<_>>()?;
        if let Some(mut states) = states {
            states.retain(|_, state| !FINAL_STATES.contains(&state.as_str()));
            return Ok(states);
        }
    }
    column.parse(&squeue(cluster, column.format(), &format!("--nodelist={}", nodes.join(",")))?)
}

/// `None` unless the controller has one record of the job, which names one of these nodes.
fn state_on(
    cluster: &Cluster,
    column: Column,
    id: &str,
    nodes: &[String],
) -> Result<Option<String>> {
    let format = format!("{} %N", column.format());
    let records = match squeue(cluster, &format, &format!("--jobs={id}")) {
        // This proves nothing: an squeue before 26.05 says the same of every SLUID.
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

/// The slurmd beside `bin_dir`, or else the one in the search path.
pub fn find_slurmd(config: &Slurm) -> Option<PathBuf> {
    let sbin = config.bin_dir.as_ref().map(|bin| bin.with_file_name("sbin"));
    sbin.and_then(|sbin| command::find(Some(&sbin), "slurmd"))
        .or_else(|| command::find(None, "slurmd"))
}

/// slurmd answers this without reading its config, which may be the very thing that is broken.
pub fn version(config: &Slurm) -> Result<Version> {
    let mut slurmd = command::new(find_slurmd(config).as_deref().and_then(Path::parent), "slurmd");
    slurmd.arg("-V");
    let banner = command::output(slurmd, config.timeout)?;
    banner.split_whitespace().next_back().unwrap_or_default().parse().map_err(anyhow::Error::msg)
}

pub(super) fn unreadable(line: &str) -> String {
    format!("squeue printed \"{}\"", Printable(&line.as_bytes()[..line.len().min(80)]))
}

fn is_state(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
}

pub fn parse_jobs(text: &str) -> Result<BTreeMap<u32, String>> {
    parse_listing(text, |id| id.parse().ok())
}

/// A line that we cannot read could be the job in question, so it voids the listing.
fn parse_listing<T: Ord>(
    text: &str,
    name: impl Fn(&str) -> Option<T>,
) -> Result<BTreeMap<T, String>> {
    let mut unfinished = BTreeMap::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let row = line.split_once(' ').filter(|(_, state)| is_state(state));
        let row = row.and_then(|(id, state)| Some((name(id)?, state)));
        let (id, state) = row.with_context(|| unreadable(line))?;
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
    fn one_listing_gives_the_jobs_and_their_users() {
        let mut users = ListedUsers::default();
        let jobs = parse_jobs_and_users("1 FAILED 10\n2 COMPLETING 20\n3 RUNNING 30\n", &mut users);
        assert_eq!(Vec::from_iter(jobs.unwrap().into_keys()), ["2", "3"]);
        assert_eq!((&users.all, &users.active), (&[Uid(20), Uid(30)].into(), &[Uid(30)].into()));
        for text in ["1 RUNNING", "1 RUNNING alice", "RUNNING 10", "error: 1"] {
            assert!(parse_jobs_and_users(text, &mut users).is_err(), "{text:?}");
        }
    }

    #[test]
    fn only_a_users_own_pending_jobs_that_can_start_ask_for_nodes() {
        let listing = "1000 n[1-2]|Dependency\n1000 |Priority\n10000 n3|None\n\
            1000 n4|JobHeldUser\n1000 n5|ReqNodeNotAvail, May be reserved\n";
        assert_eq!(requested_nodes(listing, Uid(1000)), "n5,n[1-2]");
    }

    #[test]
    fn a_job_with_no_sluid_voids_a_listing_by_sluid() {
        let listing = "s8FXKTA79XAR00 RUNNING\ns8FXKTA79XAR01 FAILED\n";
        let unfinished = Column::Sluid.parse(listing).unwrap();
        assert_eq!(Vec::from_iter(unfinished.into_keys()), ["s8FXKTA79XAR00"]);
        for line in [" RUNNING", "RUNNING", "(null) RUNNING", "7 RUNNING", "s0000000000000 RUNNING"]
        {
            assert!(Column::Sluid.parse(&format!("{listing}{line}")).is_err(), "{line:?}");
        }
    }

    #[test]
    fn a_line_that_is_not_a_job_voids_the_listing() {
        for text in ["1 FAILED\nslurm_load_jobs error", "3_5 RUNNING", "7", "7 \x1b[2J"] {
            assert!(parse_jobs(text).is_err(), "{text:?}");
        }
    }
}
