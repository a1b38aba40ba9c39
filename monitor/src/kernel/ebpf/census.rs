//! Runs the programs that walk the kernel's tree of memory cgroups.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use aya::maps::Array;
use aya::programs::RawTracePoint;
use aya::{RawTracePointRunOptions, TestRun};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::{
    Batch, CSS_DYING, CSS_ONLINE, CSS_RELEASED, Css, DONE, MORE, Node, Pages,
};
use zerocopy::FromBytes;

use super::Programs;
use crate::domain::ids::CgroupId;
use crate::domain::memory::Memcg;

const FIELDS: &[Field] = &[
    Field::TaskCgroups,
    Field::SetSubsys,
    Field::MemorySubsysIndex,
    Field::CssCgroup,
    Field::CssParent,
    Field::CssChildren,
    Field::CssSibling,
    Field::CssSerial,
    Field::CssFlags,
    Field::CgroupKn,
    Field::KernfsId,
    Field::KernfsName,
    Field::MemcgUsage,
];
const PAGE_FIELDS: &[Field] =
    &[Field::MemcgNodeinfo, Field::NodeLruSizes, Field::NodeLruSizesLength];
/// Bounds the walk to about half a million cgroups, however fast they are made.
const MAX_RUNS: usize = 8192;
/// Inactive and active anonymous, inactive and active file, unevictable.
const LISTS: usize = 5;

impl Programs {
    /// Every memory cgroup, parents first, and whether some may have been missed.
    pub fn census(&mut self, numa_nodes: &[usize]) -> Result<(Vec<Memcg>, bool)> {
        self.require(FIELDS)?;
        for name in ["census", "census_pages"] {
            let program: &mut RawTracePoint = self.program(name)?.try_into()?;
            if program.fd().is_err() {
                program.load().context("the kernel does not take the census program")?;
            }
        }

        let (mut tree, mut positions) = (Vec::new(), HashMap::new());
        // The cgroups visited so far, from any of which the walk can go on.
        let mut trail: Vec<Css> = Vec::new();
        let (mut cursor, mut climbing, mut partial) = (Css::default(), 0, false);
        for _ in 0..MAX_RUNS {
            let status = self.run("census", [cursor.address, cursor.serial, climbing.into()])?;
            let batch: Batch = self.slot::<_, { size_of::<Batch>() }>("BATCH")?;
            for node in batch.nodes.iter().take(batch.count as usize) {
                let parent = positions.get(&node.parent_serial).copied();
                let placed = parent.is_some() || tree.is_empty();
                if placed
                    && node.flags & CSS_RELEASED == 0
                    && !positions.contains_key(&node.css.serial)
                {
                    positions.insert(node.css.serial, tree.len());
                    tree.push(self.describe(node, parent, numa_nodes));
                    trail.push(node.css);
                }
            }
            match status {
                DONE => return Ok((tree, partial)),
                MORE => (cursor, climbing) = (batch.cursor, batch.climbing),
                _ => {
                    partial = true;
                    (cursor, climbing) =
                        (trail.pop().context("the root memory cgroup cannot be read")?, 0);
                }
            }
        }
        Ok((tree, true))
    }

    fn describe(&self, node: &Node, parent: Option<usize>, numa_nodes: &[usize]) -> Memcg {
        let page = rustix::param::page_size() as u64;
        // One that is being made is not online yet either, but has not been killed.
        let dying = node.flags & CSS_DYING != 0 && node.flags & CSS_ONLINE == 0;
        let usage_bytes = node.usage_pages.max(0).cast_unsigned() * page;
        let listed_pages = match usage_bytes {
            _ if !dying => None,
            0 => Some((0, 0)),
            _ => self.listed_pages(node.css, numa_nodes),
        };
        Memcg {
            parent,
            name: node.name.iter().copied().take(node.name_length as usize).collect(),
            id: CgroupId(node.cgroup_id),
            dying,
            usage_bytes,
            lru_bytes: listed_pages.map(|(file, other)| (file * page, other * page)),
        }
    }

    /// File pages, and the others. These counts are exact, which `memory.stat`'s are not.
    fn listed_pages(&self, css: Css, numa_nodes: &[usize]) -> Option<(u64, u64)> {
        self.require(PAGE_FIELDS).ok()?;
        let words = |field| self.layout.get(field).unwrap_or(0) as usize / size_of::<i64>();
        let zones = words(Field::NodeLruSizesLength) / LISTS;
        let (mut file, mut other) = (0, 0);
        for &numa_node in numa_nodes {
            self.run("census_pages", [css.address, css.serial, numa_node as u64])
                .ok()
                .filter(|&status| status == DONE)?;
            let pages: Pages = self.slot::<_, { size_of::<Pages>() }>("PAGES").ok()?;
            for (index, count) in pages.lists.iter().enumerate().take(zones * LISTS) {
                *if matches!(index % LISTS, 2 | 3) { &mut file } else { &mut other } += count;
            }
            for (index, count) in
                pages.generations.iter().enumerate().take(words(Field::NodeGenerationSizesLength))
            {
                *if index / zones % 2 == 1 { &mut file } else { &mut other } += count;
            }
        }
        u64::try_from(file).ok().zip(u64::try_from(other).ok())
    }

    fn run(&self, name: &str, arguments: [u64; 3]) -> Result<u32> {
        let program: &RawTracePoint =
            self.ebpf.program(name).context("no such program")?.try_into()?;
        let mut options = RawTracePointRunOptions::new();
        options.args[..3].copy_from_slice(&arguments);
        Ok(program.test_run(options).context("the kernel cannot run the census")?.return_value)
    }

    fn slot<T: FromBytes, const BYTES: usize>(&self, map: &str) -> Result<T> {
        let array: Array<_, [u8; BYTES]> = self.ebpf.map(map).context("no such map")?.try_into()?;
        T::read_from_bytes(&array.get(&0, 0)?).map_err(|_| anyhow!("{map} has the wrong size"))
    }
}
