//! Who holds which CPUs and devices, and how much memory.
//!
//! The ledger keeps no running totals. What is free is worked out from the grants each time, so it cannot
//! drift from them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;
use std::path::PathBuf;

use crate::domain::allocation::{Grant, JobId, ResourceRequest};
use crate::kernel::system::Core;

const MAX_JOBS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Amount {
    pub cpus: usize,
    pub mebibytes: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("there is already a job {0}")]
    Duplicate(JobId),
    #[error("this node has only {node}; {free} are free")]
    TooLarge { node: Amount, free: Amount },
    #[error("{0:?} is not among `devices` under [allocator]")]
    NoSuchDevice(PathBuf),
    #[error(
        "the allocator has only {0} GPUs to choose from; they are set by `devices` under [allocator]"
    )]
    TooManyGpus(usize),
    #[error("another job has {0:?}")]
    DeviceTaken(PathBuf),
    #[error("it does not fit: {0} GPUs are free")]
    GpusTaken(usize),
    #[error("earlier requests are waiting; {free} are free")]
    Queued { free: Amount },
    #[error("there are already {MAX_JOBS} jobs")]
    TooManyJobs,
    #[error("it does not fit: {free} are free")]
    DoesNotFit { free: Amount },
}

impl Refusal {
    /// Whether waiting could help.
    pub fn is_temporary(&self) -> bool {
        !matches!(
            self,
            Self::Duplicate(_)
                | Self::TooLarge { .. }
                | Self::NoSuchDevice(_)
                | Self::TooManyGpus(_)
        )
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} CPUs and {} MiB", self.cpus, self.mebibytes)
    }
}

#[derive(Clone, Debug)]
pub struct LedgerDevice {
    pub path: PathBuf,
    pub is_gpu: bool,
    pub numa_node: Option<usize>,
}

pub struct Ledger {
    pub devices: Vec<LedgerDevice>,
    cores: Vec<Core>,
    pub mebibytes: u64,
    grants: BTreeMap<JobId, Grant>,
    /// First come, first served, so that small jobs cannot starve a large one.
    queue: VecDeque<JobId>,
}

impl Ledger {
    pub fn new(cores: Vec<Core>, mebibytes: u64) -> Self {
        Self {
            devices: Vec::new(),
            cores,
            mebibytes,
            grants: BTreeMap::new(),
            queue: VecDeque::new(),
        }
    }

    pub fn knows(&self, job: &JobId) -> bool {
        self.grants.contains_key(job) || self.queue.contains(job)
    }

    /// Books a grant that an earlier daemon made.
    pub fn restore(&mut self, job: JobId, grant: Grant) {
        self.grants.insert(job, grant);
    }

    /// False for a job that is already in the queue, which keeps its place.
    pub fn enqueue(&mut self, job: &JobId) -> bool {
        let is_new = !self.knows(job);
        self.queue.extend(is_new.then(|| job.clone()));
        is_new
    }

    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Frees what the job was granted, or its place in the queue. It is idempotent.
    pub fn release(&mut self, job: &JobId) {
        self.grants.remove(job);
        self.queue.retain(|waiting| waiting != job);
    }

    pub fn book(&mut self, job: &JobId, demand: &ResourceRequest) -> Result<Grant, Refusal> {
        let node = Amount { cpus: self.cpus().count(), mebibytes: self.mebibytes };
        let (cpus, mebibytes) = self.free();
        let free = Amount { cpus, mebibytes };
        if self.grants.contains_key(job) {
            return Err(Refusal::Duplicate(job.clone()));
        }
        if demand.cpus > node.cpus || demand.mebibytes > node.mebibytes {
            return Err(Refusal::TooLarge { node, free });
        }
        let is_ours = |path: &&PathBuf| self.devices.iter().any(|device| device.path == **path);
        if let Some(path) = demand.devices.iter().find(|path| !is_ours(path)) {
            return Err(Refusal::NoSuchDevice(path.clone()));
        }
        let gpus = self
            .devices
            .iter()
            .filter(|it| it.is_gpu && !demand.devices.contains(&it.path))
            .count();
        if demand.gpus > gpus {
            return Err(Refusal::TooManyGpus(gpus));
        }
        let ahead = self.queue.iter().take_while(|waiting| *waiting != job).count();
        if (demand.cpus > 0
            || demand.mebibytes > 0
            || demand.gpus > 0
            || !demand.devices.is_empty())
            && ahead > 0
        {
            return Err(Refusal::Queued { free });
        }
        if self.grants.len() >= MAX_JOBS {
            return Err(Refusal::TooManyJobs);
        }
        let devices = self.choose_devices(demand)?;
        let near = BTreeSet::from_iter(devices.iter().filter_map(|device| device.numa_node));
        let devices =
            (!self.devices.is_empty()).then(|| devices.iter().map(|it| it.path.clone()).collect());
        let cpus =
            if demand.mebibytes <= free.mebibytes { self.choose(demand.cpus, &near) } else { None };
        let cpus = cpus.ok_or(Refusal::DoesNotFit { free })?;
        let grant = Grant { cpus, mebibytes: demand.mebibytes, pids: demand.pids, devices };
        self.release(job);
        self.grants.insert(job.clone(), grant.clone());
        Ok(grant)
    }

    /// Every CPU that is not reserved.
    pub fn cpus(&self) -> impl Iterator<Item = usize> {
        self.cores.iter().flat_map(|core| core.cpus.iter().copied())
    }

    /// CPUs and MiB.
    pub fn allocated(&self) -> (usize, u64) {
        self.grants.values().fold((0, 0), |(cpus, mebibytes), grant| {
            (cpus + grant.cpus.len(), mebibytes + grant.mebibytes)
        })
    }

    pub fn free(&self) -> (usize, u64) {
        (
            self.free_cores().iter().map(|core| core.cpus.len()).sum(),
            self.mebibytes.saturating_sub(self.allocated().1),
        )
    }

    fn free_cores(&self) -> Vec<&Core> {
        let held: BTreeSet<_> = self.grants.values().flat_map(|grant| &grant.cpus).collect();
        self.cores.iter().filter(|core| core.cpus.iter().all(|cpu| !held.contains(cpu))).collect()
    }

    /// The devices that are asked for by path, and GPUs from as few NUMA nodes as can be. A node that
    /// also has the CPUs comes first.
    fn choose_devices(&self, demand: &ResourceRequest) -> Result<Vec<&LedgerDevice>, Refusal> {
        let held = BTreeSet::from_iter(
            self.grants.values().flat_map(|grant| grant.devices.iter().flatten()),
        );
        if let Some(path) = demand.devices.iter().find(|path| held.contains(path)) {
            return Err(Refusal::DeviceTaken(path.clone()));
        }
        let (mut chosen, mut gpus): (Vec<_>, Vec<_>) =
            self.devices.iter().partition(|it| demand.devices.contains(&it.path));
        gpus.retain(|device| device.is_gpu && !held.contains(&device.path));
        let (cores, free) = (self.free_cores(), gpus.clone());
        gpus.sort_by_cached_key(|gpu| {
            let cpus: usize = cores
                .iter()
                .filter(|it| Some(it.numa_node) == gpu.numa_node)
                .map(|it| it.cpus.len())
                .sum();
            let beside = free.iter().filter(|other| other.numa_node == gpu.numa_node).count();
            let is_apart = chosen.iter().all(|named| named.numa_node != gpu.numa_node);
            (is_apart, Reverse(beside.min(demand.gpus)), cpus < demand.cpus, beside, gpu.numa_node)
        });
        chosen.extend(gpus.get(..demand.gpus).ok_or(Refusal::GpusTaken(gpus.len()))?);
        Ok(chosen)
    }

    /// Whole cores: first from the NUMA nodes that are `near`. Among equals, from the fullest one that has
    /// enough, or else from the emptiest ones.
    fn choose(&self, wanted: usize, near: &BTreeSet<usize>) -> Option<Vec<usize>> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        self.free_cores()
            .into_iter()
            .for_each(|core| nodes.entry(core.numa_node).or_default().push(core));
        let mut nodes: Vec<_> = nodes.into_values().collect();
        nodes.sort_by_key(|cores| match cores.iter().map(|core| core.cpus.len()).sum::<usize>() {
            free if free >= wanted => (Reverse(usize::MAX), free),
            free => (Reverse(free), 0),
        });
        nodes.sort_by_key(|cores| !cores.iter().any(|core| near.contains(&core.numa_node)));
        let (mut cpus, mut cores) = (Vec::new(), nodes.into_iter().flatten());
        while cpus.len() < wanted {
            cpus.extend(&cores.next()?.cpus);
        }
        cpus.sort_unstable();
        Some(cpus)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// Two NUMA nodes of three cores, each with two threads. The first has GPUs 1 and 2, and the second GPU 0.
    fn ledger() -> Ledger {
        let cores = (0..6).map(|core| Core { cpus: vec![core, core + 6], numa_node: core / 3 });
        let gpu = |(number, node)| LedgerDevice {
            path: path(number),
            is_gpu: true,
            numa_node: Some(node),
        };
        let devices = [1, 0, 0].into_iter().enumerate().map(gpu).collect();
        Ledger { devices, ..Ledger::new(cores.collect(), 1000) }
    }

    fn path(number: usize) -> PathBuf {
        format!("/dev/nvidia{number}").into()
    }

    fn id(number: u8) -> JobId {
        number.to_string().parse().unwrap()
    }

    fn cpus(cpus: usize) -> ResourceRequest {
        ResourceRequest { cpus, ..ResourceRequest::default() }
    }

    #[test]
    fn cores_are_whole_and_from_one_numa_node_where_they_fit() {
        let mut ledger = ledger();
        assert_eq!(ledger.book(&id(1), &cpus(3)).unwrap().cpus, [0, 1, 6, 7]);
        assert_eq!(ledger.book(&id(2), &cpus(4)).unwrap().cpus, [3, 4, 9, 10]);
        assert_eq!(ledger.book(&id(3), &cpus(4)).unwrap().cpus, [2, 5, 8, 11]);
        assert_eq!(
            ledger.book(&id(4), &cpus(1)),
            Err(Refusal::DoesNotFit { free: Amount { cpus: 0, mebibytes: 1000 } })
        );
        assert!(matches!(ledger.book(&id(4), &cpus(13)), Err(Refusal::TooLarge { .. })));
    }

    #[test]
    fn a_small_request_does_not_overtake_one_that_waits() {
        let mut ledger = ledger();
        ledger.book(&id(1), &cpus(2)).unwrap();
        ledger.enqueue(&id(2));
        assert!(ledger.book(&id(2), &cpus(12)).is_err() && ledger.book(&id(3), &cpus(1)).is_err());
        ledger.release(&id(1));
        assert!(ledger.book(&id(2), &cpus(12)).is_ok());
    }

    #[test]
    fn gpus_are_exclusive_and_near_each_other_and_the_jobs_cpus() {
        let mut ledger = ledger();
        let gpus = |gpus| ResourceRequest { gpus, ..cpus(2) };
        let named = |number| ResourceRequest { devices: [path(number)].into(), ..cpus(0) };
        let mut book =
            |job, demand| ledger.book(&id(job), &demand).map(|it| (it.cpus, it.devices.unwrap()));
        assert_eq!(book(1, gpus(1)), Ok((vec![3, 9], vec![path(0)])));
        assert_eq!(book(2, named(0)), Err(Refusal::DeviceTaken(path(0))));
        assert_eq!(book(2, gpus(2)), Ok((vec![0, 6], vec![path(1), path(2)])));
        assert_eq!(book(3, gpus(1)), Err(Refusal::GpusTaken(0)));
        assert_eq!(book(3, gpus(4)), Err(Refusal::TooManyGpus(3)));
        assert_eq!(book(3, named(7)), Err(Refusal::NoSuchDevice(path(7))));
        assert_eq!(book(3, cpus(0)), Ok((vec![], vec![])));
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn free_and_allocated_always_add_up(steps in prop::collection::vec((0..6_u8, 0..8_u8, 0..14_usize, 0..600_u64), 0..80)) {
            let (mut books, mut stored) = (ledger(), BTreeMap::<JobId, String>::new());
            for (step, job, cpus, mebibytes) in steps {
                let (job, demand) = (id(job), ResourceRequest { mebibytes, gpus: cpus % 3, ..self::cpus(cpus) });
                match step {
                    0 | 1 => stored.extend(books.book(&job, &demand).map(|grant| (job, serde_json::to_string(&grant).unwrap()))),
                    // Its cgroups could not be made.
                    2 if books.book(&job, &demand).is_ok() => books.release(&job),
                    3 => _ = books.enqueue(&job),
                    4 => {
                        books = ledger();
                        stored.iter().for_each(|(job, text)| books.restore(job.clone(), serde_json::from_str(text).unwrap()));
                    }
                    5 => {
                        books.release(&job);
                        stored.remove(&job);
                    }
                    _ => {}
                }
                let grants: Vec<Grant> = stored.values().map(|text| serde_json::from_str(text).unwrap()).collect();
                let held: Vec<_> = grants.iter().flat_map(|grant| &grant.cpus).collect();
                let mebibytes = grants.iter().map(|grant| grant.mebibytes).sum();
                prop_assert_eq!(BTreeSet::from_iter(&held).len(), held.len());
                let devices = Vec::from_iter(grants.iter().flat_map(|grant| grant.devices.iter().flatten()));
                prop_assert_eq!(BTreeSet::from_iter(&devices).len(), devices.len());
                prop_assert_eq!(books.allocated(), (held.len(), mebibytes));
                prop_assert_eq!((books.free().0 + held.len(), books.free().1 + mebibytes), (12, 1000));
            }
        }
    }
}
