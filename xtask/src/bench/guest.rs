//! What can be measured only in a guest. Emulation stretches all of it, so only ratios count.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Bench, Sample, print_ratio, verdict};
use crate::guest::{self, Clock, Guest, Payload};
use crate::shell::{cargo_build, executables};

impl Bench {
    fn in_guest(&self, guest: &Guest, clock: Clock, script: &str) -> Result<Vec<Vec<f64>>> {
        self.in_guest_with(Vec::new(), guest, clock, script)
    }

    /// The numbers on each line that starts with `=`. The guest has `programs` beside cgsteward.
    fn in_guest_with(
        &self,
        mut programs: Vec<(String, PathBuf)>,
        guest: &Guest,
        clock: Clock,
        script: &str,
    ) -> Result<Vec<Vec<f64>>> {
        programs.push(("cgsteward".to_owned(), self.binary.clone()));
        let payload = Payload {
            programs: &programs,
            files: &[],
            script: format!("ROUNDS={}\n{script}", self.rounds),
            memory_mib: 6144,
            timeout: Duration::from_mins(30),
            clock,
        };
        let verdict = guest::boot(guest, &payload, |_| ())?;
        ensure!(verdict.status == 0, "the script failed in {}: {}", guest.name, verdict.output);
        let lines = verdict.output.lines().filter_map(|line| line.strip_prefix('='));
        lines.map(|line| line.split_whitespace().map(|word| Ok(word.parse()?)).collect()).collect()
    }

    pub(super) fn launch(&self) -> Result<()> {
        let rounds =
            self.in_guest(&guest::DEMO, Clock::Host, include_str!("../../guest/bench-run.sh"))?;
        let pairs: Vec<_> = rounds.iter().map(|round| (round[0], round[1])).collect();
        print_ratio("ms for `run -- true` with limits, beside systemd-run --scope", 0.5, &pairs);
        let [bare, start, allocate] = [2, 3, 4]
            .map(|part| Sample::new(rounds.iter().map(|round| round[part])).percentile(50));
        println!("  `true` {bare} ms, `--version` {start} ms, `alloc` and `release` {allocate} ms");
        Ok(())
    }

    pub(super) fn epilog(&self) -> Result<()> {
        let script = include_str!("../../guest/bench-epilog.sh");
        let script = format!("ENFORCE=remove,kill,kill_orphans,purge\n{script}");
        let rounds = self.in_guest(&guest::SLURM_V2, Clock::Host, &script)?;
        let pairs: Vec<_> = rounds.iter().map(|round| (round[0], round[1])).collect();
        print_ratio("ms for `epilog` after a clean job, beside squeue and pkill", 0.5, &pairs);
        Ok(())
    }

    pub(super) fn epilogs(&self) -> Result<()> {
        let build = "build --locked --package cgsteward-tests --bins";
        let programs = executables(&mut cargo_build(build))?;
        let script = include_str!("../../guest/bench-epilogs.sh");
        let lines = self.in_guest_with(programs, &guest::BARE, Clock::Instructions, script)?;
        let (rounds, _) = lines.as_chunks::<2>();
        for (case, how) in ["at once", "16 at a time"].into_iter().enumerate() {
            let [failed, left] = [0, 1].map(|column| {
                Sample::new(rounds.iter().map(|round| round[case][column])).percentile(100)
            });
            println!(
                "256 epilogs {how}: at worst {failed} calls failed and {left} job trees remain, \
                 target 0 and 0: {}",
                verdict(failed == 0.0 && left == 0.0),
            );
        }
        // A microsecond on this clock is a thousand instructions.
        let pairs = Vec::from_iter(rounds.iter().map(|[many, few]| (many[2] / 1e3, few[2] / 1e3)));
        let what = "million instructions of the daemon per epilog among 256, beside among 16";
        print_ratio(what, 1.5, &pairs);
        Ok(())
    }

    pub(super) fn scratch_purge(&self) -> Result<()> {
        let lines = self.in_guest(
            &guest::SLURM_V2,
            Clock::Host,
            include_str!("../../guest/bench-scratch.sh"),
        )?;
        let (peaks, rounds) = lines.split_last().context("the script printed nothing")?;
        for (column, what, target) in
            [(0, "ms for `epilog`", 0.1), (1, "ms of the daemon's CPU", 1.5)]
        {
            let pairs =
                Vec::from_iter(rounds.iter().map(|round| (round[column], round[column + 2])));
            print_ratio(
                &format!("{what} with 100,000 files, beside find -user -delete"),
                target,
                &pairs,
            );
        }
        println!(
            "the daemon's peak: {} KiB after 100,000 files, {} KiB after 1,000,000",
            peaks[0], peaks[1]
        );
        Ok(())
    }

    pub(super) fn files(&self) -> Result<()> {
        for hooks in ["LSM", "fentry"] {
            let script = format!("HOOKS={hooks}\n{}", include_str!("../../guest/bench-files.sh"));
            let rounds = self.in_guest(&guest::SLURM_V2, Clock::Instructions, &script)?;
            let kinds = [
                ("a build of 100 small files", 1.01),
                ("a start of Python", 1.01),
                ("unpacking a .tar.gz into tmpfs", 1.03),
                ("unpacking a .tar into tmpfs", 1.03),
            ];
            // A microsecond on this clock is a thousand instructions.
            for (column, (work, target)) in kinds.into_iter().enumerate() {
                let pairs = rounds.iter().map(|us| (us[5 + column] / 1e3, us[column] / 1e3));
                let what = format!("million instructions for {work}, {hooks} beside none");
                print_ratio(&what, target, &Vec::from_iter(pairs));
            }
            let floor = rounds.iter().map(|us| ((us[3] + us[9] - us[4]) / 1e3, us[3] / 1e3));
            print_ratio("  with probes that return at once", 1.03, &Vec::from_iter(floor));
        }
        Ok(())
    }

    pub(super) fn census(&self) -> Result<()> {
        let lines =
            self.in_guest(&guest::BARE, Clock::Host, include_str!("../../guest/bench-census.sh"))?;
        let sizes: Vec<_> = lines.chunk_by(|a, b| a[0] == b[0]).collect();
        for (column, what, scale) in [(1, "CPU µs", 1e6), (2, "KiB", 1.0)] {
            let each = |line: &Vec<f64>| line[column] * scale / line[0];
            for [small, large] in sizes.array_windows() {
                let pairs: Vec<_> = large.iter().map(each).zip(small.iter().map(each)).collect();
                print_ratio(
                    &format!(
                        "{what} of the census per cgroup at {}, beside {}",
                        large[0][0], small[0][0]
                    ),
                    1.5,
                    &pairs,
                );
            }
        }
        Ok(())
    }
}
