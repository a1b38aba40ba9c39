//! A tmpfs and some segments in memory, with the records that the probes would keep of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::domain::ids::{FileId, Uid};
use crate::domain::leftovers::{
    LeftoverObject, MadeObject, ObjectId, ObjectKind, ObjectName, Parent, Survey,
};

pub const ROOT: u64 = 1;
pub const BIN: u64 = 2;

/// A job's number, or `None` for a login.
pub type Actor = Option<usize>;

pub struct Object {
    pub kind: ObjectKind,
    pub creator: Actor,
    pub uid: Uid,
    /// The truth. The probes know it only while the object `is_recorded`.
    pub is_used_by_others: bool,
    pub is_recorded: bool,
    pub holders: usize,
    pub changed: u64,
}

#[derive(Default)]
pub struct Tmpfs {
    pub objects: BTreeMap<u64, Object>,
    /// Each directory and name, with the inode that it leads to.
    pub names: BTreeMap<(u64, u8), u64>,
    /// The jobs that changed something older, and those with a shared file that has gone.
    pub changed_older: BTreeSet<Actor>,
    pub was_shared: BTreeSet<Actor>,
    pub clock: u64,
}

pub fn file_id(inode: u64) -> FileId {
    FileId { device: 1, inode }
}

impl Tmpfs {
    /// The names below a directory, with each directory's own before those in it.
    pub fn below(&self, directory: u64) -> Vec<(u64, u8)> {
        let entries = self.names.range((directory, 0)..=(directory, u8::MAX));
        entries.flat_map(|(&name, &inode)| [vec![name], self.below(inode)].concat()).collect()
    }

    pub fn is_visible(&self, inode: u64) -> bool {
        self.segments().contains(&inode)
            || self.below(ROOT).iter().any(|it| self.names[it] == inode)
    }

    pub fn segments(&self) -> Vec<u64> {
        let segments = self.objects.iter().filter(|(_, object)| object.kind == ObjectKind::Sysv);
        segments.map(|(&inode, _)| inode).collect()
    }

    pub fn directories(&self) -> Vec<u64> {
        let inodes = self.below(ROOT).into_iter().map(|name| self.names[&name]);
        let directories = inodes.filter(|inode| self.objects[inode].kind == ObjectKind::Directory);
        [ROOT, ROOT].into_iter().chain(directories).collect()
    }

    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        BIN + self.clock
    }

    pub fn make(&mut self, creator: Actor, uid: Uid, kind: ObjectKind, name: (u64, u8)) {
        let inode = self.tick();
        if kind != ObjectKind::Sysv {
            if self.names.contains_key(&name) {
                return;
            }
            self.names.insert(name, inode);
            self.note_use(creator, name.0);
        }
        let (is_used_by_others, is_recorded, holders, changed) = (false, true, 0, inode);
        let object =
            Object { kind, creator, uid, is_used_by_others, is_recorded, holders, changed };
        self.objects.insert(inode, object);
    }

    pub fn note_use(&mut self, actor: Actor, inode: u64) {
        if let Some(object) = self.objects.get_mut(&inode) {
            object.is_used_by_others |= object.creator != actor;
        }
    }

    pub fn note_change(&mut self, actor: Actor, inode: u64) {
        self.note_use(actor, inode);
        let object = &self.objects[&inode];
        if object.creator != actor || !object.is_recorded {
            self.changed_older.insert(actor);
        }
    }

    /// Returns the inode, if this was its last name.
    pub fn unlink(&mut self, name: (u64, u8)) -> Option<(u64, Object)> {
        let inode = self.names.remove(&name)?;
        if self.names.values().any(|&other| other == inode) {
            return None;
        }
        let object = self.objects.remove(&inode)?;
        if object.is_recorded && object.is_used_by_others {
            self.was_shared.insert(object.creator);
        }
        Some((inode, object))
    }

    pub fn forget_records(&mut self) {
        self.objects.values_mut().for_each(|object| object.is_recorded = false);
        self.changed_older.clear();
        self.was_shared.clear();
    }

    pub fn survey(&self, job: usize) -> Survey {
        let describe = |(&inode, object): (&u64, &Object)| {
            let names = Vec::from_iter(self.names.iter().filter(|(_, it)| **it == inode));
            let entries = self.names.range((inode, 0)..=(inode, u8::MAX)).map(|(_, it)| *it);
            let entries = Vec::from_iter(entries);
            let (kind, uid, name) = (object.kind, object.uid, ObjectName::Shmid(0));
            MadeObject {
                id: match kind {
                    ObjectKind::Sysv => ObjectId::Segment(inode.try_into().unwrap()),
                    _ => ObjectId::File(file_id(inode)),
                },
                object: LeftoverObject { kind, name, bytes: 1, uid },
                names: names.iter().take(1).map(|((_, name), _)| vec![*name]).collect(),
                parent: names.first().map(|&(&(directory, _), _)| Parent {
                    id: file_id(directory),
                    is_public: [ROOT, BIN].contains(&directory),
                }),
                is_exempt: false,
                is_in_overlay: false,
                is_used_by_others: object.is_used_by_others,
                is_open: false,
                references: entries.len() + object.holders,
                links: names.len(),
                entries,
            }
        };
        let made = self.objects.iter().filter(|(_, it)| it.is_recorded && it.creator == Some(job));
        Survey {
            objects: made.map(describe).collect(),
            has_changed_older: self.changed_older.contains(&Some(job)),
            was_shared: self.was_shared.contains(&Some(job)),
            ..Survey::default()
        }
    }
}
