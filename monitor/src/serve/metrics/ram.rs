//! The series of who has the node's memory. Owners are summed by class, so no label names anyone.

use prometheus::{IntGaugeVec, Opts, Registry, Result};
use strum::VariantArray;

use super::{register, set};
use crate::domain::ram::{Account, Class};

pub struct RamSeries {
    by_owner: IntGaugeVec,
    by_kind: IntGaugeVec,
    kernel_unreclaimable: IntGaugeVec,
}

impl RamSeries {
    pub fn new(registry: &Registry) -> Result<Self> {
        let gauge = |name, labels, help| {
            register(registry, IntGaugeVec::new(Opts::new(name, help), labels)?)
        };
        Ok(Self {
            by_owner: gauge(
                "memory_owner_bytes",
                &["owner"],
                "Memory that each class of owner has.",
            )?,
            by_kind: gauge("memory_kind_bytes", &["kind"], "The node's memory by kind.")?,
            kernel_unreclaimable: gauge(
                "memory_kernel_unreclaimable_bytes",
                &[],
                "Kernel memory that no cgroup is charged for, and that is not known to be reclaimable.",
            )?,
        })
    }

    /// After a reading that failed there are no series, since old values would seem current.
    pub fn publish(&self, account: Option<&Account>) {
        let Some(account) = account else {
            return [&self.by_owner, &self.by_kind, &self.kernel_unreclaimable]
                .iter()
                .for_each(|it| it.reset());
        };
        for &class in Class::VARIANTS {
            set(&self.by_owner, &[class.into()], account.of_class(class));
        }
        account
            .by_kind
            .iter()
            .for_each(|share| set(&self.by_kind, &[share.kind.into()], share.bytes));
        set(&self.kernel_unreclaimable, &[], account.kernel_unreclaimable_bytes());
    }
}
