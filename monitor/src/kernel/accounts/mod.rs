//! Users and groups. A lookup can wait on the network.

mod names;

use std::ffi::CString;
use std::fs;
use std::str::FromStr;

use anyhow::{Context, Result};
use nix::unistd::{self, User};

pub use self::names::{AccountName, GroupName, Membership, UserName, UserSet};
use crate::domain::ids::Uid;
use crate::domain::text::printable;

const USUAL_FIRST_USER: u32 = 1000;
pub const NOBODY: Uid = Uid(65534);

/// The user's name, or the uid if it has no name.
pub fn user_name(uid: Uid) -> String {
    let user = User::from_uid(uid.0.into()).ok().flatten();
    user.map_or_else(|| uid.0.to_string(), |user| printable(&user.name))
}

/// `None` if the user cannot be looked up.
pub fn groups_of(uid: Uid) -> Option<Vec<u32>> {
    let user = User::from_uid(uid.0.into()).ok()??;
    let groups = unistd::getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?;
    Some(groups.into_iter().map(u32::from).collect())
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
    pub fn named(name: &str) -> Option<Self> {
        User::from_name(name).ok()?.map(|user| Self(Uid(user.uid.as_raw())))
    }
}

/// Takes a name or a number.
impl FromStr for Account {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let numbered = name.parse().ok().map(|uid| Self(Uid(uid)));
        numbered.or_else(|| Self::named(name)).with_context(|| format!("there is no user {name:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_user_comes_from_login_defs() {
        let texts = ["", "#UID_MIN 5\nSYS_UID_MIN 201\n", "UID_MIN 9\r\n UID_MIN\t\t500 # old\r\n"];
        assert_eq!(texts.map(uid_min), [1000, 1000, 500].map(Uid));
    }
}
