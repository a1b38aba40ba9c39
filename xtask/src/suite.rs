//! Runs the checks and the tests, and adds up their results.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::guest::{self, Cgroups, Guest, Payload, Verdict};
use crate::package::{self, Profile};
use crate::shell::{cache, cargo, cargo_build, executables, read, run};
use crate::{dashboards, ebpf, setup};

/// A guest waits for about half of its time, so these fill two cores.
const GUESTS_AT_ONCE: usize = 4;

/// Which tests to run, where, and on what.
#[derive(Default)]
pub struct Selection {
    /// With none, the usual ones.
    pub guests: Vec<&'static Guest>,
    pub filters: Vec<String>,
    pub slow: bool,
    /// Instead of the checkout's.
    pub binary: Option<PathBuf>,
    /// Of the binary in the packages.
    pub profile: Profile,
}

/// What the guests get. These are copies, so that a build made meanwhile changes nothing.
struct Snapshot {
    dir: TempDir,
    programs: Vec<(String, PathBuf)>,
    /// The one for the packages.
    packaged: PathBuf,
}

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: u32,
    problems: Vec<String>,
    times: Vec<(String, Duration)>,
}

impl Tally {
    /// Reads libtest's `test result: ok. 3 passed; 0 failed; ...` lines.
    fn add(&mut self, place: &str, took: Duration, verdict: Result<Verdict>) {
        self.times.push((place.to_owned(), took));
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

    fn conclude(self, began: Instant) -> Result<()> {
        println!();
        for (place, took) in self.times.iter().chain([&("in all".to_owned(), began.elapsed())]) {
            println!("{:>5} s  {place}", took.as_secs());
        }
        println!("\n{} passed, {} failed", self.passed, self.failed);
        ensure!(self.problems.is_empty(), "{}", self.problems.join("\n"));
        ensure!(self.passed > 0, "no test ran");
        Ok(())
    }
}

/// The guests take longest, so they start as soon as their programs are built, and the other
/// checks run beside them.
pub fn everything(full: bool) -> Result<()> {
    let began = Instant::now();
    run(&mut cargo("fmt --all --check"))?;
    let selection = match full {
        true => Selection {
            guests: guest::all().collect(),
            profile: Profile::Release,
            ..Selection::default()
        },
        false => Selection::default(),
    };
    let snapshot = guest::build_images_during(|| Snapshot::build(&selection))?;
    let tally = Mutex::new(Tally::default());
    tally.lock().expect("no worker panics").times.push(("building".to_owned(), began.elapsed()));
    thread::scope(|scope| {
        scope.spawn(|| timed(&tally, "this machine", here));
        boot_each(&selection, &snapshot, &tally)
    })?;
    tally.into_inner()?.conclude(began)
}

fn here() -> Result<Verdict> {
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    ebpf::clippy()?;
    ebpf::build(true)?;
    dashboards::check()?;
    let mut tests = cargo("test --locked --workspace --exclude cgsteward-tests --no-fail-fast");
    let result = tests.stderr(Stdio::inherit()).output()?;
    let output = String::from_utf8(result.stdout)?;
    print!("{output}");
    Ok(Verdict { status: result.status.code().unwrap_or(1), output })
}

fn timed(tally: &Mutex<Tally>, place: &str, work: impl FnOnce() -> Result<Verdict>) {
    let began = Instant::now();
    let verdict = work();
    tally.lock().expect("no worker panics").add(place, began.elapsed(), verdict);
}

pub fn in_guests(selection: Selection) -> Result<()> {
    let (began, tally) = (Instant::now(), Mutex::default());
    setup::guest_tools()?;
    boot_each(&selection, &Snapshot::build(&selection)?, &tally)?;
    tally.into_inner()?.conclude(began)
}

impl Snapshot {
    fn build(selection: &Selection) -> Result<Self> {
        let dir = tempfile::tempdir_in(cache()?)?;
        let keep = |name: &str, program: &Path| {
            let copy = dir.path().join(name);
            fs::copy(program, &copy)
                .with_context(|| format!("cannot copy {program:?}"))
                .map(|_| copy)
        };
        let binary =
            |profile| selection.binary.clone().map_or_else(|| package::binary(profile), Ok);
        let packaged = keep("packaged", &binary(selection.profile)?)?;
        let mut programs =
            vec![("cgsteward".to_owned(), keep("cgsteward", &binary(Profile::Dev)?)?)];
        let mut tests = cargo_build("build --locked --package cgsteward-tests --test guest");
        for (name, program) in executables(&mut tests)? {
            programs.push((name.clone(), keep(&name, &program)?));
        }
        Ok(Self { dir, programs, packaged })
    }
}

fn boot_each(selection: &Selection, snapshot: &Snapshot, tally: &Mutex<Tally>) -> Result<()> {
    let Selection { guests, filters, slow, .. } = selection;
    let guests = if guests.is_empty() { guest::USUAL.iter().collect() } else { guests.clone() };
    let listing = read(Command::new(snapshot.dir.path().join("guest")).arg("--list"))?;
    let chosen = |guest| (guest, choose(&listing, guest, filters, *slow));
    let guests: Vec<_> =
        guests.into_iter().map(chosen).filter(|(_, names)| !names.is_empty()).collect();
    let mut files = ["dashboards", "monitor/health-checks"].map(PathBuf::from).to_vec();
    if guests.iter().flat_map(|(_, names)| names).any(|name| name.contains("::package::")) {
        files.push(package::build(&snapshot.packaged, Some(snapshot.dir.path().to_owned()))?.deb);
    }

    let queue = Mutex::new(guests.into_iter());
    let next = || queue.lock().expect("no worker panics").next();
    thread::scope(|scope| {
        for _ in 0..GUESTS_AT_ONCE {
            scope.spawn(|| {
                while let Some((guest, names)) = next() {
                    timed(tally, guest.name, || {
                        test(guest, &snapshot.programs, &files, &names, *slow)
                    });
                }
            });
        }
    });
    Ok(())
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
        programs: &[("cgsteward".to_owned(), package::binary(Profile::Dev)?)],
        files: &["monitor/health-checks".into()],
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
        tally.add("a", Duration::ZERO, Ok(Verdict { status: 0, output }));
        tally.add("b", Duration::ZERO, Err(anyhow::anyhow!("no verdict")));
        assert_eq!(tally.passed, 3);
        assert_eq!(tally.conclude(Instant::now()).unwrap_err().to_string(), "b: no verdict");
    }
}
