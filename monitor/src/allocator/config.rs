//! The `[allocator]` section of the config file.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde::Deserialize;

use super::limits::MemoryRules;
use crate::domain::allocation::{InvalidSize, parse_mebibytes};
use crate::kernel::accounts::GroupName;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AllocatorConfig {
    pub group: Option<GroupName>,
    pub reserved_cpus: Vec<usize>,
    pub capacity: Option<Mebibytes>,
    pub memory: MemoryRules,
    pub devices: BTreeSet<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Mebibytes(pub u64);

impl TryFrom<String> for Mebibytes {
    type Error = InvalidSize;

    fn try_from(text: String) -> Result<Self, InvalidSize> {
        parse_mebibytes(&text).map(Self)
    }
}
