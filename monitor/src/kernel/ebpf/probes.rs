//! Attaches the programs that report events, each one by itself.

use anyhow::{Context, Result, anyhow};
use aya::Btf;
use aya::programs::{FEntry, FExit, KProbe, RawTracePoint};
use cgsteward_ebpf::Field;

use super::file_hooks::FileHooks;
use super::refusal::explain_load;
use super::{Feed, Programs};

pub struct Probe {
    pub name: &'static str,
    hook: Hook,
    pub(super) fields: &'static [&'static [Field]],
}

#[derive(Clone, Copy)]
enum Hook {
    Tracepoint(&'static str),
    Entry(&'static str),
    Exit(&'static str),
}

/// The first four tell of every change to the cgroup tree, and the rest add detail.
pub const PROBES: [Probe; 7] = [
    probe("mkdir", Hook::Tracepoint("cgroup_mkdir"), &[IDENTITY]),
    probe("rmdir", Hook::Tracepoint("cgroup_rmdir"), &[IDENTITY]),
    probe("attach", Hook::Tracepoint("cgroup_attach_task"), &[IDENTITY, TASK]),
    probe("populated", Hook::Tracepoint("cgroup_notify_populated"), &[IDENTITY]),
    probe("attach_origin", Hook::Entry("cgroup_attach_task"), &[IDENTITY, TASK, PATH, ORIGIN]),
    probe("mkdir_failure", Hook::Exit("cgroup_mkdir"), &[]),
    probe("oom_kill", Hook::Entry("mem_cgroup_get_oom_group"), &[IDENTITY, TASK, PATH, VICTIM]),
];

const IDENTITY: &[Field] =
    &[Field::CgroupKn, Field::KernfsId, Field::CgroupRoot, Field::RootHierarchyId];
pub(super) const TASK: &[Field] = &[Field::TaskLeader, Field::TaskTgid, Field::TaskStartBoottime];
const PATH: &[Field] = &[
    Field::TaskCgroups,
    Field::SetSubsys,
    Field::CssCgroup,
    Field::CgroupLevel,
    Field::CgroupParent,
    Field::KernfsName,
];
const ORIGIN: &[Field] = &[Field::SetDefaultCgroup, Field::RootSubsysMask];
const VICTIM: &[Field] = &[Field::MemorySubsysIndex, Field::TaskComm, Field::MemcgMax];
pub(super) const REGISTERS: &[Field] =
    &[Field::FirstArgument, Field::SecondArgument, Field::ReturnValue];

const fn probe(name: &'static str, hook: Hook, fields: &'static [&'static [Field]]) -> Probe {
    Probe { name, hook, fields }
}

impl Probe {
    /// Whether some changes to the cgroup tree are found only by a scan if this probe is missing.
    pub fn follows_the_tree(&self) -> bool {
        matches!(self.hook, Hook::Tracepoint(_))
    }
}

pub struct Attached {
    pub feed: Feed,
    /// Each probe, with the kind of hook that it is on or the reason why it is on none.
    pub probes: Vec<(&'static Probe, Result<&'static str>)>,
    /// How the probes on files are attached, or why not all are.
    pub files: Result<FileHooks>,
}

impl Attached {
    pub fn missing(&self) -> impl Iterator<Item = (&'static Probe, &anyhow::Error)> {
        let probes = self.probes.iter();
        probes.filter_map(|(probe, result)| Some((*probe, result.as_ref().err()?)))
    }

    pub fn sees_every_change(&self) -> bool {
        !self.missing().any(|(probe, _)| probe.follows_the_tree())
    }
}

impl Programs {
    /// Fails only if the kernel takes no probe at all.
    pub fn attach(&mut self) -> Result<Attached> {
        let feed = Feed::new(&mut self.ebpf)?;
        let types = Btf::from_sys_fs();
        let attach = |probe| {
            let result = self.attach_one(probe, types.as_ref().ok());
            (probe, result.map_err(|error| super::brief(&error)))
        };
        let probes: Vec<_> = PROBES.iter().map(attach).collect();
        let files = self.attach_to_files(types.as_ref().ok()).map_err(|error| super::brief(&error));
        match &probes[0].1 {
            Err(reason) if probes.iter().all(|(_, result)| result.is_err()) => {
                Err(anyhow!("{reason}"))
            }
            _ => Ok(Attached { feed, probes, files }),
        }
    }

    fn attach_one(&mut self, probe: &Probe, types: Option<&Btf>) -> Result<&'static str> {
        self.layout.require(probe.fields)?;
        match probe.hook {
            Hook::Tracepoint(name) => {
                self.attach_tracepoint(probe.name, name).map(|()| "tracepoint")
            }
            Hook::Entry(function) | Hook::Exit(function) => {
                let trampoline = match probe.hook {
                    Hook::Exit(_) => {
                        self.attach_fexit(probe.name, function, types).map(|()| "fexit")
                    }
                    _ => self.attach_fentry(probe.name, function, types).map(|()| "fentry"),
                };
                (trampoline.or_else(|_| self.attach_kprobe(probe, function).map(|()| "kprobe")))
                    .with_context(|| format!("neither fentry nor a kprobe attaches to {function}"))
            }
        }
    }

    pub(super) fn attach_tracepoint(&mut self, name: &str, tracepoint: &str) -> Result<()> {
        if self.links.contains_key(name) {
            return Ok(());
        }
        let program: &mut RawTracePoint = self.program(name)?.try_into()?;
        explain_load(name, program.load())?;
        let link = program.attach(tracepoint).and_then(|id| program.take_link(id));
        self.keep_link(
            name,
            link.with_context(|| format!("cannot attach to the tracepoint {tracepoint}"))?,
        )
    }

    /// This costs less than a kprobe, but arm64 has it only from Linux 6.4.
    pub(super) fn attach_fentry(
        &mut self,
        name: &str,
        function: &str,
        types: Option<&Btf>,
    ) -> Result<()> {
        if self.links.contains_key(name) {
            return Ok(());
        }
        let program: &mut FEntry = self.program(name)?.try_into()?;
        explain_load(name, program.load(function, types.context("no BTF")?))?;
        let link = program.attach().and_then(|id| program.take_link(id));
        self.keep_link(name, link.with_context(|| format!("fentry does not attach to {function}"))?)
    }

    fn attach_fexit(&mut self, name: &str, function: &str, types: Option<&Btf>) -> Result<()> {
        let program: &mut FExit = self.program(name)?.try_into()?;
        explain_load(name, program.load(function, types.context("no BTF")?))?;
        Ok(program.attach().map(drop)?)
    }

    fn attach_kprobe(&mut self, probe: &Probe, function: &str) -> Result<()> {
        self.layout.require(&[REGISTERS])?;
        let name = format!("{}_kprobe", probe.name);
        let program: &mut KProbe = self.program(&name)?.try_into()?;
        explain_load(&name, program.load())?;
        Ok(program.attach(function, 0).map(drop)?)
    }
}
