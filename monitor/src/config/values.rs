//! The kinds of value that the config file and the flags take.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use crate::domain::allocation::parse_mebibytes;
use crate::domain::ids::Uid;
use crate::domain::path::CgroupPath;

const MAX_DURATION: Duration = Duration::from_hours(24 * 365);

/// A user, given by name or by number.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Account(pub Uid);

impl Account {
    pub fn named(name: &str) -> Option<Self> {
        uzers::get_user_by_name(name).map(|user| Self(Uid(user.uid())))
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct ListenAddress(pub SocketAddr);

impl FromStr for ListenAddress {
    type Err = String;

    /// `:PORT` is every interface, as it is for other exporters.
    fn from_str(text: &str) -> Result<Self, String> {
        let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
        let address =
            format!("{host}{text}").to_socket_addrs().ok().and_then(|mut found| found.next());
        address
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not an address such as 127.0.0.1:10906"))
    }
}

impl TryFrom<String> for ListenAddress {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// It needs no escaping, in a URL or on the landing page.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct TelemetryPath(pub String);

impl FromStr for TelemetryPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain =
            text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._~-".contains(&byte));
        match text {
            "/healthz" | "/readyz" => Err(format!("{text} is taken")),
            _ if plain && text.starts_with('/') => Ok(Self(text.to_owned())),
            _ => Err(format!("{text:?} is not a path such as /metrics")),
        }
    }
}

impl TryFrom<String> for TelemetryPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Group(pub u32);

impl TryFrom<String> for Group {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let gid =
            uzers::get_group_by_name(&name).map(|group| group.gid()).or_else(|| name.parse().ok());
        gid.map(Self).ok_or_else(|| format!("there is no group {name:?}"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mebibytes(pub u64);

impl TryFrom<String> for Mebibytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        parse_mebibytes(&text).map(Self)
    }
}

/// A cgroup, given by its directory or by its path in the hierarchy.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct Subtree(pub CgroupPath);

impl From<String> for Subtree {
    fn from(text: String) -> Self {
        let mounts = crate::kernel::mounts::discover(&[]).unwrap_or_default();
        let inside = mounts.iter().find_map(|root| {
            Some((
                &root.mount_root,
                Path::new(&text).strip_prefix(&root.mount_point).ok()?.to_str()?,
            ))
        });
        let (start, rest) = inside
            .map_or((CgroupPath::root(), text.as_str()), |(start, rest)| (start.clone(), rest));
        Self(
            rest.split('/')
                .filter(|name| !name.is_empty())
                .fold(start, |path, name| path.join(name.as_bytes())),
        )
    }
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    // humantime reads it as months, where Slurm's users mean minutes.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(format!("{text:?} is ambiguous; write \"m\" for minutes"));
    }
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than a year")),
        Err(error) => Err(format!("{error}; write a duration such as \"90s\" or \"5m\"")),
    }
}

pub fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let value = toml::Value::deserialize(input)?;
    parse_duration(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
        .map_err(de::Error::custom)
}

pub fn interval<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let long_enough = Some(duration(input)?).filter(|&span| span >= Duration::from_millis(100));
    long_enough.ok_or_else(|| de::Error::custom("this must be at least 100ms"))
}

pub fn ring_size<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let size = Some(u32::deserialize(input)?);
    let size = size.filter(|size| size.is_power_of_two() && (4096..=1 << 30).contains(size));
    size.ok_or_else(|| de::Error::custom("this must be a power of two from 4096 to 1073741824"))
}
