//! Loads the kernel programs, which `cargo xtask build-ebpf` builds from `monitor-ebpf`.
//!
//! Vendors backport features, so nothing here goes by the kernel's version. Each program names the
//! fields that it reads and is loaded by itself, so that what a kernel lacks costs only that program.

mod btf;
pub mod cache;
mod census;
pub mod descent;
mod device_rules;
pub mod exits;
pub mod feed;
pub mod file_hooks;
pub mod files;
pub mod journal;
pub mod pins;
pub mod probes;
mod refusal;
pub mod shares;
pub mod tmpfs;

use std::collections::BTreeMap;
use std::sync::MutexGuard;

use anyhow::{Context, Result, anyhow};
use aya::maps::{Array, Map, MapError};
use aya::programs::links::FdLink;
use aya::programs::{Program, RawTracePoint};
use aya::{Ebpf, EbpfLoader, RawTracePointRunOptions, TestRun, VerifierLogLevel};
use cgsteward_ebpf::Field;
use cgsteward_ebpf::cache::FilePath;
use cgsteward_ebpf::shares::Pool;
use zerocopy::FromBytes;

use self::btf::Layout;
pub use self::feed::{Batch, Feed};
use self::pins::{PINNED_MAPS, Pins};
use self::refusal::explain_load;
use crate::domain::descent::MAX_LINEAGES;
use crate::domain::ids::FileId;
use crate::domain::path::CgroupPath;

/// The programs log only why they lost an event, and those are counted elsewhere.
const LOG_BYTES: u32 = 16 << 10;

/// Dropping this detaches the probes that are not pinned.
pub struct Programs {
    ebpf: Ebpf,
    layout: Layout,
    sizes: MapSizes,
    /// By the program's name. A kprobe's link stays with its program.
    links: BTreeMap<String, FdLink>,
    pins: Option<Pins>,
}

/// Lends the kernel programs. Several tasks need them, so they are never held across I/O.
pub type LendPrograms<'a> = dyn Fn() -> Result<MutexGuard<'a, Programs>> + 'a;

#[derive(Clone, Copy)]
pub struct MapSizes {
    pub ring_buffer_bytes: u32,
    /// Only a daemon fills these two. With no room for files, their probes are not attached.
    pub processes: u32,
    pub files: u32,
}

impl MapSizes {
    /// In the order of [`Pool`].
    fn capacities(self) -> [u32; Pool::COUNT] {
        if self.files == 0 {
            [self.processes, 1, 1]
        } else {
            [self.processes, self.files, self.processes]
        }
    }
}

/// A program that is attached to nothing, and that we run ourselves.
struct OnDemand {
    name: &'static str,
    fields: &'static [&'static [Field]],
}

impl Programs {
    pub fn load(sizes: MapSizes) -> Result<Self> {
        Self::load_with(sizes, None)
    }

    /// Uses the maps that are pinned, and pins the others.
    fn load_with(sizes: MapSizes, pins: Option<Pins>) -> Result<Self> {
        let layout = Layout::read().context("cannot read the kernel's BTF")?;
        // If this fails and matters, so does the load.
        super::system::unlimit_locked_memory().ok();
        let capacities @ [processes, files, tallies] = sizes.capacities();
        let lineages = if sizes.files == 0 { 1 } else { MAX_LINEAGES.try_into()? };
        let (mut loader, fields) = (EbpfLoader::new(), layout.table());
        if let Some(pins) = &pins {
            PINNED_MAPS.iter().fold(&mut loader, |it, name| it.map_pin_path(name, pins.path(name)));
        }
        let loaded = loader
            // The object has no CO-RE relocations.
            .btf(None)
            // Any signal makes a load fail, and aya's second try with a whole log is ten times as slow.
            .verifier_log_level(VerifierLogLevel::STATS)
            .override_global("FIELDS", &fields, true)
            .override_global("CAPACITIES", &capacities, true)
            .map_max_entries("EVENTS", sizes.ring_buffer_bytes)
            .map_max_entries("AYA_LOGS", LOG_BYTES)
            .map_max_entries("DESCENT", processes)
            // An LRU map sets 128 entries aside for each CPU, and `processes` grows by 1,024.
            .map_max_entries("EXITED", processes.div_ceil(4))
            .map_max_entries("SENDERS", processes.div_ceil(8))
            .map_max_entries("ENDED", processes.div_ceil(8))
            .map_max_entries("FILES", files)
            .map_max_entries("TALLIES", tallies)
            .map_max_entries("FIRST", lineages)
            .load(object());
        let ebpf = loaded.context(match super::is_root() {
            true => "cannot load the kernel programs",
            false => "cannot load the kernel programs without root, or CAP_BPF and CAP_PERFMON",
        })?;
        Ok(Self { ebpf, layout, sizes, links: BTreeMap::new(), pins })
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))
    }

    fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        let map = self.ebpf.take_map(name);
        Ok(map.with_context(|| format!("the object has no map {name}"))?.try_into()?)
    }

    /// Detaches and unloads whichever of these programs are loaded.
    fn unload(&mut self, names: impl IntoIterator<Item = impl AsRef<str>>) {
        for name in names {
            self.drop_link(name.as_ref());
            // This fails only for a program that is not loaded.
            let _ = match self.ebpf.program_mut(name.as_ref()) {
                Some(Program::RawTracePoint(program)) => program.unload(),
                Some(Program::FEntry(program)) => program.unload(),
                Some(Program::Lsm(program)) => program.unload(),
                _ => Ok(()),
            };
        }
    }

    /// Loads it, unless that has been done.
    fn prepare(&mut self, &OnDemand { name, fields }: &OnDemand) -> Result<()> {
        self.layout.require(fields)?;
        let program: &mut RawTracePoint = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            explain_load(name, program.load())?;
        }
        Ok(())
    }

    fn run(&self, program: &OnDemand, arguments: &[u64]) -> Result<u32> {
        let program: &RawTracePoint =
            self.ebpf.program(program.name).context("no such program")?.try_into()?;
        let mut options = RawTracePointRunOptions::new();
        options.args[..arguments.len()].copy_from_slice(arguments);
        let result = program.test_run(options);
        Ok(result.context("the kernel cannot run a raw tracepoint program on demand")?.return_value)
    }

    /// What the last run left in a map.
    fn slot<T: FromBytes, const BYTES: usize>(&self, map: &str) -> Result<T> {
        let array: Array<_, [u8; BYTES]> = self.ebpf.map(map).context("no such map")?.try_into()?;
        T::read_from_bytes(&array.get(&0, 0)?).map_err(|_| anyhow!("{map} has the wrong size"))
    }
}

fn object() -> &'static [u8] {
    aya::include_bytes_aligned!("programs.o")
}

/// The programs climb from a name to the root, and so write each path with its last name first.
fn path_from_last_name(text: &[u8]) -> CgroupPath {
    let names = text.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
    names.fold(CgroupPath::root(), |path, name| path.join(name))
}

fn file_names(path: &FilePath) -> Vec<Vec<u8>> {
    let text = path.text.get(..path.length as usize);
    path_from_last_name(text.unwrap_or_default()).components().map(<[u8]>::to_vec).collect()
}

/// Takes the kernel's own `dev_t`, whose low 20 bits are the minor number.
fn file_id(device: u32, inode: u64) -> FileId {
    FileId { device: rustix::fs::makedev(device >> 20, device % (1 << 20)), inode }
}

/// Shortens an error to what failed and the kernel's answer.
pub fn brief(error: &anyhow::Error) -> anyhow::Error {
    match error.chain().len() {
        1 => anyhow!("{error}"),
        _ => anyhow!("{error}: {}", error.root_cause()),
    }
}
