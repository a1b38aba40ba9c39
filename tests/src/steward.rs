//! Runs cgsteward as an administrator would.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::DirEntryExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Output};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::cgroup::{allocated_jobs, destroy};
use crate::fake::Running;
use crate::{read, require_guest, signal, wait_for, wait_until, write};

/// A config, an audit log and a socket of one test's own.
pub struct Steward {
    dir: TempDir,
}

impl Steward {
    pub fn new(config: &str) -> Self {
        require_guest();
        let steward = Self { dir: TempDir::new().expect("a temporary directory") };
        steward.configure(config);
        steward
    }

    /// The probes on files take an emulator longer to attach than all the others, so a daemon has
    /// them only if its config has a key under `leftovers`. The packaged one always has them.
    fn configure(&self, config: &str) {
        let files = if config.contains("leftovers") { "" } else { "leftovers.max_files = 0\n" };
        let (audit, socket) = (self.file("audit"), self.file("socket"));
        write(
            self.file("config"),
            format!("audit_log = {audit:?}\nsocket = {socket:?}\n{files}{config}"),
        );
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new("cgsteward");
        command.arg("--config").arg(self.file("config")).args(arguments.split(' '));
        command
    }

    pub fn run(&self, arguments: &str) -> Output {
        self.command(arguments).output().expect("cgsteward starts")
    }

    #[track_caller]
    pub fn text(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert!(output.status.success(), "{arguments}: {output:?}");
        String::from_utf8(output.stdout).expect("text")
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Report {
        Report(serde_json::from_str(&self.text(&format!("--json {arguments}"))).expect("JSON"))
    }

    /// The line of `check`, from a run that did not time out. Its exit status must agree.
    #[track_caller]
    pub fn check(&self) -> String {
        self.check_with("")
    }

    /// The same, with more flags.
    #[track_caller]
    pub fn check_with(&self, flags: &str) -> String {
        let line = wait_for("a verdict", || {
            let output = self.run(format!("check --timeout 10m {flags}").trim_end());
            let line = String::from_utf8(output.stdout).expect("text");
            let late = line.contains("no result in") || line.contains("gave no answer in");
            let words = ["OK: ", "WARNING: ", "CRITICAL: ", "UNKNOWN: "];
            let status = words.iter().position(|word| line.starts_with(word));
            assert_eq!(
                output.status.code(),
                status.and_then(|code| code.try_into().ok()),
                "{line}"
            );
            (!late).then_some(line)
        });
        line.trim_end().to_owned()
    }

    /// `ID STATE` of a process's job, or else why it is exempt, as `ps` has it.
    #[track_caller]
    pub fn owners<const N: usize>(&self, pids: [u32; N]) -> [String; N] {
        let report = self.json("ps");
        pids.map(|pid| {
            let row = report.list("processes").iter().find(|row| row["pid"] == pid);
            let row = row.unwrap_or_else(|| panic!("no {pid} in {}", report.0));
            match text(&row["job"]) {
                "" => text(&row["exempt"]).to_owned(),
                job => format!("{job} {}", text(&row["state"])),
            }
        })
    }

    /// The processes that an action's results say were signalled, in order.
    pub fn signalled(&self, action: &str) -> Vec<u32> {
        let mut records = self.audit();
        records.retain(|record| record["action"] == action && record["phase"] == "result");
        let processes =
            records.iter().filter_map(|record| record["processes"].as_array()).flatten();
        let mut pids: Vec<_> =
            processes.filter_map(|one| one["pid"].as_u64()?.try_into().ok()).collect();
        pids.sort_unstable();
        pids
    }

    /// Waits until the latest run of the job is like this in the history.
    #[track_caller]
    pub fn wait_for_history(&self, job: impl ToString, holds: impl Fn(&Value) -> bool) -> Value {
        let arguments = format!("history {}", job.to_string());
        wait_for(&arguments, || self.json(&arguments).list("jobs").last().cloned().filter(&holds))
    }

    /// Holds once an action has recorded its intent.
    pub fn has_intent(&self) -> impl Fn() -> bool + Send + 'static {
        let audit = self.file("audit");
        move || audit.metadata().is_ok_and(|file| file.len() > 0)
    }

    /// How many records of the audit log have this value.
    pub fn audited(&self, field: &str, value: &str) -> usize {
        self.audit().iter().filter(|record| record[field] == value).count()
    }

    pub fn audit(&self) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.file("audit")).unwrap_or_default())
    }

    /// Starts a command that goes on, with its output in the files `out` and `log`.
    pub fn start(&self, arguments: &str) -> Running {
        if arguments.starts_with("daemon") {
            wait_until("the last daemon to let go of its locks", || !dying_daemon_holds_a_lock());
        }
        let file = |name| File::create(self.file(name)).expect("a log file");
        Running::start(self.command(arguments).stdout(file("out")).stderr(file("log")))
    }

    pub fn log(&self) -> String {
        read(self.file("log"))
    }

    /// Waits for an answer from a daemon that [`Self::start`] has started.
    pub fn wait_for_daemon(&self) {
        wait_until("the daemon", || {
            assert!(!self.log().contains("another cgsteward daemon"), "{}", self.log());
            self.run("status").status.success()
        });
    }

    /// Returns once it is ready.
    pub fn daemon(&self, arguments: &str) -> Daemon<'_> {
        let mut process =
            self.start(format!("daemon --web.listen-address 127.0.0.1:0 {arguments}").trim());
        let address = wait_for("the daemon to listen", || {
            assert_eq!(process.0.try_wait().expect("a child"), None, "{}", self.log());
            Some(self.log().split_once("listening on http://")?.1.lines().next()?.to_owned())
        });
        let daemon = Daemon { steward: self, process, address };
        wait_until("the daemon to be ready", || daemon.get("/readyz").starts_with("HTTP/1.0 200"));
        daemon
    }
}

impl Drop for Steward {
    /// Each later daemon would take over the jobs of a failed test, and so fail its own.
    fn drop(&mut self) {
        if std::thread::panicking() {
            allocated_jobs().iter().for_each(|job| destroy(job));
        }
    }
}

/// A killed daemon loses its executable first and its locks last, and a child that it has just
/// forked keeps them for longer still.
fn dying_daemon_holds_a_lock() -> bool {
    let files = fs::read_dir("/run/cgsteward/locks").into_iter().flatten().flatten();
    let inodes = Vec::from_iter(files.map(|file| format!(":{}", file.ino())));
    read("/proc/locks").lines().any(|line| {
        matches!(line.split_whitespace().collect::<Vec<_>>()[..], [_, "FLOCK", _, _, pid, file, ..]
            if inodes.iter().any(|inode| file.ends_with(inode))
                && fs::read_link(format!("/proc/{pid}/exe")).is_err())
    })
}

/// The whole response, with its status line and headers.
pub fn get(address: &str, path: &str) -> String {
    let mut stream = TcpStream::connect(address).expect("the daemon listens");
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).expect("a request");
    let mut response = String::new();
    stream.read_to_string(&mut response).expect("a response");
    response
}

/// The whole lines of a file that may still be growing.
pub fn json_lines(text: &str) -> Vec<Value> {
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).expect("a JSON line")).collect()
}

pub struct Daemon<'a> {
    steward: &'a Steward,
    pub process: Running,
    pub address: String,
}

impl Daemon<'_> {
    pub fn get(&self, path: &str) -> String {
        get(&self.address, path)
    }

    /// Each series, without the prefix of its name.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let series = |line: &str| {
            let (name, value) = line.strip_prefix("cgsteward_")?.rsplit_once(' ')?;
            Some((name.to_owned(), value.parse().ok()?))
        };
        self.get("/metrics").lines().filter_map(series).collect()
    }

    /// The sum of the series that start like this, of which there must be one. `'` stands for `"`.
    #[track_caller]
    pub fn metric(&self, start: &str) -> f64 {
        let (start, metrics) = (start.replace('\'', "\""), self.metrics());
        let values =
            metrics.iter().filter(|(name, _)| name.starts_with(&start)).map(|(_, value)| *value);
        values.reduce(|a, b| a + b).unwrap_or_else(|| panic!("no {start} in {metrics:#?}"))
    }

    #[track_caller]
    pub fn wait_for_metric(&self, start: &str, value: impl Into<f64>) {
        let value = value.into();
        wait_until(&format!("{start} to be {value}"), || self.metric(start) == value);
    }

    /// Has it read this config, and waits for the scan that follows.
    pub fn reload(&self, config: &str) {
        let reloads = || self.steward.log().matches("reloaded the config").count();
        let (before, scans) = (reloads(), self.metric("scans_total"));
        self.steward.configure(config);
        signal(self.process.pid(), Signal::HUP);
        wait_until("the reload", || reloads() > before && self.metric("scans_total") > scans);
    }

    /// Runs `work` while it is stopped.
    pub fn paused<T>(&self, work: impl FnOnce() -> T) -> T {
        signal(self.process.pid(), Signal::STOP);
        let result = work();
        signal(self.process.pid(), Signal::CONT);
        result
    }

    #[track_caller]
    pub fn wait_for_advice(&self, kind: &str, job: impl ToString, words: &str) {
        let job = job.to_string();
        wait_until(&format!("the advice for {kind} job {job} to say: {words}"), || {
            let finding = self.status().finding(kind, &job);
            finding.is_some_and(|finding| text(&finding["advice"]).contains(words))
        });
    }

    pub fn status(&self) -> Report {
        wait_for("a status", || {
            serde_json::from_slice(&self.steward.run("status --json").stdout).ok().map(Report)
        })
    }

    /// Waits for a finding that is not provisional and has these words in its evidence.
    #[track_caller]
    pub fn wait_for_finding(&self, kind: &str, job: impl ToString, words: &str) -> Value {
        let job = job.to_string();
        wait_for(&format!("job {job} to be {kind}: {words}"), || {
            let finding = self.status().finding(kind, &job)?;
            (finding["provisional"] == false && text(&finding["evidence"]).contains(words))
                .then_some(finding)
        })
    }

    /// Waits until these are the users of all provisional findings whose evidence has this text.
    #[track_caller]
    pub fn wait_for_provisional(&self, evidence: &str, users: &[&str]) -> Vec<Value> {
        wait_for(&format!("{evidence:?} of {users:?}"), || {
            let mut findings = self.status().list("findings").to_vec();
            findings.retain(|one| {
                one["provisional"] == true && text(&one["evidence"]).contains(evidence)
            });
            findings
                .iter()
                .map(|one| text(&one["user"]))
                .eq(users.iter().copied())
                .then_some(findings)
        })
    }

    /// Waits until these are the subjects of all findings of a kind, and none is provisional.
    #[track_caller]
    pub fn wait_for_subjects(&self, kind: &str, subjects: &[&str]) -> Vec<Value> {
        wait_for(&format!("{kind} of {subjects:?}"), || {
            let mut findings = self.status().list("findings").to_vec();
            findings.retain(|finding| finding["kind"] == kind);
            let subject = |finding: &Value| {
                let name =
                    ["job", "container", "user"].iter().find_map(|key| finding[key].as_str());
                name.filter(|_| finding["provisional"] == false).map(str::to_owned)
            };
            (findings.iter().map(subject).collect::<Option<Vec<_>>>()? == subjects)
                .then_some(findings)
        })
    }

    /// Asserts that it has found and done nothing in all its time, but for these kinds of thing.
    #[track_caller]
    pub fn assert_uneventful(&self, except: &[&str]) {
        let log = self.steward.log();
        let routine = ["enforcing", "listening on", "no scheduler tree"];
        let expected = |line: &&str| routine.iter().chain(except).any(|words| line.contains(words));
        assert_eq!(log.lines().filter(|line| !expected(line)).collect::<Vec<_>>(), [""; 0]);
    }

    #[track_caller]
    pub fn assert_in_the_manual(&self) {
        for series in self.metrics().keys() {
            let row = format!("| `{}` |", series.split('{').next().unwrap_or_default());
            assert!(
                include_str!("../../docs/outputs.md").contains(&row),
                "{series} is not in the manual"
            );
        }
    }

    pub fn resident_kibibytes(&self) -> u32 {
        let status = read(format!("/proc/{}/status", self.process.pid()));
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
        line.and_then(|number| number.trim().parse().ok()).expect("a live daemon")
    }

    pub fn stop(mut self) -> ExitStatus {
        signal(self.process.pid(), Signal::TERM);
        self.process.0.wait().expect("a child")
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.steward.log();
            let tail: Vec<_> = log.lines().rev().take(25).collect();
            tail.iter().rev().for_each(|line| eprintln!("{line}"));
            let status = String::from_utf8_lossy(&self.steward.run("status").stdout).into_owned();
            status.lines().take(40).for_each(|line| eprintln!("{line}"));
            let history =
                fs::read_to_string(self.steward.file("history.jsonl")).unwrap_or_default();
            history.lines().rev().take(10).for_each(|line| eprintln!("{line}"));
        }
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Debug, PartialEq)]
pub struct Report(pub Value);

impl Report {
    /// The ids of each device's jobs, with spaces between them.
    pub fn device_jobs(&self) -> Vec<String> {
        let jobs = |device: &Value| {
            let jobs = device["jobs"].as_array().into_iter().flatten();
            Vec::from_iter(jobs.map(|job| text(&job["id"]))).join(" ")
        };
        self.0["devices"].as_array().into_iter().flatten().map(jobs).collect()
    }

    pub fn list(&self, name: &str) -> &[Value] {
        self.0[name].as_array().unwrap_or_else(|| panic!("no {name} in {}", self.0))
    }

    /// `ID STATE` for each job.
    pub fn states(&self) -> Vec<String> {
        self.list("jobs")
            .iter()
            .map(|job| format!("{} {}", text(&job["id"]), text(&job["state"])))
            .collect()
    }

    /// `KIND JOB` for each finding, with a `?` if it is provisional.
    pub fn findings(&self) -> Vec<String> {
        let brief = |finding: &Value| {
            let mark = if finding["provisional"] == true { "?" } else { "" };
            format!("{} {}{mark}", text(&finding["kind"]), text(&finding["job"])).trim().to_owned()
        };
        self.list("findings").iter().map(brief).collect()
    }

    /// What `doctor` says of a feature: whether it is there, and how or why not.
    #[track_caller]
    pub fn feature(&self, name: &str) -> (bool, &str) {
        let found = self.list("features").iter().find(|feature| feature["name"] == name);
        let found = found.unwrap_or_else(|| panic!("no {name} in {}", self.0));
        (found["available"] == true, text(&found["detail"]))
    }

    pub fn finding(&self, kind: &str, job: &str) -> Option<Value> {
        let wanted = |finding: &&Value| finding["kind"] == kind && text(&finding["job"]) == job;
        self.list("findings").iter().find(wanted).cloned()
    }
}
