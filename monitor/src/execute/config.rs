//! The `[kill]` section of the config file.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::domain::values::interval;
use crate::kernel::accounts::UserName;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct KillConfig {
    pub exempt_users: Vec<UserName>,
    /// Whole paths, or bare file names.
    pub exempt_executables: Vec<PathBuf>,
    #[serde(deserialize_with = "interval")]
    pub stuck_after: Duration,
}

impl Default for KillConfig {
    fn default() -> Self {
        Self {
            exempt_users: Vec::new(),
            exempt_executables: Vec::new(),
            stuck_after: Duration::from_secs(10),
        }
    }
}
