//! Processes and commands that stand in for a scheduler's, where no real one is needed.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{all_pids, kill, pids_of, require_guest, sh, title_of, wait_for, wait_until, write};

pub const ALICE: u32 = 1000;

/// Dropping this kills the process.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        require_guest();
        Self(command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    /// Waits until its title starts like this, and its environment can be read. A spawn returns
    /// before exec has laid out the arguments, and the environment after them.
    pub fn with_title(command: &mut Command, title: &str) -> Self {
        let running = Self::start(command);
        wait_until("its title and environment", || {
            title_of(running.pid()).starts_with(title)
                && !crate::read(format!("/proc/{}/environ", running.pid())).is_empty()
        });
        running
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            let daemon = daemon_title(self.pid());
            kill(self.pid());
            if daemon.is_some() {
                // Its exit can block for a while, and a child has its locks too until it executes.
                let is_its_child = |pid| parent_of(pid) == Some(1) && daemon_title(pid) == daemon;
                return wait_until("the daemon to let go of its locks", || {
                    !matches!(self.0.try_wait(), Ok(None)) && !all_pids().any(is_its_child)
                });
            }
            // A frozen process does not die until its cgroup is destroyed. Before Linux 6.1 the
            // signal wakes it first, and it then freezes.
            let wchan = format!("/proc/{}/wchan", self.pid());
            if crate::stat(self.pid())[0] != "D" {
                wait_until("it to die or to freeze", || {
                    !matches!(self.0.try_wait(), Ok(None))
                        || crate::read(&wchan).contains("refrigerator")
                });
            }
        }
    }
}

/// Only cgsteward's title is read, since that would hang on a process that a test has wedged.
fn daemon_title(pid: u32) -> Option<String> {
    let program = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    program.ends_with("cgsteward").then(|| title_of(pid)).filter(|title| title.contains(" daemon"))
}

fn parent_of(pid: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}

/// The `actor` program under another file name.
pub fn program(name: &str) -> PathBuf {
    require_guest();
    let path = Path::new("/tmp").join(name);
    if !path.exists() {
        fs::copy("/guest/bin/actor", &path).expect("the actor is in the guest");
    }
    path
}

/// An idle process with this executable, title and user.
pub fn impostor(executable: &str, title: &str, uid: u32) -> Running {
    Running::with_title(Command::new(program(executable)).arg0(title).uid(uid), title)
}

pub fn stepd(job: u32) -> Running {
    impostor("slurmstepd", &format!("slurmstepd: [{job}.0]"), 0)
}

/// A process that becomes a job's `slurmstepd` long after it started.
pub struct LateStepd(Running, u32);

impl LateStepd {
    /// `how` is `user` or `fork`. Returns once it is too old to be taken for a process that starts.
    pub fn start(how: &str, job: u32) -> Self {
        program("slurmstepd");
        let running =
            start_ready(&mut Command::new(program("task")), &format!("stepd {how} {job}"));
        std::thread::sleep(std::time::Duration::from_millis(5100));
        Self(running, job)
    }

    pub fn exec(mut self) -> Running {
        drop(self.0.0.stdin.take());
        let title = format!("slurmstepd: [{}.0]", self.1);
        wait_until("its title", || !pids_of(&title).is_empty());
        self.0
    }
}

/// A `slurmstepd` whose effective uid is the job's user's.
pub fn unprivileged_stepd(job: u32) -> Running {
    let mut command = Command::new(program("slurmstepd"));
    start_ready(command.arg0(format!("slurmstepd: [{job}.0]")), &format!("stepd seteuid {job}"))
}

fn start_ready(command: &mut Command, part: &str) -> Running {
    let mut running =
        Running::start(command.env("ACT", part).stdin(Stdio::piped()).stdout(Stdio::piped()));
    let output = BufReader::new(running.0.stdout.as_mut().expect("a pipe"));
    assert_eq!(output.lines().next().expect("a line").expect("text"), "ready");
    running
}

/// A `slurmstepd` whose job has no cgroup. Dropping this kills only the supervisor.
pub struct Supervisor(pub Running);

impl Supervisor {
    pub fn of(job: u32) -> Self {
        Self::of_user(job, ALICE)
    }

    pub fn of_user(job: u32, user: u32) -> Self {
        let mut command = Command::new(program("slurmstepd"));
        Self::start(command.arg0(format!("slurmstepd: [{job}.batch]")), user)
    }

    /// A `condor_starter` in place of the `slurmstepd`.
    pub fn of_slot(slot: &str) -> Self {
        Self::start(Command::new(program("condor_starter")).args(["-a", slot, "host"]), ALICE)
    }

    fn start(command: &mut Command, user: u32) -> Self {
        command.env("ACT", format!("supervise {user}"));
        Self(Running::start(command.stdin(Stdio::piped()).stdout(Stdio::piped())))
    }

    /// Runs a script as the job's user, and waits for it.
    #[track_caller]
    pub fn run(&mut self, script: &str) {
        assert_eq!(self.ask(&format!("exec </dev/null >/dev/null; {script}")), "exit status: 0\n");
    }

    /// It moves itself, from a thread that it has renamed, as a `slurmstepd` of 26.05 can.
    #[track_caller]
    pub fn join(&mut self, cgroup: &Path) {
        assert_eq!(self.ask(&format!("join {}", cgroup.display())), "joined\n");
    }

    fn ask(&mut self, line: &str) -> String {
        let (Running(child), mut answer) = (&mut self.0, String::new());
        writeln!(child.stdin.as_mut().expect("a pipe"), "{line}").expect("it reads");
        let mut output = BufReader::new(child.stdout.as_mut().expect("a pipe"));
        output.read_line(&mut answer).expect("it answers");
        answer
    }

    /// Leaves a sleep that has no parent, session or environment of the job's. Returns its pid.
    pub fn leave_daemon(&mut self, seconds: u32) -> u32 {
        self.run(&format!("(env -i setsid sleep {seconds} &)"));
        sleeper(seconds)
    }
}

/// Waits for a sleep of this length, and returns its pid.
pub fn sleeper(seconds: u32) -> u32 {
    wait_for("a sleep", || pids_of(&format!("sleep {seconds} ")).pop())
}

/// Makes a device that anyone can open and map. It is `/dev/zero` under another name.
pub fn device(path: &str) {
    sh(&format!("rm -f {path}; mknod -m 666 {path} c 1 5"));
}

/// Two stand-ins for GPUs, with a stand-in for their driver's files. `/dev/nvidia1` is the first in PCI order.
pub struct Gpus;

impl Gpus {
    pub fn make() -> Self {
        sh(
            "cd /dev; rm -f nvidia?; mknod -m 666 nvidia0 c 1 7; mknod -m 666 nvidia1 c 1 8; mount -t tmpfs none /proc/driver",
        );
        for (address, minor) in [("0000:3b:00.0", 1), ("0000:af:00.0", 0)] {
            let directory = format!("/proc/driver/nvidia/gpus/{address}");
            sh(&format!("mkdir -p {directory}"));
            let text =
                format!("Model: \t\t A GPU\nGPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n");
            write(format!("{directory}/information"), text);
        }
        Self
    }
}

impl Drop for Gpus {
    fn drop(&mut self) {
        crate::try_sh("rm /dev/nvidia?; umount -l /proc/driver");
    }
}

/// An idle `condor_starter` with these arguments.
pub fn starter(arguments: &str) -> Running {
    let program = program("condor_starter");
    let title = format!("{} {arguments}", program.display());
    Running::with_title(Command::new(program).args(arguments.split(' ')).env("ACT", "idle"), &title)
}

/// An idle process of an ordinary user.
pub fn task() -> Running {
    impostor("task", "task", ALICE)
}

/// Starts an idle process of an ordinary user under the pid of one that has ended. Returns its
/// parent, with which it dies.
pub fn namesake(pid: u32) -> Running {
    wait_until("the pid to be free", || !Path::new(&format!("/proc/{pid}")).exists());
    let parent = Running::start(Command::new(program("task")).env("ACT", format!("reuse {pid}")));
    wait_until("its namesake", || pids_of("task").contains(&pid));
    parent
}

/// An ordinary user's actor, playing this part.
pub fn actor(part: &str) -> Command {
    let mut command = Command::new(program("task"));
    command.env("ACT", part).uid(ALICE);
    command
}

/// Writes an executable shell script.
pub fn script(path: &str, text: &str) {
    let (path, new) = (Path::new(path), Path::new(path).with_extension("new"));
    fs::create_dir_all(path.parent().expect("a directory")).expect("a directory");
    write(&new, format!("#!/bin/sh\n{text}\n"));
    fs::set_permissions(&new, fs::Permissions::from_mode(0o755)).expect("a file of ours");
    fs::rename(new, path).expect("a file of ours");
}

/// Makes `squeue` run this script, and returns the config that points to it. Where users are asked for
/// too, a line such as `8 RUNNING` stands for both job 8 and a job of uid 8.
pub fn squeue(text: &str) -> String {
    require_guest();
    script("/tmp/slurm/answer", text);
    let with_users = r"sed -E 's/^([0-9]+) [A-Z_]+$/& \1/'";
    script(
        "/tmp/slurm/squeue",
        &format!(
            "case $* in *'%T %U'*) ;; *) exec /tmp/slurm/answer \"$@\" ;; esac
        listing=$(/tmp/slurm/answer \"$@\") && echo \"$listing\" | {with_users}"
        ),
    );
    "slurm = { bin_dir = '/tmp/slurm', node_name = 'n1', ask_interval = '200ms', timeout = '5m' }\n"
        .to_owned()
}
