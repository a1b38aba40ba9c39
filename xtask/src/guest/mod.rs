//! The QEMU guests, and which tests run in each.

mod boot;
mod images;

use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use self::Cgroups::{Hybrid, V1, V2};
pub use self::boot::{Clock, Payload, Verdict, boot};
pub use self::images::build_images_during;
use crate::arch::Arch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cgroups {
    /// No cgroup2 at all, as on RHEL 8.
    V1,
    /// The controllers are on v1, beside a v2 hierarchy that has none.
    Hybrid,
    V2,
}

#[derive(Clone)]
pub enum Kernel {
    /// Its name in `kernel.sh`, and each `Need` of the tests that it is known not to meet.
    Debian(&'static str, &'static [&'static str]),
    /// Any image, with the directory of its modules if NVMe and ext4 are not built in.
    File(PathBuf, Option<PathBuf>),
}

#[derive(Clone)]
pub struct Guest {
    pub name: &'static str,
    /// The module of `tests/tests/guest` that runs here.
    pub tests: &'static str,
    /// If there are any, only the tests whose names contain one of these.
    pub only: &'static [&'static str],
    pub cgroups: Cgroups,
    pub kernel: Kernel,
    pub arch: Arch,
    /// The Debian release on its disk. Without one, it has only busybox.
    suite: Option<&'static str>,
}

const LINUX_5_10: Kernel = Kernel::Debian("5.10", &["KernelReclaim"]);
const LINUX_6_1: Kernel = Kernel::Debian("6.1", &["RunInJob", "ReentrantLsm"]);
const LINUX_6_12: Kernel = Kernel::Debian("6.12", &[]);
const LINUX_7_3: Kernel = Kernel::Debian("7.3", &["PagesThatPin", "Overlay", "FuseAndLoop"]);
const LINUX_6_12_ARM64: Kernel = Kernel::Debian("6.12-arm64", &[]);

/// A test of each feature that depends on the kernel or the architecture.
pub const SHORT_SUITE: &[&str] = &[
    "limits_hold_and_run_behaves_like_env",
    "each_feature_is_there",
    "a_known_sequence_gives_exactly_those_events",
    "every_probe_reports",
    "frozen_forking_and_numerous_processes_all_die",
    "an_ended_jobs_daemons_die",
    "earlier_jobs_are_named",
    "only_what_an_ended_job_alone_made",
    "a_job_that_spans_a_stop_and_a_crash",
    "file_by_file_spares",
    "a_removed_cgroup_comes_back_with_its_limit",
    "a_dry_run_changes_nothing",
];

/// Debian's testing suite, which has Slurm 26.05.
const TESTING: &str = "forky";

/// The tests in which it matters that a job's directory is named by its SLUID.
pub const SLUID_SUITE: &[&str] = &[
    "slurm::history::",
    "slurm::memory::",
    "slurm::ram::",
    "healthy_jobs_get_no_verdict",
    "slurm::package::habits::",
    "slurm::package::takeover::",
    "a_cancelled_job_that_cannot_die",
    "a_child_of_a_task_that_left_through_systemd",
    "a_leak_goes_while",
    "a_requeued_jobs_stray",
    "a_suspended_array_task",
    "an_epilog_inside_the_job",
    "strays_die_only_once",
    "::devices::",
];

const fn bare(name: &'static str, cgroups: Cgroups, kernel: Kernel) -> Guest {
    Guest { name, tests: "kernel", only: &[], cgroups, kernel, arch: Arch::Amd64, suite: None }
}

const fn short(name: &'static str, cgroups: Cgroups, kernel: Kernel, arch: Arch) -> Guest {
    Guest { name, tests: "kernel", only: SHORT_SUITE, cgroups, kernel, arch, suite: None }
}

const fn with(
    tests: &'static str,
    name: &'static str,
    cgroups: Cgroups,
    kernel: Kernel,
    suite: Option<&'static str>,
) -> Guest {
    Guest { name, tests, only: &[], cgroups, kernel, arch: Arch::Amd64, suite }
}

pub const SLURM_V1: Guest = with("slurm", "slurm22-v1", V1, LINUX_6_1, Some("bookworm"));
pub const SLURM_V2: Guest = with("slurm", "slurm24-v2", V2, LINUX_6_12, Some("trixie"));
const SLURM_26: Guest = Guest {
    name: "slurm26-v2",
    tests: "slurm",
    only: SLUID_SUITE,
    cgroups: V2,
    kernel: LINUX_6_12,
    arch: Arch::Amd64,
    suite: Some(TESTING),
};
pub const DEMO: Guest = with("slurm", "slurm22-v2", V2, LINUX_6_1, Some("bookworm"));
pub const BARE: Guest = bare("6.12-v2", V2, LINUX_6_12);

/// Each module of tests on each cgroup version that it concerns. The slowest come first, so that
/// the last few end at about the same time.
pub const USUAL: [Guest; 9] = [
    SLURM_V1,
    SLURM_V2,
    BARE,
    bare("6.1-hybrid", Hybrid, LINUX_6_1),
    with("htcondor", "htcondor-hybrid", Hybrid, LINUX_6_1, Some("trixie")),
    with("prometheus", "prometheus", V2, LINUX_6_12, None),
    with("htcondor", "htcondor-v2", V2, LINUX_6_12, Some("trixie")),
    short("5.10-v1", V1, LINUX_5_10, Arch::Amd64),
    short("5.10-v2", V2, LINUX_5_10, Arch::Amd64),
];

/// The other kernels, and the other pairs of kernel and scheduler.
const OTHERS: [Guest; 9] = [
    bare("7.3-v2", V2, LINUX_7_3),
    bare("6.1-v2", V2, LINUX_6_1),
    short("arm64", V2, LINUX_6_12_ARM64, Arch::Arm64),
    with("slurm", "slurm22-hybrid", Hybrid, LINUX_6_1, Some("bookworm")),
    DEMO,
    SLURM_26,
    with("oar", "oar", V2, LINUX_6_12, Some("trixie")),
    with("podman", "podman", V2, LINUX_6_12, Some("trixie")),
    with("fleet", "fleet", V2, LINUX_6_12, Some("trixie")),
];

/// Where `--kernel` runs the whole kernel suite, unless other guests are named.
pub const FOR_ANY_KERNEL: [Guest; 2] = [bare("v1", V1, LINUX_5_10), bare("v2", V2, LINUX_5_10)];

pub fn all() -> Vec<Guest> {
    OTHERS.into_iter().chain(USUAL).collect()
}

pub fn parser() -> impl TypedValueParser<Value = Guest> {
    let guests = || all().into_iter().chain(FOR_ANY_KERNEL);
    PossibleValuesParser::new(guests().map(|guest| guest.name))
        .try_map(move |name| guests().find(|guest| guest.name == name).ok_or("no such guest"))
}

impl Guest {
    pub fn has_debian(&self) -> bool {
        self.suite.is_some()
    }

    pub fn may_lack(&self, need: &str) -> bool {
        match self.kernel {
            Kernel::Debian(_, lacks) => lacks.contains(&need),
            Kernel::File(..) => true,
        }
    }
}
