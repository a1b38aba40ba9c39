//! Drives the guest's real Slurm.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};

use crate::cgroup::{destroy, directories, is_v1};
use crate::{is_alive, kill, pids_of, sh, try_sh, wait_for, wait_until, write};

pub const AS_ALICE: &str =
    "setpriv --reuid=1000 --regid=1000 --init-groups env -C /home/alice HOME=/home/alice";

/// Each SLUID that a job's process has been seen under, with that job.
static SLUIDS: Mutex<BTreeSet<(u32, String)>> = Mutex::new(BTreeSet::new());

/// The start of a command that runs as this user, in the user's home.
pub fn as_user(name: &str) -> String {
    format!(
        "setpriv --reuid={name} --regid={name} --init-groups env -C /home/{name} HOME=/home/{name}"
    )
}

/// An idle node with no job's cgroups on it.
pub struct Slurm;

impl Slurm {
    pub fn idle() -> Self {
        static START: Once = Once::new();
        START.call_once(|| {
            // With only 127.0.0.1 configured, glibc resolves no address for Slurm.
            sh("ip addr add 127.0.0.2/8 dev lo && cp /guest/slurm.conf /guest/cgroup.conf /etc/slurm/");
        });
        sh("systemctl start munge slurmctld slurmd");
        wait_until("an idle node", || {
            let state = try_sh("scancel -u alice; sinfo -h -p p -o %t").stdout;
            if state.starts_with(b"dr") || state.starts_with(b"down") {
                try_sh("scontrol update nodename=n1 state=resume");
            }
            state == b"idle\n" && pids_of("slurmstepd: [").is_empty()
        });
        cgroups_named(|name| name.starts_with("job_") || is_sluid(name))
            .iter()
            .for_each(|job| destroy(job));
        cgroups_named(|name| name.starts_with("uid_")).iter().for_each(|user| destroy(user));
        Self
    }

    /// Restarts Slurm with its config edited by this script for sed, until the result is dropped.
    pub fn edited(&self, script: &str) -> EditedConfig {
        sh(&format!(
            "sed -i '{script}' /etc/slurm/slurm.conf && systemctl restart slurmctld slurmd"
        ));
        Self::idle();
        EditedConfig
    }

    /// Submits a script as alice.
    pub fn submit(&self, options: &str, script: &str) -> Job {
        self.submit_as("alice", options, script)
    }

    pub fn submit_as(&self, user: &str, options: &str, script: &str) -> Job {
        write("/tmp/job.sh", format!("#!/bin/sh\n{script}\n"));
        let sbatch = format!("sbatch --parsable -o /dev/null {options} /tmp/job.sh");
        let id = sh(&format!("{} {sbatch}", as_user(user)));
        Job(id.parse().expect("a job id"))
    }

    /// A job that sleeps, and the pid of its sleep.
    pub fn sleeper(&self, options: &str) -> (Job, u32) {
        let job = self.submit(options, "sleep 1000$SLURM_JOB_ID");
        (job, job.wait_for_sleep())
    }

    /// A job that ends with a cgroup of someone else's in it, as a container runtime leaves one.
    pub fn leak(&self) -> Job {
        let (job, sleep) = self.sleeper("");
        for top in job.cgroups() {
            let holder = directories(&top)
                .into_iter()
                .find(|dir| crate::cgroup::members(dir).contains(&sleep));
            crate::cgroup::make(holder.expect("the task's cgroup").join("container"));
        }
        kill(sleep);
        wait_until("its stepds to end", || job.stepds().is_empty());
        job
    }

    /// How each job that has ended did so, from the controller's own log.
    pub fn outcomes(&self) -> Vec<(u32, String)> {
        let log = std::fs::read_to_string("/var/log/slurm/jobs").unwrap_or_default();
        let outcome = |line: &str| {
            let field = |name: &str| line.split(' ').find_map(|word| word.strip_prefix(name));
            Some((field("JobId=")?.parse().ok()?, field("JobState=")?.to_owned()))
        };
        log.lines().filter_map(outcome).collect()
    }

    /// Waits for the job to end. Slurm leaks a job's cgroups now and then, so any that are left are removed.
    pub fn wait_until_gone(&self, job: Job) {
        wait_until("the job to end", || {
            self.outcomes().iter().any(|(ended, _)| *ended == job.0) && job.stepds().is_empty()
        });
        job.cgroups().iter().for_each(|top| destroy(top));
    }

    pub fn wait_for_empty_queue(&self) {
        let mut left = usize::MAX;
        while left > 0 {
            left = wait_for("the queue to shrink", || {
                Some(sh("squeue -h -r -a").lines().count()).filter(|&now| now < left)
            });
        }
    }
}

pub struct EditedConfig;

impl Drop for EditedConfig {
    fn drop(&mut self) {
        try_sh("scancel --partition=p");
        wait_until("the jobs to end", || try_sh("squeue -h").stdout.is_empty());
        try_sh(
            "systemctl stop slurmctld slurmd
             cp /guest/slurm.conf /etc/slurm/; rm -f /etc/slurm/gres.conf /var/lib/slurm/slurmctld/node_state*",
        );
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Job(pub u32);

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Job {
    pub fn wait_for_sleep(self) -> u32 {
        let sleep = wait_for("the job to start", || pids_of(&format!("sleep 1000{self} ")).pop());
        self.note_sluid_of(sleep);
        sleep
    }

    fn note_sluid_of(self, pid: u32) {
        let path = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let sluid = path.split('/').find(|name| is_sluid(name));
        SLUIDS.lock().expect("a lock").extend(sluid.map(|sluid| (self.0, sluid.to_owned())));
    }

    pub fn stepds(self) -> Vec<u32> {
        pids_of(&format!("slurmstepd: [{self}."))
    }

    pub fn lose_stepds(self) {
        let stepds = self.stepds();
        stepds.iter().copied().for_each(kill);
        wait_until("the stepds to die", || !stepds.iter().copied().any(is_alive));
    }

    /// Empty once the controller has forgotten the job.
    pub fn state(self) -> String {
        sh(&format!("squeue -h -a -t all -o '%A %T' | sed -n 's/^{self} //p'"))
    }

    pub fn cgroups(self) -> Vec<PathBuf> {
        self.stepds().into_iter().for_each(|stepd| self.note_sluid_of(stepd));
        let sluids = SLUIDS.lock().expect("a lock").clone();
        cgroups_named(|name| {
            name == format!("job_{self}") || sluids.contains(&(self.0, name.to_owned()))
        })
    }
}

fn is_sluid(name: &str) -> bool {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    name.len() == 14 && name.strip_prefix('s').is_some_and(|rest| rest.bytes().all(is_digit))
}

fn cgroups_named(wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let bases = match is_v1() {
        true => ["freezer", "cpuset", "memory", "devices", "cpu,cpuacct"]
            .map(|name| format!("{name}/slurm_n1"))
            .into(),
        false => vec![
            "system.slice/n1_slurmstepd.scope".to_owned(),
            "system.slice/slurmstepd.scope".to_owned(),
        ],
    };
    let all =
        bases.into_iter().flat_map(|base| directories(&Path::new("/sys/fs/cgroup").join(base)));
    all.filter(|dir| dir.file_name().and_then(|name| name.to_str()).is_some_and(&wanted)).collect()
}
