//! Starts a child that waits, between its fork and its exec, until it has been admitted to a job.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread;

use anyhow::{Context, Result};

use crate::domain::ids::Pid;

/// The program runs only once `admit` has succeeded for its process. If that fails, or we die
/// first, the process exits. The inner error is that of the exec.
#[allow(unsafe_code, reason = "only the child can wait before its exec")]
pub fn once_admitted<T: Send>(
    mut command: Command,
    admit: impl FnOnce(Pid) -> Result<T> + Send,
) -> Result<(T, io::Result<Child>)> {
    let (mut gate, mut held) = UnixStream::pair()?;
    let inherited_gate = gate.as_raw_fd();
    let wait = move || {
        // SAFETY: the child's copy has no other use. While it is open, our death would go unnoticed.
        unsafe { libc::close(inherited_gate) };
        let pid = std::process::id().to_ne_bytes();
        if held.write_all(&pid).and_then(|()| held.read_exact(&mut [0])).is_err() {
            // SAFETY: it takes no pointer, and runs none of the parent's handlers.
            unsafe { libc::_exit(libc::EXIT_FAILURE) }
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(wait) };

    // `spawn` returns only after the exec. It stays on this thread, whose end the child could take
    // for its parent's.
    thread::scope(|scope| {
        let gatekeeper = thread::Builder::new().spawn_scoped(scope, move || {
            let mut pid = [0; 4];
            gate.read_exact(&mut pid).context("the command's process ended as it was made")?;
            let admitted = admit(Pid(u32::from_ne_bytes(pid)))?;
            // If it has been killed meanwhile, its status says so.
            gate.write_all(&[0]).ok();
            Ok(admitted)
        })?;
        let child = command.spawn();
        drop(command);
        match (gatekeeper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), child) {
            (Ok(admitted), child) => Ok((admitted, child)),
            (Err(refusal), Ok(mut child)) => child.wait().map_err(Into::into).and(Err(refusal)),
            (Err(_), Err(error)) => Err(error).context("cannot start the command"),
        }
    })
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn the_program_runs_only_after_its_process_is_admitted() {
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join("ran");
        for is_admitted in [false, true] {
            let mut touch = Command::new("touch");
            touch.arg(&file);
            let started = once_admitted(touch, |pid| {
                assert!(crate::kernel::process::stat(pid)?.has_not_executed());
                ensure!(is_admitted, "refused");
                Ok(pid)
            });
            match started {
                Ok((pid, child)) => {
                    let mut child = child.unwrap();
                    assert!(pid == Pid(child.id()) && child.wait().unwrap().success());
                }
                Err(error) => assert_eq!(error.to_string(), "refused"),
            }
            assert_eq!(file.exists(), is_admitted);
        }
    }
}
