//! Builds the eBPF object, so that the same source gives the same bytes on any machine.

mod stack;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::setup::{EbpfToolchain, build_std_environment, ebpf_toolchain, rust_library};
use crate::shell::{cache, cargo, cargo_build, executables, read, run, workspace};

const OBJECT: &str = "monitor/src/kernel/ebpf/programs.o";

pub fn build(check: bool) -> Result<()> {
    if check {
        stack::check(&fs::read(OBJECT)?)?;
        println!("{OBJECT} reads no uninitialised stack");
    }
    let toolchain = ebpf_toolchain()?;
    let (_, linked) = executables(&mut bpf_cargo("build", &toolchain)?)?
        .pop()
        .context("cargo built no eBPF object")?;
    let stripped = linked.with_extension("o");
    let objcopy = toolchain.sysroot.join("lib/rustlib/x86_64-unknown-linux-gnu/bin/rust-objcopy");
    run(Command::new(objcopy)
        .arg("--strip-debug")
        .args([&linked, &stripped])
        .env("LD_LIBRARY_PATH", toolchain.sysroot.join("lib")))?;

    let built = fs::read(&stripped)?;
    if check {
        let same = built == fs::read(OBJECT)?;
        ensure!(same, "{OBJECT} does not match its source: run `cargo xtask build-ebpf`");
        println!("{OBJECT} matches its source");
    } else {
        fs::write(OBJECT, &built)?;
        println!("wrote {OBJECT}, {} bytes", built.len());
        stack::check(&built)?;
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    run(bpf_cargo("clippy", &ebpf_toolchain()?)?.args(["--", "-D", "warnings"]))
}

fn bpf_cargo(subcommand: &str, toolchain: &EbpfToolchain) -> Result<Command> {
    let mut flags = vec![
        // aya wants one. No program uses its register layout, so the object serves arm64 too.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        // Otherwise each memset is a loop over bytes, which is slow to verify and to run.
        "-Clink-arg=--disable-expand-memcpy-in-order".to_owned(),
        format!("-Clinker={}", toolchain.linker.display()),
    ];
    // BTF records source paths. The last matching prefix wins.
    let sources = [
        (workspace()?, "/cgsteward"),
        (registry_sources()?, "/registry"),
        (rust_library()?, "/library"),
    ];
    flags.extend(sources.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())));

    let mut command =
        if subcommand == "build" { cargo_build(subcommand) } else { cargo(subcommand) };
    command
        .args(["--locked", "--package=cgsteward-ebpf", "--features=programs", "--profile=ebpf"])
        .args(["--target=bpfel-unknown-none", "-Zbuild-std=core", "--target-dir"])
        .arg(cache()?.join("ebpf-target"))
        .envs(build_std_environment()?)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(command)
}

/// Where cargo unpacks crates. The folder's name depends on the mirror in use.
fn registry_sources() -> Result<PathBuf> {
    let metadata =
        "metadata --locked --format-version=1 --filter-platform=x86_64-unknown-linux-gnu";
    let metadata: serde_json::Value = serde_json::from_str(&read(&mut cargo(metadata))?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let manifest = packages.find(|package| package["name"] == "zerocopy");
    let manifest = manifest.and_then(|package| package["manifest_path"].as_str());
    let sources = manifest.and_then(|file| Path::new(file).ancestors().nth(2));
    Ok(sources.context("cargo does not say where zerocopy is")?.to_owned())
}
