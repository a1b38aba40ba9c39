//! Users and groups. Each lookup is given up after a few seconds at most.

mod directory;
mod names;

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use self::directory::{LookupFailure, Question, ask};
pub use self::names::{AccountName, GroupName, Membership, UserName, UserSet};
use crate::domain::ids::Uid;
use crate::domain::text::printable;

const USUAL_FIRST_USER: u32 = 1000;
pub const NOBODY: Uid = Uid(65534);

/// The user's name, or the uid if it has no name or the directory does not answer.
pub fn user_name(uid: Uid) -> String {
    name_if_answered(uid).unwrap_or_else(|| uid.0.to_string())
}

/// The user's name, or the uid if it has no name.
pub fn name_if_answered(uid: Uid) -> Option<String> {
    match ask(Question::User(uid)) {
        Ok(user) => Some(printable(&user.name)),
        Err(LookupFailure::NotFound) => Some(uid.0.to_string()),
        Err(_) => None,
    }
}

/// The user's name and home. `None` if the uid has no account, or the directory does not answer.
pub fn name_and_home(uid: Uid) -> Option<(String, PathBuf)> {
    ask(Question::User(uid)).ok().map(|user| (printable(&user.name), user.home))
}

/// `None` if the user is not found, or the directory does not answer.
pub fn groups_of(uid: Uid) -> Option<Vec<u32>> {
    ask(Question::UserWithGroups(uid)).ok().map(|user| user.groups)
}

/// A user who is not found has no groups here.
pub fn groups_if_answered(uid: Uid) -> Option<Vec<u32>> {
    match ask(Question::UserWithGroups(uid)) {
        Ok(user) => Some(user.groups),
        Err(LookupFailure::NotFound) => Some(Vec::new()),
        Err(_) => None,
    }
}

/// The lowest uid of an ordinary user. The uids below it are system accounts.
pub fn first_user() -> Uid {
    uid_min(&String::from_utf8_lossy(&fs::read("/etc/login.defs").unwrap_or_default()))
}

fn uid_min(login_defs: &str) -> Uid {
    let value = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["UID_MIN", number, ..] => number.trim_matches('"').parse().ok(),
        _ => None,
    };
    Uid(login_defs.lines().rev().find_map(value).unwrap_or(USUAL_FIRST_USER))
}

/// A user whose uid is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account(pub Uid);

impl Account {
    /// Fails if the directory does not answer.
    pub fn named(name: &str) -> Result<Option<Self>> {
        match ask(Question::UserNamed(name.to_owned())) {
            Ok(user) => Ok(Some(Self(Uid(user.id)))),
            Err(LookupFailure::Unanswered(why)) => bail!("a user cannot be looked up ({why})"),
            Err(_) => Ok(None),
        }
    }
}

/// Takes a name or a number.
impl FromStr for Account {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.parse() {
            Ok(uid) => Ok(Self(Uid(uid))),
            Err(_) => Self::named(name)?.with_context(|| format!("there is no user {name:?}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::stall::in_own_process;

    #[test]
    fn the_first_user_comes_from_login_defs() {
        let texts = ["", "#UID_MIN 5\nSYS_UID_MIN 201\n", "UID_MIN 9\r\n UID_MIN\t\t500 # old\r\n"];
        assert_eq!(texts.map(uid_min), [1000, 1000, 500].map(Uid));
    }

    #[test]
    fn uids_stand_in_for_names_while_the_directory_hangs() {
        in_own_process(|stall| {
            stall.begin();
            for uid in 0..1000 {
                assert_eq!(user_name(Uid(uid)), uid.to_string());
            }
            assert!(fs::read_dir("/proc/self/task").unwrap().count() < 20);
            stall.end();
            cgsteward_tests::wait_until("a name", || user_name(Uid::ROOT) == "root");
        });
    }

    #[test]
    fn an_answer_that_came_too_late_serves_the_next_call() {
        in_own_process(|stall| {
            stall.begin();
            assert_eq!(groups_if_answered(Uid::ROOT), None);
            stall.end();
            let groups = cgsteward_tests::wait_for("the answer", || groups_of(Uid::ROOT));
            stall.begin();
            assert_eq!(groups_of(Uid::ROOT), Some(groups));
        });
    }
}
