//! The tasks of an array can each write one part of a data set, so their files go or stay together.

use std::collections::BTreeMap;

use super::Model;
use super::node::NodeState;
use super::owners::UnownedGroup;
use crate::domain::descent::JobInstance;
use crate::domain::ids::Uid;
use crate::domain::leftovers::FileCreator;
use crate::domain::scheduler::Scheduler;

/// The ended jobs that one purge would cover, which is one job or the tasks of one array.
pub type PurgeGroup<'a> = Vec<(&'a JobInstance, &'a UnownedGroup)>;

impl NodeState {
    /// A user can forge an array's id, so that joins only their own jobs.
    fn array_of(&self, instance: &JobInstance) -> Option<(Scheduler, Uid, &str)> {
        let facts = self.descent.facts(instance)?;
        Some((instance.job.scheduler, facts.user()?, facts.array()?))
    }

    /// A task that is known to have left nothing holds no other back.
    pub(super) fn purge_groups(&self) -> Vec<PurgeGroup<'_>> {
        let (mut groups, mut arrays) = (Vec::new(), BTreeMap::<_, PurgeGroup>::new());
        for (instance, group) in &self.owners.creators {
            let has_left_nothing = (self.leftovers.current(instance, group))
                .is_some_and(|(_, summary)| summary.deletable == 0 && summary.kept.is_none());
            match self.array_of(instance) {
                Some(array) if !has_left_nothing => {
                    arrays.entry(array).or_default().push((instance, group));
                }
                _ => groups.push(vec![(instance, group)]),
            }
        }
        groups.extend(arrays.into_values());
        groups
    }
}

impl Model {
    pub fn other_tasks_of_array(&self, task: &JobInstance) -> Vec<FileCreator> {
        let Some(array) = self.node.array_of(task) else { return Vec::new() };
        let is_other =
            |other: &JobInstance| other != task && self.node.array_of(other) == Some(array);
        self.node.descent.creators(is_other).into_values().collect()
    }
}
