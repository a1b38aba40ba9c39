//! A cgroup2 subtree of the benchmark's own. Nothing outside it is written.

use std::ffi::OsStr;
use std::fs;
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
pub const USER: u32 = 12_345;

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
        Ok(JOB.iter().try_for_each(|below| fs::create_dir(self.job(id).join(below)))?)
    }

    /// Leaked jobs, for each five of these cgroups.
    pub fn leak(&self, cgroups: Range<usize>) -> Result<()> {
        cgroups.step_by(JOB.len()).try_for_each(|id| self.plant(id))
    }

    /// This many cgroups of jobs that differ in their steps and tasks, parents first. Every call
    /// gives the same paths.
    pub fn unlike_jobs(&self, cgroups: usize) -> Vec<PathBuf> {
        (0..).flat_map(|id| job_shape(id, self.job(id))).take(cgroups).collect()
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

/// The cgroups of a job with one to five steps, parents first. Two jobs in three have a batch step,
/// and every other one an extern step. A numbered step has one to four tasks.
fn job_shape(id: usize, top: PathBuf) -> Vec<PathBuf> {
    let mut steps = Vec::new();
    let has_batch_step = !id.is_multiple_of(3);
    if has_batch_step {
        steps.push(("batch".to_owned(), vec!["0".to_owned()]));
    }
    if id.is_multiple_of(2) {
        steps.push(("extern".to_owned(), vec!["special".to_owned()]));
    }
    // Steps that ended cleanly have left gaps in the numbers.
    let numbered = [0, 1, 0, 2, 0, 1, 3][id % 7].max(usize::from(!has_batch_step));
    for step in (id % 11..).take(numbered) {
        let tasks = (0..=(id / 2 + step) % 4).map(|task| task.to_string());
        steps.push((step.to_string(), tasks.collect()));
    }
    let mut paths = vec![top.clone()];
    for (step, tasks) in steps {
        let step = top.join(format!("step_{step}"));
        paths.extend([step.clone(), step.join("slurm"), step.join("user")]);
        paths.extend(tasks.iter().map(|task| step.join(format!("user/task_{task}"))));
    }
    paths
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
