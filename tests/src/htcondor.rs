//! Drives the guest's real HTCondor.

use std::path::{Path, PathBuf};

use crate::cgroup::{destroy, directories};
use crate::slurm::AS_ALICE;
use crate::{pids_of, read, sh, try_sh, wait_for, wait_until, write};

/// An idle node with no job's cgroups on it.
pub struct Htcondor;

impl Htcondor {
    /// Restarts HTCondor if it was running with other settings.
    pub fn idle(settings: &str) -> Self {
        let config = format!("{}\n{settings}", read("/guest/condor_config"));
        if std::fs::read_to_string("/etc/condor/condor_config").ok().as_ref() != Some(&config) {
            let dirs = "/var/lib/condor/execute /var/lib/condor/spool /var/log/condor /run/condor /run/lock/condor";
            sh(&format!(
                "systemctl stop condor; mkdir -p /etc/condor {dirs} && chown -R condor: {dirs}"
            ));
            write("/etc/condor/condor_config", config);
            sh("systemctl start condor");
            wait_until("HTCondor to start", || {
                try_sh("condor_status -af Name | grep -q 1@ && condor_q").status.success()
            });
        }
        try_sh("condor_rm -all");
        wait_until("the starters to end", || pids_of("condor_starter").is_empty());
        slots(|_| true).iter().for_each(|slot| destroy(slot));
        Self
    }

    /// Submits a script as alice, and returns the cluster's id.
    pub fn submit(&self, script: &str, count: usize, extra: &str) -> u32 {
        let name = sh("mktemp /home/alice/jobXXXXXX");
        write(&name, format!("#!/bin/sh\n{script}\n"));
        let description = format!(
            "executable={name}\narguments=$(Cluster) $(Process)\nrequest_memory=128\nrequest_disk=1024\n\
             should_transfer_files=YES\nlog=/home/alice/$(Cluster).log\n{extra}\nqueue {count}\n"
        );
        write("/tmp/submit", description);
        let range = sh(&format!("chmod 755 {name} && {AS_ALICE} condor_submit -terse /tmp/submit"));
        range.split('.').next().and_then(|id| id.parse().ok()).expect("a cluster id")
    }

    /// Jobs that sleep. They fork nothing, since the starter can miss an early child.
    pub fn sleepers(&self, count: usize) -> Vec<Job> {
        let cluster = self.submit("exec sleep 1000$1 $2", count, "");
        (0..count).map(|process| Job::wait_for(cluster, process)).collect()
    }
}

pub struct Job {
    pub id: String,
    pub sleep: u32,
    pub starter: u32,
    pub slot: String,
}

impl Job {
    pub fn wait_for(cluster: u32, process: usize) -> Self {
        let sleep = wait_for("the job to start", || {
            pids_of(&format!("sleep 1000{cluster} {process} ")).pop()
        });
        let field = |text: String, separator, name: &str| {
            text.split(separator)
                .find_map(|line| Some(line.strip_prefix(name)?.to_owned()))
                .expect(name)
        };

        let parent = field(read(format!("/proc/{sleep}/status")), '\n', "PPid:\t");
        // `_CONDOR_SLOT` does not name a slot that has been renamed.
        let arguments = read(format!("/proc/{parent}/cmdline"));
        let slot = arguments
            .split('\0')
            .skip_while(|word| *word != "-a")
            .nth(1)
            .expect("a slot")
            .to_owned();
        let job = Self {
            id: format!("{cluster}.{process}"),
            sleep,
            starter: parent.parse().expect("a pid"),
            slot,
        };
        let hierarchies = if crate::cgroup::is_v1() { 4 } else { 1 };
        wait_until("the job to be attached", || {
            read(format!("/proc/{sleep}/cgroup")).matches(&format!("_{}@", job.slot)).count()
                >= hierarchies
        });
        job
    }

    pub fn cgroups(&self) -> Vec<PathBuf> {
        slots(|name| name.contains(&format!("_{}@", self.slot)))
    }
}

fn slots(wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let is_slot = |name: &str| name.starts_with("condor_") && wanted(name);
    let all = directories(Path::new("/sys/fs/cgroup")).into_iter();
    all.filter(|dir| dir.file_name().and_then(|name| name.to_str()).is_some_and(is_slot)).collect()
}
