//! Frees the pages that keep removed memory cgroups alive, and spares the cache of live jobs.

mod drain;
mod files;
mod protection;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use self::protection::Protection;
pub use self::protection::{has_records, left_raised, recover};
use super::audit::AuditRecord;
use super::guard::{Guard, Preconditions};
use super::shutdown::Shutdown;
use super::{Attempt, Executor, OpenCgroup, failure};
use crate::domain::action::{Action, Reclaim};
use crate::domain::evidence::Tree;
use crate::domain::ids::CgroupId;
use crate::domain::job::JobKey;
use crate::domain::layout::{JobDir, Role};
use crate::domain::outcome::{Busy, ReclaimStop, Refusal};
use crate::domain::roots::Roots;
use crate::domain::supervisors::Liveness;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::walk::Walk;
use crate::kernel::{ebpf, now};
use crate::scheduler::Registry;
use crate::scheduler::supervisors::SupervisorCache;

/// How long one reclaim on a parent may take, and one on a leaked job before its rmdir.
const PARENT_TIME_LIMIT: Duration = Duration::from_secs(20);
const JOB_TIME_LIMIT: Duration = Duration::from_secs(2);
/// Milliseconds to wait after each pass over a job that has pages still to be written.
const WRITEBACK_PAUSES: [u64; 5] = [10, 20, 40, 80, 0];

impl Executor {
    /// Tells `progress` how many bytes are still charged, as it goes.
    pub fn reclaim(
        &self,
        roots: &Roots,
        action: &Action,
        reclaim: &Reclaim,
        programs: &LendPrograms,
        progress: &dyn Fn(u64),
    ) -> Attempt {
        let top = OpenCgroup::open_all(roots, action.subject())?.pop().ok_or(Refusal::Gone)?;
        let reclaimer = Reclaimer::prepare(top, roots, &self.registry, &reclaim.ended, programs)?;
        let mut intent = AuditRecord::intent(action, roots);
        intent.method = Some(reclaimer.method());
        self.audited(action, intent, |_| reclaimer.run(&self.shutdown, programs, progress))
    }
}

/// Reclaims on the nearest living ancestor of dying cgroups.
struct Reclaimer<'a> {
    top: OpenCgroup<'a>,
    roots: &'a Roots,
    registry: &'a Registry,
    cache: SupervisorCache,
    ended: &'a BTreeSet<JobKey>,
    live: LiveCgroups,
    method: Method,
}

enum Method {
    /// The kernel reclaims from all that is below the ancestor and is not protected.
    Kernel(Option<Protection>),
    FileByFile,
}

/// What is alive below the parent, down to the tops of jobs.
#[derive(PartialEq, Eq)]
struct LiveCgroups {
    cgroups: BTreeSet<CgroupId>,
    /// Someone whose cache must be spared.
    living: Option<String>,
}

impl<'a> Reclaimer<'a> {
    /// Finds out whether it can be done now, and changes nothing.
    pub fn prepare(
        top: OpenCgroup<'a>,
        roots: &'a Roots,
        registry: &'a Arc<Registry>,
        ended: &'a BTreeSet<JobKey>,
        programs: &LendPrograms,
    ) -> Attempt<Self> {
        let cannot = |error: io::Error| failure("read", roots, top.cgroup, &error);
        let mut cache = SupervisorCache::new(registry);
        let live = LiveCgroups::of(&top, (roots, registry), &mut cache, ended).map_err(cannot)?;
        let file_by_file = || {
            let checked = programs().and_then(|mut lent| lent.check_cached_files());
            checked.map(|()| Method::FileByFile).map_err(|error| ebpf::brief(&error).to_string())
        };
        let method = match &live.living {
            _ if !drain::is_supported(&top) => file_by_file().map_err(|lack| {
                let error = format!("there is no memory.reclaim, and {lack}");
                failure("reclaim in", roots, top.cgroup, &io::Error::other(error))
            })?,
            Some(living) => match Protection::plan(&top).map_err(cannot)? {
                Ok(protection) => Method::Kernel(Some(protection)),
                Err(reason) => file_by_file().map_err(|lack| Busy::Unprotectable {
                    living: living.clone(),
                    reason,
                    lack,
                })?,
            },
            None => Method::Kernel(None),
        };
        Ok(Self { top, roots, registry, cache, ended, live, method })
    }

    pub fn method(&self) -> &'static str {
        match self.method {
            Method::FileByFile => "fadvise",
            Method::Kernel(_) if self.top.root.is_unified() => "memory.reclaim",
            Method::Kernel(_) => "memory.force_empty",
        }
    }

    /// Tells `progress` how many bytes are still charged, as it goes.
    pub fn run(
        self,
        shutdown: &Shutdown,
        programs: &LendPrograms,
        progress: &dyn Fn(u64),
    ) -> Attempt {
        let Self { top, roots, registry, mut cache, ended, live, method } = self;
        let cannot = |error: io::Error| failure("reclaim in", roots, top.cgroup, &error);
        let conclude = |stopped: io::Result<Option<ReclaimStop>>| match stopped.map_err(cannot)? {
            Some(reason) => Err(Busy::ReclaimStopped(reason).into()),
            None => Ok(()),
        };
        let Method::Kernel(protection) = method else {
            let deadline = now() + PARENT_TIME_LIMIT;
            return conclude(files::drain(top.dir.id, programs, &mut || {
                drain::charged(&top).inspect(|&bytes| progress(bytes)).ok();
                let stopping = shutdown.check().is_err().then_some(ReclaimStop::Stopping);
                Ok(stopping.or((now() > deadline).then_some(ReclaimStop::TimeUp)))
            }));
        };
        let lock = protection::try_lock().map_err(cannot)?;
        let lock = lock.ok_or(Busy::AnotherReclaim)?;
        let recorded = protection
            .map(|protection| protection.record(&lock, &top, roots))
            .transpose()
            .map_err(cannot)?;
        let mut should_stop = || -> io::Result<Option<ReclaimStop>> {
            drain::charged(&top).inspect(|&bytes| progress(bytes)).ok();
            let now = LiveCgroups::of(&top, (roots, registry), &mut cache, ended)?;
            let arrived =
                !now.cgroups.is_subset(&live.cgroups) || now.living.is_some() && recorded.is_none();
            // An rmdir of the parent itself would wait for us, with the kernel's cgroup lock held.
            let leaving = !top.root.is_unified() && now != live;
            Ok(match shutdown.check().is_err() {
                true => Some(ReclaimStop::Stopping),
                false => (arrived || leaving).then_some(ReclaimStop::JobCameOrWent),
            })
        };
        conclude(drain::drain(&top, recorded.as_ref(), PARENT_TIME_LIMIT, &mut should_stop))
    }
}

/// Reclaims what a leaked job has left, so that its rmdir leaves nothing dying. Call it unlocked.
pub fn before_removal(
    top: &OpenCgroup,
    preconditions: &Preconditions,
    guard: &mut Guard,
) -> io::Result<()> {
    let deadline = now() + JOB_TIME_LIMIT;
    let mut should_stop = || {
        let stopping = guard.shutdown.check().is_err().then_some(ReclaimStop::Stopping);
        Ok(stopping.or((!guard.still_holds(preconditions)).then_some(ReclaimStop::JobCameOrWent)))
    };
    // The kernel answers a dirty page by starting to write it, so only a later pass can free it.
    for pause in WRITEBACK_PAUSES {
        if !drain::charged(top).is_ok_and(|bytes| bytes > 0) || !drain::is_supported(top) {
            break;
        }
        let unwritten = drain::has_unwritten_pages(top)?;
        let stopped = drain::drain(top, None, deadline.since(now()), &mut should_stop)?;
        if stopped.is_some() || !unwritten {
            break;
        }
        std::thread::sleep(Duration::from_millis(pause));
    }
    Ok(())
}

impl LiveCgroups {
    fn of(
        top: &OpenCgroup,
        (roots, registry): (&Roots, &Registry),
        cache: &mut SupervisorCache,
        ended: &BTreeSet<JobKey>,
    ) -> io::Result<Self> {
        let supervisors = cache.update();
        let mut found = Self { cgroups: BTreeSet::new(), living: None };
        let mut walk = Walk::new(top.dir.refreshed()?);
        while walk.enter_next()?.is_some() {
            found.cgroups.insert(walk.dir().id);
            let path = walk.path(&top.cgroup.path);
            let holds_daemons = || match path.parent().and_then(|base| registry.classify(&base)) {
                Some(Role::Base(owner)) => {
                    owner.daemons_cgroup.is_some_and(|name| name.as_bytes() == path.name())
                }
                _ => false,
            };
            match registry.classify(&path) {
                Some(Role::Job(JobDir { key, .. })) => {
                    let tree = [Tree::new(top.root.cgroup(path), walk.dir().id, None)];
                    let life = || {
                        registry.driver(key.scheduler).liveness(&key, &tree, (roots, &supervisors))
                    };
                    if !ended.contains(&key) || life().liveness != Liveness::Absent {
                        found.living = Some(key.to_string());
                    }
                    walk.skip_children();
                }
                // The scheduler's own daemons are always there.
                _ if holds_daemons() => {}
                _ if found.living.is_none() && !walk.dir().processes()?.is_empty() => {
                    found.living = Some(format!("what runs in {path}"));
                }
                _ => {}
            }
        }
        Ok(found)
    }
}
