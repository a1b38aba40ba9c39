//! Users' ordinary work gives the result that it gives with no cgsteward. Every power has to pass this.
//!
//! It runs on real Slurm, with the packaged unit and Epilog, and with every repair enforced. Installing
//! those takes long, so several habits share each test.

mod data;
mod processes;
mod scratch;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use cgsteward_tests::cgroup::{directories, make};
use cgsteward_tests::fake;
use cgsteward_tests::service::Service;
use cgsteward_tests::slurm::{EditedConfig, Job, Slurm, as_user};
use cgsteward_tests::{sh, try_sh, wait_for, wait_until, write};

/// On a disk. Each script has it as `$HOME_FS`, and starts in `/dev/shm`.
const DISK: &str = "/var/tmp/habits";
const CONFIG: &str = "grace = '1s'
enforce = ['remove', 'kill', 'reattach', 'reclaim', 'kill_orphans', 'kill_outside', 'purge',
    'kill_containers', 'purge_ipc', 'purge_scratch']
budget = { purge = 100, purge_scratch = 100 }
slurm = { ask_interval = '500ms', timeout = '5m' }
outside = { enabled = true, exempt_groups = ['staff'] }
[leftovers]
max_files = 1000
exempt_paths = ['/dev/shm/$USER', '/scratch/$USER']
scratch_paths = ['/scratch']";
/// A job that only leaves junk, of each kind that a Python environment or a build has.
const JUNK: &str = "mkdir -p junk/lib; echo >junk/lib/a; ln junk/lib/a junk/b; ln -s lib junk/lib64
    mkfifo junk/pipe; chmod 555 junk/lib; echo >junk.new; mv junk.new junk.done";

struct Site {
    slurm: Slurm,
    _config: EditedConfig,
    service: Service,
}

/// A job that waits at its `pause` until this is dropped.
struct Paused {
    job: Job,
    _gate: File,
}

impl Site {
    /// `edit` is a script for sed that changes slurm.conf.
    fn new(edit: &str, keep_for: &str) -> Self {
        let slurm = Slurm::idle();
        sh(&format!("mkdir -p /etc/cgsteward; mkdir -m 1777 {DISK} /scratch"));
        write("/etc/cgsteward/config.toml", format!("{CONFIG}\nkeep_for = '{keep_for}'"));
        let install = "dpkg --force-confold -i /guest/cgsteward_*.deb";
        let service = Service::start_after(install);
        // This site copies results back after our line.
        let epilog = format!(
            "PATH=/usr/bin; /usr/share/cgsteward/hooks/slurm-epilog
            cp /dev/shm/results.$SLURM_JOB_ID {DISK}/results 2>/dev/null; exit 0"
        );
        fake::script("/etc/slurm/epilog", &epilog);
        let config = slurm.edited(&format!("{edit}\n$aEpilog=/etc/slurm/epilog"));
        Self { slurm, _config: config, service }
    }

    fn set_keep_for(&self, keep_for: &str) {
        self.service.reload_with(&format!("{CONFIG}\nkeep_for = '{keep_for}'"));
    }

    fn log_in(&self, script: &str) {
        self.log_in_after("true", script);
    }

    /// The login is first moved into the job's extern step.
    fn log_in_to(&self, job: Job, script: &str) {
        // From 25.05 the step has no task until Slurm adopts a process, and makes this cgroup for it.
        let user = job.cgroups()[0].join("step_extern/user");
        if directories(&user).len() == 1 {
            make(user.join("task_special"));
        }
        let tops = Vec::from_iter(job.cgroups().iter().map(|top| format!("{top:?}")));
        let tasks = format!("find {} -path '*/step_extern/*' -name 'task_*'", tops.join(" "));
        let adopt = format!("for task in $({tasks}); do echo $$ >$task/cgroup.procs; done");
        self.log_in_after(&format!("{adopt}; grep -q step_extern /proc/$$/cgroup"), script);
    }

    fn log_in_after(&self, as_root: &str, script: &str) {
        write("/tmp/login.sh", in_shm(script));
        sh(&format!("{as_root} && {} sh /tmp/login.sh", as_user("alice")));
    }

    fn submit(&self, user: &str, options: &str, script: &str) -> Job {
        self.slurm.submit_as(user, &format!("--oversubscribe {options}"), &in_shm(script))
    }

    /// Runs a job of alice's, and its Epilog.
    fn run(&self, script: &str) {
        self.wait_for(self.submit("alice", "", script));
    }

    /// Starts a job whose script calls `pause` once, and waits until it has.
    fn run_until_pause(&self, user: &str, options: &str, script: &str) -> Paused {
        let gate = sh(&format!("mktemp -u {DISK}/gateXXXXXX"));
        sh(&format!("mkfifo -m 666 {gate}"));
        let job = self.submit(user, options, &format!("pause() {{ cat {gate}; }}\n{script}"));
        let open = || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(&gate).ok();
        Paused { job, _gate: wait_for("the job's pause", open) }
    }

    fn finish(&self, paused: Paused) {
        let job = paused.job;
        drop(paused);
        self.wait_for(job);
    }

    fn wait_for(&self, job: Job) {
        wait_until("the job and its Epilog to end", || {
            self.slurm.outcomes().iter().any(|(id, _)| *id == job.0)
                && try_sh(&format!("squeue -h -j {job}")).stdout.is_empty()
        });
    }

    /// Once a later job's junk has gone, cgsteward has had its chance at what the earlier jobs left.
    fn wait_for_purges(&self, user: &str) {
        self.wait_for(self.submit(user, "", &format!("{JUNK}; touch $HOME_FS/junk.$SLURM_JOB_ID")));
        sh(&format!("rm {DISK}/junk.*"));
        wait_until("the junk to go", || !sh("ls -A /dev/shm").contains("junk"));
    }

    fn result(&self, name: &str) -> String {
        fs::read_to_string(format!("{DISK}/{name}")).unwrap_or_default().trim().to_owned()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        try_sh(&format!("rm -rf {DISK} /scratch /dev/shm/* /run/user/1000 /etc/slurm/epilog"));
    }
}

fn in_shm(script: &str) -> String {
    format!("set -e; umask 022; HOME_FS={DISK}; cd /dev/shm\n{script}")
}

/// Takes each habit's name, its result and the right one, and names all that differ.
#[track_caller]
fn assert_unharmed<'a>(habits: impl IntoIterator<Item = (&'a str, String, &'a str)>) {
    let harmed = habits.into_iter().filter(|(_, result, expected)| result != expected);
    let harmed =
        harmed.map(|(name, result, expected)| format!("{name}: {result:?}, not {expected:?}"));
    let harmed = Vec::from_iter(harmed);
    assert!(harmed.is_empty(), "these habits were harmed:\n{}", harmed.join("\n"));
}
