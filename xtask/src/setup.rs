//! Installs the tools that a fresh machine lacks.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};

use crate::shell::{cached, cargo, on_path, read, run};

/// This version borrows rustc's own LLVM. Later ones need a system LLVM.
const BPF_LINKER: &str = "0.10.4";
/// Both conda-forge and crates.io have this version.
const CARGO_DENY: &str = "0.19.0";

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
    update_apt()?;
    let _turn = apt_turn();
    run(Command::new("apt-get")
        .args(["install", "-y", "-qq", "--no-install-recommends"])
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive"))
}

/// Once in each run.
pub fn update_apt() -> Result<()> {
    let mut updated = apt_turn();
    if !*updated {
        run(Command::new("apt-get").args(["update", "-qq"]))?;
    }
    *updated = true;
    Ok(())
}

/// apt fails rather than waits while another one runs. This also says whether its lists are fresh.
fn apt_turn() -> MutexGuard<'static, bool> {
    static APT: Mutex<bool> = Mutex::new(false);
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
        update_apt()?;
        let fetch = r#"apt-get download -qq -o APT::Sandbox::User=root "$0" && dpkg -x ./*.deb ."#;
        run(Command::new("sh").args(["-c", fetch, package]).current_dir(dir))
    })?;
    Ok(dir.join("usr/bin"))
}

/// The prefix in which each `name=version` of conda-forge is installed, without its dependencies.
pub fn conda_forge(packages: &[String]) -> Result<PathBuf> {
    ensure!(on_path("micromamba"), "fetching {packages:?} from conda-forge needs micromamba");
    let dir = cached(&packages.join("+").replace('=', "-"), |dir| {
        run(Command::new("micromamba")
            .args(["create", "-qy", "-c", "conda-forge", "--no-deps", "-p"])
            .arg(dir.join("env"))
            .args(packages))
    })?;
    Ok(dir.join("env"))
}

/// Builds a crate's program of the same name, unless an earlier run did, and returns its path.
pub fn cargo_install(name: &str, version: &str, options: &[&str]) -> Result<PathBuf> {
    let dir = cached(&format!("{name}-{version}"), |dir| {
        run(cargo("install --locked")
            .args([name, "--version", version])
            .args(options)
            .arg("--root")
            .arg(dir))
    })?;
    Ok(dir.join("bin").join(name))
}

/// Checks the dependencies' licences, versions and sources against `deny.toml`.
pub fn deny() -> Result<()> {
    let program = if on_path("micromamba") {
        // `==` also gives this cache entry another name than that of the build from source.
        conda_forge(&[format!("cargo-deny=={CARGO_DENY}")])?.join("bin/cargo-deny")
    } else {
        // It runs for seconds, so optimising it would cost far more than it saved.
        cargo_install("cargo-deny", CARGO_DENY, &["--debug", "--config=profile.dev.debug=false"])?
    };
    run(Command::new(program).args(["--locked", "check", "licenses", "bans", "sources"]))
}

pub fn require_debian_root(purpose: &str) -> Result<()> {
    let able = rustix::process::geteuid().is_root() && on_path("apt-get");
    ensure!(able, "{purpose} needs root on Debian 12; a container will do");
    Ok(())
}

pub struct EbpfToolchain {
    pub sysroot: PathBuf,
    pub linker: PathBuf,
}

pub fn ebpf_toolchain() -> Result<EbpfToolchain> {
    let sysroot = pinned_sysroot()?;
    Ok(EbpfToolchain { sysroot, linker: cargo_install("bpf-linker", BPF_LINKER, &[])? })
}

/// The committed eBPF object is reproducible only with this version of the compiler.
fn pinned_rust() -> Result<&'static str> {
    let mut lines = include_str!("../../rust-toolchain.toml").lines();
    let channel = lines.find_map(|line| line.strip_prefix("channel = "));
    Ok(channel.context("rust-toolchain.toml names no channel")?.trim_matches('"'))
}

fn pinned_sysroot() -> Result<PathBuf> {
    let rust = pinned_rust()?;
    let version = read(Command::new("rustc").arg("--version"))?;
    let pinned = version.split(' ').nth(1) == Some(rust);
    ensure!(pinned, "the eBPF object and arm64 are built with Rust {rust}, and this is {version}");
    Ok(read(Command::new("rustc").args(["--print", "sysroot"]))?.into())
}

/// The source of the standard library, which has no prebuilt form for the BPF target.
pub fn rust_library() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";

    let sysroot = pinned_sysroot()?;
    let source = if sysroot.join(LIBRARY).exists() {
        sysroot
    } else if on_path("micromamba") {
        conda_forge(&[format!("rust-src={}", pinned_rust()?)])?
    } else {
        run(Command::new("rustup").args(["component", "add", "rust-src"]))?;
        sysroot
    };
    Ok(source.join(LIBRARY))
}

/// What cargo's `-Zbuild-std` needs on a stable toolchain.
pub fn build_std_environment() -> Result<[(&'static str, OsString); 2]> {
    Ok([("RUSTC_BOOTSTRAP", "1".into()), ("__CARGO_TESTS_ONLY_SRC_ROOT", rust_library()?.into())])
}
