//! Drains dying cgroups by dropping just their own pages from the cache, file by file.
//!
//! This needs no protection for running jobs, since it names only pages that it has just found
//! charged to a dying cgroup, in files that no process is using.

use std::collections::{BTreeSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::mpsc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::drain::StopCheck;
use crate::domain::ids::CgroupId;
use crate::domain::outcome::ReclaimStop;
use crate::kernel::ebpf::LendPrograms;
use crate::kernel::ebpf::cache::{CachedFile, Lists};
use crate::kernel::host_files::{HostFiles, Location};
use crate::kernel::{now, system};

/// How long a filesystem gets for one file before the drain goes on without it.
const FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// The filesystems that a thread of ours is waiting for. One that hangs so keeps only one thread.
static BUSY_DEVICES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Returns why it stopped before it had tried every dying cgroup below the ancestor.
pub fn drain(
    ancestor: CgroupId,
    programs: &LendPrograms,
    should_stop: &mut StopCheck,
) -> io::Result<Option<ReclaimStop>> {
    let (numa_nodes, host) = (system::numa_nodes(), HostFiles::read()?);
    let dying = programs().and_then(|mut lent| lent.dying_with_cache(ancestor, &numa_nodes));
    let mut dying = dying.map_err(io::Error::other)?;
    // No cgroup with slow files can then keep the same others waiting, one drain after another.
    fastrand::shuffle(&mut dying);
    // One walk is bounded, so a cgroup goes to the back for another until one has freed nothing.
    let mut queue: VecDeque<_> = dying.into_iter().map(|memcg| (memcg, None)).collect();
    let (hasher, mut stalled) = (RandomState::new(), false);
    while let Some((memcg, earlier)) = queue.pop_front() {
        if let Some(reason) = should_stop()? {
            return Ok(Some(reason));
        }
        let files = programs().and_then(|lent| lent.cached_files(memcg, &numa_nodes, Lists::Cache));
        let files = files.map_err(io::Error::other)?;
        let parts = Vec::from_iter(files.iter().map(|file| (file.id, &file.byte_ranges)));
        let fingerprint = Some(hasher.hash_one(parts));
        if files.is_empty() || fingerprint == earlier {
            continue;
        }
        for file in files {
            if let Some(reason) = should_stop()? {
                return Ok(Some(reason));
            }
            let names = programs().and_then(|lent| lent.names_if_unused(&file));
            let locations = host.locate(file.id, &names.map_err(io::Error::other)?);
            if let Some(location) = locations.into_iter().next() {
                stalled |= !drop_cache(location, file)?;
            }
        }
        queue.push_back((memcg, fingerprint));
    }
    Ok(stalled.then_some(ReclaimStop::SlowFilesystem))
}

/// False if its filesystem has not answered in time. A file that cannot be opened keeps its pages,
/// as one that is in use does.
fn drop_cache(location: Location, file: CachedFile) -> io::Result<bool> {
    let Some(turn) = DeviceTurn::take(file.id.device) else { return Ok(false) };
    let ((done, finished), deadline) = (mpsc::channel(), now() + FILE_TIMEOUT);
    thread::Builder::new().spawn(move || {
        location.drop_cache(&file.byte_ranges, deadline).ok();
        drop(turn);
        done.send(()).ok();
    })?;
    Ok(finished.recv_timeout(FILE_TIMEOUT).is_ok())
}

struct DeviceTurn(u64);

impl DeviceTurn {
    fn take(device: u64) -> Option<Self> {
        let is_free = busy_devices().insert(device);
        is_free.then(|| Self(device))
    }
}

impl Drop for DeviceTurn {
    fn drop(&mut self) {
        busy_devices().remove(&self.0);
    }
}

fn busy_devices() -> MutexGuard<'static, BTreeSet<u64>> {
    BUSY_DEVICES.lock().unwrap_or_else(PoisonError::into_inner)
}
