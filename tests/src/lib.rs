//! What the guest tests share. `cargo xtask guest` runs them, one at a time, as root in QEMU.

pub mod cgroup;
pub mod epilog_storm;
pub mod fake;
pub mod fault;
pub mod health;
pub mod htcondor;
pub mod kernel;
pub mod leftovers;
pub mod pbs;
pub mod prometheus;
pub mod service;
pub mod slurm;
pub mod steward;
pub mod tls;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Emulation is slow, and a loaded host slower still. Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(180);
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// These tests write to the real cgroup root and start schedulers.
pub fn require_guest() {
    assert!(Path::new("/guest/run").exists(), "run this through `cargo xtask guest`");
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        let probed = Instant::now();
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "timed out waiting for {what}");
        let pause = (started.elapsed() / 8).clamp(MIN_PAUSE, MAX_PAUSE);
        // A probe takes the emulator's time from what it waits for.
        sleep(pause.max((probed.elapsed() * 2).min(MAX_PAUSE * 4)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut probe: impl FnMut() -> bool) {
    wait_for(what, || probe().then_some(()));
}

pub fn try_sh(script: &str) -> Output {
    require_guest();
    Command::new("sh").args(["-c", script]).output().expect("sh starts")
}

/// The output of a script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = try_sh(script);
    assert!(output.status.success(), "`{script}` failed: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    let bytes = fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    String::from_utf8_lossy(&bytes).trim().to_owned()
}

#[track_caller]
pub fn write(path: impl AsRef<Path>, text: impl ToString) {
    let path = path.as_ref();
    fs::write(path, text.to_string()).unwrap_or_else(|error| panic!("{path:?}: {error}"));
}

/// A zombie is not alive. A main thread can be one before the others have exited, and its process
/// lives until they have.
pub fn is_alive(pid: u32) -> bool {
    const NUM_THREADS: usize = 17;
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(&stat).rsplit_once(") ").is_some_and(|(_, rest)| {
        let threads = rest.split(' ').nth(NUM_THREADS).and_then(|count| count.parse::<u32>().ok());
        !rest.starts_with(['Z', 'X']) || threads > Some(1)
    })
}

/// The fields of `/proc/PID/stat` that follow the name: the state comes first.
pub fn stat(pid: u32) -> Vec<String> {
    let stat = read(format!("/proc/{pid}/stat"));
    stat.rsplit_once(") ").expect("a name").1.split(' ').map(str::to_owned).collect()
}

pub fn wait_until_blocked(pid: u32) {
    wait_until("it to block", || stat(pid)[0] == "D");
}

/// cgsteward leaves a task alone for its first 2 s, and tells processes apart by when they started.
pub fn wait_for_age(pid: u32, age: Duration) {
    let started = Duration::from_millis(stat(pid)[19].parse::<u64>().expect("ticks") * 10);
    wait_until("it to age", || {
        let uptime = read("/proc/uptime").split(' ').next().and_then(|up| up.parse().ok());
        Duration::from_secs_f64(uptime.expect("seconds")) >= started + age
    });
}

/// The processes whose arguments, joined by blanks, start like this.
pub fn pids_of(start: &str) -> Vec<u32> {
    all_pids().filter(|&pid| title_of(pid).starts_with(start)).collect()
}

fn all_pids() -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

fn title_of(pid: u32) -> String {
    let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&arguments).replace('\0', " ")
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    require_guest();
    let pid = rustix::process::Pid::from_raw(pid.cast_signed()).expect("a pid");
    // It may have gone already.
    let _ = rustix::process::kill_process(pid, signal);
}

pub fn kill(pid: u32) {
    signal(pid, rustix::process::Signal::KILL);
}

/// `/var/tmp` is frozen until this is dropped. Whatever writes there blocks, beyond SIGKILL's reach.
pub struct FrozenDisk;

impl FrozenDisk {
    #[expect(clippy::new_without_default, reason = "it freezes a filesystem")]
    pub fn new() -> Self {
        sh("fsfreeze --freeze /var/tmp");
        Self
    }
}

impl Drop for FrozenDisk {
    fn drop(&mut self) {
        try_sh("fsfreeze --unfreeze /var/tmp");
    }
}
