//! Facts about the whole machine.

use std::fs;
use std::io;

/// The running kernel's major and minor version.
pub fn release() -> (u32, u32) {
    let name = rustix::system::uname();
    let release = name.release().to_string_lossy();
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
