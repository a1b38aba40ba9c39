//! Makes the two tables from what the kernel counts for the node, and for each cgroup.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use super::{Account, AccountQuery, Class, Kind, KindShare, OwnerShare};
use crate::domain::job::JobKey;

/// The node's counters, in bytes. None overlaps another, but for the parts that are named as such.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meminfo {
    pub total: u64,
    /// With the pages on each CPU's own list.
    pub free: u64,
    pub hugetlb: u64,
    /// A part of `hugetlb`.
    pub hugetlb_used: u64,
    pub anonymous: u64,
    pub tmpfs: u64,
    pub cache: u64,
    /// The part of `cache` that is not locked.
    pub cache_reclaimable: u64,
    pub slab: u64,
    pub slab_reclaimable: u64,
    pub percpu: u64,
    pub page_tables: u64,
    pub kernel_other: u64,
    pub kernel_other_reclaimable: u64,
}

/// What is charged to some cgroups, in bytes. The first two add up to all of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    /// Anonymous memory, cache and tmpfs.
    pub pages: u64,
    pub kernel: u64,
    /// A part of `pages`.
    pub tmpfs: u64,
    pub pages_reclaimable: u64,
    pub kernel_reclaimable: u64,
}

/// Whose a cgroup is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    /// Holds the name of its directory.
    Job(JobKey),
    Service(String),
    Login(String),
    /// A directory that holds jobs and no process. What its children do not have is that of removed ones.
    AboveJobs,
    /// The same for any other directory.
    Slice,
}

/// No place's charge is in another's.
pub type Charged = BTreeMap<Place, Charge>;

impl Charge {
    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            pages: with(self.pages, other.pages),
            kernel: with(self.kernel, other.kernel),
            tmpfs: with(self.tmpfs, other.tmpfs),
            pages_reclaimable: with(self.pages_reclaimable, other.pages_reclaimable),
            kernel_reclaimable: with(self.kernel_reclaimable, other.kernel_reclaimable),
        }
    }

    fn share(self, owner: impl Into<String>, class: Class) -> OwnerShare {
        let bytes = self.pages + self.kernel;
        let reclaimable_bytes = bytes.min(self.pages_reclaimable + self.kernel_reclaimable);
        OwnerShare {
            owner: owner.into(),
            class,
            scheduler: None,
            job: None,
            bytes,
            reclaimable_bytes,
        }
    }

    fn of_tmpfs(bytes: u64) -> Self {
        Self { pages: bytes, tmpfs: bytes, ..Self::default() }
    }
}

impl Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

/// Two cgroups are not read at the same moment, so a part can seem to be more than its whole.
impl Sub for Charge {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl Account {
    pub fn new(node: &Meminfo, charged: &Charged, query: &AccountQuery) -> Self {
        let by_kind = by_kind(node);
        let by_owner = by_owner(node, &by_kind, charged, query);
        Self {
            total_bytes: node.total,
            by_owner,
            by_kind,
            hugetlb_used_bytes: node.hugetlb_used,
            ..Self::default()
        }
    }
}

/// The counters are not read at one moment either. The least certain come last, and give way.
fn by_kind(node: &Meminfo) -> Vec<KindShare> {
    let kinds = [
        (Kind::Free, node.free, 0),
        (Kind::Hugetlb, node.hugetlb, 0),
        (Kind::Anonymous, node.anonymous, 0),
        (Kind::Tmpfs, node.tmpfs, 0),
        (Kind::Cache, node.cache, node.cache_reclaimable),
        (Kind::Slab, node.slab, node.slab_reclaimable),
        (Kind::Percpu, node.percpu, 0),
        (Kind::PageTables, node.page_tables, 0),
        (Kind::KernelOther, node.kernel_other, node.kernel_other_reclaimable),
        (Kind::Unaccounted, u64::MAX, 0),
    ];
    let mut left = node.total;
    let share = |(kind, bytes, reclaimable): (Kind, u64, u64)| {
        let bytes = bytes.min(left);
        left -= bytes;
        KindShare { kind, bytes, reclaimable_bytes: reclaimable.min(bytes) }
    };
    kinds.map(share).into()
}

fn by_owner(
    node: &Meminfo,
    by_kind: &[KindShare],
    charged: &Charged,
    query: &AccountQuery,
) -> Vec<OwnerShare> {
    let of = |kinds: &[Kind]| {
        let shares = by_kind.iter().filter(|share| kinds.contains(&share.kind));
        shares.fold((0, 0), |sum, share| (sum.0 + share.bytes, sum.1 + share.reclaimable_bytes))
    };
    let whole = |kind, owner, class| {
        Charge { pages: of(&[kind]).0, ..Charge::default() }.share(owner, class)
    };
    let mut shares = vec![
        whole(Kind::Free, "free", Class::Free),
        whole(Kind::Hugetlb, "huge pages", Class::Hugetlb),
    ];
    let mut dying = Charge::default();
    for (place, &charge) in charged {
        match place {
            Place::Job(key) => shares.push(of_job(key, charge, query, false)),
            Place::Service(name) => shares.push(charge.share(name, Class::Service)),
            Place::Login(user) => {
                shares.push(charge.share(format!("logins of {user}"), Class::Login))
            }
            Place::AboveJobs => {
                let tmpfs = charge.tmpfs.min(charge.pages);
                shares.extend(leftovers(tmpfs, query));
                dying = dying + (charge - Charge::of_tmpfs(tmpfs));
            }
            Place::Slice => dying = dying + charge,
        }
    }
    let (pages, pages_reclaimable) = of(&[Kind::Anonymous, Kind::Tmpfs, Kind::Cache]);
    let (kernel, kernel_reclaimable) =
        of(&[Kind::Slab, Kind::Percpu, Kind::PageTables, Kind::KernelOther]);
    let all = Charge { pages, kernel, tmpfs: 0, pages_reclaimable, kernel_reclaimable };
    let rest = charged.values().fold(all, |rest, &charge| rest - charge);
    shares.extend([
        dying.share("dying cgroups", Class::Dying),
        Charge { kernel: 0, kernel_reclaimable: 0, ..rest }.share("root cgroup", Class::Service),
        Charge { pages: 0, pages_reclaimable: 0, ..rest }.share("kernel", Class::Kernel),
        Charge { pages: node.total, ..Charge::default() }.share("unaccounted", Class::Unaccounted),
    ]);
    // A cgroup is also charged for kernel memory of no known kind, such as pipes. That has an owner here.
    let mut left = node.total;
    for share in &mut shares {
        share.bytes = share.bytes.min(left);
        share.reclaimable_bytes = share.reclaimable_bytes.min(share.bytes);
        left -= share.bytes;
    }
    shares.retain(|share| share.bytes > 0 || matches!(share.class, Class::Job | Class::Free));
    shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
    shares
}

fn of_job(key: &JobKey, charge: Charge, query: &AccountQuery, is_gone: bool) -> OwnerShare {
    let known = query.jobs.get(key).filter(|_| !is_gone);
    let id = known.map_or_else(|| key.name.to_string(), |job| job.id.clone());
    let name = format!("{} job {id}", key.scheduler.name);
    let share = match is_gone || known.is_some_and(|job| job.has_ended) {
        true => charge.share(format!("leftovers of {name}"), Class::Leftover),
        false => charge.share(name, Class::Job),
    };
    OwnerShare { scheduler: Some(key.scheduler.name.to_owned()), job: Some(id), ..share }
}

/// Shares out the tmpfs pages of removed jobs. The census may be old, so it only says whose they are.
fn leftovers(mut tmpfs: u64, query: &AccountQuery) -> Vec<OwnerShare> {
    let mut shares = Vec::new();
    for (key, &bytes) in &query.dying_tmpfs {
        let bytes = bytes.min(tmpfs);
        tmpfs -= bytes;
        shares.push(of_job(key, Charge::of_tmpfs(bytes), query, true));
    }
    shares.push(Charge::of_tmpfs(tmpfs).share("leftovers of other ended jobs", Class::Leftover));
    shares
}
