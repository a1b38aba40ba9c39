//! Checks what cgsteward itself needs.

use crate::domain::checks::{CheckResults, Status};
use crate::kernel::ebpf::probes::Attached;
use crate::kernel::visibility::hidden_processes;
use crate::kernel::{self, system};

pub fn check(result: &mut CheckResults, attached: Result<&Attached, &str>) {
    let mut verdict = |name, outcome: Result<String, String>| match outcome {
        Ok(detail) => result.note(name, Status::Passed, detail),
        Err(detail) => result.note(name, Status::Failed, detail),
    };
    verdict("kernel", Ok(format!("Linux {}", system::release_and_machine())));
    let needs_root =
        "not root, so nothing can be repaired and running jobs show as unknown; use sudo";
    verdict(
        "privileges",
        kernel::is_root().then(|| "root".to_owned()).ok_or_else(|| needs_root.to_owned()),
    );
    let hidden = hidden_processes().map(|reason| format!("{reason}; run on the host, as root"));
    verdict("/proc", hidden.map_or_else(|| Ok("every process is visible".to_owned()), Err));
    let btf =
        std::path::Path::new("/sys/kernel/btf/vmlinux").exists().then(|| "present".to_owned());
    verdict(
        "BTF",
        btf.ok_or_else(|| "missing; use a kernel built with CONFIG_DEBUG_INFO_BTF".to_owned()),
    );
    let probes = |attached: &Attached| {
        let names = attached.probes.iter().filter(|(_, hook)| hook.is_ok());
        let names = names.map(|(probe, _)| probe.name).collect::<Vec<_>>().join(", ");
        if attached.sees_every_change() { Ok(names) } else { Err(format!("only {names}")) }
    };
    let scans_alone = |reason| format!("the daemon would run on scans alone: {reason}");
    verdict("probes", attached.map_err(scans_alone).and_then(probes));
}
