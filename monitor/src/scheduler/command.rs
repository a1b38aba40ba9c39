//! Runs a scheduler's own commands, any of which may hang or print without end.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::runtime::Handle;

use crate::domain::ids::Pid;
use crate::domain::text::Printable;
use crate::kernel::bounded::Bounded;
use crate::kernel::task;

const MAX_OUTPUT_BYTES: usize = 4 << 20;
const START_PATIENCE: Duration = Duration::from_secs(5);

/// A command with an environment of our own making. Many variables would filter its answer, change
/// its form, fetch it from another cluster, or ask as another user, and each release adds more.
pub fn new(bin_dir: Option<&Path>, program: &str) -> std::process::Command {
    let mut command = std::process::Command::new(bin_dir.unwrap_or("".as_ref()).join(program));
    command.env_clear().env("LC_ALL", "C").envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

/// Where [`new`] would find the program, if it is there.
pub fn find(bin_dir: Option<&Path>, program: &str) -> Option<PathBuf> {
    let path = bin_dir.map(OsString::from).or_else(|| env::var_os("PATH"))?;
    env::split_paths(&path).map(|directory| directory.join(program)).find(|file| file.exists())
}

/// Whatever made one node ask may have made ten thousand ask, so each waits a part of its interval.
pub fn jitter(interval: Duration) {
    std::thread::sleep((interval / 4).min(Duration::from_secs(30)).mul_f64(fastrand::f64()));
}

/// A command that has been started. If it is dropped before it has been waited for, it is killed with
/// all that it has started, since a site's command is often a script around the real one.
struct Started(Child);

impl Drop for Started {
    fn drop(&mut self) {
        if let Some(pid) = self.0.id() {
            task::kill_with_descendants(Pid(pid));
        }
    }
}

/// The start of a program waits for its filesystem, which for a scheduler's commands is often NFS.
fn start(mut command: Command) -> io::Result<Started> {
    static PROGRAMS: Mutex<BTreeMap<OsString, Arc<Bounded>>> = Mutex::new(BTreeMap::new());
    let program = command.as_std().get_program().to_owned();
    let starts = (PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner).entry(program))
        .or_insert_with(|| Arc::new(Bounded::occasional(START_PATIENCE)))
        .clone();
    let runtime = Handle::current();
    starts.call(move || {
        let _context = runtime.enter();
        command.spawn().map(Started)
    })
}

/// The standard output of a command that succeeded in time. Call it off the daemon's loop.
pub fn output(command: std::process::Command, timeout: Duration) -> Result<String> {
    let name = command.get_program().display().to_string();
    let mut command = Command::from(command);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let finish = async {
        let mut started = start(command).context("cannot be started")?;
        let child = &mut started.0;
        let (stdout, stderr) =
            tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
        let status = child.wait().await?;
        let complaint = stderr.trim_start().lines().next().unwrap_or_default();
        let complaint = &complaint.as_bytes()[..complaint.len().min(200)];
        ensure!(status.success() || !complaint.is_empty(), "failed ({status})");
        ensure!(status.success(), "failed ({status}): {}", Printable(complaint));
        Ok(stdout)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let late = |_| Err(anyhow!("gave no answer in {}", humantime::format_duration(timeout)));
    let result = runtime.block_on(async { tokio::time::timeout(timeout, finish).await });
    result.unwrap_or_else(late).map_err(|error| anyhow!("{name} {error:#}"))
}

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> Result<String> {
    let mut bytes = Vec::new();
    pipe.context("has no pipe")?.take(MAX_OUTPUT_BYTES as u64).read_to_end(&mut bytes).await?;
    ensure!(bytes.len() < MAX_OUTPUT_BYTES, "printed more than 4 MiB");
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sh(script: &str, timeout: Duration) -> String {
        let mut command = new(None, "sh");
        command.args(["-c", script]);
        output(command, timeout).unwrap_or_else(|error| error.to_string())
    }

    #[test]
    fn nothing_but_the_search_path_is_inherited() {
        let variables = output(new(None, "env"), Duration::from_secs(60)).unwrap();
        let names: Vec<_> = variables.lines().filter_map(|line| line.split('=').next()).collect();
        assert_eq!(names, ["LC_ALL", "PATH"]);
    }

    #[test]
    fn only_a_complete_and_successful_answer_counts() {
        let long = Duration::from_secs(60);
        assert_eq!(sh("echo 1", long), "1\n");
        assert_eq!(
            sh("echo 1; echo >&2; echo no >&2; exit 3", long),
            "sh failed (exit status: 3): no"
        );
        assert_eq!(sh("exit 3", long), "sh failed (exit status: 3)");
        assert_eq!(sh("exec yes", long), "sh printed more than 4 MiB");
        assert_eq!(
            sh("echo 1; exec sleep 60", Duration::from_millis(50)),
            "sh gave no answer in 50ms"
        );
    }

    #[test]
    fn a_wrapper_that_is_given_up_leaves_no_process() {
        // `timeout` leaves its parent's process group, and the last child is left without a parent.
        for (wrapper, ending) in [("", "wait"), ("timeout 600", "wait"), ("", "exit")] {
            let child = cgsteward_tests::wait_for("the child to start in time", || {
                let pid = tempfile::NamedTempFile::new().unwrap();
                let hang = format!("echo $$ >{}; exec sleep 600", pid.path().display());
                let said =
                    sh(&format!("{wrapper} sh -c '{hang}' & {ending}"), Duration::from_secs(1));
                assert_eq!(said, "sh gave no answer in 1s");
                cgsteward_tests::read(&pid).parse().ok()
            });
            cgsteward_tests::wait_until("it to end", || !cgsteward_tests::is_alive(child));
        }
    }
}
