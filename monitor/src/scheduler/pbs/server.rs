//! Asks PBS's server which jobs it counts as alive.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::conf::Conf;
use super::{Pbs, layout, mom};
use crate::domain::controller::{
    ControllerAnswer, ControllerQuery, ListedUsers, PendingJobs, Scope, Verdict,
};
use crate::domain::error::TaskError;
use crate::domain::ids::Uid;
use crate::domain::supervisors::JobListing;
use crate::kernel::accounts::Account;
use crate::kernel::{self, system};
use crate::scheduler::command::{self, jitter};

/// A proof ages from the first question on, so the other jobs wait for the next query.
const QUERY_TIME: Duration = Duration::from_secs(2);
/// The states of a finished job and of a finished subjob.
const FINISHED: [&str; 2] = ["F", "X"];
/// Queued, held and waiting. In any state but these five, a job may have processes.
const QUEUED: [&str; 3] = ["Q", "H", "W"];
/// What qstat says of a job that the server has dropped, and of one that is only in its history.
const GONE: [&str; 2] = ["Unknown Job Id", "Job has finished"];

struct Server<'a> {
    config: &'a Pbs,
    conf: Conf,
}

impl<'a> Server<'a> {
    fn new(config: &'a Pbs) -> Result<Self> {
        Ok(Self { config, conf: Conf::read(&config.conf)? })
    }

    fn run(&self, program: &str, arguments: &[String]) -> Result<String> {
        let own = self.conf.exec.as_ref().map(|exec| exec.join("bin"));
        let mut command = command::new(self.config.bin_dir.as_deref().or(own.as_deref()), program);
        command.args(arguments).env("PBS_CONF_FILE", &self.config.conf);
        command::output(command, self.config.timeout)
    }

    /// Given a bare id, qstat would ask the server that the id names, which need not be ours.
    fn qstat<'i>(&self, ids: impl IntoIterator<Item = &'i str>) -> Result<String> {
        let server = self.conf.server.as_ref().context("pbs.conf does not set PBS_SERVER")?;
        let jobs = ids.into_iter().map(|id| format!("{id}@{server}"));
        self.run("qstat", &Vec::from_iter(["-f", "-w"].map(String::from).into_iter().chain(jobs)))
    }

    fn verdict(&self, id: &str, scope: Scope) -> Result<Verdict> {
        let record = match self.qstat([id]) {
            Err(error) if GONE.iter().any(|words| error.to_string().contains(words)) => {
                return Ok(Verdict::Ended);
            }
            record => record?,
        };
        Ok(match live_state(id, &record)? {
            Some(state) => Verdict::Listed(state),
            None if scope > Scope::Here && is_queued(&record) => Verdict::Requeued,
            None => Verdict::Ended,
        })
    }

    /// The server leaves a suspended job out of its node's, so the spool's are added.
    fn jobs_here(&self) -> Result<BTreeSet<String>> {
        let host = self.conf.node_name.clone().unwrap_or_else(system::host_name);
        let node = self.run("pbsnodes", &["--".to_owned(), servers_name_for(&host).to_owned()])?;
        Ok(&jobs_of_node(&node)? | &mom::job_ids(&self.conf)?)
    }
}

/// The server knows a host by its name without the domain, or by its whole address.
fn servers_name_for(host: &str) -> &str {
    match host.split_once('.') {
        Some((name, _)) if host.parse::<IpAddr>().is_err() => name,
        _ => host,
    }
}

pub fn ask(config: &Pbs, query: ControllerQuery) -> ControllerAnswer {
    let lists_users = query.asks_for_users && !matches!(mom::listing(config), JobListing::Idle(_));
    if !query.is_urgent && (lists_users || !query.jobs.is_empty()) {
        jitter(config.ask_interval);
    }
    let (asked, scopes) = (kernel::now(), query.scopes());
    let verdicts = verdicts(config, &scopes).unwrap_or_else(|error| {
        scopes
            .keys()
            .map(|&id| (id.to_owned(), Verdict::NoAnswer(TaskError::new(&error))))
            .collect()
    });
    // The server is not asked for its queued jobs, which takes a listing of all of them.
    let pending = query.asks_for_pending.then(PendingJobs::default);
    let users = lists_users.then(|| {
        users(config).map(|users| ListedUsers { pending, ..users }).map_err(TaskError::new)
    });
    ControllerAnswer { asked, query, verdicts, users }
}

/// Gives a verdict on each job that there is time to ask about.
fn verdicts(config: &Pbs, scopes: &BTreeMap<&str, Scope>) -> Result<BTreeMap<String, Verdict>> {
    let (deadline, server) = (kernel::now() + QUERY_TIME, Server::new(config)?);
    let (mut jobs, mut verdicts) = (Vec::from_iter(scopes), BTreeMap::new());
    fastrand::shuffle(&mut jobs);
    for (&id, &scope) in jobs {
        verdicts.insert(id.to_owned(), server.verdict(id, scope)?);
        if kernel::now() > deadline {
            break;
        }
    }
    Ok(verdicts)
}

fn users(config: &Pbs) -> Result<ListedUsers> {
    let server = Server::new(config)?;
    let jobs = server.jobs_here()?;
    if jobs.is_empty() {
        return Ok(ListedUsers::default());
    }
    let all = users_of(&server.qstat(jobs.iter().map(String::as_str))?, jobs.len())?;
    Ok(ListedUsers { active: all.clone(), all, ..ListedUsers::default() })
}

/// A user can put a line break into some attributes, so one name can have several values.
fn values<'t>(text: &'t str, name: &'t str) -> impl Iterator<Item = &'t str> {
    text.lines().filter_map(move |line| line.trim().strip_prefix(name)?.strip_prefix(" = "))
}

/// The state of a job that may have processes, from the output of `qstat -f`.
pub fn live_state(id: &str, text: &str) -> Result<Option<String>> {
    let states = Vec::from_iter(values(text, "job_state"));
    let is_the_jobs =
        text.lines().next().and_then(|line| line.strip_prefix("Job Id: ")) == Some(id);
    ensure!(is_the_jobs && !states.is_empty(), "qstat did not print the state of {id}");
    let live =
        states.into_iter().find(|state| !FINISHED.contains(state) && !QUEUED.contains(state));
    Ok(live.map(|state| state.chars().take(8).filter(char::is_ascii_graphic).collect()))
}

fn is_queued(record: &str) -> bool {
    values(record, "job_state").any(|state| QUEUED.contains(&state))
}

/// pbsnodes prints `jobs = 12.server/0, 12.server/1, 13.server/2`.
pub fn jobs_of_node(text: &str) -> Result<BTreeSet<String>> {
    ensure!(values(text, "state").next().is_some(), "pbsnodes did not print this node");
    let id = |entry: &str| {
        let id = entry.trim().split('/').next().and_then(|id| layout::job_id(id.as_bytes()));
        id.map(str::to_owned).context("pbsnodes listed something that is not a job")
    };
    values(text, "jobs").flat_map(|list| list.split(',')).map(id).collect()
}

/// Only a manager is shown `euser`, so each account that a job could run as counts.
fn users_of(text: &str, jobs: usize) -> Result<BTreeSet<Uid>> {
    let account = |address: &str| Account::named(address.split('@').next().unwrap_or_default());
    let owners = Vec::from_iter(values(text, "Job_Owner"));
    ensure!(owners.len() >= jobs, "qstat did not print the owner of each job");
    let others = values(text, "User_List").flat_map(|list| list.split(','));
    let others = others.chain(values(text, "euser")).filter_map(|one| account(one).transpose());
    let owner = |owner| account(owner)?.context("a job's owner has no account on this node");
    owners.into_iter().map(owner).chain(others).map(|account| Ok(account?.0)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_that_runs_nowhere_counts_as_ended() {
        let state = |states: &str| {
            let lines = states.split(' ').map(|state| format!("    job_state = {state}\n"));
            live_state("1.h", &format!("Job Id: 1.h\n{}", String::from_iter(lines))).unwrap()
        };
        assert_eq!(["F", "X", "Q", "H", "W"].map(state), [const { None }; 5]);
        for live in ["R", "E", "S", "U", "T", "M", "Z"] {
            assert_eq!(state(&format!("F {live} F")).as_deref(), Some(live));
        }
    }

    #[test]
    fn a_job_that_was_rerun_or_held_may_come_back_for_its_files() {
        let is_queued = |state| is_queued(&format!("Job Id: 1.h\n    job_state = {state}\n"));
        assert_eq!(["Q", "H", "W", "F", "X"].map(is_queued), [true, true, true, false, false]);
    }

    #[test]
    fn an_answer_that_is_not_about_the_job_or_the_node_is_none() {
        for text in ["", "Job Id: 1.h\n", "Job Id: 11.h\n    job_state = F\n"] {
            assert!(live_state("1.h", text).is_err(), "{text:?}");
        }
        for text in ["", "n1\n     state = free\n     jobs = 1.h/0, what\n"] {
            assert!(jobs_of_node(text).is_err(), "{text:?}");
        }
        let jobs = jobs_of_node("n1\n     state = free\n     jobs = 1.h/0, 1.h/1, 2[3].h/2\n");
        assert_eq!(Vec::from_iter(jobs.unwrap()), ["1.h", "2[3].h"]);
    }

    #[test]
    fn an_owner_who_cannot_be_told_voids_the_list_of_users() {
        let job = "Job Id: 1.h\n    Job_Owner = root@h\n    User_List = no one@n2\n";
        assert_eq!(users_of(job, 1).unwrap(), [Uid::ROOT].into());
        assert!(users_of(job, 2).is_err());
        assert!(users_of("    Job_Owner = no one@h\n", 1).is_err());
    }

    #[test]
    fn a_node_is_asked_for_without_its_domain_but_with_its_whole_address() {
        let hosts = ["n1", "n1.example.org", "10.0.0.7", "::ffff:10.0.0.7"];
        assert_eq!(hosts.map(servers_name_for), ["n1", "n1", "10.0.0.7", "::ffff:10.0.0.7"]);
    }
}
