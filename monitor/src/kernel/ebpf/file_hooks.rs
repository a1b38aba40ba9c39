//! Attaches the programs that trace files: through the BPF LSM where it can, or else with fentry.
//!
//! A CPU skips an fentry program while a task that was preempted there is still inside it, and what
//! was made before such a gap is never purged. From Linux 6.2 it skips no LSM program.

use anyhow::{Context, Result, ensure};
use aya::Btf;
use aya::programs::{Lsm, ProgramFd, loaded_programs};
use cgsteward_ebpf::Field;
use tracing::warn;

use super::Programs;
use super::probes::TASK;
use super::refusal::{RefusedProgram, explain_load};
use super::tmpfs::DESCRIBE;
use crate::kernel::system;

/// Each program, with its function and its LSM hook. The programs that make records come last, so
/// that no use of a recorded file is missed.
const PROBES: [(&str, &str, &str); 10] = [
    ("file_free", "shmem_evict_inode", "inode_free_security"),
    ("segment_free", "security_shm_free", "shm_free_security"),
    ("file_open", "security_file_open", "file_open"),
    ("file_follow", "security_inode_follow_link", "inode_follow_link"),
    ("file_unlink", "security_inode_unlink", "inode_unlink"),
    ("file_link", "security_inode_link", "inode_link"),
    ("file_rename", "security_inode_rename", "inode_rename"),
    ("segment_attach", "security_shm_shmat", "shm_shmat"),
    ("file_create", "security_inode_init_security", "d_instantiate"),
    ("segment_create", "security_shm_alloc", "shm_alloc_security"),
];
/// What these programs read, besides all that `describe_file` does.
pub(super) const FIELDS: &[&[Field]] = &[
    TASK,
    &[Field::TaskNamespaces, Field::NamespacesIpc, Field::IpcNumber],
    &[Field::TaskCredentials, Field::TaskRealCredentials, Field::FileMode],
];
/// If the kernel skips one of these, a job has a process whose files are not known to be the job's.
const LINEAGE_PROBES: [&str; 2] = ["fork", "attach"];

#[derive(Clone, Copy, strum::IntoStaticStr)]
pub enum FileHooks {
    #[strum(serialize = "the BPF LSM")]
    Lsm,
    #[strum(serialize = "fentry")]
    Fentry,
}

impl FileHooks {
    pub fn name(self) -> &'static str {
        self.into()
    }

    fn program(self, probe: &str) -> String {
        match self {
            Self::Lsm => format!("{probe}_lsm"),
            Self::Fentry => probe.to_owned(),
        }
    }
}

pub(super) fn is_file_program(name: &str) -> bool {
    let probe = name.strip_suffix("_lsm").unwrap_or(name);
    PROBES.iter().any(|(known, ..)| *known == probe)
}

impl Programs {
    /// Attaches all of one set, or none.
    pub(super) fn attach_to_files(&mut self, types: Option<&Btf>) -> Result<FileHooks> {
        ensure!(self.sizes.files > 0, "`max_files` under [leftovers] is 0");
        self.layout.require(FIELDS)?;
        self.prepare(&DESCRIBE)?;
        let is_taken_over = |hooks: &FileHooks| {
            PROBES.iter().all(|(probe, ..)| self.links.contains_key(&hooks.program(probe)))
        };
        if let Some(hooks) = [FileHooks::Lsm, FileHooks::Fentry].into_iter().find(is_taken_over) {
            return Ok(hooks);
        }
        let Err(error) = self.attach_lsm_programs(types) else { return Ok(FileHooks::Lsm) };
        // The two sets must never run together.
        self.detach_from_files();
        if error.is::<RefusedProgram>() {
            warn!("trying fentry in place of the BPF LSM: {error}");
        }
        (PROBES.iter())
            .try_for_each(|(probe, function, _)| self.attach_fentry(probe, function, types))
            .inspect_err(|_| self.detach_from_files())?;
        Ok(FileHooks::Fentry)
    }

    pub(super) fn detach_from_files(&mut self) {
        for hooks in [FileHooks::Lsm, FileHooks::Fentry] {
            self.unload(PROBES.map(|(probe, ..)| hooks.program(probe)));
        }
    }

    fn attach_lsm_programs(&mut self, types: Option<&Btf>) -> Result<()> {
        // Otherwise they would attach, and never be called.
        ensure!(system::security_modules()?.iter().any(|name| name == "bpf"), "bpf is not active");
        let types = types.context("no BTF")?;
        for (probe, _, hook) in PROBES {
            let loaded = self.lsm_program(probe)?.load(hook, types);
            explain_load(&FileHooks::Lsm.program(probe), loaded)?;
        }
        for (probe, ..) in PROBES {
            let program = self.lsm_program(probe)?;
            let link = program.attach().and_then(|id| program.take_link(id))?;
            self.keep_link(&FileHooks::Lsm.program(probe), link)?;
        }
        Ok(())
    }

    fn lsm_program(&mut self, probe: &str) -> Result<&mut Lsm> {
        Ok(self.program(&FileHooks::Lsm.program(probe))?.try_into()?)
    }

    /// Each program without which the record of files would be incomplete.
    pub(super) fn file_probes(&self, hooks: FileHooks) -> Result<Vec<ProgramFd>> {
        let programs = PROBES.iter().map(|(probe, ..)| hooks.program(probe));
        let programs = programs.chain(LINEAGE_PROBES.map(str::to_owned));
        // A program that has been taken over is known only through its link.
        let loaded = Vec::from_iter(loaded_programs().flatten());
        let open = |name: String| {
            let id = self.links.get(&name).context("a probe is not attached")?.info()?.program_id();
            let program = loaded.iter().find(|program| program.id() == id);
            Ok(program
                .with_context(|| format!("the kernel does not list the program {name}"))?
                .fd()?)
        };
        programs.map(open).collect()
    }
}
