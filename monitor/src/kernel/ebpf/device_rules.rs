//! Reads the exceptions of a v1 devices cgroup.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::device_rules::{Exception, Exceptions, MAX_EXCEPTIONS};

use super::{OnDemand, Programs};
use crate::kernel::dir::Dir;

pub(super) const DEVICE_RULES: OnDemand = OnDemand {
    name: "device_rules",
    fields: &[
        &[Field::TaskFiles, Field::FilesTable, Field::TableFiles, Field::FileInode],
        &[
            Field::InodePrivate,
            Field::KernfsPrivate,
            Field::CgroupSubsys,
            Field::DevicesSubsysIndex,
        ],
        &[
            Field::DeviceExceptions,
            Field::ExceptionList,
            Field::ExceptionMajor,
            Field::ExceptionMinor,
        ],
        &[Field::ExceptionType, Field::ExceptionAccess],
    ],
};

impl Programs {
    /// Takes a cgroup of the devices hierarchy. The program takes no lock, so two readings must agree.
    pub fn device_exceptions(&mut self, cgroup: &Dir) -> Result<Vec<Exception>> {
        self.prepare(&DEVICE_RULES)?;
        let descriptor = Arc::<OwnedFd>::from(cgroup.clone());
        let read = || {
            let count = self.run(&DEVICE_RULES, &[descriptor.as_raw_fd().try_into()?])?;
            let all = self.slot::<Exceptions, { size_of::<Exceptions>() }>("EXCEPTIONS")?;
            let read = all.get(..count as usize).map(<[_]>::to_vec);
            read.with_context(|| format!("it has gone, or has {MAX_EXCEPTIONS} rules or more"))
        };
        let exceptions = read()?;
        ensure!(read()? == exceptions, "its rules are being changed");
        Ok(exceptions)
    }
}
