//! `scratch_paths`: the directories whose entries may go with their owners' last jobs.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::domain::ids::Uid;
use crate::kernel::host_files::HostFiles;
use crate::kernel::scratch::Directory;

/// No other node can have one of these mounted.
const LOCAL_FILESYSTEMS: [&str; 11] =
    ["bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "ramfs", "rootfs", "tmpfs", "xfs", "zfs"];
const HOMES: [&str; 2] = ["/home", "/root"];
/// These hold programs or services' data, and a site may well have a scratch directory below one.
const SYSTEM_DIRECTORIES: [&str; 4] = ["/", "/opt", "/srv", "/var"];
/// Below these, only a directory with one of the `SCRATCH_NAMES` is not the system's.
const SYSTEM_TREES: [&str; 19] = [
    "/bin",
    "/boot",
    "/dev",
    "/etc",
    "/lib",
    "/lib64",
    "/proc",
    "/run",
    "/sbin",
    "/sys",
    "/usr",
    "/var/cache",
    "/var/lib",
    "/var/lock",
    "/var/log",
    "/var/mail",
    "/var/run",
    "/var/spool",
    "/var/www",
];
const SCRATCH_NAMES: [&str; 3] = ["scratch", "shm", "tmp"];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ScratchPaths(Vec<PathBuf>);

impl TryFrom<Vec<String>> for ScratchPaths {
    type Error = anyhow::Error;

    fn try_from(texts: Vec<String>) -> Result<Self> {
        let parse = |text: &String| {
            let path = PathBuf::from_iter(Path::new(text.trim()).components());
            if !path.is_absolute() {
                bail!("{text:?} must start with /");
            } else if text.contains(['*', '?', '[', '$', '%', '{']) {
                bail!(
                    "{text:?} must have no wildcard or placeholder: name the directory that users' entries are in"
                );
            } else if path.components().any(|name| name == Component::ParentDir) {
                bail!("{text:?} must have no `..`");
            }
            check_purpose(&path).map(|()| path)
        };
        texts.iter().map(parse).collect::<Result<_>>().map(Self)
    }
}

fn check_purpose(path: &Path) -> Result<()> {
    ensure!(
        !HOMES.iter().any(|home| path.starts_with(home)),
        "{path:?} is for homes, and cannot be scratch"
    );
    let has_scratch_name = path.iter().any(|name| SCRATCH_NAMES.iter().any(|it| name == *it));
    let is_systems = SYSTEM_DIRECTORIES.iter().any(|directory| path == Path::new(directory))
        || SYSTEM_TREES.iter().any(|tree| path.starts_with(tree)) && !has_scratch_name;
    ensure!(!is_systems, "{path:?} is a system directory, and cannot be scratch");
    Ok(())
}

fn check_filesystem(kind: &str) -> Result<()> {
    ensure!(
        LOCAL_FILESYSTEMS.contains(&kind),
        "its filesystem is {kind}, which other nodes may use"
    );
    Ok(())
}

impl ScratchPaths {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Opens each directory, or says why it is not used. Links and mounts can change, so this checks
    /// each time where the path leads.
    pub fn open(
        &self,
        host: &HostFiles,
        is_system: impl Fn(Uid) -> bool,
    ) -> Vec<Result<Directory>> {
        let open = |path: &PathBuf| {
            // A diskless node's root can be remote, and have a link to a local disk in it.
            let kind =
                host.kind_at(path).filter(|kind| Some(kind) != host.kind_at("/".as_ref()).as_ref());
            kind.map_or(Ok(()), |kind| check_filesystem(&kind))?;
            let mut directory = host.open_directory(path)?;
            check_filesystem(&directory.kind)?;
            directory.host_paths.iter().try_for_each(|path| check_purpose(path))?;
            ensure!(
                directory.owners.iter().all(|&owner| is_system(owner)),
                "it belongs to a user, or the way to it does, as with a home"
            );
            // A site writes its exempt paths in the same way as this one.
            directory.host_paths.push(path.clone());
            Ok(directory)
        };
        let mut all = Vec::<Result<Directory>>::new();
        for path in &self.0 {
            let opened =
                open(path).with_context(|| format!("{path:?} in `scratch_paths` is not used"));
            // A site may name both /tmp and the directory that is mounted there.
            let is_known =
                |new: &Directory| all.iter().flatten().any(|it| it.host_paths.contains(&new.path));
            if !opened.as_ref().is_ok_and(is_known) {
                all.push(opened);
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        ScratchPaths::try_from(vec![text.to_owned()])
            .err()
            .map(|it| it.to_string())
            .unwrap_or_default()
    }

    #[test]
    fn the_usual_scratch_directories_are_taken_however_they_are_typed() {
        for text in [
            "/tmp",
            " /scratch/ ",
            "/var/tmp",
            "/dev/shm",
            "/usr/scratch",
            "/mnt",
            "/local//./ssd",
            "/var/scratch",
        ] {
            assert_eq!(refusal(text), "", "{text}");
        }
    }

    #[test]
    fn the_root_a_home_a_system_directory_and_a_pattern_are_refused() {
        for (text, reason) in [
            ("/", "system"),
            ("//.", "system"),
            ("/var/", "system"),
            ("/var/spool/mail", "system"),
            ("/run/user", "system"),
            ("/dev", "system"),
            ("/usr/local", "system"),
            ("/home", "homes"),
            ("/home/alice/tmp", "homes"),
            ("/tmp/../home", "`..`"),
            ("scratch", "start with /"),
            ("", "start with /"),
            ("/scratch/$USER", "placeholder"),
            ("/scratch*", "wildcard"),
        ] {
            assert!(refusal(text).contains(reason), "{text}: {}", refusal(text));
        }
    }

    #[test]
    fn network_and_parallel_filesystems_are_refused() {
        for kind in
            ["nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "gfs2", "fuse.daos", "autofs"]
        {
            assert!(check_filesystem(kind).is_err(), "{kind}");
        }
    }
}
