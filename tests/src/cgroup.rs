//! Builds and examines cgroup trees, without any of cgsteward's own code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{kill, require_guest, wait_until, write};

pub fn is_v1() -> bool {
    require_guest();
    !Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
}

/// Where a controller's hierarchy is mounted.
pub fn mount(controller: &str) -> PathBuf {
    let old = Path::new("/cgroup").join(controller);
    match is_v1() {
        true if old.exists() => old,
        true => Path::new("/sys/fs/cgroup").join(controller),
        false => "/sys/fs/cgroup".into(),
    }
}

/// A directory and all those below it, parents first.
pub fn directories(top: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(top) else { return Vec::new() };
    let children =
        entries.flatten().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    std::iter::once(top.to_owned())
        .chain(children.flat_map(|child| directories(&child.path())))
        .collect()
}

pub fn members(dir: &Path) -> BTreeSet<u32> {
    let text = fs::read_to_string(dir.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// Each directory with its inode and its processes.
pub fn picture(tops: &[PathBuf]) -> BTreeMap<PathBuf, (u64, BTreeSet<u32>)> {
    let describe = |dir: PathBuf| Some((dir.clone(), (dir.metadata().ok()?.ino(), members(&dir))));
    tops.iter().flat_map(|top| directories(top)).filter_map(describe).collect()
}

/// Starts over if a daemon removes a new level, which is empty, before the next one is made.
#[track_caller]
pub fn make(dir: impl AsRef<Path>) -> PathBuf {
    require_guest();
    let dir = dir.as_ref();
    wait_until(&format!("{dir:?} to be made"), || match fs::create_dir_all(dir) {
        Ok(()) => true,
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => false,
        Err(error) => panic!("{dir:?}: {error}"),
    });
    dir.to_owned()
}

#[track_caller]
pub fn attach(dir: &Path, pid: u32) {
    write(dir.join("cgroup.procs"), pid);
}

pub fn set_frozen(dir: &Path, frozen: bool) {
    let (file, value) = match is_v1() {
        true => ("freezer.state", if frozen { "FROZEN" } else { "THAWED" }),
        false => ("cgroup.freeze", if frozen { "1" } else { "0" }),
    };
    // Only one v1 hierarchy has the file.
    let _ = fs::write(dir.join(file), value);
}

pub fn is_frozen(dir: &Path) -> bool {
    let says =
        |file, text| fs::read_to_string(dir.join(file)).is_ok_and(|found| found.contains(text));
    says("freezer.state", "FROZEN") || says("cgroup.events", "frozen 1")
}

pub fn limit_file() -> &'static str {
    if is_v1() { "memory.limit_in_bytes" } else { "memory.max" }
}

/// As alice, makes a cgroup with a limit of 1 MiB in one that she owns, and fills it with others
/// until mkdir fails with ENOMEM. Returns that cgroup.
pub fn exhaust_own_limit(parent: &Path) -> PathBuf {
    let own = parent.join("own");
    crate::sh(&format!("chown alice {parent:?}"));
    let enable = if is_v1() { "true" } else { "echo +memory >cgroup.subtree_control" };
    let script = format!(
        "mkdir {own:?} && cd {own:?} && echo 1048576 >{} && {enable} && \
         for child in $(seq 400); do mkdir $child || break; done",
        limit_file()
    );
    let output = Command::new("sh").args(["-c", &script]).uid(crate::fake::ALICE).output();
    let said = String::from_utf8_lossy(&output.expect("sh starts").stderr).into_owned();
    assert!(said.contains("Cannot allocate memory"), "{said}");
    own
}

/// Kills and removes all that is in a tree.
pub fn destroy(top: &Path) {
    wait_until("a tree to go", || {
        for dir in directories(top).iter().rev() {
            members(dir).into_iter().for_each(kill);
            set_frozen(dir, false);
            let _ = fs::remove_dir(dir);
        }
        !top.exists()
    });
}

/// The cgroups of the jobs that a test's own daemon has allocated, in every hierarchy.
pub fn allocated_jobs() -> Vec<PathBuf> {
    let all = ["/sys/fs/cgroup", "/cgroup"].into_iter().flat_map(|top| directories(Path::new(top)));
    all.filter(|dir| dir.to_string_lossy().contains("cgsteward.jobs/job_")).collect()
}

/// The tree that Slurm would keep in a busybox guest. Dropping this destroys it.
pub struct SlurmTree {
    /// One for each hierarchy; on v1 the freezer's comes first, and memory's second.
    pub bases: Vec<PathBuf>,
}

impl SlurmTree {
    #[expect(clippy::new_without_default, reason = "it makes cgroups")]
    pub fn new() -> Self {
        if is_v1() {
            return Self {
                bases: ["freezer", "memory"].map(|name| make(mount(name).join("slurm"))).into(),
            };
        }
        let scope = make(mount("").join("system.slice/slurmstepd.scope"));
        make(scope.join("system"));
        for level in [scope.parent().expect("the slice"), &scope] {
            write(level.join("cgroup.subtree_control"), "+memory");
        }
        Self { bases: vec![scope] }
    }

    /// The directory that slurmstepd locks; on v1, the freezer's.
    pub fn lock(&self) -> PathBuf {
        if is_v1() { mount("freezer") } else { self.bases[0].clone() }
    }

    pub fn job(&self, id: u32) -> Vec<PathBuf> {
        let below = if is_v1() { format!("uid_1000/job_{id}") } else { format!("job_{id}") };
        self.bases.iter().map(|base| base.join(&below)).collect()
    }

    /// Makes a job with one step, and returns the step's directories.
    pub fn plant(&self, id: u32) -> Vec<PathBuf> {
        self.job(id).iter().map(|job| make(job.join("step_0"))).collect()
    }

    /// Makes a job with one step that holds this process.
    pub fn plant_with(&self, id: u32, pid: u32) -> Vec<PathBuf> {
        let steps = self.plant(id);
        steps.iter().for_each(|step| attach(step, pid));
        steps
    }

    pub fn has(&self, id: u32) -> bool {
        self.job(id).iter().any(|job| job.exists())
    }
}

impl Drop for SlurmTree {
    fn drop(&mut self) {
        self.bases.iter().for_each(|base| destroy(base));
    }
}
