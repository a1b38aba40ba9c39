//! Looks at tmpfs files and System V segments, without any of cgsteward's own code.

use std::collections::BTreeMap;

use serde_json::Value;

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
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        try_sh(&format!("umount -l {}", self.0));
        // Debian's busybox has no ipcrm. This removes each segment whose creator has ended.
        sh("for on in 1 0; do echo $on >/proc/sys/kernel/shm_rmid_forced; done");
    }
}
