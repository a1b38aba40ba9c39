//! Builds, once, the kernels and disks that the guests boot.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use anyhow::{Context, Result};

use super::{Guest, Kernel, TESTING};
use crate::arch::Arch;
use crate::setup;
use crate::shell::{cached, run};

const APT: &str = include_str!("../../guest/apt.sh");
const DEBIAN: &str = include_str!("../../guest/debian.sh");
/// What the disk needs, and what tests mount. ext4 asks for its checksum by name, and not as a dependency.
const MODULES: [&str; 6] = ["crc32c_generic", "nvme", "ext4", "overlay", "fuse", "loop"];

/// Builds the images while `work` runs. That mostly waits for downloads and for dpkg.
pub fn build_images_during<T>(guests: &[Guest], work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let images = scope.spawn(|| guests.iter().try_for_each(Guest::build_images));
        let made = work()?;
        images.join().expect("building images does not panic").map(|()| made)
    })
}

impl Guest {
    pub fn build_images(&self) -> Result<()> {
        setup::guest_tools()?;
        if self.arch == Arch::Arm64 {
            setup::install(&[("qemu-system-aarch64", "qemu-system-arm"), ("depmod", "kmod")])?;
        }
        self.busybox().and_then(|_| self.kernel_files()).and_then(|_| self.disk()).map(drop)
    }

    /// It holds `root`, and an empty `disk.img`.
    pub(super) fn busybox(&self) -> Result<PathBuf> {
        let name = format!("busybox-{}", self.arch.debian_name());
        image(&name, &[APT, include_str!("../../guest/busybox.sh")].concat())
    }

    pub(super) fn disk(&self) -> Result<PathBuf> {
        let dir = match self.suite {
            Some(TESTING) => {
                image(TESTING, &[include_str!("../../guest/testing.sh"), DEBIAN].concat())?
            }
            Some(suite) => image(suite, DEBIAN)?,
            None => self.busybox()?,
        };
        let disk = dir.join("disk.img");
        let packages = match self.tests {
            "oar" => "postgresql oar-server oar-server-pgsql oar-user oar-user-pgsql oar-node",
            "podman" => "podman crun uidmap catatonit",
            "fleet" => "ansible-core python3-apt clustershell",
            _ => return Ok(disk),
        };
        let script = include_str!("../../guest/add-packages.sh");
        let recipe = format!("BASE={disk:?} PACKAGES='{packages}'\n{script}");
        Ok(image(self.tests, &recipe)?.join("disk.img"))
    }

    /// The kernel's image, and the modules to load, in their order.
    pub(super) fn kernel_files(&self) -> Result<(PathBuf, Vec<PathBuf>)> {
        let (file, modules) = match &self.kernel {
            Kernel::File(file, modules) => (file.clone(), modules.clone()),
            Kernel::Debian(name, _) => {
                let recipe = [APT, include_str!("../../guest/kernel.sh")].concat();
                let dir = image(&format!("linux-{name}"), &recipe)?;
                (dir.join("vmlinuz"), Some(dir.join("modules")).filter(|dir| dir.exists()))
            }
        };
        fs::metadata(&file).with_context(|| format!("cannot read the kernel {file:?}"))?;
        Ok((file, modules.as_deref().map_or(Ok(Vec::new()), modules_in)?))
    }
}

fn modules_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let list = dir.join("modules.dep");
    let text = fs::read_to_string(&list).with_context(|| format!("cannot read {list:?}"))?;
    Ok(load_order(&text).into_iter().map(|module| dir.join(module)).collect())
}

/// A line of modules.dep has a module and then all that it needs, of which the last loads first.
fn load_order(dependencies: &str) -> Vec<&str> {
    let mut order = Vec::new();
    for wanted in MODULES {
        let lines = dependencies.lines().filter_map(|line| line.split_once(':'));
        for (module, needs) in lines.filter(|(module, _)| module.contains(&format!("/{wanted}.ko")))
        {
            let files = needs.split_whitespace().rev().chain([module]);
            let new = Vec::from_iter(files.filter(|file| !order.contains(file)));
            order.extend(new);
        }
    }
    order
}

/// Runs a recipe once. Its text is part of the cache key, so a change rebuilds the image.
fn image(name: &str, recipe: &str) -> Result<PathBuf> {
    let mut key = DefaultHasher::new();
    recipe.hash(&mut key);
    cached(&format!("{name}-{:016x}", key.finish()), |dir| {
        setup::require_debian_root("building a guest image")?;
        setup::update_apt()?;
        run(Command::new("bash").args(["-c", recipe]).env("NAME", name).current_dir(dir))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_module_loads_once_and_after_what_it_needs() {
        let listed = "f/ext4.ko.xz: f/jbd2.ko.xz l/crc.ko.xz\nd/nvme-tcp.ko.xz: d/nvme-core.ko.xz
d/nvme.ko.xz: d/nvme-core.ko.xz l/crc.ko.xz";
        let expected = "l/crc.ko.xz d/nvme-core.ko.xz d/nvme.ko.xz f/jbd2.ko.xz f/ext4.ko.xz";
        assert_eq!(load_order(listed).join(" "), expected);
    }
}
