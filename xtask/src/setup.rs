//! Installs the tools that a fresh machine lacks.

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};

use crate::shell::{cached, cargo, on_path, read, run};

/// The committed eBPF object is reproducible only with one compiler.
const RUST: &str = "1.95.0";
/// This version borrows rustc's own LLVM. Later ones need a system LLVM.
const BPF_LINKER: &str = "0.10.4";

const GUEST_TOOLS: [(&str, &str); 4] = [
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("debootstrap", "debootstrap"),
    ("mke2fs", "e2fsprogs"),
    ("cpio", "cpio"),
];

pub fn guest_tools() -> Result<()> {
    install(&GUEST_TOOLS)
}

/// Takes programs, each with its Debian package.
pub fn install(tools: &[(&str, &str)]) -> Result<()> {
    let missing = tools.iter().filter(|(program, _)| !on_path(program));
    let packages: Vec<_> = missing.map(|(_, package)| package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    require_debian_root(&format!("installing {packages:?}"))?;
    let _turn = apt_turn();
    run(Command::new("apt-get").args(["update", "-qq"]))?;
    run(Command::new("apt-get")
        .args(["install", "-y", "-qq", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive"))
}

/// apt fails rather than waits while another one runs.
fn apt_turn() -> MutexGuard<'static, ()> {
    static APT: Mutex<()> = Mutex::new(());
    APT.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The directory with Debian's `prometheus` and `promtool`.
pub fn prometheus() -> Result<PathBuf> {
    unpacked("prometheus")
}

/// The programs of a Debian package that is not installed, since that would start its server.
pub fn unpacked(package: &str) -> Result<PathBuf> {
    let dir = cached(package, |dir| {
        require_debian_root(&format!("fetching {package}"))?;
        let _turn = apt_turn();
        let fetch = r#"apt-get update -qq && apt-get download -qq -o APT::Sandbox::User=root "$0" && dpkg -x ./*.deb ."#;
        run(Command::new("sh").args(["-c", fetch, package]).current_dir(dir))
    })?;
    Ok(dir.join("usr/bin"))
}

/// The prefix in which conda-forge's `name=version` is installed.
pub fn conda_forge(package: &str) -> Result<PathBuf> {
    ensure!(on_path("micromamba"), "{package} comes from conda-forge: install micromamba");
    let dir = cached(&package.replace('=', "-"), |dir| {
        run(Command::new("micromamba")
            .args(["create", "-qy", "-c", "conda-forge", "--no-deps", "-p"])
            .arg(dir.join("env"))
            .arg(package))
    })?;
    Ok(dir.join("env"))
}

pub fn require_debian_root(purpose: &str) -> Result<()> {
    let able = rustix::process::geteuid().is_root() && on_path("apt-get");
    ensure!(able, "{purpose} needs root on Debian 12; a container will do");
    Ok(())
}

pub struct EbpfToolchain {
    pub sysroot: PathBuf,
    pub linker: PathBuf,
    /// The source of `core`, which has no prebuilt form for the BPF target.
    pub library: PathBuf,
}

pub fn ebpf_toolchain() -> Result<EbpfToolchain> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";

    let version = read(Command::new("rustc").arg("--version"))?;
    let pinned = version.split(' ').nth(1) == Some(RUST);
    ensure!(pinned, "the eBPF object is built with Rust {RUST}, and this is {version}");
    let sysroot = PathBuf::from(read(Command::new("rustc").args(["--print", "sysroot"]))?);

    let linker = cached(&format!("bpf-linker-{BPF_LINKER}"), |dir| {
        run(cargo("install bpf-linker --locked --version").arg(BPF_LINKER).arg("--root").arg(dir))
    })?;

    let source = if sysroot.join(LIBRARY).exists() {
        sysroot.clone()
    } else if on_path("micromamba") {
        conda_forge(&format!("rust-src={RUST}"))?
    } else {
        run(Command::new("rustup").args(["component", "add", "rust-src"]))?;
        sysroot.clone()
    };
    Ok(EbpfToolchain {
        sysroot,
        linker: linker.join("bin/bpf-linker"),
        library: source.join(LIBRARY),
    })
}
