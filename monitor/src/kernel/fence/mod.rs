//! Reads and makes the fence that keeps a cgroup's tasks from devices. No device is opened for that.

mod program;
mod rules;
mod syscall;

use std::collections::BTreeSet;

use anyhow::{Context, Result};

pub use self::rules::limits_of_v1;
use super::dir::Dir;
use super::ebpf::LendPrograms;
use crate::domain::devices::{Access, DeviceNumber, Fence};
use crate::domain::roots::Root;

/// Takes a job's top in the v1 devices hierarchy, or else in the unified one.
pub fn read(
    root: &Root,
    top: &Dir,
    devices: &[DeviceNumber],
    programs: &LendPrograms,
) -> Result<Fence> {
    if !root.is_unified() {
        let rules = rules::read(top, programs)?;
        let access = devices.iter().map(|&device| (device, rules.access(device))).collect();
        return Ok(Fence::Present { access, only_denies: rules.allows_by_default });
    }
    let attached = syscall::attached_programs(top)?;
    if attached.is_empty() {
        return Ok(Fence::Absent);
    }
    // Each of a cgroup's programs must allow a device.
    let access = |&device: &DeviceNumber| {
        let all =
            attached.iter().map(|one| program::access(one, device)).collect::<Option<Vec<_>>>()?;
        let strongest = [Access::Denied, Access::Granted].into_iter().find(|it| all.contains(it));
        Some((device, strongest.unwrap_or(Access::Unnamed)))
    };
    let access = devices.iter().map(access).collect::<Option<_>>();
    let access = access.context("its device program does more than compare numbers")?;
    Ok(Fence::Present { access, only_denies: false })
}

/// Keeps a new cgroup from each of `all` that is not `granted`, for as long as the cgroup lives. Any other
/// device stays open, since a job needs its interconnect and the driver's own nodes.
pub fn install(
    root: &Root,
    top: &Dir,
    all: &BTreeSet<DeviceNumber>,
    granted: &BTreeSet<DeviceNumber>,
) -> Result<()> {
    if root.is_unified() {
        let rules = all.iter().map(|device| (*device, granted.contains(device)));
        return syscall::attach(top, &program::assemble(rules));
    }
    for DeviceNumber { is_block, major, minor } in all.difference(granted) {
        top.write(
            "devices.deny",
            &format!("{} {major}:{minor} rwm", if *is_block { 'b' } else { 'c' }),
        )?;
    }
    Ok(())
}
