//! What users own on a node, whichever job or login made it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Kept, LeftoverObject, ObjectKind};
use crate::domain::action::Repair;
use crate::domain::ids::{Time, Uid};
use crate::domain::report::FindingKind;
use crate::domain::text::{bytes, count, list};

/// How many objects a finding names.
const MAX_NAMED: usize = 3;

/// The kinds of object that share a finding and a repair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    Ipc,
    Scratch,
    Mounts,
}

impl Category {
    pub const ALL: [Self; 3] = [Self::Ipc, Self::Scratch, Self::Mounts];

    pub fn finding(self) -> FindingKind {
        match self {
            Self::Ipc => FindingKind::LeftoverIpc,
            Self::Scratch => FindingKind::LeftoverFiles,
            Self::Mounts => FindingKind::LeftoverMount,
        }
    }

    pub fn repair(self) -> Option<Repair> {
        match self {
            Self::Ipc => Some(Repair::PurgeIpc),
            Self::Scratch => Some(Repair::PurgeScratch),
            Self::Mounts => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct UserQuery {
    pub users: Users,
    pub categories: Vec<Category>,
    /// Whether to read what is below each entry of a directory.
    pub reads_trees: bool,
}

#[derive(Clone, Debug)]
pub enum Users {
    Only(BTreeSet<Uid>),
    AllBut(BTreeSet<Uid>),
}

impl Users {
    pub fn contains(&self, user: Uid) -> bool {
        match self {
            Self::Only(users) => users.contains(&user),
            Self::AllBut(users) => !users.contains(&user),
        }
    }
}

/// One object of a user's, as a survey finds it.
#[derive(Clone, Debug)]
pub struct OwnedObject {
    pub category: Category,
    pub object: LeftoverObject,
    /// Why it would stay even if its user had gone.
    pub kept: Option<Kept>,
    /// `None` if that was not looked for.
    pub in_use: Option<bool>,
    /// The command that clears a mount or a loop device.
    pub command: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct UserSurvey {
    pub began: Time,
    pub holdings: BTreeMap<(Uid, Category), Holding>,
    pub names: BTreeMap<Uid, String>,
    pub context: SurveyContext,
}

/// What a survey finds besides the objects.
#[derive(Clone, Debug, Default)]
pub struct SurveyContext {
    pub limits: Vec<Limit>,
    /// Why each directory of `scratch_paths` that is not used is refused, or cannot be read.
    pub refusals: Vec<String>,
    /// What else could not be read.
    pub gaps: Vec<String>,
    /// Whether some directory has a bin, which a crash may have left.
    pub has_bins: bool,
}

/// What one user has of one category. What the site has exempted is left out.
#[derive(Clone, Debug, Default)]
pub struct Holding {
    pub counts: BTreeMap<ObjectKind, usize>,
    pub bytes: u64,
    pub largest: Vec<OwnedObject>,
    /// How many of the objects nothing is known to keep.
    pub deletable: usize,
}

/// How near a table of the kernel's, or a disk, is to full.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    /// The kind of object that takes from it.
    pub kind: ObjectKind,
    pub name: String,
    pub used: u64,
    pub total: u64,
    /// Whether the two figures are bytes, and not counts.
    pub in_bytes: bool,
}

/// How far the deletion of one user's entries has come, after they were taken out of sight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    pub user: String,
    pub directory: String,
    /// The files and directories that have been checked, which comes before any is deleted.
    pub checked: u64,
    pub deleted: u64,
    /// Why it has stopped. It is tried again after the next survey.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl UserSurvey {
    pub fn add(&mut self, owned: OwnedObject) {
        if matches!(owned.kept, Some(Kept::Exempt | Kept::Home)) {
            return;
        }
        let holding = self.holdings.entry((owned.object.uid, owned.category)).or_default();
        *holding.counts.entry(owned.object.kind).or_default() += 1;
        holding.bytes += owned.object.bytes;
        holding.deletable += usize::from(owned.kept.is_none());
        let place = holding.largest.partition_point(|it| it.object.bytes >= owned.object.bytes);
        holding.largest.insert(place, owned);
        holding.largest.truncate(MAX_NAMED);
    }

    pub fn name_of(&self, user: Uid) -> String {
        self.names.get(&user).cloned().unwrap_or_else(|| user.0.to_string())
    }
}

impl Holding {
    /// How many objects there are of each kind, and the names of the largest.
    pub fn describe(&self, describe_one: impl Fn(&OwnedObject) -> String) -> String {
        let counts = self.counts.iter().map(|(kind, &number)| {
            let (one, many) = kind.nouns();
            count(number, one, many)
        });
        let names = list(self.largest.iter().map(describe_one), self.counts.values().sum());
        format!("{}: {names}", Vec::from_iter(counts).join(", "))
    }
}

impl fmt::Display for OwnedObject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.object.bytes > 0 { self.object.fmt(f) } else { self.object.name.fmt(f) }?;
        match self.kept {
            Some(reason) if self.command.is_none() => write!(f, " [it stays, since {reason}]"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |amount: u64| if self.in_bytes { bytes(amount) } else { amount.to_string() };
        let percent = u128::from(self.used) * 100 / u128::from(self.total.max(1));
        write!(f, "{}: {} of {} taken ({percent}%)", self.name, show(self.used), show(self.total))
    }
}

impl fmt::Display for Deletion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, directory, checked, deleted, failure } = self;
        write!(
            f,
            "the entries of user {user} in {directory}: {checked} files checked, {deleted} deleted"
        )?;
        failure.as_ref().map_or(Ok(()), |failure| write!(f, "; {failure}"))
    }
}
