//! Looks at the processes, IPC objects and scratch files that a repair would have taken.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use anyhow::Result;

use super::milliseconds;
use crate::domain::action::Repair;
use crate::domain::ids::Time;
use crate::domain::leftovers::ObjectName;
use crate::domain::leftovers::by_user::{Category, Users};
use crate::domain::repairs::{Proposed, RepairRecord, Sighting};
use crate::kernel::scratch::{Directory, Metadata, Step};
use crate::kernel::{OrGone, ipc, now, process};
use crate::observe::user_leftovers::{TopEntry, UserReader, describe_ipc};

/// One look reads trees for this long in all, and one tree for a fifth of it.
const TREE_TIME: Duration = Duration::from_secs(10);

/// Each object that the records name, with the places of those records.
type Wanted<'a> = BTreeMap<&'a ObjectName, Vec<usize>>;

pub fn look_at<'a>(
    records: &[RepairRecord],
    users: impl Fn() -> Result<UserReader<'a>>,
) -> Vec<(String, Sighting)> {
    let mut sightings = Vec::from_iter(records.iter().map(look_at_processes));
    let deadline = now() + TREE_TIME;
    for (category, repair) in
        [(Category::Ipc, Repair::PurgeIpc), (Category::Scratch, Repair::PurgeScratch)]
    {
        let mut wanted = Wanted::new();
        for (place, record) in records.iter().enumerate().filter(|(_, it)| it.action == repair) {
            for object in &record.targets.objects {
                wanted.entry(&object.name).or_default().push(place);
            }
        }
        if wanted.is_empty() {
            continue;
        }
        let mut look = ObjectLook { records, sightings: &mut sightings, wanted, deadline };
        let is_whole = users().and_then(|reader| Ok(look.read(reader, category)?)).is_ok();
        for (name, places) in look.wanted {
            for place in places {
                sightings[place].has_gap |= !is_whole;
                sightings[place].gone.extend(is_whole.then(|| name.clone()));
            }
        }
    }
    records.iter().map(|record| record.id.clone()).zip(sightings).collect()
}

fn look_at_processes(record: &RepairRecord) -> Sighting {
    let mut sighting = Sighting::default();
    for target in &record.targets.processes {
        match process::activity(target.id.pid).or_gone() {
            // That is asked last, so that the count is not of a later process with the same pid.
            _ if process::has_ended(target.id) => {}
            Ok(count) => sighting.activity.extend(count.map(|count| (target.id, count))),
            Err(_) => sighting.has_gap = true,
        }
    }
    sighting
}

struct ObjectLook<'a, 's> {
    records: &'a [RepairRecord],
    sightings: &'s mut [Sighting],
    /// The objects that have not been found yet.
    wanted: Wanted<'a>,
    deadline: Time,
}

impl ObjectLook<'_, '_> {
    fn read(&mut self, mut reader: UserReader, category: Category) -> io::Result<()> {
        if category == Category::Ipc {
            for object in ipc::list()? {
                let name = describe_ipc(&object).name;
                for place in self.wanted.remove(&name).unwrap_or_default() {
                    let proposed = self.records[place].targets.proposed;
                    let used = object.last_used.saturating_mul(1000);
                    if object.is_attached || proposed.is_some_and(|it| it.precedes_use(None, used))
                    {
                        self.sightings[place].used.push(name.clone());
                    }
                }
            }
        }
        let users = Users::Only(self.records.iter().filter_map(|it| it.targets.uid).collect());
        for place in reader.directories(category) {
            reader.for_each_entry(&place, &users, |entry| self.look_at_entry(&place.1, &entry))?;
        }
        match reader.context.refusals.pop() {
            Some(refusal) => Err(io::Error::other(refusal)),
            None => Ok(()),
        }
    }

    fn look_at_entry(&mut self, directory: &Directory, entry: &TopEntry) {
        let name = &entry.object.name;
        for place in self.wanted.remove(name).unwrap_or_default() {
            let (record, sighting) = (&self.records[place], &mut self.sightings[place]);
            let Some(proposed) = record.targets.proposed else { continue };
            if entry.metadata.born.is_some_and(|born| milliseconds(born) > proposed.last) {
                sighting.gone.push(name.clone());
            } else if record.later_use.is_none() {
                let deadline = self.deadline.min(now() + TREE_TIME / 5);
                match has_used_file(directory, entry, proposed, deadline) {
                    Ok(is_used) => sighting.used.extend(is_used.then(|| name.clone())),
                    // A tree that changes under the walk is read again at the next look.
                    Err(error) => sighting.has_gap |= error.kind() != io::ErrorKind::NotFound,
                }
            }
        }
    }
}

/// Whether a file that the purge would have deleted has been read or changed since. A directory does
/// not count, since a later job that only puts new files there would have made it again.
fn has_used_file(
    directory: &Directory,
    entry: &TopEntry,
    proposed: Proposed,
    deadline: Time,
) -> io::Result<bool> {
    // An archive can give its files any time of access, also one that is still to come.
    let present = std::time::SystemTime::now();
    let is_used = |file: &Metadata| {
        let used = if file.read <= present { file.changed.max(file.read) } else { file.changed };
        proposed.precedes_use(file.born.map(milliseconds), milliseconds(used))
    };
    if !entry.metadata.is_directory {
        return Ok(is_used(&entry.metadata));
    }
    let mut walk = directory.walk(&entry.name)?;
    while let Some(step) = walk.next_step()? {
        if now() > deadline {
            return Err(io::ErrorKind::TimedOut.into());
        }
        if let Step::File { name } = step
            && is_used(&walk.metadata(&name)?)
        {
            return Ok(true);
        }
    }
    Ok(false)
}
