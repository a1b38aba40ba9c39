//! Reads how near to full the kernel's tables and the scratch disks are.

use super::show_path;
use crate::domain::leftovers::ObjectKind;
use crate::domain::leftovers::by_user::Limit;
use crate::kernel::ipc::{self, IpcKind, IpcObject};
use crate::kernel::scratch::Directory;
use crate::kernel::system;

fn count(kind: ObjectKind, name: &str, used: usize, total: Option<u64>) -> Option<Limit> {
    let total = total.filter(|&total| total > 0)?;
    Some(Limit { kind, name: name.to_owned(), used: used as u64, total, in_bytes: false })
}

pub fn of_ipc(objects: &[IpcObject]) -> impl Iterator<Item = Limit> {
    let all = |kind| objects.iter().filter(|object| object.kind == kind).count();
    let semaphores = objects.iter().filter_map(|it| usize::try_from(it.semaphores).ok()).sum();
    let limits = [
        count(
            ObjectKind::Semaphores,
            "semaphore sets",
            all(IpcKind::Semaphores),
            ipc::limit("kernel/sem", 3),
        ),
        count(ObjectKind::Semaphores, "semaphores", semaphores, ipc::limit("kernel/sem", 1)),
        count(
            ObjectKind::MessageQueue,
            "message queues",
            all(IpcKind::MessageQueue),
            ipc::limit("kernel/msgmni", 0),
        ),
        count(ObjectKind::Sysv, "segments", all(IpcKind::Segment), ipc::limit("kernel/shmmni", 0)),
    ];
    limits.into_iter().flatten()
}

/// `entries` is how many the directory has.
pub fn of_directory(kind: ObjectKind, directory: &Directory, entries: usize) -> Vec<Limit> {
    let limits = match kind {
        ObjectKind::PosixQueue => {
            [count(kind, "POSIX queues", entries, ipc::limit("fs/mqueue/queues_max", 0)), None]
        }
        ObjectKind::Hugetlbfs => [huge_pages(directory), None],
        _ => {
            let Ok(fullness) = directory.fullness() else { return Vec::new() };
            let limit = |what: &str, (used, total), in_bytes| {
                let name = format!("{what} of {}", show_path(&directory.path));
                (total > 0).then_some(Limit { kind, name, used, total, in_bytes })
            };
            [limit("space", fullness.bytes, true), limit("inodes", fullness.inodes, false)]
        }
    };
    limits.into_iter().flatten().collect()
}

fn huge_pages(directory: &Directory) -> Option<Limit> {
    let page_bytes = directory.fullness().ok()?.block_bytes;
    let (used, total) = system::huge_pages(page_bytes)?;
    let name = format!("huge pages of {}", crate::domain::text::bytes(page_bytes));
    count(ObjectKind::Hugetlbfs, &name, used.try_into().ok()?, Some(total))
}
