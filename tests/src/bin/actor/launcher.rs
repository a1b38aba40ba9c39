//! Launches job steps in the order, and with the locks, that slurmstepd uses.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{WaitOptions, wait};

/// Few job ids, so that launches move into leaked trees before, while and after those are removed.
const JOB_IDS: [u32; 4] = [2, 3, 7, 13];
const LEAK_EVERY: u32 = 5;
/// Such a launch runs `$CLEANER` from start to end while its step is empty and unlocked.
const PAUSE_EVERY: u32 = 26;

/// Prints how many launches broke, and how many found a leaked tree of their own job.
pub fn run(count: u32, first_job: u32, lock: &str, base: &str) -> Result<()> {
    let stat = fs::read_to_string("/proc/self/stat")?;
    let arguments: u64 = stat.split(' ').nth(47).context("no arg_start")?.parse()?;
    let (mut broken, mut reused) = (0, 0);
    for serial in 0..count {
        let job = first_job + serial % JOB_IDS[serial as usize / 50 % JOB_IDS.len()];
        if super::fork() == 0 {
            let memory = File::options().write(true).open("/proc/self/mem")?;
            memory.write_all_at(format!("slurmstepd: [{job}.0]\0").as_bytes(), arguments)?;
            let launched = launch(lock.as_ref(), base.as_ref(), job, serial);
            std::process::exit(launched.map_or(2, i32::from));
        }
        match wait(WaitOptions::empty())?.and_then(|(_, status)| status.exit_status()) {
            Some(0) => {}
            Some(1) => reused += 1,
            _ => broken += 1,
        }
    }
    println!("{broken} {reused}");
    Ok(())
}

/// True if the job's directory was already there.
fn launch(lock: &Path, base: &Path, job: u32, serial: u32) -> io::Result<bool> {
    let v1 = lock != base;
    let parent = if v1 { base.join("uid_1000") } else { base.to_owned() };
    let job = parent.join(format!("job_{job}"));
    let step = job.join("step_0");
    let leaves = if v1 { vec![] } else { vec![step.join("user"), step.join("slurm")] };

    let held = locked(lock)?;
    make(&parent)?;
    let reused = !make(&job)?;
    make(&step)?;
    drop(held);
    if serial.is_multiple_of(PAUSE_EVERY) {
        Command::new("sh").args(["-c", r#"eval "$CLEANER" >/dev/null 2>&1"#]).status()?;
    }
    leaves.iter().try_for_each(|leaf| make(leaf).map(drop))?;
    fs::write(leaves.last().unwrap_or(&step).join("cgroup.procs"), "0")?;
    // Its other directories are empty, and must still be there.
    leaves.iter().try_for_each(|leaf| leaf.metadata().map(drop))?;

    if !serial.is_multiple_of(LEAK_EVERY) {
        let _held = locked(lock)?;
        fs::write(
            if v1 { lock.to_owned() } else { base.join("system") }.join("cgroup.procs"),
            "0",
        )?;
        // Slurm ignores a failure here.
        leaves
            .iter()
            .chain([&step, &job])
            .chain(v1.then_some(&parent))
            .for_each(|dir| _ = fs::remove_dir(dir));
    }
    Ok(reused)
}

fn locked(dir: &Path) -> io::Result<File> {
    let file = File::open(dir)?;
    file.lock().map(|()| file)
}

/// False if it was already there, which Slurm counts as success.
fn make(dir: &Path) -> io::Result<bool> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        result => result.map(|()| true),
    }
}
