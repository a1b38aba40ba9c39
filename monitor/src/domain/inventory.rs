//! Counts the cgroups of each hierarchy, from scans and from the events between them.

use std::collections::{BTreeMap, HashSet};

use super::ids::{CgroupId, HierarchyId};

/// Changes remembered during one scan. Past this, the scan has to be repeated.
const MAX_CHANGES: usize = 1 << 18;

#[derive(Default)]
pub struct Inventory {
    cgroups: BTreeMap<HierarchyId, HashSet<CgroupId>>,
    /// While a scan runs: each cgroup that changed meanwhile, and whether it now exists.
    changes: Option<BTreeMap<(HierarchyId, CgroupId), bool>>,
}

impl Inventory {
    pub fn record(&mut self, hierarchy: HierarchyId, id: CgroupId, exists: bool) {
        let ids = self.cgroups.entry(hierarchy).or_default();
        if exists {
            ids.insert(id);
        } else {
            ids.remove(&id);
        }
        if let Some(changes) = self.changes.as_mut().filter(|changes| changes.len() < MAX_CHANGES) {
            changes.insert((hierarchy, id), exists);
        }
    }

    pub fn begin_scan(&mut self) {
        self.changes = Some(BTreeMap::new());
    }

    /// Takes the scan's result and replays what happened meanwhile. False if that was too much.
    pub fn end_scan(&mut self, found: BTreeMap<HierarchyId, HashSet<CgroupId>>) -> bool {
        let changes = self.changes.take().unwrap_or_default();
        self.cgroups = found;
        for (&(hierarchy, id), &exists) in &changes {
            self.record(hierarchy, id, exists);
        }
        changes.len() < MAX_CHANGES
    }

    pub fn contains(&self, hierarchy: HierarchyId, id: CgroupId) -> bool {
        self.cgroups.get(&hierarchy).is_some_and(|ids| ids.contains(&id))
    }

    pub fn count(&self, hierarchy: HierarchyId) -> usize {
        self.cgroups.get(&hierarchy).map_or(0, HashSet::len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_during_a_scan_outrank_what_it_saw() {
        let (v2, mut inventory) = (HierarchyId::UNIFIED, Inventory::default());
        inventory.begin_scan();
        inventory.record(v2, CgroupId(2), false);
        inventory.record(v2, CgroupId(3), true);
        assert!(inventory.end_scan([(v2, [CgroupId(1), CgroupId(2)].into())].into()));
        assert_eq!([1, 2, 3].map(|id| inventory.contains(v2, CgroupId(id))), [true, false, true]);
    }
}
