//! Checks what cgsteward itself needs.

use crate::domain::checks::{CheckResults, Status};
use crate::kernel::ebpf::{Attached, PROBES};
use crate::kernel::{self, process, system};

const FEATURES: [((u32, u32), &str); 4] = [
    ((5, 3), "killing"),
    ((5, 8), "events"),
    ((5, 10), "naming dying cgroups"),
    ((5, 19), "reclaim on cgroup v2"),
];

pub fn check(result: &mut CheckResults, attached: anyhow::Result<Attached>) {
    let mut verdict = |name, outcome: Result<String, String>| match outcome {
        Ok(detail) => result.note(name, Status::Passed, detail),
        Err(detail) => result.note(name, Status::Failed, detail),
    };
    let release @ (major, minor) = system::release();
    let lacking = FEATURES.iter().filter(|(since, _)| release < *since);
    let lacking: Vec<_> = lacking
        .map(|((major, minor), feature)| format!("{feature} needs {major}.{minor}"))
        .collect();
    let linux = format!("Linux {major}.{minor}");
    verdict(
        "kernel",
        if lacking.is_empty() {
            Ok(linux)
        } else {
            Err(format!("{linux}; unless backported, {}", lacking.join(", ")))
        },
    );
    let needs_root =
        "not root, so nothing can be repaired and running jobs show as unknown; use sudo";
    verdict(
        "privileges",
        kernel::is_root().then(|| "root".to_owned()).ok_or_else(|| needs_root.to_owned()),
    );
    let hidden =
        process::hidden_processes().map(|reason| format!("{reason}; run on the host, as root"));
    verdict("/proc", hidden.map_or_else(|| Ok("every process is visible".to_owned()), Err));
    let btf =
        std::path::Path::new("/sys/kernel/btf/vmlinux").exists().then(|| "present".to_owned());
    verdict(
        "BTF",
        btf.ok_or_else(|| "missing; use a kernel built with CONFIG_DEBUG_INFO_BTF".to_owned()),
    );
    match attached {
        Err(error) => {
            verdict("probes", Err(format!("the daemon would run on scans alone: {error:#}")))
        }
        Ok(Attached { missing, .. }) => {
            let attached =
                PROBES.into_iter().filter(|probe| missing.iter().all(|(name, _)| name != probe));
            verdict("probes", Ok(attached.collect::<Vec<_>>().join(", ")));
            for (probe, error) in missing {
                result.note(
                    "optional probe",
                    Status::Unchecked,
                    format!("{probe}: {}", error.root_cause()),
                );
            }
        }
    }
}
