//! Checks what cgsteward itself needs.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use crate::domain::checks::{CheckResults, Status};
use crate::kernel::ebpf::probes::Attached;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{self, system};

pub fn check(results: &mut CheckResults, attached: &Result<Attached>) {
    let mut note = |name, outcome: Result<String>| match outcome {
        Ok(detail) => results.note(name, Status::Passed, detail),
        Err(error) => results.note(name, Status::Failed, error.to_string()),
    };
    note("kernel", Ok(format!("Linux {}", system::release_and_machine())));
    note("privileges", privileges());
    note("/proc", visible_processes());
    note("BTF", btf());
    note("probes", probes(attached));
}

fn privileges() -> Result<String> {
    ensure!(
        kernel::is_root(),
        "not root, so nothing can be repaired and running jobs show as unknown; use sudo"
    );
    Ok("root".to_owned())
}

fn visible_processes() -> Result<String> {
    match hidden_processes() {
        Some(reason) => bail!("{reason}; run on the host, as root"),
        None => Ok("every process is visible".to_owned()),
    }
}

fn btf() -> Result<String> {
    let exists = Path::new("/sys/kernel/btf/vmlinux").exists();
    ensure!(exists, "missing; use a kernel built with CONFIG_DEBUG_INFO_BTF");
    Ok("present".to_owned())
}

fn probes(attached: &Result<Attached>) -> Result<String> {
    let scans_alone = |error| anyhow!("the daemon would run on scans alone: {error:#}");
    let attached = attached.as_ref().map_err(scans_alone)?;
    let working = attached.probes.iter().filter(|(_, hook)| hook.is_ok());
    let names = Vec::from_iter(working.map(|(probe, _)| probe.name)).join(", ");
    ensure!(attached.sees_every_change(), "only {names}");
    Ok(names)
}
