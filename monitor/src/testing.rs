//! What the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::domain::ids::HierarchyId;
use crate::domain::model::Policy;
use crate::domain::path::CgroupPath;
use crate::domain::roots::Root;
use crate::domain::scheduler::Schedulers;
use crate::node::config::Config as OurConfig;
use crate::scheduler::Registry;
use crate::scheduler::toy::Toy;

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

/// The real schedulers, and a toy.
pub fn registry() -> Registry {
    let mut drivers = OurConfig::default().drivers();
    drivers.push(Box::new(Toy));
    Registry::new(drivers, &[])
}

pub fn schedulers() -> Schedulers {
    Schedulers::clone(&registry())
}

/// That of `clean --kill`.
pub fn policy() -> Policy {
    OurConfig::default().policy(&registry(), None, true)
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
