//! Where the node's memory is, by owner and by kind. The serialized names are a public interface.
//!
//! A page has one owner and one kind, so each table adds up to the node's RAM. In one table, a job's
//! tmpfs files and slab would count twice.

mod build;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

pub use self::build::{Charge, Charged, Meminfo, Place};
use super::job::JobKey;
use super::report::{Finding, FindingKind};
use super::roots::CgroupRef;
use super::scheduler::Scheduler;
use super::text::{bytes, count, list};

/// How many of the largest holders a message names, and how many the history keeps.
const MAX_NAMED: usize = 5;
const MAX_KEPT: usize = 10;
/// Sites often offer all the RAM, so the kernel and the services may take one part in this many of it.
const TOLERANCE: u64 = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Account {
    pub total_bytes: u64,
    /// The largest comes first.
    pub by_owner: Vec<OwnerShare>,
    pub by_kind: Vec<KindShare>,
    /// The largest slab caches.
    pub slabs: Vec<SlabCache>,
    /// What could not be known, and why.
    pub notes: Vec<String>,
    /// The huge pages that some process or file is using.
    pub hugetlb_used_bytes: u64,
    /// The CPU time that the reading took.
    #[serde(skip)]
    pub cost: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OwnerShare {
    pub owner: String,
    pub class: Class,
    pub scheduler: Option<String>,
    pub job: Option<String>,
    pub bytes: u64,
    /// The part that the kernel can drop when memory is needed, with no swap.
    pub reclaimable_bytes: u64,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Class {
    /// A job that runs, or may.
    Job,
    /// What an ended job still has: its cgroups with what is in them, and its tmpfs files.
    Leftover,
    Dying,
    /// Also whatever is in no cgroup but the root.
    Service,
    Login,
    Kernel,
    Hugetlb,
    Unaccounted,
    Free,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KindShare {
    pub kind: Kind,
    pub bytes: u64,
    pub reclaimable_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Free,
    Hugetlb,
    Anonymous,
    Tmpfs,
    Cache,
    Slab,
    Percpu,
    PageTables,
    /// Stacks, vmalloc, zswap, and the pools of drivers and filesystems that say what they hold.
    KernelOther,
    Unaccounted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlabCache {
    pub name: String,
    pub bytes: u64,
}

/// What the reading needs to know of the model.
#[derive(Clone, Debug, Default)]
pub struct AccountQuery {
    pub bases: Vec<CgroupRef>,
    /// By the name of its directory.
    pub jobs: BTreeMap<JobKey, KnownJob>,
    /// For each ended job, the tmpfs pages that the last census found in its dying cgroups.
    pub dying_tmpfs: BTreeMap<JobKey, u64>,
    /// Listing the slab caches takes a lock that the kernel needs, so only a person's request does it.
    pub wants_slabs: bool,
}

#[derive(Clone, Debug)]
pub struct KnownJob {
    pub id: String,
    pub has_ended: bool,
}

/// How much memory a scheduler may hand out on this node.
#[derive(Clone, Debug)]
pub struct MemoryOffer {
    pub scheduler: Scheduler,
    pub bytes: u64,
    /// The setting that says so, and where it is.
    pub source: String,
    /// What the scheduler keeps back from that setting.
    pub reserved_bytes: u64,
    /// Gives the setting with this many bytes in place of its own.
    pub setting: fn(u64) -> String,
}

/// The largest holders of the node's memory at one moment. The field names are a stored format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holders {
    pub total_bytes: u64,
    pub by_owner: Vec<OwnerShare>,
}

impl OwnerShare {
    pub fn held_bytes(&self) -> u64 {
        self.bytes.saturating_sub(self.reclaimable_bytes)
    }
}

impl Account {
    pub fn of_class(&self, class: Class) -> u64 {
        self.by_owner.iter().filter(|share| share.class == class).map(|share| share.bytes).sum()
    }

    /// The kernel's memory that no cgroup is charged for and that cannot be reclaimed, or that nothing
    /// accounts for. A leak in the kernel or in a driver shows here.
    pub fn kernel_unreclaimable_bytes(&self) -> u64 {
        let is_kernels =
            |share: &&OwnerShare| matches!(share.class, Class::Kernel | Class::Unaccounted);
        self.by_owner.iter().filter(is_kernels).map(OwnerShare::held_bytes).sum()
    }

    /// Takes the ids of the jobs that run. One with no memory cgroup is charged to its scheduler's service.
    pub fn note_uncharged(&mut self, running: impl Iterator<Item = String>) {
        let charged =
            BTreeSet::from_iter(self.by_owner.iter().filter_map(|share| share.job.as_ref()));
        let uncharged = Vec::from_iter(running.filter(|id| !charged.contains(id)));
        if !uncharged.is_empty() {
            let jobs = count(uncharged.len(), "job has", "jobs have");
            self.notes
                .push(format!("{jobs} no memory cgroup, so that memory counts as a service's"));
        }
    }

    /// Gives a job at least the memory that it is known to have had a moment ago.
    pub fn put_back(&mut self, scheduler: Scheduler, id: &str, bytes: u64) {
        let (scheduler, job) = (Some(scheduler.name.to_owned()), Some(id.to_owned()));
        let is_its = |share: &mut OwnerShare| share.scheduler == scheduler && share.job == job;
        let now = self.by_owner.extract_if(.., is_its).map(|share| share.held_bytes()).sum();
        let owner = format!("{} job {id}", scheduler.as_deref().unwrap_or_default());
        let bytes = bytes.max(now);
        self.by_owner.push(OwnerShare {
            owner,
            class: Class::Job,
            scheduler,
            job,
            bytes,
            reclaimable_bytes: 0,
        });
    }

    pub fn holders(&self) -> Holders {
        let mut by_owner = self.by_owner.clone();
        by_owner.retain(|share| share.class != Class::Free && share.held_bytes() > 0);
        by_owner.sort_by_key(|share| std::cmp::Reverse(share.held_bytes()));
        by_owner.truncate(MAX_KEPT);
        Holders { total_bytes: self.total_bytes, by_owner }
    }

    /// Memory that is unaccounted for may be a driver's pool that shrinks on demand, so it does not count.
    /// Nor do the huge pages in use while a job runs, which may be that job's.
    pub fn shortage(&self, offer: &MemoryOffer) -> Option<Finding> {
        let has_job = self.by_owner.iter().any(|share| share.class == Class::Job);
        let held = |share: &OwnerShare| match share.class {
            Class::Job | Class::Free | Class::Unaccounted => 0,
            Class::Hugetlb if has_job => share.bytes.saturating_sub(self.hugetlb_used_bytes),
            _ => share.held_bytes(),
        };
        let supply = self.total_bytes.saturating_sub(self.by_owner.iter().map(held).sum());
        if supply >= offer.bytes - offer.bytes / TOLERANCE {
            return None;
        }
        let mut holders = Vec::from_iter(self.by_owner.iter().filter(|share| held(share) > 0));
        holders.sort_by_key(|share| std::cmp::Reverse(held(share)));
        let named =
            holders.iter().take(MAX_NAMED).map(|it| format!("{} {}", it.owner, bytes(held(it))));
        let evidence = format!(
            "jobs can have {} of the {} that {} offers; the rest is not reclaimable: {}",
            bytes(supply),
            bytes(offer.bytes),
            offer.source,
            list(named, holders.len())
        );
        let fix = holders.first().map_or("", |largest| match largest.class {
            Class::Hugetlb => "free the huge pages through `vm.nr_hugepages`, or ",
            Class::Leftover => {
                "have the users free what `cgsteward leftovers` and `cgsteward status` list, or "
            }
            Class::Dying => "see what `cgsteward dying` says pins the dying cgroups, or ",
            Class::Service => "restart or limit the largest service, or ",
            Class::Login => {
                "have the users free what `cgsteward ps` and `cgsteward leftovers` list, or "
            }
            _ => "look at the slab caches in `cgsteward memory`, or ",
        });
        let advice = format!("{fix}set {}", (offer.setting)(supply + offer.reserved_bytes));
        Some(offer.scheduler.finding(FindingKind::MemoryShort, evidence, advice))
    }
}

impl Holders {
    /// Drops the names, which are of others' work.
    pub fn keep_to_classes(&mut self) {
        let mut classes = Vec::<OwnerShare>::new();
        for share in std::mem::take(&mut self.by_owner) {
            if let Some(sum) = classes.iter_mut().find(|sum| sum.class == share.class) {
                sum.bytes += share.bytes;
                sum.reclaimable_bytes += share.reclaimable_bytes;
                continue;
            }
            let owner = match share.class {
                Class::Job => "jobs",
                Class::Leftover => "leftovers of ended jobs",
                Class::Service => "services",
                Class::Login => "logins",
                Class::Dying
                | Class::Kernel
                | Class::Hugetlb
                | Class::Unaccounted
                | Class::Free => &share.owner,
            };
            classes.push(OwnerShare {
                owner: owner.to_owned(),
                scheduler: None,
                job: None,
                ..share
            });
        }
        classes.sort_by_key(|share| std::cmp::Reverse(share.held_bytes()));
        self.by_owner = classes;
    }
}

impl fmt::Display for Holders {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = self.by_owner.iter().take(MAX_NAMED);
        let named = named.map(|share| format!("{} {}", share.owner, bytes(share.held_bytes())));
        write!(f, "the largest holders of its {} were: {}", bytes(self.total_bytes), list(named, 0))
    }
}
