//! Pins the probes that follow descent and trace files, so that they go on while no daemon runs.
//!
//! aya reuses a pinned map whatever it holds. So a daemon takes the pins over only if they are the very
//! ones that the last daemon has named, and it would load the same programs. Otherwise it removes them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::links::{FdLink, PinnedLink};
use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use super::descent::DESCENT_PROBES;
use super::exits::SIGNAL_PROBE;
use super::file_hooks::is_file_program;
use super::{MapSizes, Programs, object};

/// Each map that a pinned program uses, but for its constants.
pub(super) const PINNED_MAPS: [&str; 20] = [
    "AYA_LOGS",
    "DAEMON_COUNTS",
    "DESCENT",
    "ENDED",
    "EVENTS",
    "EXITED",
    "FILES",
    "FIRST",
    "KERNEL_COUNTS",
    "LAUNCH",
    "LOST",
    "MARKS",
    "MIGRATION",
    "OVERFLOWS",
    "ROOT",
    "SCRATCH",
    "SENDERS",
    "SETTINGS",
    "TALLIES",
    "TRACING",
];

/// A site may keep other pins in the same directory.
const PREFIX: &str = "cgsteward_";

/// A directory on a BPF filesystem, which no other daemon uses while this lives.
#[derive(Clone)]
pub struct Pins {
    directory: PathBuf,
    _lock: Arc<File>,
}

/// Tells one set of pins from any other of this boot. The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct PinnedSet {
    /// Of the object, and of all that the loader changes in it.
    digest: u64,
    /// The kernel's id of each program's link.
    links: BTreeMap<String, u32>,
}

impl Pins {
    pub fn lock(directory: &Path) -> Result<Self> {
        let lock = File::open(directory).with_context(|| format!("cannot open {directory:?}"))?;
        let is_bpffs = rustix::fs::fstatfs(&lock)?.f_type == libc::BPF_FS_MAGIC;
        ensure!(is_bpffs, "{directory:?} is not on a BPF filesystem");
        lock.try_lock().with_context(|| format!("cannot lock {directory:?}"))?;
        Ok(Self { directory: directory.to_owned(), _lock: Arc::new(lock) })
    }

    /// Takes the name of a map or of a program.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{PREFIX}{name}"))
    }

    /// The kernel then frees whatever no daemon has open.
    pub fn clear(&self) -> Result<()> {
        self.retain(|_| false)
    }

    fn retain(&self, is_kept: impl Fn(&str) -> bool) -> Result<()> {
        for entry in fs::read_dir(&self.directory)? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if name.to_string_lossy().strip_prefix(PREFIX).is_some_and(|name| !is_kept(name)) {
                fs::remove_file(&path).with_context(|| format!("cannot remove {path:?}"))?;
            }
        }
        Ok(())
    }
}

impl Programs {
    /// Replaces whatever is pinned. The probes are pinned as they are attached.
    pub fn load_and_pin(sizes: MapSizes, pins: &Pins) -> Result<Self> {
        pins.clear()?;
        Self::load_with(sizes, Some(pins.clone()))
    }

    /// The pinned probes count as attached from then on.
    pub fn take_over(sizes: MapSizes, pins: &Pins, earlier: &PinnedSet) -> Result<Self> {
        let mut links = BTreeMap::new();
        for (name, &id) in &earlier.links {
            let link = PinnedLink::from_pin(pins.path(name)).map(FdLink::from);
            let link = link.map_err(|_| anyhow!("they are no longer pinned"))?;
            ensure!(link.info()?.id() == id, "another daemon has replaced them");
            links.insert(name.clone(), link);
        }
        for name in PINNED_MAPS {
            ensure!(pins.path(name).exists(), "the map {name} is not pinned");
        }
        pins.retain(|name| PINNED_MAPS.contains(&name) || links.contains_key(name))?;
        let programs = Self::load_with(sizes, Some(pins.clone()))?;
        ensure!(
            programs.digest() == earlier.digest,
            "the kernel programs or the sizes of their maps have changed"
        );
        Ok(Self { links, ..programs })
    }

    /// The program stays attached for as long as its link is kept.
    pub(super) fn keep_link(&mut self, name: &str, link: impl Into<FdLink>) -> Result<()> {
        let mut link = link.into();
        if let Some(pins) = self.pins.as_ref().filter(|_| outlives_the_daemon(name)) {
            link = link.pin(pins.path(name)).with_context(|| format!("cannot pin {name}"))?.into();
        }
        self.links.insert(name.to_owned(), link);
        Ok(())
    }

    pub(super) fn drop_link(&mut self, name: &str) {
        if let Some((_, pins)) = self.links.remove(name).zip(self.pins.as_ref()) {
            // It may have no pin.
            fs::remove_file(pins.path(name)).ok();
        }
    }

    pub fn pinned_set(&self) -> Result<PinnedSet> {
        let pinned = self.links.iter().filter(|(name, _)| outlives_the_daemon(name));
        let links = pinned.map(|(name, link)| Ok((name.clone(), link.info()?.id())));
        Ok(PinnedSet { digest: self.digest(), links: links.collect::<Result<_>>()? })
    }

    fn digest(&self) -> u64 {
        let MapSizes { ring_buffer_bytes, processes, files } = self.sizes;
        let mut hasher = DefaultHasher::new();
        hasher.write(object());
        hasher.write(self.layout.table().as_bytes());
        hasher.write([ring_buffer_bytes, processes, files].as_bytes());
        hasher.finish()
    }
}

impl PinnedSet {
    pub fn traces_files(&self) -> bool {
        self.links.keys().any(|name| is_file_program(name))
    }
}

/// The other probes only give hints, for which the next daemon's first scan makes up.
fn outlives_the_daemon(program: &str) -> bool {
    DESCENT_PROBES.contains(&program)
        || ["attach", "attach_origin", SIGNAL_PROBE].contains(&program)
        || is_file_program(program)
}
