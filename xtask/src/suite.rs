//! Runs the checks and the tests, and adds up their results.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::guest::{self, Cgroups, Guest, Payload, Verdict};
use crate::shell::{cache, cargo, cargo_build, executables, read, run};
use crate::{dashboards, ebpf, package, setup};

/// A guest takes about two thirds of a core, so these fill two.
const GUESTS_AT_ONCE: usize = 3;

#[derive(Default)]
pub struct Tally {
    passed: u32,
    failed: u32,
    problems: Vec<String>,
}

impl Tally {
    /// Reads libtest's `test result: ok. 3 passed; 0 failed; ...` lines.
    fn add(&mut self, place: &str, verdict: Result<Verdict>) {
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(error) => return self.problems.push(format!("{place}: {error:#}")),
        };
        for line in verdict.output.lines().filter(|line| line.starts_with("test result:")) {
            let mut numbers = line.split(' ').filter_map(|word| word.parse::<u32>().ok());
            self.passed += numbers.next().unwrap_or(0);
            self.failed += numbers.next().unwrap_or(0);
        }
        if verdict.status != 0 {
            self.problems.push(format!("{place}: exit status {}", verdict.status));
        }
    }

    pub fn conclude(self) -> Result<()> {
        println!("\n{} passed, {} failed", self.passed, self.failed);
        ensure!(self.problems.is_empty(), "{}", self.problems.join("\n"));
        ensure!(self.passed > 0, "no test ran");
        Ok(())
    }
}

pub fn everything() -> Result<()> {
    guest::build_images_during(|| {
        run(&mut cargo("fmt --all --check"))?;
        run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
        ebpf::clippy()?;
        ebpf::build(true)
    })?;
    dashboards::check()?;
    let here = here();
    let mut tally = in_guests(&[], &[], false)?;
    tally.add("this machine", here);
    tally.conclude()
}

fn here() -> Result<Verdict> {
    let mut tests = cargo("test --locked --workspace --exclude cgsteward-tests --no-fail-fast");
    let result = tests.stderr(Stdio::inherit()).output()?;
    let output = String::from_utf8(result.stdout)?;
    print!("{output}");
    Ok(Verdict { status: result.status.code().unwrap_or(1), output })
}

/// With no `guests`, boots all of them.
pub fn in_guests(guests: &[&'static Guest], filters: &[String], slow: bool) -> Result<Tally> {
    setup::guest_tools()?;
    let mut programs = executables(&mut cargo_build("build --locked --package cgsteward"))?;
    programs.extend(executables(&mut cargo_build(
        "build --locked --package cgsteward-tests --test guest",
    ))?);

    // Copies, so that a build made while the guests run does not change what they test.
    let snapshot = tempfile::tempdir_in(cache()?)?;
    for (name, program) in &mut programs {
        let copy = snapshot.path().join(name);
        fs::copy(std::mem::replace(program, copy.clone()), copy)?;
    }

    let guests = if guests.is_empty() { guest::ALL.iter().collect() } else { guests.to_vec() };
    let (_, binary) =
        programs.iter().find(|(name, _)| name == "guest").context("no test binary")?;
    let listing = read(Command::new(binary).arg("--list"))?;
    let chosen = |guest| (guest, choose(&listing, guest, filters, slow));
    let guests: Vec<_> =
        guests.into_iter().map(chosen).filter(|(_, names)| !names.is_empty()).collect();
    let mut files = vec![PathBuf::from("dashboards")];
    if guests.iter().flat_map(|(_, names)| names).any(|name| name.contains("::package::")) {
        files.push(package::build(Some(snapshot.path().to_owned()))?.deb);
    }

    let (queue, tally) = (Mutex::new(guests.into_iter()), Mutex::new(Tally::default()));
    let next = || queue.lock().expect("no worker panics").next();
    thread::scope(|scope| {
        for _ in 0..GUESTS_AT_ONCE {
            scope.spawn(|| {
                while let Some((guest, names)) = next() {
                    let verdict = test(guest, &programs, &files, &names, slow);
                    tally.lock().expect("no worker panics").add(guest.name, verdict);
                }
            });
        }
    });
    Ok(tally.into_inner()?)
}

/// The tests in libtest's listing that belong in this guest.
fn choose<'a>(listing: &'a str, guest: &Guest, filters: &[String], slow: bool) -> Vec<&'a str> {
    let other_version = if guest.cgroups == Cgroups::V1 { "::v2::" } else { "::v1::" };
    (listing.lines().filter_map(|line| line.strip_suffix(": test")))
        .filter(|name| name.split("::").next() == Some(guest.tests))
        .filter(|name| !name.contains(other_version) && name.contains("::slow::") == slow)
        .filter(|name| filters.is_empty() || filters.iter().any(|filter| name.contains(filter)))
        .collect()
}

/// Runs the tests in one boot.
fn test(
    guest: &Guest,
    programs: &[(String, PathBuf)],
    files: &[PathBuf],
    names: &[&str],
    slow: bool,
) -> Result<Verdict> {
    let mut programs = programs.to_vec();
    if guest.tests == "prometheus" {
        let dir = setup::prometheus()?;
        programs.extend(["prometheus", "promtool"].map(|name| (name.to_owned(), dir.join(name))));
    }
    let payload = Payload {
        programs: &programs,
        files,
        script: format!("guest --test-threads=1 --nocapture --exact {}", names.join(" ")),
        memory_mib: if slow { 6144 } else { 3072 },
        timeout: Duration::from_mins(if slow { 60 } else { 40 }),
    };
    let started = Instant::now();
    let show = |line: &str| println!("[{} {:>4}s] {line}", guest.name, started.elapsed().as_secs());
    guest::boot(guest, &payload, show)
}

pub fn script(guests: &[&Guest], script: &Path) -> Result<()> {
    setup::guest_tools()?;
    let payload = Payload {
        programs: &executables(&mut cargo_build("build --locked --package cgsteward"))?,
        files: &[],
        script: fs::read_to_string(script).with_context(|| format!("cannot read {script:?}"))?,
        memory_mib: 3072,
        timeout: Duration::from_mins(25),
    };
    for guest in guests {
        eprintln!("xtask: booting {}", guest.name);
        let status = guest::boot(guest, &payload, |line| println!("{line}"))?.status;
        ensure!(status == 0, "the script exited with status {status} in {}", guest.name);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_with_no_verdict_fails_the_run() {
        let output = "test result: ok. 3 passed; 0 failed; 0 ignored".to_owned();
        let mut tally = Tally::default();
        tally.add("a", Ok(Verdict { status: 0, output }));
        tally.add("b", Err(anyhow::anyhow!("no verdict")));
        assert_eq!(tally.passed, 3);
        assert_eq!(tally.conclude().unwrap_err().to_string(), "b: no verdict");
    }
}
