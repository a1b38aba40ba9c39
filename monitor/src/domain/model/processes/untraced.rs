//! Knows which lineages got no room in the kernel's maps, and says whose they were.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use crate::domain::blindness::Blindness;
use crate::domain::descent::{Lineage, NoRoom, SharedMap};
use crate::domain::ids::{Time, Uid};
use crate::domain::text::list;

/// How long a job is still named after its last process was seen, and a user after their last failure.
pub const NAMED_FOR: Duration = Duration::from_mins(10);
const MAX_NAMED: usize = 10;
const MAX_USERS: usize = 1000;

#[derive(Default)]
pub struct Marks {
    /// The kernel's marks. One can come before the event that gives its lineage a job.
    marks: HashMap<Lineage, Mark>,
    /// Who had no room outside a job, with the time of their last mark that has been forgotten.
    users: BTreeMap<(Uid, SharedMap), Time>,
}

struct Mark {
    no_room: NoRoom,
    since: Time,
    is_of_job: bool,
}

impl Marks {
    pub fn add(&mut self, lineage: Lineage, no_room: NoRoom, now: Time) {
        self.marks.entry(lineage).or_insert(Mark { no_room, since: now, is_of_job: false });
    }

    /// Takes a job's lineage, and returns the map that had no room for it, if there is one.
    pub fn claim_for_job(&mut self, lineage: Lineage) -> Option<SharedMap> {
        let mark = self.marks.get_mut(&lineage)?;
        mark.is_of_job = true;
        Some(mark.no_room.map)
    }

    /// Forgets and returns the lineages that were marked before this time, and have no job now.
    pub fn forget(&mut self, before: Time, has_job: impl Fn(Lineage) -> bool) -> Vec<Lineage> {
        self.users.retain(|_, since| before < *since + NAMED_FOR);
        let mut forgotten = Vec::new();
        let is_old = |&lineage: &Lineage, mark: &mut Mark| mark.since < before && !has_job(lineage);
        for (lineage, Mark { no_room, since, is_of_job }) in self.marks.extract_if(is_old) {
            if !is_of_job && self.users.len() < MAX_USERS {
                self.users.insert((no_room.user, no_room.map), since);
            }
            forgotten.push(lineage);
        }
        forgotten
    }

    /// The entries of `unchecked` for these jobs, and for the users who had no room outside a job.
    pub fn describe(&self, jobs: impl Iterator<Item = (String, SharedMap)>) -> Vec<String> {
        let outside = self.marks.values().filter(|mark| !mark.is_of_job);
        let mut users = BTreeSet::from_iter(outside.map(|it| (it.no_room.user, it.no_room.map)));
        users.extend(self.users.keys());
        let users = users.iter().map(|&(Uid(uid), map)| (format!("uid {uid} outside a job"), map));
        let mut names = BTreeMap::<_, Vec<_>>::new();
        jobs.chain(users).for_each(|(name, map)| names.entry(map).or_default().push(name));
        let entry = |(map, names): (SharedMap, Vec<String>)| {
            let (what, advice) = (map.contents(), map.advice());
            let whose = list(names.iter().take(MAX_NAMED), names.len());
            Blindness::Untraced
                .entry(format!("there was no room for all the {what} of {whose}{advice}"))
        };
        names.into_iter().map(entry).collect()
    }
}
