//! Builds the .deb, the .rpm and the tarball, and inspects them with their own tools.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::arch::{Arch, Profile, glibc_minor};
use crate::setup;
use crate::shell::{cache, executables, read, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SOURCES: &str = "monitor/packaging";
const MANUAL: &str = "usr/share/doc/cgsteward";

/// Where each file or folder of the checkout is installed.
const FILES: [(&str, &str); 14] = [
    ("monitor/packaging/config.toml", "etc/cgsteward/config.toml"),
    ("monitor/packaging/cgsteward.service", "usr/lib/systemd/system/cgsteward.service"),
    ("monitor/packaging/cgsteward-pins.service", "usr/lib/systemd/system/cgsteward-pins.service"),
    ("monitor/packaging/logrotate", "etc/logrotate.d/cgsteward"),
    ("monitor/health-checks", "usr/share/cgsteward/health-checks"),
    ("monitor/hooks", "usr/share/cgsteward/hooks"),
    ("monitor/layouts", "usr/share/cgsteward/layouts"),
    ("monitor/ansible", "usr/share/cgsteward/ansible"),
    ("dashboards", "usr/share/cgsteward/dashboards"),
    ("docs", MANUAL),
    ("CHANGELOG.md", "usr/share/doc/cgsteward/CHANGELOG.md"),
    ("SECURITY.md", "usr/share/doc/cgsteward/SECURITY.md"),
    ("LICENSE-MIT", "usr/share/doc/cgsteward/LICENSE-MIT"),
    ("LICENSE-APACHE", "usr/share/doc/cgsteward/LICENSE-APACHE"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/cgsteward"),
    ("fish", "usr/share/fish/vendor_completions.d/cgsteward.fish"),
    ("zsh", "usr/share/zsh/site-functions/_cgsteward"),
];

pub struct Packages {
    pub deb: PathBuf,
    pub rpm: PathBuf,
    pub tarball: PathBuf,
}

/// What goes into the packages.
pub struct Contents<'a> {
    pub arch: Arch,
    pub binary: &'a Path,
    /// A build that runs here, to write the manual pages and the completions.
    pub native: &'a Path,
    /// The rpm's release number. A test of an upgrade needs a second.
    pub release: u32,
}

/// The binary, linked against the glibc that [`glibc_minor`] names.
pub fn binary(arch: Arch, profile: Profile) -> Result<PathBuf> {
    let mut build =
        arch.cargo_build("rustc --locked --package cgsteward --bin cgsteward", profile)?;
    build.arg("--").args(arch.link_flags(profile)?.iter().map(|flag| format!("-Clink-arg={flag}")));
    Ok(executables(&mut build)?.pop().context("cargo built no binary")?.1)
}

pub fn build(contents: &Contents, out: Option<PathBuf>) -> Result<Packages> {
    let (machine, debian_name) = (contents.arch.machine(), contents.arch.debian_name());
    setup::install(&[("rpmbuild", "rpm"), ("dpkg-deb", "dpkg")])?;
    let out = std::path::absolute(out.map_or_else(|| cache().map(|dir| dir.join("dist")), Ok)?)?;
    fs::create_dir_all(&out)?;
    let (work, name) =
        (tempfile::tempdir_in(cache()?)?, format!("cgsteward-{VERSION}-linux-{machine}"));
    let stage = work.path().join(&name);
    fill(&stage, contents)?;

    let packages = Packages {
        deb: out.join(format!("cgsteward_{VERSION}_{debian_name}.deb")),
        rpm: out.join(format!("cgsteward-{VERSION}-{}.{machine}.rpm", contents.release)),
        tarball: out.join(format!("{name}.tar.gz")),
    };
    run(Command::new("tar")
        .args(["--owner=0", "--group=0", "--sort=name", "-czf"])
        .arg(&packages.tarball)
        .arg(name)
        .current_dir(&work))?;
    rpm(contents, &stage, work.path(), &packages.rpm)?;
    inspect(contents.arch, &packages.rpm, &stage)?;
    deb(contents.arch, &stage, &packages.deb)?;
    Ok(packages)
}

fn put(stage: &Path, name: &str) -> Result<PathBuf> {
    let path = stage.join(name);
    fs::create_dir_all(path.parent().context("no parent")?)?;
    Ok(path)
}

fn fill(stage: &Path, Contents { binary, native, .. }: &Contents) -> Result<()> {
    fs::copy(binary, put(stage, "usr/bin/cgsteward")?)?;
    for (from, to) in FILES {
        run(Command::new("cp").args(["-rT", from]).arg(put(stage, to)?))?;
    }
    fs::create_dir(stage.join("etc/cgsteward/config.d"))?;
    relink_manual(&stage.join(MANUAL))?;
    for (shell, to) in COMPLETIONS {
        let script = read(Command::new(native).args(["generate", "completions", shell]))?;
        fs::write(put(stage, to)?, script + "\n")?;
    }
    let pages = stage.join("usr/share/man/man1");
    fs::create_dir_all(&pages)?;
    run(Command::new(native).args(["generate", "man"]).arg(&pages))?;
    run(Command::new("gzip").arg("-9nr").arg(&pages))?;
    run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(stage))
}

/// Makes the pages' links lead to where [`FILES`] installs their targets.
fn relink_manual(manual: &Path) -> Result<()> {
    for entry in fs::read_dir(manual)? {
        let page = entry?.path();
        let text = fs::read_to_string(&page)?.replace("](docs/", "](");
        let text = text.replace("](../SECURITY.md", "](SECURITY.md");
        fs::write(page, text.replace("](../monitor/", "](../../cgsteward/"))?;
    }
    Ok(())
}

fn expand(arch: Arch, template: &str, to: &Path) -> Result<()> {
    let text = fs::read_to_string(Path::new(SOURCES).join(template))?;
    let text = text.replace("@VERSION@", VERSION).replace("@ARCH@", arch.debian_name());
    Ok(fs::write(to, text.replace("@GLIBC@", &format!("2.{}", glibc_minor()?)))?)
}

fn rpm(contents: &Contents, stage: &Path, work: &Path, to: &Path) -> Result<()> {
    let spec = work.join("cgsteward.spec");
    expand(contents.arch, "cgsteward.spec", &spec)?;
    let mut build = Command::new("rpmbuild");
    build.args(["--target", &format!("{}-linux", contents.arch.machine())]);
    build.args(["--define", &format!("package_release {}", contents.release)]);
    for (name, dir) in [("stage", stage), ("_topdir", work), ("_rpmdir", work)] {
        build.args(["--define", &format!("{name} {}", dir.display())]);
    }
    run(build
        .args([
            "--define",
            "_rpmfilename built.rpm",
            "--define",
            "_buildhost localhost",
            "--quiet",
            "-bb",
        ])
        .arg(spec))?;
    Ok(fs::copy(work.join("built.rpm"), to).map(drop)?)
}

fn deb(arch: Arch, stage: &Path, to: &Path) -> Result<()> {
    let (zsh, control) = (stage.join("usr/share/zsh"), stage.join("DEBIAN"));
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    run(Command::new("cp").arg("-rT").arg(Path::new(SOURCES).join("deb")).arg(&control))?;
    expand(arch, "deb/control", &control.join("control"))?;
    let sums =
        "find usr -type f | sort | xargs md5sum >DEBIAN/md5sums && chmod -R u=rwX,go=rX DEBIAN";
    run(Command::new("sh").args(["-c", sums]).current_dir(stage))?;
    read(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .args([stage, to]),
    )
    .map(drop)
}

/// rpm works out what the binary needs from the binary itself.
fn inspect(arch: Arch, rpm: &Path, stage: &Path) -> Result<()> {
    let query = |what: &[&str]| read(Command::new("rpm").args(what).arg(rpm));
    query(&["--checksig", "--nosignature"])?;
    let built_for = query(&["-qp", "--qf", "%{ARCH}"])?;
    ensure!(built_for == arch.machine(), "the .rpm is for {built_for}");
    let needs = query(&["-qp", "--requires"])?;
    let minor =
        |line: &str| line.split_once("(GLIBC_2.")?.1.split([')', '.']).next()?.parse::<u32>().ok();
    let newest = needs.lines().filter_map(minor).max().context("the binary needs no glibc")?;
    ensure!(newest <= glibc_minor()?, "the binary needs glibc 2.{newest}");

    let kept = query(&["-qp", "--qf", "[%{FILEFLAGS:fflags} %{FILENAMES}\n]"])?;
    ensure!(
        kept.lines().any(|line| line == "cn /etc/cgsteward/config.toml"),
        "an upgrade would replace the config"
    );
    let listed = query(&["-qp", "--list"])?;
    let listed: BTreeSet<_> = listed.lines().collect();
    ensure!(listed.contains("/etc/cgsteward/config.d"), "the .rpm makes no config.d");
    let staged = read(Command::new("find").arg(stage).args(["-type", "f", "-printf", "/%P\n"]))?;
    let missing: Vec<_> = staged.lines().filter(|file| !listed.contains(file)).collect();
    ensure!(missing.is_empty(), "the .rpm lacks {missing:?}");
    Ok(())
}
