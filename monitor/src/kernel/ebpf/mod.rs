//! Loads the kernel programs, which `cargo xtask build-ebpf` builds from `monitor-ebpf`.
//!
//! Vendors backport features, so nothing here goes by the kernel's version. Each program names the
//! fields that it reads and is loaded by itself, so that what a kernel lacks costs only that program.

mod btf;
pub mod cache;
mod census;
pub mod descent;
pub mod feed;
pub mod probes;

use anyhow::{Context, Result, anyhow};
use aya::maps::Array;
use aya::programs::{Program, RawTracePoint};
use aya::{Ebpf, EbpfLoader, RawTracePointRunOptions, TestRun};
use cgsteward_ebpf::Field;
use zerocopy::FromBytes;

use self::btf::Layout;
pub use self::feed::{Batch, Feed};
use crate::domain::path::CgroupPath;

/// Dropping this detaches the probes.
pub struct Programs {
    ebpf: Ebpf,
    layout: Layout,
    processes: usize,
}

/// A program that is attached to nothing, and that we run ourselves.
struct OnDemand {
    name: &'static str,
    fields: &'static [&'static [Field]],
}

impl Programs {
    /// `processes` is the size of the map of descent, which only a daemon fills.
    pub fn load(ring_buffer_bytes: u32, processes: u32) -> Result<Self> {
        let layout = Layout::read().context("cannot read the kernel's BTF")?;
        // If this fails and matters, so does the load.
        super::system::unlimit_locked_memory().ok();
        let loaded = EbpfLoader::new()
            .override_global("FIELDS", &layout.table(), true)
            .map_max_entries("EVENTS", ring_buffer_bytes)
            .map_max_entries("DESCENT", processes)
            .load(aya::include_bytes_aligned!("programs.o"));
        btf::release_memory();
        let ebpf = loaded.context(match super::is_root() {
            true => "cannot load the kernel programs",
            false => "cannot load the kernel programs without root, or CAP_BPF and CAP_PERFMON",
        })?;
        Ok(Self { ebpf, layout, processes: processes as usize })
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))
    }

    /// Loads it, unless that has been done.
    fn prepare(&mut self, &OnDemand { name, fields }: &OnDemand) -> Result<()> {
        self.layout.require(fields)?;
        let program: &mut RawTracePoint = self.program(name)?.try_into()?;
        if program.fd().is_err() {
            program
                .load()
                .with_context(|| format!("the kernel does not take the program {name}"))?;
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

/// The programs climb from a name to the root, and so write each path with its last name first.
fn path_from_last_name(text: &[u8]) -> CgroupPath {
    let names = text.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty());
    names.fold(CgroupPath::root(), |path, name| path.join(name))
}

/// What failed and the kernel's answer, without the verifier's log, which can run to megabytes.
pub fn brief(error: &anyhow::Error) -> String {
    match error.chain().len() {
        1 => error.to_string(),
        _ => format!("{error}: {}", error.root_cause()),
    }
}
