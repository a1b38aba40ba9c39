//! Stops a program just before a system call, through seccomp's notifications.
#![allow(unsafe_code, reason = "seccomp has no safe wrapper")]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::thread;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// Runs while the call waits. True makes the call fail with EIO.
type Strike = Box<dyn FnOnce() -> bool + Send>;

/// Asked at each call, until it says that this is the one.
type IsDue = Box<dyn FnMut(&libc::seccomp_notif) -> bool + Send>;

#[derive(Clone, Copy)]
pub enum Calls {
    /// mkdirat, fsetxattr, and an openat for writing that is relative to an open directory.
    Changes,
    /// An flock that does not block, which is how Slurm's lock is taken.
    TryLock,
    Open,
    Rmdir,
    /// Of this pid.
    PidfdOpen(u32),
}

#[derive(Clone)]
pub struct Trap(Arc<Mutex<Option<(IsDue, Strike)>>>, Calls);

impl Trap {
    pub fn new(calls: Calls) -> Self {
        Self(Arc::default(), calls)
    }

    /// Runs `start`, and `meanwhile` just before the first such call of the program that it starts.
    pub fn interrupt<T: Send, U: Send + 'static>(
        calls: Calls,
        start: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce() -> U + Send + 'static,
    ) -> (T, U) {
        Self::interrupt_when(calls, || true, start, meanwhile)
    }

    /// The same, for the first such call at which `is_due` holds.
    pub fn interrupt_when<T: Send, U: Send + 'static>(
        calls: Calls,
        is_due: impl FnMut() -> bool + Send + 'static,
        start: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce() -> U + Send + 'static,
    ) -> (T, U) {
        let (trap, (sender, receiver)) = (Self::new(calls), std::sync::mpsc::channel());
        trap.arm_when(is_due, move || sender.send(meanwhile()).is_err());
        (trap.around(start), crate::wait_for("the call", || receiver.try_recv().ok()))
    }

    /// Runs `start`, and `before` with the path of each file that the program is about to open.
    pub fn watch_opens<T: Send>(
        start: impl FnOnce() -> T + Send,
        mut before: impl FnMut(&str) + Send + 'static,
    ) -> T {
        let watch = move |call: &_| {
            opened_path(call).inspect(|path| before(path));
            false
        };
        let armed: (IsDue, Strike) = (Box::new(watch), Box::new(|| false));
        let trap = Self(Arc::new(Mutex::new(Some(armed))), Calls::Open);
        let result = trap.around(start);
        // The server's thread can outlive this call, and must not keep the processes that `before` owns.
        trap.disarm();
        result
    }

    /// Traps the programs that `start` starts.
    pub fn around<T: Send>(&self, start: impl FnOnce() -> T + Send) -> T {
        // A filter belongs to one thread and its children.
        let filtered = || {
            let (trap, (sender, receiver)) = (self.clone(), std::sync::mpsc::channel());
            thread::spawn(move || receiver.recv().map(|listener| trap.serve(&listener)));
            sender.send(install(self.1)).expect("the server waits");
            start()
        };
        thread::scope(|scope| scope.spawn(filtered).join().expect("it starts"))
    }

    /// Lets `skip` calls pass, and strikes at the next.
    pub fn arm(&self, skip: usize, strike: impl FnOnce() -> bool + Send + 'static) {
        self.arm_when(after(skip), strike);
    }

    /// Strikes at the first call at which `is_due` holds.
    pub fn arm_when(
        &self,
        mut is_due: impl FnMut() -> bool + Send + 'static,
        strike: impl FnOnce() -> bool + Send + 'static,
    ) {
        *self.0.lock().expect("no panic") = Some((Box::new(move |_| is_due()), Box::new(strike)));
    }

    pub fn has_struck(&self) -> bool {
        self.0.lock().expect("no panic").is_none()
    }

    /// True if it had struck.
    pub fn disarm(&self) -> bool {
        self.0.lock().expect("no panic").take().is_none()
    }

    fn serve(&self, listener: &OwnedFd) {
        loop {
            // SAFETY: the kernel wants this plain structure zeroed, and fills it.
            let (call, received) = unsafe {
                let mut call: libc::seccomp_notif = std::mem::zeroed();
                let received = libc::ioctl(
                    listener.as_raw_fd(),
                    libc::SECCOMP_IOCTL_NOTIF_RECV,
                    &raw mut call,
                );
                (call, received)
            };
            if received != 0 {
                // The caller was killed. Some kernels go on saying so once all have gone.
                thread::sleep(std::time::Duration::from_millis(200));
                continue;
            }
            let mut armed = self.0.lock().expect("no panic");
            let due = armed.take_if(|(is_due, _)| is_due(&call));
            let fail = due.is_some_and(|(_, strike)| strike());
            let (error, flags) = if fail { (-libc::EIO, 0) } else { (0, 1) };
            let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
            // SAFETY: the reply is valid for the length of the call.
            unsafe {
                libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply)
            };
        }
    }
}

/// `None` if the caller has died.
fn opened_path(call: &libc::seccomp_notif) -> Option<String> {
    let (memory, mut path) = (File::open(format!("/proc/{}/mem", call.pid)).ok()?, [0; 4096]);
    memory.read_at(&mut path, call.data.args[1]).ok()?;
    Some(CStr::from_bytes_until_nul(&path).ok()?.to_string_lossy().into_owned())
}

/// Holds once it has been asked `calls` times.
pub fn after(mut calls: usize) -> impl FnMut() -> bool {
    move || calls.checked_sub(1).map(|left| calls = left).is_none()
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "these are small constants"
)]
fn install(calls: Calls) -> OwnedFd {
    let op = |code: u32, k: u32, jt, jf| sock_filter { code: code as u16, jt, jf, k };
    let load = |offset| op(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let equals = |k, jt, jf| op(BPF_JMP | BPF_JEQ, k, jt, jf);
    let mut filter = match calls {
        Calls::Changes => vec![
            load(0),
            equals(libc::SYS_mkdirat as u32, 6, 0),
            equals(libc::SYS_fsetxattr as u32, 5, 0),
            equals(libc::SYS_openat as u32, 0, 5),
            load(16),
            equals(libc::AT_FDCWD as u32, 3, 0),
            load(32),
            op(BPF_JMP | BPF_JSET, libc::O_WRONLY as u32, 0, 1),
        ],
        Calls::TryLock => vec![
            load(0),
            equals(libc::SYS_flock as u32, 0, 3),
            load(24),
            equals((libc::LOCK_EX | libc::LOCK_NB) as u32, 0, 1),
        ],
        Calls::Open => vec![load(0), equals(libc::SYS_openat as u32, 0, 1)],
        Calls::Rmdir => vec![load(0), equals(libc::SYS_unlinkat as u32, 0, 1)],
        Calls::PidfdOpen(pid) => {
            vec![load(0), equals(libc::SYS_pidfd_open as u32, 0, 3), load(16), equals(pid, 0, 1)]
        }
    };
    let verdicts = [libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW];
    filter.extend(verdicts.map(|verdict| op(BPF_RET, verdict, 0, 0)));
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program is valid for the length of the call, which returns a new descriptor.
    unsafe {
        let listener = libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &raw const program,
        );
        assert!(listener >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}
