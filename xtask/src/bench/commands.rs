//! What `clean` and `scan` cost.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::daemon::own_cpu;
use super::scratch::{Running, Scratch};
use super::{Bench, Sample, milliseconds, print_ratio};

/// Not zero, so that `clean` looks twice.
const CLEAN: [&str; 3] = ["clean", "--grace", "1s"];

/// In milliseconds, for these cgroups.
fn find_cpu(scratch: &Scratch, cgroups: &[PathBuf]) -> Result<f64> {
    cgroups.iter().try_for_each(fs::create_dir)?;
    let mut find = scratch.metered("find");
    find.arg(&scratch.scope).args("-mindepth 1 -depth -type d -exec rmdir {} +".split(' '));
    Ok(milliseconds(scratch.cpu_of(&mut find)?))
}

impl Bench {
    /// CPU time in milliseconds, of a command that ends in cgsteward's binary.
    fn cpu(scratch: &Scratch, command: &mut Command, arguments: &[&str]) -> Result<f64> {
        command.args(arguments).args(scratch.confinement());
        let cpu = scratch.cpu_of(command.stderr(File::create(scratch.file("log"))?))?;
        ensure!(arguments != CLEAN || !scratch.job(0).exists(), "clean removed nothing");
        Ok(milliseconds(cpu))
    }

    /// CPU time in milliseconds, and peak memory in KiB.
    fn cost(&self, scratch: &Scratch, arguments: &[&str]) -> Result<(f64, f64)> {
        let mut command = scratch.metered("time");
        command.args(["-f", "%M", "-o"]).arg(scratch.file("peak")).arg(&self.binary);
        let cpu = Self::cpu(scratch, &mut command, arguments)?;
        Ok((cpu, fs::read_to_string(scratch.file("peak"))?.trim().parse()?))
    }

    /// In milliseconds, for these cgroups.
    fn clean_cpu(&self, scratch: &Scratch, cgroups: &[PathBuf]) -> Result<f64> {
        cgroups.iter().try_for_each(fs::create_dir)?;
        Self::cpu(scratch, &mut scratch.metered(&self.binary), &CLEAN)
    }

    /// The machine's speed drifts, so each round has them all.
    pub(super) fn clean(&self, scratch: &Scratch) -> Result<()> {
        let cgroups = scratch.unlike_jobs(10_000);
        let [mut alone, mut floor, mut crowded] = [const { Vec::new() }; 3];
        for _ in 0..self.rounds {
            let crowd = scratch.crowd(|_| scratch.root.join("crowd"))?;
            let beside_crowd = self.clean_cpu(scratch, &cgroups)?;
            drop(crowd);
            let (ours, find) = (self.clean_cpu(scratch, &cgroups)?, find_cpu(scratch, &cgroups)?);
            // The least that a cleaner can do is to remove them by name, and read nothing.
            cgroups.iter().try_for_each(fs::create_dir)?;
            floor.push((own_cpu(|| cgroups.iter().rev().try_for_each(fs::remove_dir))?, find));
            alone.push((ours, find));
            crowded.push((beside_crowd, ours));
        }
        let what = "CPU ms of clean on 10,000 directories of unlike jobs, beside find";
        print_ratio(what, 1.5, &alone);
        print_ratio("  of the rmdirs alone", 1.0, &floor);
        print_ratio("  of clean with 5,000 processes, beside clean with none", 1.2, &crowded);
        Ok(())
    }

    /// Takes Slurm's lock every few milliseconds, as launches would, while `clean` works.
    pub(super) fn lock(&self, scratch: &Scratch) -> Result<()> {
        for crowd in [0, 5000] {
            let sleep = |_| Ok(Running(Command::new("sleep").arg("600").spawn()?));
            let _crowd: Vec<_> = (0..crowd).map(sleep).collect::<Result<_>>()?;
            // For its first seconds any process of root's may yet become a supervisor.
            thread::sleep(Duration::from_secs(6));
            scratch.leak(0..10_000)?;
            let (lock, mut waits, began) =
                (File::open(&scratch.scope)?, Vec::new(), Instant::now());
            let (cpu, _) = thread::scope(|scope| {
                let clean = scope.spawn(|| self.cost(scratch, &CLEAN));
                while !clean.is_finished() {
                    let asked = Instant::now();
                    if lock.try_lock().is_err() {
                        lock.lock()?;
                        waits.push(milliseconds(asked.elapsed()));
                    }
                    lock.unlock()?;
                    thread::sleep(Duration::from_millis(3));
                }
                clean.join().expect("it does not panic")
            })?;
            println!(
                "clean on 10,000 directories beside {crowd} more processes: CPU {cpu:.0} ms, {:.1} s with 1 s of grace; \
                 ms that a launch waited if it found the lock held: {}",
                began.elapsed().as_secs_f64(),
                Sample::new(waits),
            );
        }
        Ok(())
    }

    pub(super) fn scale(&self, scratch: &Scratch) -> Result<()> {
        const SIZES: [u32; 3] = [1000, 10_000, 100_000];
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            let mut round = Vec::new();
            for size in SIZES {
                scratch.leak(0..size as usize)?;
                let ((scan, scan_peak), (clean, clean_peak)) =
                    (self.cost(scratch, &["scan"])?, self.cost(scratch, &CLEAN)?);
                round.push(
                    [scan * 1e3, scan_peak, clean * 1e3, clean_peak]
                        .map(|total| total / f64::from(size)),
                );
            }
            rounds.push(round);
        }
        for (column, what) in
            ["CPU µs of scan", "KiB of scan", "CPU µs of clean", "KiB of clean"].iter().enumerate()
        {
            for step in 1..SIZES.len() {
                let pairs: Vec<_> = rounds
                    .iter()
                    .map(|round| (round[step][column], round[step - 1][column]))
                    .collect();
                print_ratio(
                    &format!("{what} per cgroup at {}, beside {}", SIZES[step], SIZES[step - 1]),
                    1.5,
                    &pairs,
                );
            }
        }
        Ok(())
    }
}
