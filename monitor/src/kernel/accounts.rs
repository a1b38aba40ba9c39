//! Users and groups, as the config file names them. A lookup can wait on the network.

use nix::unistd::{self, User};
use serde::Deserialize;

use crate::domain::ids::Uid;

/// A user, given by name or by number.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Account(pub Uid);

impl Account {
    pub fn named(name: &str) -> Option<Self> {
        User::from_name(name).ok()?.map(|user| Self(Uid(user.uid.as_raw())))
    }
}

impl TryFrom<toml::Value> for Account {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        let name = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let numbered = name.parse().ok().map(|uid| Self(Uid(uid)));
        numbered.or_else(|| Self::named(&name)).ok_or_else(|| format!("there is no user {name:?}"))
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Group(pub u32);

impl TryFrom<String> for Group {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let gid = unistd::Group::from_name(&name)
            .ok()
            .flatten()
            .map(|group| group.gid.as_raw())
            .or_else(|| name.parse().ok());
        gid.map(Self).ok_or_else(|| format!("there is no group {name:?}"))
    }
}
