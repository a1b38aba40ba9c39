//! Builds the eBPF object, so that the same source gives the same programs on any machine.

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
    run(objcopy(&toolchain).arg("--strip-debug").args([&linked, &stripped]))?;

    if check {
        let same = comparable(&stripped, &toolchain)? == comparable(OBJECT.as_ref(), &toolchain)?;
        ensure!(same, "{OBJECT} does not match its source: run `cargo xtask build-ebpf`");
        println!("{OBJECT} matches its source");
    } else {
        let built = fs::read(&stripped)?;
        fs::write(OBJECT, &built)?;
        println!("wrote {OBJECT}, {} bytes", built.len());
        stack::check(&built)?;
    }
    Ok(())
}

/// Returns the object's bytes with a number in place of each function's mangled name. Such a name
/// holds a hash that depends on where this machine keeps the standard library's source. The
/// functions' plain names are in the BTF, so they are still compared.
fn comparable(object: &Path, toolchain: &EbpfToolchain) -> Result<Vec<u8>> {
    let functions = aya_obj::Object::parse(&fs::read(object)?)?.functions;
    let mangled = functions.values().filter(|function| function.name.starts_with("_R"));
    let renames = mangled
        .enumerate()
        .map(|(number, function)| format!("--redefine-sym={}=function{number}", function.name));
    let dir = tempfile::tempdir()?;
    let renamed = dir.path().join("renamed.o");
    run(objcopy(toolchain).args(renames).args([object, &renamed]))?;
    Ok(fs::read(renamed)?)
}

fn objcopy(EbpfToolchain { sysroot, .. }: &EbpfToolchain) -> Command {
    let mut command =
        Command::new(sysroot.join("lib/rustlib/x86_64-unknown-linux-gnu/bin/rust-objcopy"));
    command.env("LD_LIBRARY_PATH", sysroot.join("lib"));
    command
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
