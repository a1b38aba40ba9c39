//! Compares what Slurm's controller has booked on this node with the jobs that it lists here.

use anyhow::{Context, Result};

use super::cluster::Cluster;
use super::controller::{FINAL_STATES, squeue};
use super::keys::Version;

#[derive(Debug, PartialEq, Eq)]
pub struct NodeAllocation {
    cpus: u64,
    mebibytes: u64,
    threads_per_core: u64,
    pub jobs: Vec<Job>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Job {
    pub id: String,
    pub state: String,
    /// `None` where the listing does not say how much of this node it holds.
    cpus: Option<u64>,
    mebibytes: Option<u64>,
}

impl NodeAllocation {
    pub fn ask(cluster: &Cluster, version: Option<Version>, node: &str) -> Result<Self> {
        let account = cluster.run("scontrol", &["--oneliner", "show", "node", node])?;
        let idle = Self::parse(&account, "")?;
        if idle.surplus().is_none() {
            return Ok(idle);
        }
        // From 26.05 `OverSubscribe` reads NO for any job that does not share its CPUs.
        let sharing = match version.is_some_and(|version| version.release >= (26, 5)) {
            true => "OverSubscribe:10 ,Exclusive:10 ",
            false => "OverSubscribe:10 ",
        };
        let format = format!("--Format=JobID:20 ,State:20 ,NumNodes:10 ,{sharing},tres-alloc:400");
        Self::parse(&account, &squeue(cluster, &format, &format!("--nodelist={node}"))?)
    }

    pub fn parse(account: &str, listing: &str) -> Result<Self> {
        let number = |name: &str| {
            let value = account
                .split_whitespace()
                .find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
            value
                .and_then(|value| value.parse::<u32>().ok())
                .map(u64::from)
                .with_context(|| format!("scontrol gave no {name}"))
        };
        let jobs: Option<Vec<_>> =
            listing.lines().filter(|line| !line.trim().is_empty()).map(Job::parse).collect();
        let mut jobs = jobs.context("squeue printed a line that is not a job")?;
        jobs.retain(|job| !FINAL_STATES.contains(&job.state.as_str()));
        jobs.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(Self {
            cpus: number("CPUAlloc")?,
            mebibytes: number("AllocMem")?,
            threads_per_core: number("ThreadsPerCore")?,
            jobs,
        })
    }

    /// What is booked beyond the most that the listed jobs can hold.
    pub fn surplus(&self) -> Option<String> {
        let total = |share: fn(&Job) -> Option<u64>| {
            self.jobs.iter().try_fold(0_u64, |sum, job| sum.checked_add(share(job)?))
        };
        // A job that uses one thread of a core is booked for all of them.
        let cpus = total(|job| job.cpus)
            .filter(|cpus| self.cpus > cpus.saturating_mul(self.threads_per_core));
        let memory = total(|job| job.mebibytes).filter(|&mebibytes| self.mebibytes > mebibytes);
        let parts = [
            cpus.map(|held| format!("CPUAlloc={} where its jobs hold {held}", self.cpus)),
            memory.map(|held| format!("AllocMem={} where its jobs hold {held}", self.mebibytes)),
        ];
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", and "))
            .filter(|text| !text.is_empty())
    }

    pub fn is_comparable(&self) -> bool {
        self.jobs.iter().all(|job| job.cpus.is_some())
    }
}

impl Job {
    fn parse(line: &str) -> Option<Self> {
        let (id, state, nodes, exclusive, resources) =
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [id, state, nodes, sharing, tres] => (id, state, nodes, sharing == "NO", tres),
                [id, state, nodes, _, whole, tres] => (id, state, nodes, whole != "NO", tres),
                _ => return None,
            };
        // An exclusive job is booked for the whole node, and a completing one is being unbooked.
        let exact = nodes == "1" && !exclusive && matches!(state, "RUNNING" | "SUSPENDED");
        let resource =
            |name| resources.split(',').find_map(|item| item.strip_prefix(name)).filter(|_| exact);
        Some(Self {
            id: id.parse::<u32>().ok()?.to_string(),
            state: state.to_owned(),
            cpus: resource("cpu=").and_then(|cpus| cpus.parse().ok()),
            mebibytes: resource("mem=").and_then(mebibytes),
        })
    }
}

/// Rounds up, since Slurm prints `1.46G` for 1500 MiB.
fn mebibytes(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let scale = 1_u64 << (10 * "MGT".find(unit)?);
    match number.split_once('.') {
        None => number.parse::<u64>().ok()?.checked_mul(scale),
        Some((whole, hundredths)) => Some(
            (format!("{whole}{hundredths:0<2}")
                .parse::<u64>()
                .ok()?
                .checked_add(1)?
                .checked_mul(scale)?)
            .div_ceil(100),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_no_listed_job_can_explain_is_a_surplus() {
        let surplus = |cpus, memory, listing| {
            let account = format!("NodeName=n1 CPUAlloc={cpus} AllocMem={memory} ThreadsPerCore=2");
            NodeAllocation::parse(&account, listing).unwrap().surplus()
        };
        assert_eq!(
            surplus(8, 0, "5 FAILED 1 OK cpu=8").unwrap(),
            "CPUAlloc=8 where its jobs hold 0"
        );
        assert_eq!(surplus(2, 1500, "5 RUNNING 1 OK cpu=1,mem=1.46G"), None);
        assert_eq!(surplus(0, 200, "5 SUSPENDED 1 OK cpu=1,mem=200M"), None);
        assert_eq!(surplus(64, 900, "5 RUNNING 1 NO cpu=1,mem=200M"), None);
        assert_eq!(surplus(64, 900, "5 RUNNING 1 NO NODE cpu=1,mem=200M"), None);
        assert!(surplus(64, 200, "5 RUNNING 1 NO NO cpu=1,mem=200M").is_some());
        assert_eq!(surplus(64, 900, "5 RUNNING 4 OK cpu=4,mem=200M"), None);
        assert!(
            surplus(2, 900, "5 RUNNING 1 OK cpu=1,mem=200M").unwrap().starts_with("AllocMem=900")
        );
    }
}
