//! Drains dying cgroups by dropping just their own pages from the cache, file by file.
//!
//! This needs no protection for running jobs, since no page that is charged to one is touched.

use std::collections::BTreeSet;
use std::io;
use std::sync::mpsc;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::Result;

use super::drain::StopCheck;
use crate::domain::ids::CgroupId;
use crate::domain::outcome::ReclaimStop;
use crate::kernel::ebpf::Programs;
use crate::kernel::ebpf::cache::{CachedFile, MemcgHandle};
use crate::kernel::page_cache::HostFiles;
use crate::kernel::system;

/// How long a filesystem gets for one file before the drain goes on without it.
const FILE_TIMEOUT: Duration = Duration::from_secs(5);

/// The filesystems that a thread of ours is waiting for. One that hangs so keeps only one thread.
static BUSY_DEVICES: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());

/// Lends the kernel programs. The census needs them too, so they are never held across I/O.
pub type LendPrograms<'a> = dyn Fn() -> Result<MutexGuard<'a, Programs>> + 'a;

/// Returns why it stopped before it had tried every dying cgroup below the ancestor.
pub fn drain(
    ancestor: CgroupId,
    programs: &LendPrograms,
    should_stop: &mut StopCheck,
) -> io::Result<Option<ReclaimStop>> {
    let numa_nodes = system::numa_nodes();
    let dying = programs().and_then(|mut lent| lent.dying_with_cache(ancestor, &numa_nodes));
    let cached = |memcg: MemcgHandle| programs()?.cached_files(memcg, &numa_nodes);
    let host = HostFiles::read()?;
    for memcg in dying.map_err(io::Error::other)? {
        // One walk is bounded, so a large cache takes several, until one frees nothing.
        let mut earlier = Vec::new();
        loop {
            let files = cached(memcg).map_err(io::Error::other)?;
            let found =
                Vec::from_iter(files.iter().map(|file| (file.id, file.byte_ranges.clone())));
            if found == earlier {
                break;
            }
            earlier = found;
            for file in files {
                if let Some(reason) = should_stop()? {
                    return Ok(Some(reason));
                }
                drop_cache(&host, file)?;
            }
        }
    }
    Ok(None)
}

/// A file that cannot be found or opened keeps its pages, as one that is in use does.
fn drop_cache(
    host: &HostFiles,
    CachedFile { id, names, byte_ranges }: CachedFile,
) -> io::Result<()> {
    let Some(location) = host.locate(id, &names) else { return Ok(()) };
    let Some(turn) = DeviceTurn::take(id.device) else { return Ok(()) };
    let (done, finished) = mpsc::channel::<()>();
    thread::Builder::new().spawn(move || {
        location.drop_cache(&byte_ranges).ok();
        drop((turn, done));
    })?;
    finished.recv_timeout(FILE_TIMEOUT).ok();
    Ok(())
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
