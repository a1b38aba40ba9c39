//! Runs other programs, and knows where the checkout and the cache are.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Asked at run time, since several checkouts can share one build of xtask.
pub fn workspace() -> Result<PathBuf> {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").context("run this through `cargo xtask`")?;
    Ok(Path::new(&xtask).parent().context("xtask is not in a workspace")?.to_owned())
}

/// Tools and images live here, outside the checkout.
pub fn cache() -> Result<PathBuf> {
    let dir = match env::var_os("CGSTEWARD_CACHE") {
        Some(dir) => std::path::absolute(dir)?,
        None => env::home_dir().context("HOME is not set")?.join(".cache/cgsteward"),
    };
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// The cache entry `name`, which `fill` makes in an empty directory unless an earlier run did.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache()?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    let (dir, done) = (cache.join(name), cache.join(format!("{name}.done")));
    if !done.exists() || !dir.exists() {
        eprintln!("xtask: preparing {}", dir.display());
        // An interrupted debootstrap can leave /proc mounted in there.
        run(Command::new("rm").args(["-rf", "--one-file-system"]).args([&dir, &done]))?;
        fs::create_dir(&dir)?;
        fill(&dir)?;
        File::create(done)?;
    }
    Ok(dir)
}

pub fn cargo(arguments: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.args(arguments.split_whitespace());
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// Runs a command that must succeed, and returns its standard output.
pub fn read(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
}

/// A cargo command that builds, for [`executables`].
pub fn cargo_build(arguments: &str) -> Command {
    let mut command = cargo(arguments);
    command.arg("--message-format=json-render-diagnostics");
    command
}

/// Runs a [`cargo_build`], and returns each executable that it made with the name of its target.
pub fn executables(build: &mut Command) -> Result<Vec<(String, PathBuf)>> {
    let messages = read(build)?;
    let mut found = Vec::new();
    for line in messages.lines() {
        let message: serde_json::Value = serde_json::from_str(line)?;
        if let (Some(name), Some(file)) =
            (message["target"]["name"].as_str(), message["executable"].as_str())
        {
            found.push((name.to_owned(), file.into()));
        }
    }
    Ok(found)
}

pub fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).exists())
}
