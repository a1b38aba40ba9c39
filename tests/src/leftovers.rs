//! Looks at tmpfs files and System V segments, without any of cgsteward's own code.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::kernel::HugePages;
use crate::steward::text;
use crate::{read, sh, try_sh};

/// The shmid of each segment, by its key.
pub fn segments() -> BTreeMap<i64, i64> {
    let segment = |line: &str| {
        let mut numbers = line.split_whitespace().map(|word| word.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    read("/proc/sysvipc/shm").lines().filter_map(segment).collect()
}

/// A file's path, or `segment KEY`.
pub fn name(item: &Value) -> String {
    let key = segments().into_iter().find(|(_, shmid)| item["shmid"] == *shmid);
    key.map_or_else(|| text(&item["path"]).to_owned(), |(key, _)| format!("segment {key}"))
}

/// A new tmpfs that anyone may write to. Dropping this unmounts it, and removes every segment.
pub struct Tmpfs(&'static str);

impl Tmpfs {
    pub fn at(path: &'static str) -> Self {
        sh(&format!("mkdir -p {path} && mount -t tmpfs -o nr_inodes=0 tmpfs {path}"));
        Self(path)
    }

    /// All that is in it, in order.
    pub fn names(&self) -> String {
        sh(&format!("cd {} && find . -mindepth 1 | cut -c3- | sort | xargs", self.0))
    }

    /// This can be polled during a purge. `names` would hold a job's directory open, and so keep it.
    pub fn is_empty(&self) -> bool {
        std::fs::read_dir(self.0).expect("it is mounted").next().is_none()
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        try_sh(&format!("umount -l {}", self.0));
        // Debian's busybox has no ipcrm. This removes each segment whose creator has ended.
        sh("for on in 1 0; do echo $on >/proc/sys/kernel/shm_rmid_forced; done");
    }
}

/// How many semaphore sets, message queues, POSIX queues and files of huge pages there are.
pub const COUNT_IPC: &str = "echo $(sed 1d /proc/sysvipc/sem | wc -l) $(sed 1d /proc/sysvipc/msg | wc -l) \
    $(ls -A /dev/mqueue | wc -l) $(ls -A /dev/hugepages | wc -l)";

/// A node with room for four semaphore sets, three message queues and four huge pages, until this is dropped.
pub struct SmallIpcLimits {
    _pages: HugePages,
}

impl SmallIpcLimits {
    pub fn set() -> Self {
        sh("set -e; echo 250 32000 32 4 >/proc/sys/kernel/sem; echo 3 >/proc/sys/kernel/msgmni
            mkdir -p /dev/mqueue /dev/hugepages
            grep -q /dev/mqueue /proc/mounts || mount -t mqueue none /dev/mqueue
            mount -t hugetlbfs -o mode=1777 none /dev/hugepages");
        Self { _pages: HugePages::reserve(8) }
    }
}

impl Drop for SmallIpcLimits {
    fn drop(&mut self) {
        try_sh(
            "echo 32000 1024000000 500 32000 >/proc/sys/kernel/sem; echo 32000 >/proc/sys/kernel/msgmni; umount -l /dev/hugepages",
        );
    }
}

/// A command that mounts a FUSE filesystem of alice's. It hangs while the shell's descriptor 3 is open
/// anywhere, and is dead after that.
pub fn mount_fuse(path: &str) -> String {
    format!(
        "exec 3<>/dev/fuse; mkdir -p {path}; mount -i -t fuse -o fd=3,rootmode=40000,user_id=1000,group_id=1000,allow_other none {path}"
    )
}
