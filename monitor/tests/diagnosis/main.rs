//! `doctor`'s checks of our own installation, and `bundle`, on a node whose only root is a plain directory.
#![cfg(test)]

mod bundle;
mod installation;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use cgsteward_tests::wait_until;
use serde_json::Value;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_cgsteward");
/// Every scheduler's files and commands are the test's own.
const CONFIG: &str = "ebpf.enabled = false
web.listen_address = '127.0.0.1:0'
slurm = { conf = 'HERE/slurm.conf', version = '24.11', bin_dir = 'HERE/bin' }
htcondor = { bin_dir = 'HERE/bin', timeout = '5m' }
pbs.conf = 'HERE/pbs.conf'";

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        for (name, text) in [("config", CONFIG), ("tree/cgroup.procs", ""), ("slurm.conf", "")] {
            node.write(name, text);
        }
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes a file, with this node's directory in place of `HERE`. A script is made executable.
    fn write(&self, name: &str, text: &str) {
        let file = self.path(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(&file, text.replace("HERE", self.0.path().to_str().unwrap())).unwrap();
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        fs::set_permissions(file, Permissions::from_mode(mode)).unwrap();
    }

    fn command(&self, binary: &Path, arguments: &str) -> Command {
        let shared = "--config config --cgroup-root tree --socket socket --audit-log audit";
        let mut command = Command::new(binary);
        command.args(arguments.split(' ').chain(shared.split(' ')));
        command.current_dir(&self.0).env("PATH", self.path("bin"));
        command
    }

    fn run(&self, arguments: &str) -> Output {
        self.command(BINARY.as_ref(), arguments).output().unwrap()
    }

    fn json(&self, arguments: &str) -> Value {
        let output = self.run(&format!("--json {arguments}"));
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
    }

    fn daemon(&self, binary: &Path) -> Daemon {
        let daemon = Daemon(self.command(binary, "daemon").stderr(Stdio::null()).spawn().unwrap());
        wait_until("the daemon to answer", || self.run("status").status.success());
        daemon
    }
}
