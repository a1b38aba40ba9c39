//! Tells which user has made the user namespace that a process is in.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

use crate::domain::ids::{Pid, Uid};

/// The owner of the outermost namespace below ours that holds the process. `None` if it is in ours.
#[allow(unsafe_code, reason = "the ioctls of nsfs have no safe wrapper")]
pub fn owner(pid: Pid) -> io::Result<Option<Uid>> {
    let mut namespace = File::open(format!("/proc/{pid}/ns/user"))?;
    let mut outermost = None;
    loop {
        // SAFETY: this request takes no argument.
        let parent = unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_PARENT) };
        if parent < 0 {
            let error = io::Error::last_os_error();
            // Our own namespace has no parent that we may see.
            return if error.raw_os_error() == Some(libc::EPERM) {
                Ok(outermost)
            } else {
                Err(error)
            };
        }
        // SAFETY: the ioctl has just made this descriptor, and nothing else has it.
        let parent = unsafe { File::from_raw_fd(parent) };
        let mut uid: libc::uid_t = 0;
        // SAFETY: this request writes one uid.
        if unsafe { libc::ioctl(namespace.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut uid) } < 0 {
            return Err(io::Error::last_os_error());
        }
        (namespace, outermost) = (parent, Some(Uid(uid)));
    }
}
