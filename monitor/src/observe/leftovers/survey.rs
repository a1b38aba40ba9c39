//! Reads all that the kernel has recorded of one job's files and segments.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use cgsteward_ebpf::cache::PATH_LEVELS;

use super::{Found, LeftoverReader};
use crate::domain::descent::Lineage;
use crate::domain::ids::Uid;
use crate::domain::leftovers::{FileCreator, Kept, MadeObject, ObjectId, Parent, Survey};
use crate::kernel::accounts;
use crate::kernel::bins::is_bin_name;
use crate::kernel::ebpf::files::{Address, FileMap, Traced};
use crate::kernel::ebpf::tmpfs::{Described, ParentDirectory};

const WRITABLE_BY_ALL: u32 = 0o002;

impl LeftoverReader<'_> {
    /// Surveys each job in turn, after one walk over the records of all.
    pub fn surveys<'s>(
        &'s self,
        creators: &'s [&FileCreator],
    ) -> impl Iterator<Item = Result<Survey>> + 's {
        let mut places = HashMap::new();
        for (place, creator) in creators.iter().enumerate() {
            places.extend(creator.lineages.iter().map(|&lineage| (lineage, place)));
        }
        let mut addresses = vec![Vec::new(); creators.len()];
        let made = self.files.map(|files| files.made_by(|lineage| places.get(&lineage).copied()));
        for (address, place) in made.unwrap_or_default() {
            addresses[place].push(address);
        }
        creators.iter().zip(addresses).map(|(creator, addresses)| match self.files {
            Some(files) => self.survey(files, creator, &addresses),
            None => Ok(Survey::default()),
        })
    }

    fn survey(
        &self,
        files: &FileMap,
        creator: &FileCreator,
        addresses: &[Address],
    ) -> Result<Survey> {
        let is_stranger = |lineage: Lineage| !creator.lineages.contains(&lineage);
        let mut survey = Survey { user: creator.user, ..Survey::default() };
        let (mut exempt_paths, mut is_incomplete) = (HashMap::new(), false);
        for &address in addresses {
            let Some(traced) = files.describe(&self.programs, address)? else { continue };
            if is_stranger(traced.creator) {
                continue;
            }
            let Traced { described, is_deleted, user, has_more_users, is_in_overlay, .. } = traced;
            let is_used_by_others = has_more_users
                || user.is_some_and(|user| !creator.is_own_use(traced.creator, user));
            let Some(described) = described else {
                is_incomplete |= !is_deleted;
                survey.was_shared |= is_used_by_others;
                continue;
            };
            // A tmpfs that only the job can see goes with the job.
            let Some(Found { id, object, locations }) = self.locate(&described) else { continue };
            is_incomplete |= is_too_deep(&described);
            let exempt = exempt_paths.entry(object.uid).or_insert_with(|| self.exempt(object.uid));
            let is_exempt = match exempt {
                Some(tops) => {
                    locations.iter().any(|at| tops.iter().any(|top| at.path().starts_with(top)))
                }
                // A file of some other user, such as a container's subordinate uid, is a part of
                // what the job left. To pass over it would let the rest go without it.
                None => {
                    creator.user.is_none_or(|user| user == object.uid)
                        || self.exemptions.is_system(object.uid)
                }
            };
            survey.objects.push(MadeObject {
                id,
                object,
                parent: described.parent.map(|parent| self.parent(parent, &described.names)),
                is_exempt,
                is_in_overlay,
                is_used_by_others,
                is_open: described.is_open,
                references: described.references as usize,
                links: described.links as usize,
                entries: Vec::new(),
                names: described.names,
            });
        }
        self.list_directories(&mut survey.objects);

        // These are read last, so that they cover all that happened to the files above.
        let mut recorded = 0;
        for of_lineage in creator.lineages.iter().map(|&lineage| files.of_lineage(lineage)) {
            recorded += of_lineage.made;
            is_incomplete |= of_lineage.is_untraced;
            survey.was_shared |= of_lineage.was_shared;
            survey.has_changed_older |=
                of_lineage.has_changed_older || of_lineage.changed_maker.is_some_and(is_stranger);
        }
        survey.unseen = if files.misses()? != creator.misses {
            Some(Kept::Gap)
        } else if is_incomplete || addresses.len() < recorded {
            Some(Kept::Incomplete)
        } else {
            creator.unseen
        };
        Ok(survey)
    }

    /// The paths below which this owner's files are exempt. `None` if all that the owner has is.
    fn exempt(&self, owner: Uid) -> Option<Vec<PathBuf>> {
        if self.exemptions.covers_files_of(owner) {
            return None;
        }
        let name = || {
            let mut names = self.user_names.borrow_mut();
            let name = names.entry(owner).or_insert_with(|| accounts::user_name(owner));
            (*name != owner.0.to_string()).then(|| name.clone())
        };
        let paths = self.exempt_paths.of(owner, name);
        if paths.contains(&PathBuf::from("/")) { None } else { Some(paths) }
    }

    /// A bin stands for the public directory that it lies in.
    fn parent(&self, parent: ParentDirectory, names: &[Vec<u8>]) -> Parent {
        let is_bin = parent.uid == Uid::ROOT && matches!(names, [.., bin, _] if is_bin_name(bin));
        let is_public = self.exemptions.is_system(parent.uid) && parent.mode & WRITABLE_BY_ALL != 0;
        Parent { id: parent.id, is_public: is_public || is_bin }
    }

    /// Each entry holds one reference to its directory. So a directory has to be read only if it has
    /// more references than the job's own files in it account for.
    fn list_directories(&self, objects: &mut [MadeObject]) {
        let mut children = HashMap::<_, Vec<_>>::new();
        for made in objects.iter() {
            if let (ObjectId::File(id), Some(parent)) = (made.id, made.parent) {
                children.entry(parent.id).or_default().push(id.inode);
            }
        }
        for made in objects.iter_mut().filter(|made| made.is_directory()) {
            let ObjectId::File(id) = made.id else { continue };
            made.entries = children.remove(&id).unwrap_or_default();
            if made.entries.len() == made.references || made.is_exempt {
                continue;
            }
            // A directory that cannot be read keeps its unexplained references, and so is in use.
            let locations = self.host.locate(id, &made.names);
            if let Some(entries) = locations.iter().find_map(|at| at.entry_inodes().ok()) {
                made.entries = entries;
            }
        }
    }
}

/// A file must still be within the probes' reach once its bin has added a level to its path.
fn is_too_deep(file: &Described) -> bool {
    file.names.iter().filter(|name| !is_bin_name(name)).count() >= PATH_LEVELS as usize
}
