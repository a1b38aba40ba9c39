//! The record of one of our own jobs, in an extended attribute of its cgroup.

use std::io;

use serde::{Deserialize, Serialize};

use crate::domain::allocation::Grant;
use crate::domain::ids::{ProcessId, Time, Uid};
use crate::kernel::dir::Dir;

pub const FORMAT: u32 = 1;
/// Without CAP_SYS_ADMIN, the kernel says of every `trusted` attribute that it is not there.
const NAME: &str = "trusted.cgsteward.allocation";

/// Kept on the job's cgroup, so that it lives exactly as long as the job does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    pub phase: Phase,
    pub uid: Uid,
    /// With none, the job is held until it is released.
    pub owner: Option<ProcessId>,
    #[serde(flatten)]
    pub grant: Grant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Not all of its cgroups and limits are there yet.
    Preparing,
    Held,
    Releasing {
        since: Time,
    },
}

pub fn read(dir: &Dir) -> io::Result<Option<Record>> {
    let Some(bytes) = dir.attribute(NAME)? else { return Ok(None) };
    let record =
        serde_json::from_slice(&bytes).ok().filter(|record: &Record| record.format == FORMAT);
    record.map(Some).ok_or_else(|| {
        io::Error::other("its record is in a format that this release does not know")
    })
}

pub fn write(dir: &Dir, record: &Record) -> io::Result<()> {
    dir.set_attribute(NAME, &serde_json::to_vec(record)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable() {
        let stored = r#"{"format":1,"phase":"held","uid":7,"owner":{"pid":8,"start_ticks":9},"cpus":[2,3],"mebibytes":64,"pids":0}"#;
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Record>(stored).unwrap()).unwrap(),
            stored
        );
    }
}
