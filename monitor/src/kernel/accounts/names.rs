//! The users and groups that the config file names.
//!
//! Reading the file looks nothing up, so a deleted account or a directory outage stops no command.
//! NSS can answer "no such user" during an outage, so a name that is not found may still be in use.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail};
use serde::Deserialize;

use super::directory::{LookupFailure, Question, ask};
use crate::domain::ids::Uid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
enum Database {
    #[strum(serialize = "user")]
    Users,
    #[strum(serialize = "group")]
    Groups,
}

/// The name of a user or a group, with the result of looking it up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountName {
    database: Database,
    name: String,
    /// The id from the last lookup that found one.
    id: Option<u32>,
    /// Why the latest lookup found no id.
    failure: Option<LookupFailure>,
    /// Whether the name is a default of ours, which a node need not have.
    is_optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct UserName(pub AccountName);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct GroupName(pub AccountName);

impl TryFrom<toml::Value> for UserName {
    type Error = anyhow::Error;

    fn try_from(value: toml::Value) -> Result<Self> {
        AccountName::parse(Database::Users, value).map(Self)
    }
}

impl TryFrom<toml::Value> for GroupName {
    type Error = anyhow::Error;

    fn try_from(value: toml::Value) -> Result<Self> {
        AccountName::parse(Database::Groups, value).map(Self)
    }
}

impl UserName {
    pub fn optional(name: &str) -> Self {
        Self(AccountName { is_optional: true, ..AccountName::new(Database::Users, name.into()) })
    }

    /// The uid that the name has, or last had.
    pub fn uid(&self) -> Option<Uid> {
        self.0.id.map(Uid)
    }
}

impl GroupName {
    /// The gid that the name has, or had before the directory stopped answering.
    pub fn gid(&self) -> Option<u32> {
        self.0.id
    }

    /// Whether the latest lookup found the group. If not, its members cannot be listed either.
    pub fn is_found(&self) -> bool {
        self.0.failure.is_none()
    }
}

impl AccountName {
    fn new(database: Database, name: String) -> Self {
        let id = name.parse().ok();
        let failure = if id.is_none() { Some(LookupFailure::NotAskedYet) } else { None };
        Self { database, name, id, failure, is_optional: false }
    }

    fn parse(database: Database, value: toml::Value) -> Result<Self> {
        let name = match value {
            toml::Value::String(name) if !name.is_empty() && !name.contains('\0') => name,
            toml::Value::Integer(id) if u32::try_from(id).is_ok() => id.to_string(),
            other => bail!("{other} is neither an account's name nor its number"),
        };
        Ok(Self::new(database, name))
    }

    pub fn has_same_name(&self, other: &Self) -> bool {
        self.database == other.database
            && self.name == other.name
            && self.is_optional == other.is_optional
    }

    /// Asks NSS, and waits a few seconds at most. A user who is not found keeps the last uid.
    pub fn look_up(&mut self) {
        let (name, number) = (self.name.clone(), self.name.parse().ok());
        let question = match self.database {
            Database::Users if number.is_some() => return,
            Database::Users => Question::UserNamed(name),
            Database::Groups => Question::GroupNamed(name),
        };
        let answer = ask(question).map(|record| record.id);
        // A group's name can be all digits, so a number is its gid only if no group has that name.
        self.record(answer.or_else(|failure| number.ok_or(failure)));
    }

    fn record(&mut self, answer: Result<u32, LookupFailure>) {
        match answer {
            Ok(id) => (self.id, self.failure) = (Some(id), None),
            // An outage is no reason to think that a second scheduler has been installed.
            Err(_) if self.is_optional && !self.is_unknown() => {}
            // A deleted group's gid can go to a new group, which must not inherit its rights.
            Err(LookupFailure::NotFound) if self.database == Database::Groups => {
                (self.id, self.failure) = (None, Some(LookupFailure::NotFound));
            }
            Err(failure) => self.failure = Some(failure),
        }
    }

    /// Whether the name may belong to an account whose id we do not know.
    pub fn is_unknown(&self) -> bool {
        self.id.is_none() && !self.is_unused_default()
    }

    fn is_unused_default(&self) -> bool {
        self.is_optional && self.failure == Some(LookupFailure::NotFound)
    }

    /// Says what went wrong in the latest lookup, if an administrator should know.
    pub fn problem(&self) -> Option<String> {
        let (kind, name) = (self.database, &self.name);
        match self.failure.as_ref()? {
            _ if self.is_unused_default() => None,
            LookupFailure::NotAskedYet => Some(format!("the {kind} {name:?} was not looked up")),
            LookupFailure::NotFound => Some(format!("no {kind} {name:?} was found")),
            LookupFailure::Unanswered(why) => {
                Some(format!("the {kind} {name:?} cannot be looked up ({why})"))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Membership {
    Member,
    /// The uid may be that of a name which cannot be looked up.
    Possible,
    NotMember,
}

/// Tells whether a uid is that of one of some users. It remembers its answers, so make a new one
/// for each reading or repair.
pub struct UserSet {
    users: Vec<UserName>,
    answers: Mutex<HashMap<Uid, Membership>>,
}

impl UserSet {
    pub fn new(users: &[UserName]) -> Self {
        Self { users: users.to_vec(), answers: Mutex::default() }
    }

    /// While one of the names is unknown, the first call for each uid makes a lookup.
    pub fn membership(&self, uid: Uid) -> Membership {
        self.known_membership(uid).unwrap_or_else(|| {
            let answer = self.compare_with_unknown_names(uid);
            self.answers.lock().unwrap_or_else(PoisonError::into_inner).insert(uid, answer);
            answer
        })
    }

    /// `None` if the answer would take a lookup.
    pub fn known_membership(&self, uid: Uid) -> Option<Membership> {
        if self.users.iter().any(|user| user.uid() == Some(uid)) {
            Some(Membership::Member)
        } else if self.users.iter().any(|user| user.0.is_unknown()) {
            self.answers.lock().unwrap_or_else(PoisonError::into_inner).get(&uid).copied()
        } else {
            Some(Membership::NotMember)
        }
    }

    /// A uid that has a name is another user's, unless the directory has just come back. The
    /// unknown names are looked up again to see that, since one account can have several spellings.
    fn compare_with_unknown_names(&self, uid: Uid) -> Membership {
        let Ok(owner) = ask(Question::User(uid)) else {
            return Membership::Possible;
        };
        for mut user in self.users.iter().filter(|user| user.0.is_unknown()).cloned() {
            // nscd and sssd go on denying a name for a while, even as they answer for its uid.
            if user.0.name.eq_ignore_ascii_case(&owner.name) {
                return Membership::Member;
            }
            user.0.look_up();
            if user.uid() == Some(uid) {
                return Membership::Member;
            } else if matches!(user.0.failure, Some(LookupFailure::Unanswered(_))) {
                return Membership::Possible;
            }
        }
        Membership::NotMember
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMELESS: Uid = Uid(4_000_000_123);

    fn user(name: &str) -> UserName {
        UserName::try_from(toml::Value::from(name)).unwrap()
    }

    fn outage() -> Result<u32, LookupFailure> {
        Err(LookupFailure::Unanswered("it is down".to_owned()))
    }

    #[test]
    fn an_unknown_name_may_be_any_uid_that_has_no_other_name() {
        let mut deleted = user("no one");
        deleted.0.look_up();
        assert_eq!(deleted.0.problem().unwrap(), "no user \"no one\" was found");
        let users = UserSet::new(&[deleted, user("7")]);
        assert_eq!(users.known_membership(NAMELESS), None);
        assert_eq!(
            [Uid(7), NAMELESS, Uid::ROOT].map(|uid| users.membership(uid)),
            [Membership::Member, Membership::Possible, Membership::NotMember]
        );
    }

    #[test]
    fn a_user_is_recognised_as_soon_as_the_directory_is_back() {
        let mut root = user("root");
        root.0.record(outage());
        assert_eq!(UserSet::new(&[root]).membership(Uid::ROOT), Membership::Member);
    }

    #[test]
    fn an_outage_keeps_every_id_and_a_deletion_keeps_only_a_uid() {
        let mut lost = user("no one");
        let mut group = GroupName::try_from(toml::Value::from("no one")).unwrap();
        for name in [&mut lost.0, &mut group.0] {
            name.record(Ok(7));
            name.record(outage());
            assert!(name.problem().unwrap().ends_with("cannot be looked up (it is down)"));
        }
        assert_eq!((group.gid(), group.is_found()), (Some(7), false));
        for name in [&mut lost.0, &mut group.0] {
            name.record(Err(LookupFailure::NotFound));
            name.record(outage());
        }
        assert_eq!(group.gid(), None);
        let users = UserSet::new(&[lost]);
        assert_eq!(
            [Uid(7), NAMELESS].map(|uid| users.membership(uid)),
            [Membership::Member, Membership::NotMember]
        );
    }

    #[test]
    fn a_default_account_is_unknown_only_until_the_directory_first_answers() {
        let mut account = UserName::optional("no one").0;
        account.record(outage());
        assert!(account.is_unknown() && account.problem().is_some());
        for answer in [Err(LookupFailure::NotFound), outage(), Ok(7), outage()] {
            account.record(answer);
            assert!(!account.is_unknown() && account.problem().is_none());
        }
        assert_eq!(account.id, Some(7));
    }
}
