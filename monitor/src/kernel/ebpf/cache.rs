//! Runs the programs that find which parts of which files are charged to a memory cgroup.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use cgsteward_ebpf::Field;
use cgsteward_ebpf::cache::{BATCH_FOLIOS, FilePath, Folio, FolioBatch};
use cgsteward_ebpf::census::{DONE, MORE};

use super::census::{FILE_LISTS, LISTS, MemcgHandle, VALIDATION};
use super::{OnDemand, Programs, file_id, file_names};
use crate::domain::ids::FileId;
use crate::kernel::system::page_size;

pub(super) const FOLIOS: OnDemand = OnDemand {
    name: "cached_folios",
    fields: &[
        VALIDATION,
        &[Field::MemcgNodeinfo, Field::NodeLists, Field::FolioLru, Field::FolioMemcg],
        &[Field::FolioMapping, Field::FolioIndex, Field::HeadFlagBit, Field::MappingHost],
        &[Field::InodeNumber, Field::InodeSuperblock, Field::SuperblockDevice],
    ],
};
pub(super) const FILE_PATH: OnDemand = OnDemand {
    name: "cached_file_path",
    fields: &[
        &[Field::FolioMapping, Field::MappingHost, Field::InodeNumber, Field::InodeAliases],
        &[Field::InodeLocks, Field::LocksLeases, Field::DentryReferences],
        &[Field::DentryAlias, Field::DentryParent, Field::DentryName],
    ],
};

/// These bound one walk's time and memory. A later one gets further only if some were dropped.
const MAX_FOLIOS: usize = 1 << 18;
const MAX_FILES: usize = 2048;
const LIST_HEAD_BYTES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lists {
    Cache,
    /// Anonymous and locked pages, among which are those of tmpfs.
    Others,
}

/// The parts of one file that are charged to the cgroup.
pub struct CachedFile {
    pub id: FileId,
    /// The address of one of its folios, which leads to its name.
    pub(super) folio: u64,
    pub byte_ranges: Vec<Range<u64>>,
}

impl Programs {
    /// Fails with what the kernel lacks to find the files that pin a dying cgroup.
    pub fn check_cached_files(&mut self) -> Result<()> {
        self.check_page_counts()?;
        self.prepare(&FOLIOS)?;
        self.prepare(&FILE_PATH)
    }

    /// Call [`Self::check_cached_files`] first.
    pub fn cached_files(
        &self,
        memcg: MemcgHandle,
        numa_nodes: &[usize],
        lists: Lists,
    ) -> Result<Vec<CachedFile>> {
        let (mut files, mut runs) = (BTreeMap::new(), 0);
        let lists = self.list_heads(lists);
        for (&numa_node, &list) in
            numa_nodes.iter().flat_map(|node| lists.iter().map(move |list| (node, list)))
        {
            let mut cursor = 0;
            while runs < MAX_FOLIOS / BATCH_FOLIOS && files.len() < MAX_FILES {
                let arguments = [memcg.0.address, memcg.0.serial, numa_node as u64, list, cursor];
                let status = self.run(&FOLIOS, &arguments)?;
                let batch: FolioBatch = self.slot::<_, { size_of::<FolioBatch>() }>("FOLIOS")?;
                for folio in batch.folios.iter().take(batch.count.try_into()?) {
                    add_folio(&mut files, folio);
                }
                if status != MORE {
                    break;
                }
                (cursor, runs) = (batch.cursor, runs + 1);
            }
        }
        files.values_mut().for_each(|file| join_ranges(&mut file.byte_ranges));
        Ok(files.into_values().collect())
    }

    /// The offset of each of these lists in a `mem_cgroup_per_node`.
    fn list_heads(&self, lists: Lists) -> Vec<u64> {
        let head = |array, index: usize| {
            Some(u64::from(self.layout.get(array)?) + (index * LIST_HEAD_BYTES) as u64)
        };
        let is_wanted = |is_file| is_file == (lists == Lists::Cache);
        let generations = self.generation_lists().enumerate().filter(|&(_, kind)| is_wanted(kind));
        let classic = (0..LISTS).filter(|index| is_wanted(FILE_LISTS.contains(index)));
        (generations.filter_map(|(index, _)| head(Field::NodeGenerationLists, index)))
            .chain(classic.filter_map(|index| head(Field::NodeLists, index)))
            .collect()
    }

    /// Its names from its filesystem's root. There are none if the kernel no longer has them, or if
    /// the file is in use: the holder of a lease would get a signal if it were opened.
    pub fn names_if_unused(&self, file: &CachedFile) -> Result<Vec<Vec<u8>>> {
        if self.run(&FILE_PATH, &[file.folio, file.id.inode])? != DONE {
            return Ok(Vec::new());
        }
        Ok(file_names(&self.slot::<_, { size_of::<FilePath>() }>("FILE_PATH")?))
    }
}

fn add_folio(files: &mut BTreeMap<FileId, CachedFile>, folio: &Folio) {
    let page = page_size() as u64;
    let Some(start) = folio.index.checked_mul(page).filter(|_| folio.device != 0) else { return };
    let id = file_id(folio.device, folio.inode);
    let new = CachedFile { id, folio: folio.address, byte_ranges: Vec::new() };
    let range = start..start.saturating_add(u64::from(folio.pages) * page);
    files.entry(id).or_insert(new).byte_ranges.push(range);
}

/// Joins those that touch. A gap stays, since its pages may be a running job's.
fn join_ranges(ranges: &mut Vec<Range<u64>>) {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_are_joined_only_where_they_touch() {
        let mut ranges = vec![8..12, 0..4, 20..24, 4..8, 5..6, 13..14];
        join_ranges(&mut ranges);
        assert_eq!(ranges, [0..12, 13..14, 20..24]);
    }
}
