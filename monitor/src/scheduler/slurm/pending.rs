//! Asks Slurm's controller whose pending jobs may want the files that are on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::cluster::Cluster;
use super::controller::{PUT_OFF, names_any, unreadable};
use crate::domain::controller::PendingJobs;
use crate::domain::ids::Uid;

/// A requeued job is listed as COMPLETING until its Epilog has ended.
const QUESTION: [&str; 5] = [
    "--noheader",
    "--all",
    "--local",
    "--states=PENDING,COMPLETING",
    "--Format=UserID:|,State:|,RestartCnt:|,SubmitTime:|,ReqNodes:|,Reason:|",
];

/// The nodes that each user's pending jobs ask for.
type Hostlists<'a> = BTreeMap<Uid, BTreeSet<&'a str>>;

pub fn list(cluster: &Cluster) -> Result<PendingJobs> {
    let listing = cluster.run("squeue", &QUESTION)?;
    let (mut pending, hostlists) = parse(&listing, SystemTime::now())?;
    let nodes = if hostlists.is_empty() { Vec::new() } else { cluster.own_names()? };
    for (user, hostlists) in hostlists {
        if names_any(cluster, &Vec::from_iter(hostlists).join(","), &nodes)? {
            pending.awaiting.insert(user);
        }
    }
    Ok(pending)
}

fn parse(listing: &str, now: SystemTime) -> Result<(PendingJobs, Hostlists<'_>)> {
    let (mut pending, mut hostlists) = (PendingJobs::default(), Hostlists::new());
    for line in listing.lines().filter(|line| !line.trim().is_empty()) {
        let mut add = || {
            let [user, state, restarts, submitted, hostlist, reason, ..] =
                Vec::from_iter(line.split('|').map(str::trim))[..]
            else {
                return None;
            };
            let user = Uid(user.parse().ok()?);
            // Slurm gives a requeued job a new time of submission, once its Epilog has ended.
            let requeued = match state {
                "COMPLETING" => now,
                _ => {
                    SystemTime::UNIX_EPOCH
                        + Duration::from_secs(submitted.parse::<u32>().ok()?.into())
                }
            };
            if restarts.parse::<u32>().ok()? > 0 {
                pending.add_requeued(user, requeued);
            }
            if state != "COMPLETING" && !hostlist.is_empty() && !PUT_OFF.contains(&reason) {
                hostlists.entry(user).or_default().insert(hostlist);
            }
            Some(())
        };
        add().with_context(|| unreadable(line))?;
    }
    Ok((pending, hostlists))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_last_requeue_counts_and_so_do_the_nodes_of_jobs_that_can_start() {
        let at = |seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
        let listing = "1|PENDING|2|70||JobHeldUser|\n1|PENDING|1|50|n9|BeginTime|\n\
            2|COMPLETING|1|10|n1|None|\n3|PENDING|0|80|n[1-2]|Dependency|\n4|COMPLETING|0|80||None|\n";
        let (pending, hostlists) = parse(listing, at(100)).unwrap();
        assert_eq!(pending.requeued, [(Uid(1), at(70)), (Uid(2), at(100))].into());
        assert_eq!(hostlists, [(Uid(3), ["n[1-2]"].into())].into());
        for line in ["1 RUNNING", "alice|PENDING|0|1||None|", "1|PENDING|1|2027-01-01T00:00||None|"]
        {
            assert!(parse(line, at(0)).is_err(), "{line}");
        }
    }
}
