//! What it costs to sample the jobs and the node's memory.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use super::daemon::wait_until;
use super::exporter::{DEFAULT_COLLECTORS, node_exporter};
use super::scratch::{Running, Scratch, USER};
use super::{Bench, print_ratio};

const JOBS: usize = 256;
const THREADS: usize = 16;
/// Jobs are sampled more often in their first interval.
const WARM_UP: Duration = Duration::from_secs(40);
/// Four samples, at the default interval.
const SPAN: Duration = Duration::from_mins(2);

impl Bench {
    pub(super) fn accounting(&self, scratch: &Scratch) -> Result<()> {
        fs::copy("/bin/cat", scratch.file("slurmstepd"))?;
        let threads = format!("threads->create(sub {{ sleep }}) for 2..{THREADS}; sleep");
        let start = |job| {
            scratch.plant(job)?;
            let mut stepd = Command::new(scratch.file("slurmstepd"));
            stepd.arg0(format!("slurmstepd: [{job}.0]")).stdin(Stdio::piped());
            let task = Running(
                Command::new("perl").args(["-Mthreads", "-e", &threads]).uid(USER).spawn()?,
            );
            let cgroup = scratch.job(job).join("step_0/user/task_0");
            fs::write(cgroup.join("cgroup.procs"), task.0.id().to_string())?;
            wait_until(|| {
                Ok(fs::read_to_string(cgroup.join("cgroup.threads"))?.lines().count() == THREADS)
            })?;
            Ok([Running(stepd.spawn()?), task])
        };
        let _jobs: Vec<_> = (1..=JOBS).map(start).collect::<Result<_>>()?;
        let (mut cpu, mut memory) = (Vec::new(), Vec::new());
        for _ in 0..self.rounds {
            let (ours, theirs) =
                (self.daemon(scratch, &[])?, node_exporter(scratch, DEFAULT_COLLECTORS)?);
            ours.scrape_time().and(theirs.scrape_time())?;
            sleep(WARM_UP);
            let before = scratch.cpu()?;
            sleep(SPAN);
            cpu.push((scratch.cpu()?.saturating_sub(before).as_secs_f64(), SPAN.as_secs_f64()));
            memory.push((ours.total_mebibytes()?, theirs.resident_mebibytes()?));
        }
        let what = format!("with {JOBS} jobs of {THREADS} threads");
        print_ratio(
            &format!("CPU seconds of the whole daemon {what}, beside one core"),
            0.005,
            &cpu,
        );
        print_ratio(&format!("MiB {what}, beside node_exporter with its defaults"), 1.0, &memory);
        Ok(())
    }
}
