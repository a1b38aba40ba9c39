//! Runs the programs that walk the kernel's tree of memory cgroups.

use std::collections::HashMap;

use anyhow::{Context, Result};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::census::{
    BATCH_NODES, Batch, CSS_DYING, CSS_ONLINE, CSS_RELEASED, Css, DONE, MORE, Node, Pages,
};

use super::{OnDemand, Programs};
use crate::domain::ids::CgroupId;
use crate::domain::memory::Memcg;

/// What a program needs to tell that a cgroup has not been freed.
pub(super) const VALIDATION: &[Field] = &[Field::CssSerial, Field::CssFlags];

pub(super) const CENSUS: OnDemand = OnDemand {
    name: "census",
    fields: &[
        VALIDATION,
        &[Field::TaskCgroups, Field::SetSubsys, Field::MemorySubsysIndex],
        &[Field::CssCgroup, Field::CssParent, Field::CssChildren, Field::CssSibling],
        &[Field::CgroupKn, Field::KernfsId, Field::KernfsName, Field::MemcgUsage],
    ],
};
pub(super) const PAGE_COUNTS: OnDemand = OnDemand {
    name: "census_pages",
    fields: &[VALIDATION, &[Field::MemcgNodeinfo, Field::NodeLruSizes, Field::NodeLruSizesLength]],
};
/// Bounds the walk to about half a million cgroups, however fast they are made.
const MAX_RUNS: usize = (1 << 20) / BATCH_NODES;
/// Inactive and active anonymous, inactive and active file, unevictable.
pub(super) const LISTS: usize = 5;
pub(super) const FILE_LISTS: [usize; 2] = [2, 3];

/// Names one memory cgroup to the programs, for as long as the kernel has not freed it.
#[derive(Clone, Copy)]
pub struct MemcgHandle(pub(super) Css);

impl Programs {
    /// Every memory cgroup, parents first, and whether some may have been missed.
    pub fn census(&mut self, numa_nodes: &[usize]) -> Result<(Vec<Memcg>, bool)> {
        self.walk_memcgs(numa_nodes, |_, memcg| memcg)
    }

    /// The dying cgroups that hold page cache and have this nearest living ancestor.
    pub fn dying_with_cache(
        &mut self,
        ancestor: CgroupId,
        numa_nodes: &[usize],
    ) -> Result<Vec<MemcgHandle>> {
        let (tree, _) = self.walk_memcgs(numa_nodes, |css, memcg| (MemcgHandle(css), memcg))?;
        let (mut is_below, mut found) = (Vec::with_capacity(tree.len()), Vec::new());
        for (handle, memcg) in tree {
            let is_wanted = memcg.dying && memcg.parent.is_some_and(|parent| is_below[parent]);
            is_below.push(is_wanted || !memcg.dying && memcg.id == ancestor);
            if is_wanted && memcg.lru_bytes.is_some_and(|(cache, _)| cache > 0) {
                found.push(handle);
            }
        }
        Ok(found)
    }

    /// Whether the kernel hands a removed cgroup's pages to its parent.
    pub fn reparents_pages(&self) -> bool {
        self.layout.get(Field::NodeObjcg).is_some()
    }

    /// Fails with what the kernel lacks to take a census.
    pub fn check_census(&mut self) -> Result<()> {
        self.prepare(&CENSUS)?;
        self.run(&CENSUS, &[0; 3]).map(drop)
    }

    /// Fails with what the kernel lacks to tell page cache from tmpfs and kernel memory.
    pub fn check_page_counts(&mut self) -> Result<()> {
        self.check_census()?;
        self.prepare(&PAGE_COUNTS)
    }

    pub(super) fn walk_memcgs<T>(
        &mut self,
        numa_nodes: &[usize],
        keep: impl Fn(Css, Memcg) -> T,
    ) -> Result<(Vec<T>, bool)> {
        self.prepare(&CENSUS)?;
        let numa_nodes = self.prepare(&PAGE_COUNTS).ok().map(|()| numa_nodes);
        let (mut tree, mut positions) = (Vec::new(), HashMap::new());
        // The cgroups visited so far, from any of which the walk can go on.
        let mut trail: Vec<Css> = Vec::new();
        let (mut cursor, mut climbing, mut partial) = (Css::default(), 0, false);
        for _ in 0..MAX_RUNS {
            let status = self.run(&CENSUS, &[cursor.address, cursor.serial, climbing.into()])?;
            let batch: Batch = self.slot::<_, { size_of::<Batch>() }>("BATCH")?;
            for node in batch.nodes.iter().take(batch.count as usize) {
                let parent = positions.get(&node.parent_serial).copied();
                let placed = parent.is_some() || tree.is_empty();
                if placed
                    && node.flags & CSS_RELEASED == 0
                    && !positions.contains_key(&node.css.serial)
                {
                    positions.insert(node.css.serial, tree.len());
                    tree.push(keep(node.css, self.describe(node, parent, numa_nodes)));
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

    /// With no `numa_nodes`, the pages are not counted.
    fn describe(&self, node: &Node, parent: Option<usize>, numa_nodes: Option<&[usize]>) -> Memcg {
        let page = rustix::param::page_size() as u64;
        // One that is being made is not online yet either, but has not been killed.
        let dying = node.flags & CSS_DYING != 0 && node.flags & CSS_ONLINE == 0;
        // Once its pages are its parent's, a cgroup's own counter stays at what it last was.
        let usage_bytes = match dying && self.reparents_pages() {
            true => 0,
            false => node.usage_pages.max(0).cast_unsigned() * page,
        };
        let listed_pages = match usage_bytes {
            _ if !dying => None,
            0 => Some((0, 0)),
            _ => numa_nodes.and_then(|nodes| self.listed_pages(node.css, nodes)),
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
        let (mut file, mut other) = (0, 0);
        for &numa_node in numa_nodes {
            self.run(&PAGE_COUNTS, &[css.address, css.serial, numa_node as u64])
                .ok()
                .filter(|&status| status == DONE)?;
            let pages: Pages = self.slot::<_, { size_of::<Pages>() }>("PAGES").ok()?;
            for (index, count) in pages.lists.iter().enumerate().take(self.zones() * LISTS) {
                *if FILE_LISTS.contains(&(index % LISTS)) { &mut file } else { &mut other } +=
                    count;
            }
            for (is_file, count) in self.generation_lists().zip(pages.generations) {
                *if is_file { &mut file } else { &mut other } += count;
            }
        }
        u64::try_from(file).ok().zip(u64::try_from(other).ok())
    }

    /// For each of multi-gen LRU's lists, whether it holds file pages.
    pub(super) fn generation_lists(&self) -> impl Iterator<Item = bool> {
        let zones = self.zones();
        (0..self.words(Field::NodeGenerationSizesLength)).map(move |index| index / zones % 2 == 1)
    }

    fn zones(&self) -> usize {
        self.words(Field::NodeLruSizesLength) / LISTS
    }

    fn words(&self, length: Field) -> usize {
        self.layout.get(length).unwrap_or(0) as usize / size_of::<i64>()
    }
}
