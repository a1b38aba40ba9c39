//! A cgroup2 subtree of the benchmark's own. Nothing outside it is written.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::shell::{read, run};

/// What Slurm leaves of a job with one step, on v2.
const JOB: [&str; 5] = ["", "step_0", "step_0/slurm", "step_0/user", "step_0/user/task_0"];
/// Any uid that is not a system account's.
const USER: u32 = 12_345;

/// Dropping this removes the subtree.
pub struct Scratch {
    top: PathBuf,
    /// What cgsteward is confined to.
    pub root: PathBuf,
    pub scope: PathBuf,
    files: TempDir,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        let mount = read(Command::new("findmnt").args(["-fnt", "cgroup2", "-o", "TARGET"]))?;
        let top = Path::new(&mount).join(format!("cgsteward-bench-{}", std::process::id()));
        fs::create_dir(&top).with_context(|| format!("cannot make {top:?}"))?;
        let (root, scope) = (top.join("root"), top.join("root/system.slice/slurmstepd.scope"));
        let scratch = Self { top, root, scope, files: TempDir::new()? };
        fs::create_dir_all(&scratch.scope)?;
        fs::create_dir(scratch.top.join("meter"))?;
        fs::write(scratch.file("config"), "")?;
        Ok(scratch)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.files.path().join(name)
    }

    pub fn job(&self, id: usize) -> PathBuf {
        self.scope.join(format!("job_{id}"))
    }

    pub fn plant(&self, id: usize) -> Result<()> {
        self.plant_with_step(id, 0)
    }

    fn plant_with_step(&self, id: usize, step: usize) -> Result<()> {
        let mut paths = JOB.iter().map(|below| below.replace("step_0", &format!("step_{step}")));
        Ok(paths.try_for_each(|below| fs::create_dir(self.job(id).join(below)))?)
    }

    /// Leaked jobs, for each five of these cgroups.
    pub fn leak(&self, cgroups: Range<usize>) -> Result<()> {
        cgroups.step_by(JOB.len()).try_for_each(|id| self.plant(id))
    }

    /// The same, but no two jobs have a step of the same number.
    pub fn leak_unlike(&self, cgroups: Range<usize>) -> Result<()> {
        cgroups.step_by(JOB.len()).try_for_each(|id| self.plant_with_step(id, id))
    }

    /// Removes what [`Self::leak`] made by name, and reads nothing: the least that a cleaner can do.
    pub fn remove(&self, cgroups: Range<usize>) -> io::Result<()> {
        let remove =
            |id| JOB.iter().rev().try_for_each(|below| fs::remove_dir(self.job(id).join(below)));
        cgroups.step_by(JOB.len()).try_for_each(remove)
    }

    /// Starts 5,000 idle processes of a user, each in the cgroup that its index gives.
    pub fn crowd(&self, cgroup: impl Fn(usize) -> PathBuf) -> Result<Vec<Running>> {
        let start = |index| {
            let sleep = Running(Command::new("sleep").arg("600").uid(USER).spawn()?);
            fs::create_dir_all(cgroup(index))?;
            fs::write(cgroup(index).join("cgroup.procs"), sleep.0.id().to_string())?;
            Ok(sleep)
        };
        (0..5000).map(start).collect()
    }

    /// A command that runs in the cgroup whose CPU time [`Self::cpu`] reads.
    pub fn metered(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"echo 0 >"$0/meter/cgroup.procs" && exec "$@""#])
            .arg(&self.top)
            .arg(program);
        // With it, each error would walk the stack, and read the binary's unwind tables in.
        command.stdout(Stdio::null()).env_remove("RUST_BACKTRACE");
        command
    }

    /// The arguments that keep cgsteward to this subtree and to files of our own.
    pub fn confinement(&self) -> Vec<PathBuf> {
        let files = [
            ("--config", self.file("config")),
            ("--cgroup-root", self.root.clone()),
            ("--socket", self.file("socket")),
            ("--audit-log", self.file("audit")),
        ];
        files.into_iter().flat_map(|(flag, file)| [flag.into(), file]).collect()
    }

    pub fn cpu(&self) -> Result<Duration> {
        let stat = fs::read_to_string(self.top.join("meter/cpu.stat"))?;
        Ok(Duration::from_micros(number_after(&stat, "usage_usec")?))
    }

    pub fn cpu_of(&self, command: &mut Command) -> Result<Duration> {
        let before = self.cpu()?;
        run(command)?;
        Ok(self.cpu()? - before)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) =
            run(Command::new("find").arg(&self.top).args(["-depth", "-type", "d", "-delete"]))
        {
            eprintln!("xtask: {error:#}");
        }
    }
}

/// The first word after a line's key.
pub fn number_after<T: std::str::FromStr>(text: &str, key: &str) -> Result<T> {
    let number = |line: &str| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok();
    text.lines().find_map(number).with_context(|| format!("there is no {key}"))
}

/// Dropping this kills the process.
pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        // It may have ended by itself.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
