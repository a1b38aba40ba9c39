//! Reads what users own on the node: IPC objects, the entries of scratch directories, and mounts.

mod limits;
mod mounts;
mod owner;
mod scratch_paths;
pub mod tree;

use std::collections::{BTreeMap, HashSet};
use std::ffi::{CStr, CString};
use std::io;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use self::owner::OwnerRules;
pub use self::scratch_paths::ScratchPaths;
use self::tree::{Conditions, Scrutiny, TreeCheck};
use super::leftovers::ExemptPaths;
use super::process_table::Exemptions;
use crate::domain::ids::{Time, Uid};
use crate::domain::leftovers::by_user::{
    Category, OwnedObject, SurveyContext, UserQuery, UserSurvey, Users,
};
use crate::domain::leftovers::{Kept, LeftoverObject, ObjectKind, ObjectName};
use crate::domain::processes::ProcessTable;
use crate::domain::text::{Printable, printable};
use crate::kernel::host_files::{self, HostFiles};
use crate::kernel::ipc::{self, IpcKind, IpcObject};
use crate::kernel::now;
use crate::kernel::scratch::{Directory, InUse, Metadata, Use, bin_user};

/// A survey reads trees for this long in all, and one tree for a fifth of it. Sizes are then too small.
const TREE_TIME: Duration = Duration::from_secs(10);

pub struct UserReader<'a> {
    scratch_paths: &'a ScratchPaths,
    exempt_paths: &'a ExemptPaths,
    exemptions: Exemptions,
    host: HostFiles,
    owners: BTreeMap<Uid, OwnerRules>,
    pub context: SurveyContext,
}

/// One entry of a directory, which goes whole or stays whole.
pub struct TopEntry {
    pub name: CString,
    pub metadata: Metadata,
    pub object: LeftoverObject,
    pub kept: Option<Kept>,
    /// Whether it is a directory that the site has made for its user, who could not make it again.
    pub is_provided: bool,
}

pub fn show_path(path: &Path) -> String {
    Printable(path.as_os_str().as_encoded_bytes()).to_string()
}

pub fn describe_ipc(one: &IpcObject) -> LeftoverObject {
    let (kind, name) = match one.kind {
        IpcKind::Semaphores => (ObjectKind::Semaphores, ObjectName::Semid(one.id)),
        IpcKind::MessageQueue => (ObjectKind::MessageQueue, ObjectName::Msqid(one.id)),
        IpcKind::Segment => (ObjectKind::Sysv, ObjectName::Shmid(one.id)),
    };
    LeftoverObject { kind, name, bytes: one.bytes, uid: one.uid }
}

pub fn kept_by_use(in_use: &InUse, directory: &Directory, name: &CStr) -> Option<Kept> {
    in_use.of(&directory.path_of(name)).map(|how| match how {
        Use::Open => Kept::InUse,
        Use::Mount => Kept::Mount,
    })
}

/// Reads what the table's processes have in use in these directories, with the mounts as they are now.
pub fn read_in_use(directories: &[Directory], table: &ProcessTable) -> io::Result<InUse> {
    let processes = Vec::from_iter(table.entries.iter().map(|it| (it.process.id, it.thread)));
    InUse::read(&HostFiles::read()?, directories, &processes)
}

impl<'a> UserReader<'a> {
    pub fn new(
        scratch_paths: &'a ScratchPaths,
        exempt_paths: &'a ExemptPaths,
        exemptions: Exemptions,
    ) -> Result<Self> {
        host_files::open_root().context(
            "cannot see the host's files through /proc/1/root; run on the host, as root",
        )?;
        let host = HostFiles::read().context("cannot read the host's mounts")?;
        let (owners, context) = (BTreeMap::new(), SurveyContext::default());
        Ok(Self { scratch_paths, exempt_paths, exemptions, host, owners, context })
    }

    pub fn rules_of(&mut self, user: Uid) -> &OwnerRules {
        let new = || OwnerRules::of(user, &self.host, &self.exemptions, self.exempt_paths);
        self.owners.entry(user).or_insert_with(new)
    }

    fn is_wanted(&self, users: &Users, user: Uid) -> bool {
        users.contains(user) && !self.exemptions.is_system(user)
    }

    /// The directories of a category, each with the kind of its entries.
    pub fn directories(&mut self, category: Category) -> Vec<(ObjectKind, Directory)> {
        let mut found = Vec::new();
        match category {
            Category::Ipc => {
                for (kind, name) in
                    [(ObjectKind::PosixQueue, "mqueue"), (ObjectKind::Hugetlbfs, "hugetlbfs")]
                {
                    found.extend(self.host.filesystems(name).into_iter().map(|top| (kind, top)));
                }
            }
            Category::Scratch => {
                for opened in
                    self.scratch_paths.open(&self.host, |uid| self.exemptions.is_system(uid))
                {
                    match opened {
                        Ok(directory) => found.push((ObjectKind::Scratch, directory)),
                        Err(error) => self.context.refusals.push(printable(&format!("{error:#}"))),
                    }
                }
            }
            Category::Mounts => {}
        }
        found
    }

    /// Visits the entries of these users, and gives the number of all entries. One that is a mount
    /// point is passed over, since its owner cannot be read without asking what is mounted there.
    pub fn for_each_entry(
        &mut self,
        (kind, directory): &(ObjectKind, Directory),
        users: &Users,
        mut visit: impl FnMut(TopEntry),
    ) -> io::Result<usize> {
        let (mut count, is_public) = (0, directory.is_public());
        for name in directory.names()? {
            let name = name?;
            count += 1;
            let Ok(metadata) = directory.metadata(&name) else { continue };
            let uid = metadata.uid;
            self.context.has_bins |= uid == Uid::ROOT && bin_user(&name).is_some();
            if self.is_wanted(users, uid) {
                let rules = self.rules_of(uid);
                let is_named_for_user = [&rules.name, &uid.0.to_string()]
                    .iter()
                    .any(|it| it.as_bytes() == name.to_bytes());
                let is_provided = metadata.is_directory && !is_public && is_named_for_user;
                if is_provided
                    && directory
                        .walk(&name)
                        .and_then(|mut walk| walk.next_step())
                        .is_ok_and(|first| first.is_none())
                {
                    continue;
                }
                let kept = rules.keeps(directory, &name);
                let path = ObjectName::Path(show_path(&directory.path_of(&name)));
                let object = LeftoverObject { kind: *kind, name: path, bytes: metadata.bytes, uid };
                visit(TopEntry { name, metadata, object, kept, is_provided });
            }
        }
        Ok(count)
    }

    pub fn survey(mut self, query: &UserQuery) -> UserSurvey {
        let mut survey = UserSurvey { began: now(), ..UserSurvey::default() };
        self.visit(query, None, &mut |owned| survey.add(owned));
        survey.names = self.owners.into_iter().map(|(uid, rules)| (uid, rules.name)).collect();
        UserSurvey { context: self.context, ..survey }
    }

    /// What `processes` have in use is read only if they are given, since that reads all their mappings.
    pub fn visit(
        &mut self,
        query: &UserQuery,
        processes: Option<&ProcessTable>,
        visit: &mut dyn FnMut(OwnedObject),
    ) {
        let deadline = now() + TREE_TIME;
        for &category in &query.categories {
            match category {
                Category::Ipc => self.visit_system_v(&query.users, visit),
                Category::Scratch => {}
                Category::Mounts => {
                    for owned in mounts::find(&self.host, |uid| self.is_wanted(&query.users, uid)) {
                        if self.rules_of(owned.object.uid).kept != Some(Kept::Exempt) {
                            visit(owned);
                        }
                    }
                }
            }
            for place in self.directories(category) {
                let (kind, directory) = &place;
                let mut in_use = None;
                let found = self.for_each_entry(&place, &query.users, |mut entry| {
                    let read = || read_in_use(std::slice::from_ref(directory), processes?).ok();
                    let in_use = in_use.get_or_insert_with(read).as_ref();
                    let by_use = in_use.map(|all| kept_by_use(all, directory, &entry.name));
                    entry.kept = entry.kept.or(by_use.flatten());
                    if query.reads_trees && !matches!(entry.kept, Some(Kept::Exempt | Kept::Home)) {
                        measure(directory, &mut entry, deadline);
                    }
                    let TopEntry { object, kept, .. } = entry;
                    visit(OwnedObject {
                        category,
                        object,
                        kept,
                        in_use: by_use.map(|it| it.is_some()),
                        command: None,
                    });
                });
                match found {
                    Ok(entries) => {
                        self.context.limits.extend(limits::of_directory(*kind, directory, entries))
                    }
                    Err(error) => self
                        .context
                        .gaps
                        .push(format!("cannot read {}: {error}", show_path(&directory.path))),
                }
            }
        }
    }

    fn visit_system_v(&mut self, users: &Users, visit: &mut dyn FnMut(OwnedObject)) {
        let objects = match ipc::list() {
            Ok(objects) => objects,
            Err(error) => {
                return self.context.gaps.push(format!("cannot list System V objects: {error}"));
            }
        };
        self.context.limits.extend(limits::of_ipc(&objects));
        for one in &objects {
            if self.is_wanted(users, one.uid) {
                let in_use = one.is_in_use();
                let kept = self.rules_of(one.uid).kept.or(in_use.then_some(Kept::InUse));
                let (category, object) = (Category::Ipc, describe_ipc(one));
                visit(OwnedObject { category, object, kept, in_use: Some(in_use), command: None });
            }
        }
    }
}

fn measure(directory: &Directory, entry: &mut TopEntry, deadline: Time) {
    let conditions = Conditions {
        user: entry.metadata.uid,
        unchanged_since: None,
        inodes_in_use: HashSet::new(),
    };
    let mut check = TreeCheck::start(directory, &entry.name, &entry.metadata, &conditions);
    check.advance(&conditions, Scrutiny::Measure, u64::MAX, deadline.min(now() + TREE_TIME / 5));
    (entry.object.bytes, entry.kept) = (check.bytes, entry.kept.or(check.kept));
}
