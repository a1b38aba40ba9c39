//! Which keys of `cgroup.conf` each release of Slurm takes, ignores or dies on.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};

use super::conf::{Entry, boolean};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Version {
    /// Year and month: `(23, 11)`.
    pub release: (u8, u8),
    pub patch: Option<u8>,
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.trim().split(['.', '-']).map(|number| number.parse().ok());
        let release = numbers.next().flatten().zip(numbers.next().flatten());
        let release =
            release.with_context(|| format!("{text:?} is not a Slurm version such as 23.11"))?;
        Ok(Self { release, patch: numbers.next().flatten() })
    }
}

impl TryFrom<String> for Version {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.release.0, self.release.1)?;
        self.patch.map_or(Ok(()), |patch| write!(f, ".{patch}"))
    }
}

#[derive(Clone, Copy)]
enum Type {
    Boolean,
    Float,
    Integer,
    Text,
}

type Release = (u8, u8);
const ALWAYS: Release = (0, 0);
const NEVER: Release = (99, 0);

/// Each key's name and type, and the releases from which it is known, is ignored, and is fatal.
const KEYS: [(&str, Type, Release, Release, Release); 32] = [
    ("AllowedDevicesFile", Type::Text, ALWAYS, (22, 5), NEVER),
    ("AllowedKmemSpace", Type::Float, (17, 2), (23, 2), (23, 11)),
    ("AllowedRAMSpace", Type::Float, ALWAYS, NEVER, NEVER),
    ("AllowedSwapSpace", Type::Float, ALWAYS, NEVER, NEVER),
    ("CgroupAutomount", Type::Boolean, ALWAYS, (23, 11), NEVER),
    ("CgroupJobIdPaths", Type::Boolean, (26, 5), NEVER, NEVER),
    ("CgroupMountpoint", Type::Text, ALWAYS, NEVER, NEVER),
    ("CgroupPlugin", Type::Text, (21, 8), NEVER, NEVER),
    ("CgroupReleaseAgentDir", Type::Text, ALWAYS, (17, 11), (22, 5)),
    ("CgroupSlice", Type::Text, (25, 11), NEVER, NEVER),
    ("CgroupSubsystems", Type::Text, ALWAYS, NEVER, (17, 11)),
    ("ConstrainCores", Type::Boolean, ALWAYS, NEVER, NEVER),
    ("ConstrainDevices", Type::Boolean, ALWAYS, NEVER, NEVER),
    ("ConstrainKmemSpace", Type::Boolean, (17, 2), NEVER, (23, 11)),
    ("ConstrainRAMSpace", Type::Boolean, ALWAYS, NEVER, NEVER),
    ("ConstrainSwapSpace", Type::Boolean, ALWAYS, NEVER, NEVER),
    ("EnableControllers", Type::Boolean, (23, 2), NEVER, NEVER),
    ("EnableExtraControllers", Type::Text, (25, 5), NEVER, NEVER),
    ("IgnoreSystemd", Type::Boolean, (22, 5), NEVER, NEVER),
    ("IgnoreSystemdOnFailure", Type::Boolean, (22, 5), NEVER, NEVER),
    ("MaxKmemPercent", Type::Float, (17, 2), (23, 2), (23, 11)),
    ("MaxRAMPercent", Type::Float, ALWAYS, NEVER, NEVER),
    ("MaxSwapPercent", Type::Float, ALWAYS, NEVER, NEVER),
    ("MemoryLimitEnforcement", Type::Boolean, ALWAYS, ALWAYS, NEVER),
    ("MemoryLimitThreshold", Type::Float, ALWAYS, ALWAYS, NEVER),
    ("MemorySwappiness", Type::Integer, (17, 11), NEVER, NEVER),
    ("MinKmemSpace", Type::Integer, (17, 2), (23, 2), (23, 11)),
    ("MinRAMSpace", Type::Integer, ALWAYS, NEVER, NEVER),
    ("RootOwnedCgroups", Type::Boolean, (23, 2), NEVER, (23, 11)),
    ("SignalChildrenProcesses", Type::Boolean, (23, 11), NEVER, NEVER),
    ("SystemdTimeout", Type::Integer, (24, 5), NEVER, NEVER),
    ("TaskAffinity", Type::Boolean, ALWAYS, (21, 8), (22, 5)),
];

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Fine,
    Ignored,
    /// No release, or not this one, starts with the key.
    FatalKey,
    /// Says what the value should be instead.
    FatalValue(&'static str),
}

/// Judges an entry as that version would. With no version, gives only what every release would say.
pub fn judge(entry: &Entry, version: Option<Version>) -> Verdict {
    let Some(&(name, kind, known, ignored, fatal)) =
        KEYS.iter().find(|key| key.0.eq_ignore_ascii_case(&entry.key))
    else {
        return Verdict::FatalKey;
    };
    let since = |release| version.is_some_and(|version| version.release >= release);
    let before = |release| version.is_some_and(|version| version.release < release);
    let early_patch = name == "CgroupJobIdPaths"
        && version.is_some_and(|version| {
            version.release == known && matches!(version.patch, Some(0 | 1))
        });
    let refused_on =
        name == "TaskAffinity" && since(ignored) && boolean(&entry.value) == Some(true);
    if before(known) || since(fatal) || early_patch || refused_on {
        return Verdict::FatalKey;
    }
    let unlimited = ["unlimited", "infinite"].contains(&entry.value.to_lowercase().as_str());
    match kind {
        Type::Boolean if boolean(&entry.value).is_none() => Verdict::FatalValue("yes or no"),
        Type::Float if !unlimited && entry.value.parse::<f32>().is_err() => {
            Verdict::FatalValue("a number with no % sign")
        }
        Type::Integer if !unlimited && !is_integer(&entry.value) => {
            Verdict::FatalValue("a whole number with no unit")
        }
        _ if since(ignored) => Verdict::Ignored,
        _ => Verdict::Fine,
    }
}

/// Whether `strtoull` with base 0 reads the text, apart from an optional `k` at its end.
fn is_integer(text: &str) -> bool {
    let text = text.to_lowercase();
    let text = text.strip_suffix('k').unwrap_or(&text);
    let (digits, radix) = text
        .strip_prefix("0x")
        .map_or((text, if text.starts_with('0') { 8 } else { 10 }), |hex| (hex, 16));
    u64::from_str_radix(digits, radix).is_ok()
}
