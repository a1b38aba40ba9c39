//! Checks that logind does not delete a running job's shared memory when its user logs out.
//!
//! A job is in no session of its user's. So with `RemoveIPC=yes`, the end of the user's last login
//! takes the job's files in `/dev/shm`, its semaphores, its queues and its segments.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::pam;
use crate::domain::report::FindingKind;
use crate::domain::text::printable;
use crate::scheduler::checks::Checker;
use crate::scheduler::slurm::SLURM;

/// An earlier one's file hides a later one's of the same name.
const DIRECTORIES: [&str; 4] =
    ["etc/systemd", "run/systemd", "usr/local/lib/systemd", "usr/lib/systemd"];

#[derive(Debug, PartialEq, Eq)]
enum RemoveIpc {
    Off,
    SetIn(PathBuf),
    /// Distributions differ, and each shows its default in a comment.
    ByDefault,
}

pub fn check(checker: &mut Checker) {
    if checker.options.confined || !Path::new("/run/systemd/system").exists() {
        return;
    }
    let source = match read("/".as_ref()) {
        RemoveIpc::SetIn(file) => Some(format!("set in {}", printable(&file.to_string_lossy()))),
        // Only a login that logind is told of has an end.
        RemoveIpc::ByDefault if pam::ssh_makes_sessions() => Some("its default".to_owned()),
        RemoveIpc::ByDefault | RemoveIpc::Off => None,
    };
    let found = source.map(|source| {
        SLURM.finding(
            FindingKind::Config,
            format!("logind has RemoveIPC=yes ({source}), so a user who logs out loses the files in /dev/shm and the semaphores of a running job"),
            "set `RemoveIPC=no` under [Login] in /etc/systemd/logind.conf or a drop-in, and restart systemd-logind",
        )
    });
    checker.result.expect_none("logind", "a logout from ssh removes no job's IPC objects", found);
}

fn read(root: &Path) -> RemoveIpc {
    let directories = DIRECTORIES.map(|directory| root.join(directory));
    let main = directories.iter().map(|it| it.join("logind.conf")).find(|file| file.exists());
    let mut drop_ins = BTreeMap::new();
    for directory in directories.iter().rev() {
        let files = fs::read_dir(directory.join("logind.conf.d")).into_iter().flatten().flatten();
        drop_ins.extend(files.map(|file| (file.file_name(), file.path())));
    }
    let drop_ins =
        drop_ins.into_values().filter(|file| file.extension().is_some_and(|it| it == "conf"));
    let (mut set, mut default) = (None, RemoveIpc::Off);
    for file in main.into_iter().chain(drop_ins) {
        for line in String::from_utf8_lossy(&fs::read(&file).unwrap_or_default()).lines() {
            let Some((key, value)) = line.split_once('=') else { continue };
            let is_on = ["1", "yes", "y", "true", "t", "on"]
                .contains(&value.trim().to_lowercase().as_str());
            match key.trim() {
                "RemoveIPC" => {
                    set = Some(if is_on { RemoveIpc::SetIn(file.clone()) } else { RemoveIpc::Off })
                }
                "#RemoveIPC" if is_on => default = RemoveIpc::ByDefault,
                _ => {}
            }
        }
    }
    set.unwrap_or(default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_drop_in_wins_and_a_comment_shows_the_default() {
        let root = tempfile::tempdir().unwrap();
        let after = |name: &str, text: &str| {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
            read(root.path())
        };
        assert_eq!(
            after("usr/lib/systemd/logind.conf", "[Login]\n#RemoveIPC=no\n"),
            RemoveIpc::Off
        );
        assert_eq!(
            after("etc/systemd/logind.conf", "[Login]\n#RemoveIPC=yes\n"),
            RemoveIpc::ByDefault
        );
        let vendors = "usr/lib/systemd/logind.conf.d/5.conf";
        assert_eq!(
            after(vendors, "[Login]\r\n RemoveIPC = True \r\n"),
            RemoveIpc::SetIn(root.path().join(vendors))
        );
        assert_eq!(
            after("etc/systemd/logind.conf.d/5.conf", "[Login]\nRemoveIPC=no"),
            RemoveIpc::Off
        );
        assert_eq!(after("etc/systemd/logind.conf.d/9.conf.old", "RemoveIPC=yes"), RemoveIpc::Off);
    }
}
