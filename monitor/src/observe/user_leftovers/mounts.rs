//! Finds users' dead FUSE mounts and loop devices, with the command that clears each.

use std::collections::BTreeMap;
use std::path::Path;

use super::show_path;
use crate::domain::ids::Uid;
use crate::domain::leftovers::by_user::{Category, OwnedObject};
use crate::domain::leftovers::{Kept, LeftoverObject, ObjectKind, ObjectName};
use crate::kernel::host_files::HostFiles;
use crate::kernel::user_mounts::may_serve_fuse;

pub fn find(host: &HostFiles, is_wanted: impl Fn(Uid) -> bool) -> Vec<OwnedObject> {
    let owned = |kind, path: &Path, uid, command| OwnedObject {
        category: Category::Mounts,
        object: LeftoverObject { kind, name: ObjectName::Path(show_path(path)), bytes: 0, uid },
        kept: Some(Kept::NeverUnmounted),
        in_use: None,
        command: Some(command),
    };
    let (mut found, mut serves) = (Vec::new(), BTreeMap::new());
    for mount in host.fuse_mounts().into_iter().filter(|mount| is_wanted(mount.uid)) {
        if !*serves.entry(mount.uid).or_insert_with(|| may_serve_fuse(mount.uid)) {
            // Without `-c`, umount would first look at the dead mount.
            let command = format!("umount -c -l {}", quote(&mount.mount_point));
            found.push(owned(ObjectKind::FuseMount, &mount.mount_point, mount.uid, command));
        }
    }
    // One that clears itself and is not mounted on the host is a running container's image.
    let devices = host.loop_devices().into_iter();
    for device in devices.filter(|it| !it.clears_itself || !it.mount_points.is_empty()) {
        let Some(uid) = device.owner().filter(|&uid| is_wanted(uid)) else { continue };
        let unmounts =
            device.mount_points.iter().rev().map(|path| format!("umount {}", quote(path)));
        let detach =
            (!device.clears_itself).then(|| format!("losetup -d {}", quote(&device.device)));
        let command = Vec::from_iter(unmounts.chain(detach)).join(" && ");
        found.push(owned(ObjectKind::LoopDevice, &device.device, uid, command));
    }
    found
}

/// Gives a path as one word of bash that means nothing else, for root to paste.
fn quote(path: &Path) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.iter().all(is_plain) {
        return show_path(path);
    }
    let spell = |byte: &u8| {
        if is_plain(byte) { char::from(*byte).to_string() } else { format!("\\x{byte:02x}") }
    };
    format!("$'{}'", String::from_iter(bytes.iter().map(spell)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_path_stays_text_in_a_command() {
        let path = "/tmp/a b'\n`id`;$(id)!\\é";
        let script = format!("printf %s {}", quote(path.as_ref()));
        let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        assert_eq!(output.stdout, path.as_bytes());
        assert_eq!(quote("/dev/loop0".as_ref()), "/dev/loop0");
    }
}
