//! What a client asks of the allocator, and what it is told.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_ID_BYTES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

impl JobId {
    pub fn directory(&self) -> String {
        format!("job_{self}")
    }

    pub fn of_directory(name: &[u8]) -> Option<Self> {
        str::from_utf8(name.strip_prefix(b"job_")?).ok()?.parse().ok()
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "a job id is 1 to 64 letters, digits, dots, dashes and underscores, and starts with a letter or digit"
)]
pub struct InvalidJobId;

impl FromStr for JobId {
    type Err = InvalidJobId;

    fn from_str(text: &str) -> Result<Self, InvalidJobId> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let valid = plain
            && text.len() <= MAX_ID_BYTES
            && text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if valid { Ok(Self(text.to_owned())) } else { Err(InvalidJobId) }
    }
}

impl TryFrom<String> for JobId {
    type Error = InvalidJobId;

    fn try_from(text: String) -> Result<Self, InvalidJobId> {
        text.parse()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An amount of zero sets no limit, and books nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceRequest {
    pub cpus: usize,
    pub mebibytes: u64,
    pub pids: u64,
    /// How many GPUs, besides `devices`.
    #[serde(default)]
    pub gpus: usize,
    #[serde(default)]
    pub devices: BTreeSet<PathBuf>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub cpus: Vec<usize>,
    pub mebibytes: u64,
    pub pids: u64,
    /// `None` where the allocator has no devices, and so fences no job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub devices: Option<Vec<PathBuf>>,
}

/// Each vendor's variable, and the start of the paths of the devices that it is about.
const VISIBLE_DEVICES: [(&str, &str); 3] = [
    ("CUDA_VISIBLE_DEVICES", "/dev/nvidia"),
    ("ROCR_VISIBLE_DEVICES", "/dev/dri/renderD"),
    ("ZE_AFFINITY_MASK", "/dev/dri/renderD"),
];

impl Grant {
    /// The vendors' variables. Inside a fence their libraries number the GPUs from 0, so a value from
    /// outside is wrong there, and one that is `None` must be unset.
    pub fn environment(&self) -> Vec<(&'static str, Option<String>)> {
        let Some(devices) = &self.devices else { return Vec::new() };
        let value = |(name, start): (_, &str)| {
            let is_gpu = |path: &&PathBuf| {
                path.to_str()
                    .and_then(|path| path.strip_prefix(start))
                    .is_some_and(|it| it.parse::<u32>().is_ok())
            };
            let numbers =
                Vec::from_iter((0..devices.iter().filter(is_gpu).count()).map(|it| it.to_string()));
            (name, (!numbers.is_empty()).then(|| numbers.join(",")))
        };
        let others = ["HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"].map(|name| (name, None));
        VISIBLE_DEVICES.map(value).into_iter().chain(others).collect()
    }
}

/// What a job used, read just before its cgroups go. `None` where the kernel does not say.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub peak_bytes: Option<u64>,
    pub cpu_microseconds: Option<u64>,
    pub oom_kills: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a size such as 512M or 8G")]
pub struct InvalidSize(String);

/// Reads a size such as `8G`, `1.5GiB` or `512`, and rounds it up. Units are binary and the default is MiB.
pub fn parse_mebibytes(text: &str) -> Result<u64, InvalidSize> {
    let parse = || {
        let text = text.trim().to_ascii_uppercase();
        let (number, unit) =
            text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
        let (unit, suffix) = if unit.is_empty() { ("M", "") } else { unit.split_at_checked(1)? };
        if !["", "B", "IB"].contains(&suffix) {
            return None;
        }
        let shift = 10 * "KMGT".find(unit)?;
        let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let digits = u128::from(format!("{whole}{fraction}").parse::<u64>().ok()?);
        let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?.checked_mul(1024)?;
        u32::try_from((digits << shift).div_ceil(divisor)).ok().filter(|&mebibytes| mebibytes > 0)
    };
    parse().map(u64::from).ok_or_else(|| InvalidSize(text.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary() {
        let sizes =
            ["512", "8G", "8 gb", "1.5GiB", "1K", "2T"].map(|text| parse_mebibytes(text).unwrap());
        assert_eq!(sizes, [512, 8192, 8192, 1536, 1, 2 << 20]);
        assert!(
            ["", "0", "-1G", "8X", "1,5G", "8Gé", "99999999999T"]
                .iter()
                .all(|text| parse_mebibytes(text).is_err())
        );
    }

    #[test]
    fn an_id_cannot_leave_its_directory() {
        assert!(
            ["", "../x", "a/b", ".", "-f", "a\n", &"x".repeat(65)]
                .iter()
                .all(|id| id.parse::<JobId>().is_err())
        );
        assert_eq!(JobId::of_directory(b"job_12.0-a_b").unwrap().to_string(), "12.0-a_b");
    }
}
