//! Facts about the whole machine.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::domain::sample::NodeCpus;
use crate::domain::usage::OwnUsage;

/// The hardware threads of one core.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Core {
    pub cpus: Vec<usize>,
    pub numa_node: usize,
}

pub fn page_size() -> usize {
    rustix::param::page_size()
}

pub fn own_usage() -> Option<OwnUsage> {
    let process = procfs::process::Process::myself().ok()?;
    let (stat, ticks) = (process.stat().ok()?, procfs::ticks_per_second());
    Some(OwnUsage {
        cpu: Duration::from_millis((stat.utime + stat.stime) * 1000 / ticks),
        started: procfs::boot_time_secs().ok()? + stat.starttime / ticks,
        open_files: process.fd_count().ok()? as u64,
        max_files: getrlimit(Resource::Nofile).current,
        virtual_bytes: stat.vsize,
        resident_bytes: stat.rss * procfs::page_size(),
        threads: stat.num_threads.try_into().ok()?,
    })
}

pub fn has_sys_admin() -> io::Result<bool> {
    Ok(capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// For this process and its children.
pub fn disable_transparent_huge_pages() -> io::Result<()> {
    Ok(rustix::thread::disable_transparent_huge_pages(true)?)
}

/// The time since boot, by the clock that dates processes.
pub fn uptime() -> std::time::Duration {
    super::clock(rustix::time::ClockId::Boottime)
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The Linux Security Modules that are active.
pub fn security_modules() -> io::Result<Vec<String>> {
    Ok(fs::read_to_string("/sys/kernel/security/lsm")?.split(',').map(str::to_owned).collect())
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// As `uname -rm` prints them.
pub fn release_and_machine() -> String {
    let name = rustix::system::uname();
    format!("{} {}", name.release().to_string_lossy(), name.machine().to_string_lossy())
}

/// The running kernel's major and minor version.
pub fn release() -> (u32, u32) {
    let release = release_and_machine();
    let mut numbers =
        release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// A line of /proc/meminfo, in bytes.
pub fn meminfo(name: &str) -> Option<u64> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

/// How many of the huge pages of this size are taken or reserved, and how many there are.
pub fn huge_pages(page_bytes: u64) -> Option<(u64, u64)> {
    let pool = format!("/sys/kernel/mm/hugepages/hugepages-{}kB", page_bytes >> 10);
    let read = |name| {
        fs::read_to_string(format!("{pool}/{name}_hugepages")).ok()?.trim().parse::<u64>().ok()
    };
    let total = read("nr")?;
    Some(((total + read("resv")?).saturating_sub(read("free")?), total))
}

/// How many cgroups the controller's v1 hierarchy has, dying ones included.
pub fn v1_cgroups(controller: &str) -> io::Result<usize> {
    let text = fs::read_to_string("/proc/cgroups")?;
    let row = text.lines().find_map(|line| line.strip_prefix(controller)?.strip_prefix('\t'));
    let count = row.and_then(|row| row.split('\t').nth(1)?.parse().ok());
    count.ok_or_else(|| io::Error::other(format!("/proc/cgroups does not list {controller}")))
}

/// A kernel without NUMA has node 0 alone.
pub fn numa_nodes() -> Vec<usize> {
    let online = fs::read_to_string("/sys/devices/system/node/online").unwrap_or_default();
    parse_list(&online).filter(|nodes| !nodes.is_empty()).unwrap_or_else(|| vec![0])
}

/// All that the node has, whichever of them are online or ours.
pub fn cpu_count() -> u32 {
    let present = fs::read_to_string("/sys/devices/system/cpu/present").unwrap_or_default();
    parse_list(&present).and_then(|cpus| cpus.len().try_into().ok()).unwrap_or(1)
}

/// What each online CPU has done since boot, by its number. Interrupts are left out.
pub fn cpu_times() -> io::Result<BTreeMap<usize, NodeCpus>> {
    let tick = Duration::from_nanos(super::process::nanoseconds_per_tick());
    let cpu = |line: &str| {
        let mut numbers = line.strip_prefix("cpu")?.split(' ').map(|word| word.parse::<u64>().ok());
        let [number, user, nice, system, _idle, io_wait] =
            [(); 6].map(|()| numbers.next().flatten());
        let time = |ticks: u64| tick.mul_f64(ticks as f64);
        let times =
            NodeCpus { count: 1, busy: time(user? + nice? + system?), io_wait: time(io_wait?) };
        Some((number?.try_into().ok()?, times))
    };
    Ok(fs::read_to_string("/proc/stat")?.lines().filter_map(cpu).collect())
}

/// How many hardware threads the first core has.
pub fn threads_per_core() -> u32 {
    let list = fs::read_to_string("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list");
    let siblings = parse_list(&list.unwrap_or_default()).unwrap_or_default();
    siblings.len().try_into().unwrap_or(1).max(1)
}

/// The cores within the `permitted` CPUs, without those that have a `reserved` one.
pub fn cores(permitted: Option<&str>, reserved: &[usize]) -> io::Result<Vec<Core>> {
    let list =
        |file: String| parse_list(&fs::read_to_string(format!("/sys/devices/system/{file}")).ok()?);
    let usable = permitted.and_then(parse_list).or_else(|| list("cpu/online".to_owned()));
    let usable = usable.ok_or_else(|| io::Error::other("cannot read which CPUs are online"))?;
    let nodes: Vec<_> = numa_nodes()
        .into_iter()
        .filter_map(|node| Some((node, list(format!("node/node{node}/cpulist"))?)))
        .collect();
    let core = |&cpu: &usize| {
        let siblings = list(format!("cpu/cpu{cpu}/topology/thread_siblings_list"))
            .unwrap_or_else(|| vec![cpu]);
        let numa_node =
            nodes.iter().find(|(_, cpus)| cpus.contains(&cpu)).map_or(0, |(node, _)| *node);
        let cpus = siblings.iter().copied().filter(|sibling| usable.contains(sibling)).collect();
        siblings
            .iter()
            .all(|sibling| !reserved.contains(sibling))
            .then_some(Core { cpus, numa_node })
    };
    Ok(usable.iter().filter_map(core).collect::<BTreeSet<_>>().into_iter().collect())
}

/// The daemon holds a file for each client and for each job's owner.
pub fn raise_file_limit() -> io::Result<()> {
    let limit = getrlimit(Resource::Nofile);
    Ok(setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?)
}

/// Before Linux 5.11, and on RHEL 8, eBPF maps count against this limit.
pub fn unlimit_locked_memory() -> io::Result<()> {
    Ok(setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?)
}

/// Reads the kernel's `0-3,8` notation.
pub fn parse_list(text: &str) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for range in text.trim().split(',').filter(|range| !range.is_empty()) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        numbers
            .extend(first.parse::<u16>().ok().map(usize::from)?..=last.parse::<u16>().ok()?.into());
    }
    Some(numbers)
}
