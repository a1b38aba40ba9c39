//! The kernel's counters of the whole node's memory.

use std::collections::HashMap;
use std::{fs, io};

use super::system::page_size;
use crate::domain::ram::{Meminfo, SlabCache};
use crate::domain::text::printable;

pub fn read() -> io::Result<Meminfo> {
    // Only a node with ZFS has the last one.
    let [zones, arc] = ["/proc/zoneinfo", "/proc/spl/kstat/zfs/arcstats"]
        .map(|file| fs::read_to_string(file).unwrap_or_default());
    Ok(parse(&fs::read_to_string("/proc/meminfo")?, &zones, &arc))
}

fn parse(meminfo: &str, zoneinfo: &str, arcstats: &str) -> Meminfo {
    let line = |line| {
        let (name, value) = str::split_once(line, ':')?;
        Some((name, value.split_whitespace().next()?.parse::<u64>().ok()?))
    };
    let lines = HashMap::<_, _>::from_iter(meminfo.lines().filter_map(line));
    let number = |name: &str| lines.get(name).copied().unwrap_or(0);
    let size = |name: &str| number(name) << 10;
    let on_cpus = zoneinfo.lines().filter_map(|line| line.trim_start().strip_prefix("count:"));
    let on_cpus: u64 = on_cpus.filter_map(|pages| pages.trim().parse::<u64>().ok()).sum();
    let arc = |name: &str| {
        let row = arcstats.lines().find(|row| row.split(' ').next() == Some(name));
        row.and_then(|row| row.rsplit(' ').next()?.parse::<u64>().ok()).unwrap_or(0)
    };
    // `Hugetlb` has the pages of every size, and the other lines those of the default size.
    let hugetlb = size("Hugetlb").max(number("HugePages_Total") * size("Hugepagesize"));
    // Stacks are a part of vmalloc wherever that is counted.
    let mapped = size("VmallocUsed").max(size("KernelStack"));
    Meminfo {
        total: size("MemTotal"),
        free: size("MemFree") + on_cpus * page_size() as u64,
        hugetlb,
        hugetlb_used: number("HugePages_Total").saturating_sub(number("HugePages_Free"))
            * size("Hugepagesize"),
        anonymous: size("AnonPages"),
        tmpfs: size("Shmem"),
        cache: (size("Cached") + size("Buffers")).saturating_sub(size("Shmem")),
        cache_reclaimable: size("Active(file)") + size("Inactive(file)"),
        slab: size("Slab"),
        slab_reclaimable: size("SReclaimable"),
        percpu: size("Percpu"),
        page_tables: size("PageTables") + size("SecPageTables"),
        kernel_other: mapped + size("Zswap") + size("GPUActive") + size("GPUReclaim") + arc("size"),
        kernel_other_reclaimable: size("GPUReclaim") + arc("size").saturating_sub(arc("c_min")),
    }
}

/// The largest come first. Only root may read them.
pub fn slab_caches() -> io::Result<Vec<SlabCache>> {
    let cache = |line: &str| {
        let words = Vec::from_iter(line.split_whitespace());
        let number = |index: usize| words.get(index)?.parse::<u64>().ok();
        let (pages_per_slab, slabs) = (number(5)?, number(14)?);
        Some(SlabCache {
            name: printable(words[0]),
            bytes: slabs * pages_per_slab * page_size() as u64,
        })
    };
    let mut caches =
        Vec::from_iter(fs::read_to_string("/proc/slabinfo")?.lines().filter_map(cache));
    caches.sort_by_key(|cache| std::cmp::Reverse(cache.bytes));
    Ok(caches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_page_is_counted_twice_and_the_arc_is_reclaimable_down_to_its_minimum() {
        let meminfo = "MemTotal: 9000 kB\nMemFree: 100 kB\nBuffers: 10 kB\nCached: 500 kB\nShmem: 200 kB
KernelStack: 30 kB\nVmallocUsed: 50 kB\nHugePages_Total: 3\nHugePages_Free: 1\nHugepagesize: 2048 kB";
        let arcstats =
            "c_min                           4    1024\nsize                            4    4096";
        let node = parse(meminfo, "    cpu: 0\n      count:    2\n      high: 9", arcstats);
        assert_eq!(node.free, (100 << 10) + 2 * page_size() as u64);
        let sizes = [
            node.cache,
            node.hugetlb,
            node.hugetlb_used,
            node.kernel_other,
            node.kernel_other_reclaimable,
        ];
        assert_eq!(sizes.map(|size| size >> 10), [310, 6144, 4096, 54, 3]);
    }
}
