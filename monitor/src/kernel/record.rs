//! The record of one of our own jobs, in an extended attribute of its cgroup.

use std::io;

use rustix::thread::{CapabilitySet, capabilities};

use super::dir::Dir;
use crate::domain::allocation::{FORMAT, Record};

const NAME: &str = "trusted.cgsteward.allocation";

/// Without CAP_SYS_ADMIN, the kernel says of every `trusted` attribute that it is not there.
pub fn is_visible() -> io::Result<bool> {
    Ok(capabilities(None)?.effective.contains(CapabilitySet::SYS_ADMIN))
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
