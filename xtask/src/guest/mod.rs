//! The QEMU guests: which there are, and the images that they boot.

mod boot;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::thread;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

pub use self::boot::{Payload, Verdict, boot};
use crate::setup;
use crate::shell::{cached, run};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cgroups {
    /// Hybrid mode: the controllers are on v1, beside a v2 hierarchy that has none.
    V1,
    V2,
}

pub struct Guest {
    pub name: &'static str,
    /// The module of `tests/tests/guest` that runs here.
    pub tests: &'static str,
    pub cgroups: Cgroups,
    kernel: &'static str,
    /// The Debian release on its disk. Without one, it has only busybox.
    suite: Option<&'static str>,
}

const fn guest(
    name: &'static str,
    tests: &'static str,
    cgroups: Cgroups,
    kernel: &'static str,
    suite: Option<&'static str>,
) -> Guest {
    Guest { name, tests, cgroups, kernel, suite }
}

pub const SLURM_V1: Guest = guest("slurm22-v1", "slurm", Cgroups::V1, "6.1", Some("bookworm"));
pub const SLURM_V2: Guest = guest("slurm24-v2", "slurm", Cgroups::V2, "6.12", Some("trixie"));
pub const DEMO: Guest = guest("slurm22-v2", "slurm", Cgroups::V2, "6.1", Some("bookworm"));
pub const BARE: Guest = guest("6.12-v2", "kernel", Cgroups::V2, "6.12", None);

/// Each module of tests on each cgroup version that it concerns. The slowest come first, so that
/// the last few end at about the same time.
pub static USUAL: [Guest; 7] = [
    guest("htcondor-v1", "htcondor", Cgroups::V1, "6.1", Some("trixie")),
    guest("6.1-v1", "kernel", Cgroups::V1, "6.1", None),
    BARE,
    SLURM_V1,
    SLURM_V2,
    guest("htcondor-v2", "htcondor", Cgroups::V2, "6.12", Some("trixie")),
    guest("prometheus", "prometheus", Cgroups::V2, "6.12", None),
];

/// The other pairs of kernel and scheduler.
static OTHERS: [Guest; 2] = [DEMO, guest("6.1-v2", "kernel", Cgroups::V2, "6.1", None)];

pub fn all() -> impl Iterator<Item = &'static Guest> {
    OTHERS.iter().chain(&USUAL)
}

pub fn parser() -> impl TypedValueParser<Value = &'static Guest> {
    PossibleValuesParser::new(all().map(|guest| guest.name))
        .try_map(|name| all().find(|guest| guest.name == name).ok_or("no such guest"))
}

pub fn build_images() -> Result<()> {
    setup::guest_tools()?;
    all().try_for_each(|guest| guest.disk().map(drop))
}

/// Builds the images while `work` runs. That mostly waits for downloads and for dpkg.
pub fn build_images_during<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    thread::scope(|scope| {
        let images = scope.spawn(build_images);
        let made = work()?;
        images.join().expect("building images does not panic").map(|()| made)
    })
}

impl Guest {
    fn disk(&self) -> Result<PathBuf> {
        let dir = match self.suite {
            Some(suite) => image(suite, include_str!("../../guest/debian.sh"))?,
            None => kernels()?,
        };
        Ok(dir.join("disk.img"))
    }
}

fn kernels() -> Result<PathBuf> {
    image("kernels", include_str!("../../guest/kernels.sh"))
}

/// Runs a recipe once. Its text is part of the cache key, so a change rebuilds the image.
fn image(name: &str, recipe: &str) -> Result<PathBuf> {
    let mut key = DefaultHasher::new();
    recipe.hash(&mut key);
    cached(&format!("{name}-{:016x}", key.finish()), |dir| {
        setup::require_debian_root("building a guest image")?;
        run(Command::new("bash").args(["-c", recipe]).env("SUITE", name).current_dir(dir))
    })
}
