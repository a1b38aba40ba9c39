//! What the daemon costs, and how it keeps up.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, Map, MapData, MapInfo};
use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};

use super::scratch::{Running, Scratch, number_after};
use super::{Bench, Sample, milliseconds, verdict};

pub(super) struct Server {
    process: Running,
    address: SocketAddr,
}

impl Server {
    pub(super) fn start(command: &mut Command, scratch: &Scratch, ready: &str) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        command
            .arg(format!("--web.listen-address={address}"))
            .stderr(File::create(scratch.file("log"))?);
        let server = Self { process: Running(command.spawn()?), address };
        wait_until(|| Ok(server.scrape().is_ok_and(|text| text.contains(ready))))?;
        Ok(server)
    }

    fn scrape(&self) -> io::Result<String> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        io::read_to_string(stream)
    }

    pub(super) fn metric(&self, series: &str) -> Result<f64> {
        number_after(&self.scrape()?, &format!("cgsteward_{}", series.replace('\'', "\"")))
    }

    /// The median of a hundred, in milliseconds.
    pub(super) fn scrape_time(&self) -> Result<f64> {
        let time = |_| {
            let began = Instant::now();
            self.scrape().map(|_| milliseconds(began.elapsed()))
        };
        Ok(Sample::new((0..100).map(time).collect::<io::Result<Vec<_>>>()?).percentile(50))
    }

    pub(super) fn resident_mebibytes(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.0.id()))?;
        Ok(number_after::<f64>(&status, "VmRSS:")? / 1024.0)
    }

    /// With its eBPF maps. A ring buffer is mapped twice, and counts once.
    pub(super) fn total_mebibytes(&self) -> Result<f64> {
        let mappings = fs::read_to_string(format!("/proc/{}/smaps", self.process.0.id()))?;
        let maps = mappings.split("anon_inode:bpf-map").skip(1);
        let mapped: f64 = maps.map(|rest| number_after::<f64>(rest, "Rss:")).sum::<Result<_>>()?;
        let size = |text: String| {
            Some((number_after(&text, "map_id:").ok()?, number_after(&text, "memlock:").ok()?))
        };
        let sizes: BTreeMap<u32, f64> = self.open_files()?.filter_map(size).collect();
        let in_kernel = sizes.values().sum::<f64>() / 1024.0;
        Ok(self.resident_mebibytes()? + (in_kernel - mapped) / 1024.0)
    }

    /// The text in `fdinfo` of each.
    fn open_files(&self) -> Result<impl Iterator<Item = String>> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.process.0.id()))?.flatten();
        Ok(files.filter_map(|file| fs::read_to_string(file.path()).ok()))
    }

    pub(super) fn paused<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        kill_process(Pid::from_child(&self.process.0), Signal::STOP)?;
        let result = work();
        kill_process(Pid::from_child(&self.process.0), Signal::CONT)?;
        result
    }

    /// Counts them in the kernel's map itself.
    pub(super) fn descent_entries(&self) -> Result<usize> {
        let texts = self.open_files()?;
        let mut ids = texts.filter_map(|text| number_after(&text, "map_id:").ok());
        let is_descent = |&id: &u32| MapInfo::from_id(id).is_ok_and(|map| map.name() == b"DESCENT");
        let map =
            MapData::from_id(ids.find(is_descent).context("the daemon has no map of descent")?)?;
        Ok(HashMap::<_, u64, [u8; 24]>::try_from(Map::HashMap(map))?.keys().count())
    }

    /// What the kernel has counted for all of its eBPF programs.
    pub(super) fn probe_nanoseconds(&self) -> Result<f64> {
        let texts = self.open_files()?;
        Ok(texts.filter_map(|text| number_after::<f64>(&text, "run_time_ns:").ok()).sum())
    }
}

pub(super) fn wait_until(mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition()? {
        ensure!(began.elapsed() < Duration::from_mins(2), "a server did not get there in time");
        sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// In milliseconds.
pub(super) fn own_cpu(work: impl FnOnce() -> io::Result<()>) -> Result<f64> {
    let clock = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let before = clock()?;
    work()?;
    Ok(milliseconds(clock()? - before))
}

/// Each is a job of its own to the daemon, which is the most work that a pair can make.
fn churn(scratch: &Scratch, jobs: Range<usize>) -> io::Result<()> {
    jobs.map(|id| scratch.job(id))
        .try_for_each(|job| fs::create_dir(&job).and_then(|()| fs::remove_dir(job)))
}

/// The least that a poller can do.
fn poll(dir: &Path) -> io::Result<()> {
    fs::read(dir.join("cgroup.events"))?;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            poll(&entry.path())?;
        }
    }
    Ok(())
}

impl Bench {
    pub(super) fn daemon(&self, scratch: &Scratch, flags: &[&str]) -> Result<Server> {
        let mut command = scratch.metered(&self.binary);
        let server = Server::start(
            command.arg("daemon").args(scratch.confinement()).args(flags),
            scratch,
            "cgsteward_cgroups{",
        )?;
        ensure!(
            server.metric("probe_attached{probe='mkdir'}")? == 1.0,
            "this kernel does not take the probes"
        );
        Ok(server)
    }

    pub(super) fn events(&self, scratch: &Scratch) -> Result<()> {
        let (daemon, began) = (self.daemon(scratch, &[])?, Instant::now());
        thread::scope(|scope| {
            let other = scope.spawn(|| churn(scratch, 0..500_000));
            churn(scratch, 500_000..1_000_000).and(other.join().expect("it does not panic"))
        })?;
        let took = began.elapsed().as_secs_f64();
        sleep(Duration::from_secs(2));
        let seen = daemon.metric("events_total{event='mkdir'}")?
            + daemon.metric("events_total{event='rmdir'}")?;
        let lost = daemon.metric("events_lost_total")?;
        println!(
            "1,000,000 pairs in {took:.0} s: {seen} events seen and {lost} lost, for {:.1} s of CPU and {:.0} MiB: {}",
            scratch.cpu()?.as_secs_f64(),
            daemon.resident_mebibytes()?,
            verdict(lost == 0.0 && seen == 2e6),
        );
        Ok(())
    }

    pub(super) fn probes(&self, scratch: &Scratch) -> Result<()> {
        const PAIRS: u32 = 20_000;
        let _counting = aya::sys::enable_stats(aya::sys::Stats::RunTime)?;
        self.compare("µs in the probes per pair, beside the pair with no probes", 0.03, |_| {
            let bare = own_cpu(|| churn(scratch, 0..PAIRS as usize))? * 1e3;
            let daemon = self.daemon(scratch, &[])?;
            let before = daemon.probe_nanoseconds()?;
            churn(scratch, 0..PAIRS as usize)?;
            let probes = (daemon.probe_nanoseconds()? - before) / 1e3;
            Ok((probes / f64::from(PAIRS), bare / f64::from(PAIRS)))
        })
    }

    /// Ten minutes are made up of a quiet stretch, scaled, and the one slow scan that they hold.
    pub(super) fn idle(&self, scratch: &Scratch) -> Result<()> {
        const QUIET: Duration = Duration::from_secs(30);
        scratch.leak(0..10_000)?;
        let daemon = self.daemon(scratch, &["--grace", "5s"])?;
        wait_until(|| {
            Ok(daemon.metric("repairs_total{action='remove',result='dry_run'}")? >= 2000.0)
        })?;
        let spent = |work: &dyn Fn() -> Result<()>| {
            let before = scratch.cpu()?;
            work()?;
            anyhow::Ok(milliseconds(scratch.cpu()? - before))
        };
        self.compare(
            "CPU ms in 10 minutes with 10,000 cgroups, beside a walk every 5 s",
            0.02,
            |_| {
                let scan = spent(&|| {
                    let scans = daemon.metric("scans_total{result='done'}")?;
                    kill_process(Pid::from_child(&daemon.process.0), Signal::HUP)?;
                    sleep(Duration::from_secs(3));
                    wait_until(|| Ok(daemon.metric("scans_total{result='done'}")? > scans))
                })?;
                let quiet = spent(&|| {
                    sleep(QUIET);
                    Ok(())
                })? * (600.0 / QUIET.as_secs_f64());
                println!("  a scan {scan:.0} ms, the rest {quiet:.0} ms");
                // A poller finds the kernel's caches warm.
                poll(&scratch.root)?;
                Ok((scan + quiet, own_cpu(|| poll(&scratch.root))? * 120.0))
            },
        )
    }

    pub(super) fn latency(&self, scratch: &Scratch) -> Result<()> {
        (0..10_000).try_for_each(|id| fs::create_dir(scratch.root.join(format!("other_{id}"))))?;
        let delays = self.delays(scratch)?;
        let met = verdict(delays.percentile(99) < 100.0);
        println!("ms from the end of grace to removal: {delays}: {met}");
        Ok(())
    }

    /// A job's user has made 50,000 cgroups, and makes and removes one more without pause.
    pub(super) fn hoard(&self, scratch: &Scratch) -> Result<()> {
        const NOBODY: u32 = 65534;
        let job = scratch.job(1_000_000);
        fs::create_dir(&job)?;
        (0..50_000).try_for_each(|id| fs::create_dir(job.join(id.to_string())))?;
        let step = job.join("0");
        std::os::unix::fs::chown(&step, Some(NOBODY), None)?;
        let mut churn = Command::new("perl");
        churn.args(["-e", "mkdir 'x' and rmdir 'x' while 1"]).current_dir(&step).uid(NOBODY);
        let churner = Running(churn.spawn()?);
        fs::write(step.join("cgroup.procs"), churner.0.id().to_string())?;
        let delays = self.delays(scratch)?;
        let met = verdict(delays.percentile(99) < 100.0);
        println!("the same beside a churning job of 50,000 cgroups: {delays}: {met}");
        Ok(())
    }

    /// The grace period is counted from a job's last mkdir.
    fn delays(&self, scratch: &Scratch) -> Result<Sample> {
        const GRACE: Duration = Duration::from_secs(2);
        let _daemon = self.daemon(scratch, &["--enforce", "remove", "--grace", "2s"])?;
        let (began, mut planted) = (Instant::now(), 0);
        let (mut waiting, mut delays) = (Vec::new(), Vec::new());
        while delays.len() < 500 {
            ensure!(began.elapsed() < Duration::from_mins(2), "the leaks were not removed");
            if planted < 500 && began.elapsed().as_millis() >= planted as u128 * 37 {
                scratch.plant(planted)?;
                waiting.push((scratch.job(planted), Instant::now() + GRACE));
                planted += 1;
            }
            let gone = waiting.extract_if(.., |(job, due)| *due <= Instant::now() && !job.exists());
            delays.extend(gone.map(|(_, due)| milliseconds(due.elapsed())));
            sleep(Duration::from_millis(1));
        }
        Ok(Sample::new(delays))
    }
}
