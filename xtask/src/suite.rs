//! Runs the checks and the tests.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::arch::{Arch, Profile};
use crate::guest::{self, Cgroups, Clock, Guest, Payload, Verdict};
use crate::package::{self, Contents};
use crate::shell::{cache, cargo, executables, read, run};
use crate::tally::Tally;
use crate::{dashboards, ebpf, setup};

/// A guest waits for about a quarter of its time, so these fill two cores. With more, its daemons'
/// timers and its tests' polling take a growing share of what is left to it.
const GUESTS_AT_ONCE: usize = 3;

/// Tests of sockets, clocks, commands and controllers' answers, in which the cgroup version plays no
/// part. The usual check runs them only on v2.
const ON_ANY_VERSION: [&str; 40] = [
    "kernel::abuse::a_jump_of_the_clock",
    "kernel::abuse::a_root_process_whose_title",
    "kernel::abuse::a_thousand_idle_clients",
    "kernel::abuse::with_the_audit_logs_disk_full",
    "kernel::allocator::a_caller_waits_on",
    "kernel::allocator::callers_without_the_right",
    "kernel::allocator::twenty_callers",
    "kernel::check::a_long_line",
    "kernel::check::the_config_can_make",
    "kernel::cluster::",
    "kernel::epilog::a_kill_that_finds",
    "kernel::epilog::a_hook_spares",
    "kernel::epilog::it_keeps_to",
    "kernel::epilog::it_purges",
    "kernel::epilog::its_proof",
    "kernel::events::a_closed_pipe",
    "kernel::fallback::a_missing_field",
    "kernel::history::a_crash_",
    "kernel::history::a_full_disk",
    "kernel::history::users_see",
    "kernel::kill::a_listing_",
    "kernel::kill::no_other_nodes_listing",
    "kernel::kill::where_kill_is_enforced",
    "kernel::layouts::",
    "kernel::leftovers::a_caller_who",
    "kernel::leftovers::a_crash",
    "kernel::leftovers::a_job_with_too_many",
    "kernel::leftovers::nothing_goes",
    "kernel::leftovers::what_was_made_before",
    "kernel::report::",
    "kernel::user_leftovers::",
    "slurm::doctor::what_keeps_slurmd",
    "kernel::lock::an_old_fork",
    "kernel::pbs::an_epilogues_proof",
    "kernel::pbs::the_epilogue_leaves",
    "htcondor::doctor::renamed_slots",
    "htcondor::doctor::the_health_check",
    "slurm::health::a_stray_drains",
    "slurm::memory::a_requeued_job",
    "slurm::package::habits::",
];

/// Which tests to run, where, and on what.
#[derive(Default)]
pub struct Selection {
    pub guests: Vec<Guest>,
    pub filters: Vec<String>,
    pub slow: bool,
    /// Leave [`ON_ANY_VERSION`] out of the v1 guests.
    pub without_repeats: bool,
    /// Instead of the checkout's.
    pub binary: Option<PathBuf>,
    /// Of the binary in the packages, and of all that runs on arm64.
    pub profile: Profile,
}

/// What the guests get. These are copies, so that a build made meanwhile changes nothing.
struct Snapshot {
    dir: TempDir,
    programs: BTreeMap<Arch, Vec<(String, PathBuf)>>,
    /// The one for the packages.
    packaged: PathBuf,
}

/// The guests take longest, so they start as soon as their programs are built, and the other
/// checks run beside the last of them.
pub fn everything(full: bool) -> Result<()> {
    let began = Instant::now();
    run(&mut cargo("fmt --all --check"))?;
    let selection = match full {
        true => {
            Selection { guests: guest::all(), profile: Profile::Release, ..Selection::default() }
        }
        false => {
            Selection { guests: guest::USUAL.into(), without_repeats: true, ..Selection::default() }
        }
    };
    let snapshot = guest::build_images_during(&selection.guests, || Snapshot::build(&selection))?;
    let tally = Mutex::new(Tally::default());
    tally.lock().expect("no worker panics").times.push(("building".to_owned(), began.elapsed()));
    boot_each(&selection, &snapshot, &tally, || timed(&tally, None, here))?;
    tally.into_inner()?.conclude(began)
}

fn here() -> Result<Verdict> {
    // The fuzzer's library is C++, and the PBS hooks are Python.
    setup::install(&[("c++", "g++"), ("python3", "python3")])?;
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    setup::deny()?;
    ebpf::clippy()?;
    ebpf::build(true)?;
    dashboards::check()?;
    let mut tests = cargo("test --locked --workspace --exclude cgsteward-tests --no-fail-fast");
    let result = tests.stderr(Stdio::inherit()).output()?;
    let output = String::from_utf8(result.stdout)?;
    print!("{output}");
    Ok(Verdict { status: result.status.code().unwrap_or(1), output })
}

fn timed(tally: &Mutex<Tally>, guest: Option<&Guest>, work: impl FnOnce() -> Result<Verdict>) {
    let began = Instant::now();
    let verdict = work();
    let place = guest.map_or("this machine", |guest| guest.name);
    let may_lack = |need: &str| guest.is_some_and(|guest| guest.may_lack(need));
    tally.lock().expect("no worker panics").add(place, began.elapsed(), verdict, may_lack);
}

pub fn in_guests(selection: Selection) -> Result<()> {
    let (began, tally) = (Instant::now(), Mutex::default());
    let snapshot = guest::build_images_during(&selection.guests, || Snapshot::build(&selection))?;
    boot_each(&selection, &snapshot, &tally, || ())?;
    tally.into_inner()?.conclude(began)
}

impl Snapshot {
    fn build(selection: &Selection) -> Result<Self> {
        let dir = tempfile::tempdir_in(cache()?)?;
        let keep = |arch: Arch, name: &str, program: &Path| {
            let copy = dir.path().join(format!("{name}.{}", arch.machine()));
            fs::copy(program, &copy)
                .with_context(|| format!("cannot copy {program:?}"))
                .map(|_| (name.to_owned(), copy))
        };
        let binary = |arch, profile| match &selection.binary {
            Some(file) => Ok(file.clone()),
            None => package::binary(arch, profile),
        };
        let (_, packaged) =
            keep(Arch::Amd64, "packaged", &binary(Arch::Amd64, selection.profile)?)?;
        let mut programs = BTreeMap::new();
        for (arch, profile) in [(Arch::Amd64, Profile::Dev), (Arch::Arm64, selection.profile)] {
            // The list of tests comes from this machine's own build.
            if arch == Arch::Amd64 || selection.guests.iter().any(|guest| guest.arch == arch) {
                let mut kept = vec![keep(arch, "cgsteward", &binary(arch, profile)?)?];
                let tests = "build --locked --package cgsteward-tests --test guest";
                for (name, program) in executables(&mut arch.cargo_build(tests, profile)?)? {
                    kept.push(keep(arch, &name, &program)?);
                }
                programs.insert(arch, kept);
            }
        }
        Ok(Self { dir, programs, packaged })
    }

    /// The .deb, and two releases of the .rpm.
    fn packages(&self) -> Result<[PathBuf; 3]> {
        let (binary, native) = (&self.packaged, &self.packaged);
        let build = |release| {
            let contents = Contents { arch: Arch::Amd64, binary, native, release };
            package::build(&contents, Some(self.dir.path().to_owned()))
        };
        let first = build(1)?;
        Ok([first.deb, first.rpm, build(2)?.rpm])
    }
}

/// Runs `last` as soon as there is room for a guest and none is waiting.
fn boot_each(
    selection: &Selection,
    snapshot: &Snapshot,
    tally: &Mutex<Tally>,
    last: impl FnOnce() + Send,
) -> Result<()> {
    let Selection { guests, slow, .. } = selection;
    let listing = read(Command::new(snapshot.dir.path().join("guest.x86_64")).arg("--list"))?;
    for part in ON_ANY_VERSION.iter().chain(guest::SHORT_SUITE).chain(guest::SLUID_SUITE) {
        ensure!(listing.contains(part), "xtask names {part}, and there is no such test");
    }
    let chosen = |guest| (guest, choose(&listing, guest, selection));
    let guests: Vec<_> = guests.iter().map(chosen).filter(|(_, names)| !names.is_empty()).collect();
    let has_packages = |names: &[&str]| {
        names.iter().any(|name| name.contains("::package::") || name.starts_with("fleet::"))
    };
    let packages = match guests.iter().any(|(_, names)| has_packages(names)) {
        true => snapshot.packages()?.into(),
        false => Vec::new(),
    };

    let queue = Mutex::new(guests.into_iter());
    let next = || queue.lock().expect("no worker panics").next();
    let last = Mutex::new(Some(last));
    thread::scope(|scope| {
        for _ in 0..GUESTS_AT_ONCE {
            scope.spawn(|| {
                while let Some((guest, names)) = next() {
                    let mut files =
                        ["dashboards", "monitor/health-checks", "monitor/hooks", "monitor/layouts"]
                            .map(PathBuf::from)
                            .to_vec();
                    files.extend(packages.iter().filter(|_| has_packages(&names)).cloned());
                    timed(tally, Some(guest), || {
                        test(guest, &snapshot.programs[&guest.arch], &files, &names, *slow)
                    });
                }
                let last = last.lock().expect("no worker panics").take();
                last.into_iter().for_each(|work| work());
            });
        }
    });
    Ok(())
}

/// The tests in libtest's listing that belong in this guest.
fn choose<'a>(listing: &'a str, guest: &Guest, selection: &Selection) -> Vec<&'a str> {
    let (filters, slow) = (&selection.filters, selection.slow);
    let repeats = selection.without_repeats && guest.cgroups != Cgroups::V2;
    let other_version = if guest.cgroups == Cgroups::V2 { "::v1::" } else { "::v2::" };
    (listing.lines().filter_map(|line| line.strip_suffix(": test")))
        .filter(|name| name.split("::").next() == Some(guest.tests))
        .filter(|name| !name.contains(other_version) && name.contains("::slow::") == slow)
        .filter(|name| !repeats || !ON_ANY_VERSION.iter().any(|start| name.starts_with(start)))
        .filter(|name| guest.only.is_empty() || guest.only.iter().any(|part| name.contains(part)))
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
        timeout: Duration::from_mins(70),
        clock: Clock::Host,
    };
    let started = Instant::now();
    let show = |line: &str| println!("[{} {:>4}s] {line}", guest.name, started.elapsed().as_secs());
    guest::boot(guest, &payload, show)
}

/// In a guest with Debian, the script also finds the .deb in `/guest`, where it starts.
pub fn script(guests: &[Guest], script: &Path) -> Result<()> {
    let script = fs::read_to_string(script).with_context(|| format!("cannot read {script:?}"))?;
    for guest in guests {
        let binary = package::binary(guest.arch, Profile::Dev)?;
        let packages = tempfile::tempdir_in(cache()?)?;
        let mut files = vec![PathBuf::from("monitor/health-checks")];
        if guest.has_debian() {
            let contents =
                Contents { arch: guest.arch, binary: &binary, native: &binary, release: 1 };
            files.push(package::build(&contents, Some(packages.path().to_owned()))?.deb);
        }
        let payload = Payload {
            programs: &[("cgsteward".to_owned(), binary)],
            files: &files,
            script: script.clone(),
            memory_mib: 3072,
            timeout: Duration::from_mins(25),
            clock: Clock::Host,
        };
        eprintln!("xtask: booting {}", guest.name);
        let status = guest::boot(guest, &payload, |line| println!("{line}"))?.status;
        ensure!(status == 0, "the script exited with status {status} in {}", guest.name);
    }
    Ok(())
}
