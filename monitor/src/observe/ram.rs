//! Reads who has the node's memory: the kernel's totals, and the charge of each job, service and user.

use std::io;

use anyhow::{Context, Result};

use super::memory::memory_root;
use crate::domain::ids::Uid;
use crate::domain::job::decimal;
use crate::domain::layout::{MAX_DEPTH, Role, is_systemd_unit};
use crate::domain::path::CgroupPath;
use crate::domain::ram::{Account, AccountQuery, Charge, Charged, Place};
use crate::domain::roots::{Root, Roots};
use crate::domain::scheduler::Schedulers;
use crate::domain::text::Printable;
use crate::kernel::dir::{Dir, value_of};
use crate::kernel::{self, OrGone, accounts, meminfo};

/// The charges of any more cgroups are left with their parents.
const MAX_CGROUPS: usize = 20_000;
const MAX_SLABS: usize = 5;

pub fn read(roots: &Roots, schedulers: &Schedulers, query: &AccountQuery) -> Result<Account> {
    let (started, mut notes) = (kernel::thread_cpu_time(), Vec::new());
    let mut charged = Charged::new();
    match memory_root(roots) {
        Ok(first) => {
            for root in roots.iter().filter(|root| root.hierarchy == first.hierarchy) {
                let mut reader =
                    Reader { root, schedulers, query, charged: &mut charged, room: MAX_CGROUPS };
                let top = Dir::open(root, &root.top);
                top.and_then(|top| reader.add(&top, &root.top))
                    .context("cannot read the memory cgroups")?;
                if reader.room == 0 {
                    notes.push(format!(
                        "the cgroups after the first {MAX_CGROUPS} are counted as dying"
                    ));
                }
                if root.top != CgroupPath::root() {
                    notes.push(format!(
                        "all that is outside {} is counted as the root cgroup's",
                        root.show(&root.top)
                    ));
                }
            }
        }
        Err(error) => notes.push(format!("{error}, so no owner is known")),
    }
    let node = meminfo::read().context("cannot read /proc/meminfo")?;
    let slabs = if query.wants_slabs { meminfo::slab_caches() } else { Ok(Vec::new()) };
    let slabs =
        slabs.inspect_err(|error| notes.push(format!("cannot read /proc/slabinfo: {error}")));
    Ok(Account {
        slabs: slabs.into_iter().flatten().take(MAX_SLABS).collect(),
        notes,
        cost: kernel::thread_cpu_time().saturating_sub(started),
        ..Account::new(&node, &charged, query)
    })
}

struct Reader<'a> {
    root: &'a Root,
    schedulers: &'a Schedulers,
    query: &'a AccountQuery,
    charged: &'a mut Charged,
    /// How many more cgroups may be read.
    room: usize,
}

impl Reader<'_> {
    /// Gives the charge of a cgroup and all below it to their owners, and returns it.
    fn add(&mut self, dir: &Dir, path: &CgroupPath) -> io::Result<Charge> {
        let is_root = *path == CgroupPath::root();
        let whole = if is_root { Some(Charge::default()) } else { self.charge(dir).or_gone()? };
        // It has gone, or has no memory controller and is counted in its parent.
        let Some(whole) = whole else { return Ok(Charge::default()) };
        let (place, is_divided) = self.place(path);
        let mut children = Charge::default();
        if is_divided && path.components().count() < MAX_DEPTH {
            for name in dir.children().or_gone()?.unwrap_or_default() {
                if self.room > 0
                    && let Some(child) = dir.child(&name).or_gone()?
                {
                    self.room -= 1;
                    children = children + self.add(&child, &path.join(&name))?;
                }
            }
        }
        if !is_root {
            let place = match place {
                // Its children have no memory cgroups, so what it has is theirs.
                Place::AboveJobs | Place::Slice if self.hides_children(dir) => self.service(path),
                place => place,
            };
            let sum = self.charged.entry(place).or_default();
            *sum = *sum + (whole - children);
        }
        Ok(whole)
    }

    fn hides_children(&self, dir: &Dir) -> bool {
        match self.root.is_unified() {
            true => {
                dir.read("cgroup.subtree_control").is_ok_and(|all| !all.contains("memory"))
                    && dir.is_populated().is_ok_and(|it| it == Some(true))
            }
            false => dir.processes().is_ok_and(|own| !own.is_empty()),
        }
    }

    /// Whose the cgroup is, and whether its children can be another's.
    fn place(&self, path: &CgroupPath) -> (Place, bool) {
        let name = path.name();
        let uid =
            name.strip_prefix(b"user-").and_then(|rest| decimal(rest.strip_suffix(b".slice")?));
        let is_above_jobs = || {
            let mut bases =
                self.query.bases.iter().filter(|base| base.hierarchy == self.root.hierarchy);
            bases.any(|base| base.path.is_within(path))
        };
        match (self.schedulers.classify(path), uid) {
            (Some(Role::Job(dir)), _) => (Place::Job(dir.key), false),
            (Some(Role::Base(_) | Role::JobParent { .. }), _) => (Place::AboveJobs, true),
            (None, Some(uid)) => (Place::Login(accounts::user_name(Uid(uid))), false),
            (None, None) if name.ends_with(b".slice") || *path == self.root.top => {
                (Place::Slice, true)
            }
            (None, None) => (self.service(path), is_above_jobs()),
        }
    }

    /// It goes by its systemd unit, or else by its path.
    fn service(&self, path: &CgroupPath) -> Place {
        let unit = path.components().rfind(|name| is_systemd_unit(name));
        let is_own = |unit: &&[u8]| !unit.ends_with(b".slice") || *unit == path.name();
        Place::Service(Printable(unit.filter(is_own).unwrap_or(path.as_bytes())).to_string())
    }

    fn charge(&self, dir: &Dir) -> io::Result<Charge> {
        let is_v2 = self.root.is_unified();
        let usage = dir.read(if is_v2 { "memory.current" } else { "memory.usage_in_bytes" })?;
        let (usage, stat) =
            (usage.parse::<u64>().map_err(io::Error::other)?, dir.read("memory.stat")?);
        let value = |v2, v1| value_of(&stat, if is_v2 { v2 } else { v1 }).unwrap_or(0);
        let pages = value("anon", "total_rss") + value("file", "total_cache");
        // With `memory_hugetlb_accounting` the usage has huge pages too, which are listed by themselves.
        let kernel = usage.saturating_sub(pages + value("hugetlb", "hugetlb"));
        Ok(Charge {
            pages,
            kernel,
            tmpfs: value("shmem", "total_shmem"),
            pages_reclaimable: value("active_file", "total_active_file")
                + value("inactive_file", "total_inactive_file"),
            // v1 does not say which of it is reclaimable. Nearly all of a large charge is dentries and inodes.
            kernel_reclaimable: if is_v2 { value("slab_reclaimable", "") } else { kernel },
        })
    }
}
