//! Loads the kernel programs, which `cargo xtask build-ebpf` builds from `monitor-ebpf`.

mod btf;
mod census;
pub mod feed;

use anyhow::{Context, Result, ensure};
use aya::programs::{FEntry, FExit, Program, RawTracePoint};
use aya::{Btf, Ebpf, EbpfLoader};
use cgsteward_ebpf::Field;

use self::btf::Layout;
pub use self::feed::{Batch, Feed};

/// The programs that report events. The first four are needed, and the rest only add detail.
pub const PROBES: [&str; 7] =
    ["mkdir", "rmdir", "attach", "populated", "attach_origin", "mkdir_failure", "oom_kill"];

const IDENTITY: &[Field] =
    &[Field::CgroupKn, Field::KernfsId, Field::CgroupRoot, Field::RootHierarchyId];
const TASK: &[Field] = &[Field::TaskLeader, Field::TaskTgid, Field::TaskStartBoottime];
const ORIGIN: &[Field] = &[
    Field::TaskCgroups,
    Field::SetDefaultCgroup,
    Field::SetSubsys,
    Field::RootSubsysMask,
    Field::MemorySubsysIndex,
    Field::CssCgroup,
    Field::CgroupLevel,
    Field::CgroupAncestors,
    Field::KernfsName,
];

/// Dropping this detaches the probes.
pub struct Programs {
    ebpf: Ebpf,
    layout: Layout,
}

pub struct Attached {
    pub feed: Feed,
    /// The optional probes that this kernel does not take, and why.
    pub missing: Vec<(&'static str, anyhow::Error)>,
}

impl Programs {
    pub fn load(ring_buffer_bytes: u32) -> Result<Self> {
        let layout = Layout::read().context("cannot read the kernel's BTF")?;
        let loaded = EbpfLoader::new()
            .override_global("FIELDS", &layout.table(), true)
            .map_max_entries("EVENTS", ring_buffer_bytes)
            .load(aya::include_bytes_aligned!("programs.o"));
        btf::release_memory();
        let ebpf = loaded.context(match super::is_root() {
            true => "cannot load the kernel programs",
            false => "cannot load the kernel programs without root, or CAP_BPF and CAP_PERFMON",
        })?;
        Ok(Self { ebpf, layout })
    }

    pub fn attach(&mut self) -> Result<Attached> {
        let feed = Feed::new(&mut self.ebpf)?;
        self.require(IDENTITY)?;
        self.require(TASK)?;
        let tracepoints =
            ["cgroup_mkdir", "cgroup_rmdir", "cgroup_attach_task", "cgroup_notify_populated"];
        for (probe, tracepoint) in PROBES.into_iter().zip(tracepoints) {
            let attach = |program: &mut Program| -> Result<()> {
                let program: &mut RawTracePoint = program.try_into()?;
                program.load()?;
                Ok(program.attach(tracepoint).map(drop)?)
            };
            attach(self.program(probe)?)
                .with_context(|| format!("cannot attach to {tracepoint}"))?;
        }

        let btf = Btf::from_sys_fs()?;
        let optional = [
            ("attach_origin", self.attach_entry("attach_origin", "cgroup_attach_task", &btf)),
            ("oom_kill", self.attach_oom_kill(&btf)),
            ("mkdir_failure", self.attach_failure(&btf)),
        ];
        drop(btf);
        btf::release_memory();
        let missing =
            optional.into_iter().filter_map(|(probe, result)| Some((probe, result.err()?)));
        Ok(Attached { feed, missing: missing.collect() })
    }

    fn attach_entry(&mut self, probe: &str, function: &str, btf: &Btf) -> Result<()> {
        self.require(ORIGIN)?;
        let program: &mut FEntry = self.program(probe)?.try_into()?;
        program.load(function, btf)?;
        Ok(program.attach().map(drop)?)
    }

    fn attach_oom_kill(&mut self, btf: &Btf) -> Result<()> {
        self.require(&[Field::TaskComm, Field::MemcgMax])?;
        self.attach_entry("oom_kill", "mem_cgroup_get_oom_group", btf)
    }

    fn attach_failure(&mut self, btf: &Btf) -> Result<()> {
        let program: &mut FExit = self.program("mkdir_failure")?.try_into()?;
        program.load("cgroup_mkdir", btf)?;
        Ok(program.attach().map(drop)?)
    }

    fn program(&mut self, name: &str) -> Result<&mut Program> {
        self.ebpf.program_mut(name).with_context(|| format!("the object has no program {name}"))
    }

    fn require(&self, fields: &[Field]) -> Result<()> {
        for &field in fields {
            ensure!(self.layout.get(field).is_some(), "this kernel's BTF does not give {field:?}");
        }
        Ok(())
    }
}
