//! Colour and progress, on a pseudo-terminal and in a pipe. No test here reads or changes this
//! machine's cgroups.
#![cfg(test)]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::{Child, Command, Stdio};

use anstream::adapter::strip_str;
use nix::pty::{Winsize, openpty};
use tempfile::TempDir;

const CLEAR_LINE: &str = "\r\x1b[2K";

/// A copied tree with one leaked job, whose path has an escape sequence in it.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        let step = dir.path().join("tree/n\x1b[35m_slurmstepd.scope/job_4000000008/step_0");
        fs::create_dir_all(&step).unwrap();
        for cgroup in step.ancestors().take(4) {
            fs::write(cgroup.join("cgroup.procs"), "").unwrap();
        }
        let config = "ebpf.enabled = false\nslurm.bin_dir = 'none'\nhtcondor.bin_dir = 'none'";
        fs::write(dir.path().join("config"), config).unwrap();
        Self(dir)
    }

    /// A shell in a session of its own, in which `steward` runs cgsteward on this site.
    fn shell(&self, options: &[&str], script: &str) -> Command {
        let shared = "--config config --cgroup-root tree --socket socket --audit-log audit";
        let script = format!(r#"steward() {{ "$0" {shared} "$@"; }}; {script}"#);
        let mut command = Command::new("setsid");
        command.arg("--wait").args(options).args(["sh", "-c", &script]);
        command.arg(env!("CARGO_BIN_EXE_cgsteward")).current_dir(&self.0);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("TERM", "xterm");
        command
    }

    /// Both outputs together.
    fn in_pipe(&self, script: &str) -> String {
        let mut shell = self.shell(&[], &format!("exec 2>&1; {script}"));
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    }

    fn start_on_terminal(&self, script: &str) -> Terminal {
        let size = Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
        let pty = openpty(&size, None).unwrap();
        let end = || Stdio::from(pty.slave.try_clone().unwrap());
        let mut shell = self.shell(&["--ctty"], script);
        let shell = shell.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        Terminal { shell, screen: pty.master.into(), seen: Vec::new() }
    }

    fn on_terminal(&self, script: &str) -> String {
        self.start_on_terminal(script).finish()
    }
}

struct Terminal {
    shell: Child,
    screen: File,
    seen: Vec<u8>,
}

impl Terminal {
    fn wait_for(&mut self, text: &str) {
        let mut buffer = [0; 4096];
        while !String::from_utf8_lossy(&self.seen).contains(text) {
            let length = self.screen.read(&mut buffer).unwrap_or(0);
            assert!(length > 0, "{text:?} is not in {:?}", String::from_utf8_lossy(&self.seen));
            self.seen.extend(&buffer[..length]);
        }
    }

    fn finish(mut self) -> String {
        // A pseudo-terminal ends with EIO.
        let end = self.screen.read_to_end(&mut self.seen).unwrap_err();
        assert_eq!(end.raw_os_error(), Some(libc::EIO));
        self.shell.wait().unwrap();
        String::from_utf8(self.seen).unwrap().replace("\r\n", "\n")
    }
}

#[test]
fn a_terminal_gets_the_text_of_a_pipe_in_colour() {
    let site = Site::new();
    for (script, coloured) in [
        ("steward scan", "\x1b[1mSCHEDULER\x1b[0m"),
        ("steward scan", "\x1b[36munknown\x1b[0m"),
        ("steward scan", "\x1b[36mleaked (provisional)\x1b[0m"),
        ("steward scan --cgroup-root gone", "\x1b[31mcgsteward:\x1b[0m"),
        ("steward --help", "Look at a node:\x1b[0m"),
    ] {
        let (terminal, pipe) = (site.on_terminal(script), site.in_pipe(script));
        assert!(terminal.contains(coloured), "{terminal:?}");
        assert!(!terminal.contains("\x1b[35m") && !pipe.contains('\x1b'), "{terminal:?} {pipe:?}");
        assert_eq!(strip_str(after_progress(&terminal)).to_string(), pipe);
        assert_eq!(
            after_progress(&site.on_terminal(&format!("export NO_COLOR=1; {script}"))),
            pipe
        );
    }
}

/// On a busy machine, even a scan can take long enough to be shown as a wait.
fn after_progress(screen: &str) -> &str {
    screen.rsplit(CLEAR_LINE).next().unwrap()
}

#[test]
fn doctors_results_are_coloured() {
    let screen = Site::new().on_terminal("steward doctor");
    assert!(screen.contains("\x1b[31mPROBLEM\x1b[0m"), "{screen:?}");
    assert!(screen.contains("\x1b[36mnot checked\x1b[0m"), "{screen:?}");
}

#[test]
fn json_and_the_health_check_are_never_coloured() {
    let site = Site::new();
    for (arguments, start) in
        [("scan --json", "{\"schema\""), ("check --cgroup-root gone", "UNKNOWN: ")]
    {
        let screen = site.on_terminal(&format!("export CLICOLOR_FORCE=1; steward {arguments}"));
        assert!(screen.starts_with(start) && !screen.contains('\x1b'), "{screen:?}");
    }
}

#[test]
fn the_grace_period_is_counted_on_a_terminal_and_its_line_is_cleared() {
    let screen = Site::new().on_terminal("steward clean --dry-run --grace 5s");
    assert!(screen.contains("s waiting for the grace period to end"), "{screen:?}");
    let counts = (0..5).filter(|second| screen.contains(&format!("] {second}s of ")));
    assert!(counts.count() > 1, "{screen:?}");
    let rest = after_progress(&screen);
    assert!(!rest.contains("waiting") && rest.ends_with("the cgroups of 1 job\n"), "{screen:?}");
}

#[test]
fn no_progress_is_shown_in_a_pipe_with_json_or_from_the_background() {
    let (site, clean) = (Site::new(), "steward clean --dry-run --grace 2s");
    for output in [
        site.in_pipe(clean),
        site.on_terminal(&format!("{clean} --json")),
        site.on_terminal(&format!("set -m; {clean} & wait")),
    ] {
        assert!(output.starts_with("cgsteward: checking again in 2s"), "{output:?}");
        assert!(!output.contains("waiting") && !output.contains('\r'), "{output:?}");
    }
}

#[test]
fn a_queued_allocation_is_shown_until_the_daemon_answers() {
    let site = Site::new();
    let socket = UnixListener::bind(site.0.path().join("socket")).unwrap();
    let mut terminal = site.start_on_terminal("steward alloc --job a --cpus 1 --wait");
    let (caller, _) = socket.accept().unwrap();
    terminal.wait_for("waiting for room for job a");
    drop(caller);
    terminal.wait_for(&format!("{CLEAR_LINE}cgsteward: the daemon has gone"));
    let (mut caller, _) = socket.accept().unwrap();
    terminal.wait_for("waiting for the daemon to answer");
    let refusal = br#"{"error": "it cannot fit"}"#;
    caller.write_all(&u32::try_from(refusal.len()).unwrap().to_be_bytes()).unwrap();
    caller.write_all(refusal).unwrap();
    let screen = terminal.finish();
    assert_eq!(strip_str(after_progress(&screen)).to_string(), "cgsteward: it cannot fit\n");
}

#[test]
fn every_command_has_a_man_page_and_a_completion() {
    let site = Site::new();
    let help = site.in_pipe("steward --help");
    let listed = help.split("Options:").next().unwrap().lines();
    let names =
        Vec::from_iter(listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next()));
    assert!(names.contains(&"check-config"), "{help}");
    let completions = site.in_pipe("steward generate man . && steward generate completions bash");
    for name in names {
        assert!(site.0.path().join(format!("cgsteward-{name}.1")).exists(), "{name}");
        assert!(completions.contains(&format!("cgsteward,{name})")), "{name}");
    }
}
