//! What the unit tests share.

pub mod record;
pub mod stall;

use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};
use strum::VariantArray;

use crate::domain::action::Repair;
use crate::domain::ids::HierarchyId;
use crate::domain::model::{DaemonPolicy, Policy};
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

/// A daemon's policy, with this budget for each repair.
pub fn daemon_policy(budget: usize) -> Policy {
    let budgets = Repair::VARIANTS.iter().map(|&repair| (repair, budget)).collect();
    let daemon = DaemonPolicy {
        scan_interval: Duration::from_mins(10),
        has_events: true,
        budgets,
        epilog_budget: 1000,
        lacks: [].into(),
    };
    Policy { daemon: Some(daemon), ..policy() }
}

/// The policy of `clean --kill`.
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
