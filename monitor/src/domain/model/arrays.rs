//! The tasks of an array can each write one part of a data set, so their files go or stay together.

use std::collections::BTreeMap;

use super::Model;
use super::node::NodeState;
use super::owners::Watched;
use crate::domain::descent::Origin;
use crate::domain::ids::Uid;
use crate::domain::leftovers::Maker;
use crate::domain::scheduler::Scheduler;

/// The ended jobs that one purge would cover, which is one job or the tasks of one array.
pub type PurgeGroup<'a> = Vec<(&'a Origin, &'a Watched)>;

impl NodeState {
    /// A user can forge an array's id, so that joins only their own jobs.
    fn array_of(&self, origin: &Origin) -> Option<(Scheduler, Uid, &str)> {
        let facts = self.descent.facts(origin)?;
        Some((origin.job.scheduler, facts.user()?, facts.array()?))
    }

    /// A task that is known to have left nothing holds no other back.
    pub(super) fn purge_groups(&self) -> Vec<PurgeGroup<'_>> {
        let (mut groups, mut arrays) = (Vec::new(), BTreeMap::<_, PurgeGroup>::new());
        for (origin, watched) in &self.owners.makers {
            let has_left_nothing = (self.leftovers.current(origin, watched))
                .is_some_and(|(_, remains)| remains.deletable == 0 && remains.kept.is_none());
            match self.array_of(origin) {
                Some(array) if !has_left_nothing => {
                    arrays.entry(array).or_default().push((origin, watched));
                }
                _ => groups.push(vec![(origin, watched)]),
            }
        }
        groups.extend(arrays.into_values());
        groups
    }
}

impl Model {
    pub fn other_tasks_of_array(&self, task: &Origin) -> Vec<Maker> {
        let Some(array) = self.node.array_of(task) else { return Vec::new() };
        let is_other = |other: &Origin| other != task && self.node.array_of(other) == Some(array);
        self.node.descent.makers(is_other).into_values().collect()
    }
}
