//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::domain::ids::HierarchyId;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;

pub fn root(hierarchy: HierarchyId) -> Root {
    Root {
        hierarchy,
        label: format!("h{}", hierarchy.0),
        top: CgroupPath::root(),
        mount_point: "/cgroup".into(),
        mount_root: CgroupPath::root(),
        device: 0,
        is_copy: false,
        recursive_protection: false,
    }
}

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(10906),
        failure_persistence: None,
        ..Config::default()
    }
}
