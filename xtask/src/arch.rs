//! The architectures that are packaged, and how to build for each on an x86-64 machine.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{cache, cargo_build, on_path, read};

/// RHEL 8's. A static glibc would not do, since accounts come through its NSS modules.
const OLD_GLIBC_MINOR: u32 = 28;

/// Returns the N of the newest glibc 2.N that a packaged binary may need. That is the old glibc,
/// unless there is no micromamba to fetch it and the binary is linked against this machine's.
pub fn glibc_minor() -> Result<u32> {
    if on_path("micromamba") {
        return Ok(OLD_GLIBC_MINOR);
    }
    let version = read(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let minor = version.strip_prefix("glibc 2.").and_then(|minor| minor.parse().ok());
    minor.with_context(|| format!("{version:?} is not a version of glibc"))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Arch {
    #[default]
    Amd64,
    Arm64,
}

#[derive(Clone, Copy, Default)]
pub enum Profile {
    /// Shares all but the last step with the build that the tests need anyway.
    #[default]
    Dev,
    Release,
}

impl Arch {
    pub fn debian_name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As `uname -m` and rpm give it.
    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// The C compiler's flags for linking a packaged binary. Only a test build for this machine
    /// may do without the old glibc.
    pub fn link_flags(self, profile: Profile) -> Result<Vec<String>> {
        if self == Self::Amd64 && matches!(profile, Profile::Dev) && !on_path("micromamba") {
            eprintln!(
                "xtask: micromamba is not on the PATH, so this test build uses this machine's \
                 glibc, and nothing checks that it would run with glibc 2.{OLD_GLIBC_MINOR}"
            );
            return Ok(Vec::new());
        }
        self.old_glibc()
    }

    /// The C compiler's flags for linking against the old glibc.
    fn old_glibc(self) -> Result<Vec<String>> {
        let sysroot = self.sysroot()?;
        Ok(vec![
            format!("--sysroot={}", sysroot.display()),
            format!("-B{}", sysroot.join("usr/lib64").display()),
            // Debian's cross compiler looks in its own glibc before any sysroot.
            format!("-L{}", sysroot.join("usr/lib64").display()),
            // The compiler's own libgcc_s wants a later glibc. Each node has one that fits its own.
            "-Wl,--allow-shlib-undefined".to_owned(),
        ])
    }

    fn sysroot(self) -> Result<PathBuf> {
        let platform = if self == Self::Amd64 { "64" } else { self.machine() };
        let prefix = setup::conda_forge(&[
            format!("sysroot_linux-{platform}=2.{OLD_GLIBC_MINOR}"),
            // glibc's headers include the kernel's, and Debian's cross compiler comes with none.
            format!("kernel-headers_linux-{platform}=4.18"),
        ])?;
        Ok(prefix.join(format!("{}-conda-linux-gnu/sysroot", self.machine())))
    }

    /// A [`cargo_build`] for this architecture. For arm64 it builds the standard library too.
    pub fn cargo_build(self, arguments: &str, profile: Profile) -> Result<Command> {
        let mut build = cargo_build(arguments);
        build.args(matches!(profile, Profile::Release).then_some("--release"));
        if self == Self::Arm64 {
            let compiler = "aarch64-linux-gnu-gcc";
            setup::install(&[(compiler, "gcc-aarch64-linux-gnu")])?;
            let flags = self.old_glibc()?.into_iter().map(|flag| format!("-Clink-arg={flag}"));
            let sysroot = self.sysroot()?.display().to_string();
            build
                .args(["--target=aarch64-unknown-linux-gnu", "-Zbuild-std"])
                // Its environment would make cargo rebuild the macros that it shared with x86-64.
                .arg("--target-dir")
                .arg(cache()?.join("arm64-target"))
                .envs(setup::build_std_environment()?)
                .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", compiler)
                .env("CARGO_ENCODED_RUSTFLAGS", Vec::from_iter(flags).join("\x1f"))
                .env(
                    "CFLAGS_aarch64_unknown_linux_gnu",
                    format!("--sysroot={sysroot} -isystem {sysroot}/usr/include"),
                );
        }
        Ok(build)
    }
}
