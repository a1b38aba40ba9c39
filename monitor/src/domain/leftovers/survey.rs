//! Judges all that one job made: it goes together or it stays together.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use super::{Kept, LeftoverObject, LeftoverSummary, ObjectId, ObjectKind};
use crate::domain::ids::{FileId, Uid};

/// How many of a job's files its finding names.
const MAX_NAMED: usize = 3;

/// One reading of the files and segments that a job made, and that the host can see.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub objects: Vec<MadeObject>,
    pub user: Option<Uid>,
    /// [`Kept::Gap`] or [`Kept::Incomplete`], if a file or a use may be missing from the reading.
    pub unseen: Option<Kept>,
    /// Whether the job wrote to, renamed, linked or deleted a file that it did not make.
    pub has_changed_older: bool,
    /// Whether another job or a login used one of the job's files that has gone since.
    pub was_shared: bool,
}

#[derive(Clone, Debug)]
pub struct MadeObject {
    pub id: ObjectId,
    pub object: LeftoverObject,
    /// The names that lead to a file from its filesystem's root.
    pub names: Vec<Vec<u8>>,
    /// `None` for a segment.
    pub parent: Option<Parent>,
    pub is_exempt: bool,
    pub is_in_overlay: bool,
    pub is_used_by_others: bool,
    /// Whether a process has it open, mapped or attached.
    pub is_open: bool,
    /// What holds its name: descriptors, working directories, mounts, and a directory's entries.
    pub references: usize,
    pub links: usize,
    /// The inode number of each entry of a directory.
    pub entries: Vec<u64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Parent {
    pub id: FileId,
    /// Whether it is a system's directory that anyone may write to, such as `/dev/shm`.
    pub is_public: bool,
}

impl MadeObject {
    pub fn is_directory(&self) -> bool {
        self.object.kind == ObjectKind::Directory
    }

    pub fn is_in_use(&self) -> bool {
        self.is_open || self.references != self.entries.len()
    }

    fn entry_ids(&self) -> impl Iterator<Item = ObjectId> {
        let device = self.parent.map_or(0, |parent| parent.id.device);
        self.entries.iter().map(move |&inode| ObjectId::File(FileId { device, inode }))
    }
}

impl Survey {
    /// Adds what another job of the same user made, so that all of it goes or stays together.
    pub fn join(mut self, other: Self) -> Self {
        self.objects.extend(other.objects);
        self.unseen = self.unseen.or(other.unseen);
        self.has_changed_older |= other.has_changed_older;
        self.was_shared |= other.was_shared;
        self
    }

    /// All that a purge would delete, which is all but what is exempt.
    pub fn targets(&self) -> impl Iterator<Item = &MadeObject> {
        self.objects.iter().filter(|made| !made.is_exempt)
    }

    /// The targets that lie in a directory that is no target itself.
    pub fn tops(&self) -> impl Iterator<Item = (&MadeObject, Parent)> {
        let own = HashSet::<_>::from_iter(self.targets().map(|made| made.id));
        let in_directory = self.targets().filter_map(|made| Some((made, made.parent?)));
        in_directory.filter(move |(_, parent)| !own.contains(&ObjectId::File(parent.id)))
    }

    /// The one reason for which all of the targets stay. A reason that lasts comes before one that may pass.
    pub fn kept(&self) -> Option<Kept> {
        let any = |holds: &dyn Fn(&MadeObject) -> bool| self.targets().any(holds);
        let mut names_found = HashMap::<_, _>::from_iter(self.targets().map(|made| (made.id, 0)));
        let mut holds_other = false;
        let entries = self.targets().flat_map(MadeObject::entry_ids);
        for id in entries.chain(self.tops().map(|(made, _)| made.id)) {
            match names_found.get_mut(&id) {
                Some(count) => *count += 1,
                None => holds_other = true,
            }
        }
        let has_name_elsewhere = |made: &MadeObject| {
            !made.is_directory() && made.links > 1 && names_found[&made.id] < made.links
        };
        let is_in_older_directory = self.tops().any(|(_, parent)| !parent.is_public);
        let reasons = [
            (Kept::Overlay, any(&|made| made.is_in_overlay)),
            (Kept::Shared, self.was_shared || any(&|made| made.is_used_by_others)),
            (Kept::ChangedOlder, self.has_changed_older || is_in_older_directory),
            (Kept::OtherOwner, any(&|made| self.user != Some(made.object.uid))),
            (Kept::Linked, any(&has_name_elsewhere)),
            (Kept::HoldsOther, holds_other),
            (Kept::InUse, any(&MadeObject::is_in_use)),
        ];
        self.unseen.or(reasons.into_iter().find(|(_, holds)| *holds).map(|(reason, _)| reason))
    }

    /// The targets, with the largest first.
    pub fn largest(&self) -> Vec<&MadeObject> {
        let mut targets = Vec::from_iter(self.targets());
        targets.sort_by_key(|made| Reverse(made.object.bytes));
        targets
    }

    pub fn summary(&self) -> LeftoverSummary {
        let (kept, mut idle) = (self.kept(), self.largest());
        let deletable = if kept.is_none() { idle.len() } else { 0 };
        idle.retain(|made| !made.is_directory() && !made.is_in_use());
        LeftoverSummary {
            count: idle.len(),
            bytes: idle.iter().map(|made| made.object.bytes).sum(),
            largest: idle.iter().take(MAX_NAMED).map(|made| made.object.clone()).collect(),
            deletable,
            kept,
            user_name: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::leftovers::ObjectName;

    const USER: Uid = Uid(1000);
    const SHM: u64 = 1;
    // Each object's place in the survey. Its inode number is 10 more.
    const DIRECTORY: usize = 0;
    const PART: usize = 1;
    const MARKER: usize = 2;

    /// A directory with one part in it, and a marker beside the directory.
    fn staged() -> Survey {
        let made = |inode, kind, parent, entries: &[u64]| MadeObject {
            id: ObjectId::File(FileId { device: 1, inode }),
            object: LeftoverObject {
                kind,
                name: ObjectName::Path(format!("/{inode}")),
                bytes: inode,
                uid: USER,
            },
            names: Vec::new(),
            parent: Some(Parent {
                id: FileId { device: 1, inode: parent },
                is_public: parent == SHM,
            }),
            is_exempt: false,
            is_in_overlay: false,
            is_used_by_others: false,
            is_open: false,
            references: entries.len(),
            links: 1,
            entries: entries.to_vec(),
        };
        let objects = vec![
            made(10, ObjectKind::Directory, SHM, &[11]),
            made(11, ObjectKind::Tmpfs, 10, &[]),
            made(12, ObjectKind::Posix, SHM, &[]),
        ];
        Survey { objects, user: Some(USER), ..Survey::default() }
    }

    fn add_entry(survey: &mut Survey, inode: u64) {
        survey.objects[DIRECTORY].entries.push(inode);
        survey.objects[DIRECTORY].references += 1;
    }

    #[test]
    fn whatever_keeps_one_of_a_jobs_files_keeps_them_all() {
        type Change = fn(&mut Survey);
        let cases: [(Change, Kept); 14] = [
            (|it| it.unseen = Some(Kept::Incomplete), Kept::Incomplete),
            (|it| it.has_changed_older = true, Kept::ChangedOlder),
            (
                |it| it.objects[MARKER].parent.as_mut().unwrap().is_public = false,
                Kept::ChangedOlder,
            ),
            (|it| it.was_shared = true, Kept::Shared),
            (|it| it.objects[MARKER].is_used_by_others = true, Kept::Shared),
            (|it| it.objects[PART].is_in_overlay = true, Kept::Overlay),
            (|it| it.objects[PART].object.uid = Uid(1001), Kept::OtherOwner),
            (|it| it.user = None, Kept::OtherOwner),
            (|it| it.objects[PART].links = 2, Kept::Linked),
            (|it| add_entry(it, 99), Kept::HoldsOther),
            (|it| it.objects[PART].is_exempt = true, Kept::HoldsOther),
            (|it| it.objects[PART].is_open = true, Kept::InUse),
            (|it| it.objects[PART].references = 1, Kept::InUse),
            (|it| it.objects[DIRECTORY].references = 2, Kept::InUse),
        ];
        assert_eq!((staged().kept(), staged().summary().deletable), (None, 3));
        for (index, (change, reason)) in cases.into_iter().enumerate() {
            let mut survey = staged();
            change(&mut survey);
            assert_eq!((survey.kept(), survey.summary().deletable), (Some(reason), 0), "{index}");
        }
    }

    #[test]
    fn neither_a_link_among_the_jobs_own_files_nor_an_exempt_file_keeps_the_rest() {
        let mut survey = staged();
        survey.objects[PART].links = 2;
        add_entry(&mut survey, 11);
        (survey.objects[MARKER].is_exempt, survey.objects[MARKER].is_open) = (true, true);
        assert_eq!((survey.summary().deletable, survey.tops().count()), (2, 1));
    }

    #[test]
    fn the_finding_names_the_largest_and_the_reason_and_counts_nothing_that_is_in_use() {
        let mut survey = staged();
        assert_eq!(survey.summary().to_string(), "it left 23 B in /12 (12 B), /11 (11 B)");
        survey.objects[MARKER].is_open = true;
        assert_eq!(
            survey.summary().to_string(),
            "it left 11 B in /11 (11 B); all of it stays, since some of it is in use"
        );
    }
}
