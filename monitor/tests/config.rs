//! `config.d` and `check-config`, on files alone. No test here reads or changes this machine's cgroups.
#![cfg(test)]

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

struct Site(TempDir);

impl Site {
    fn new(files: &[(&str, &str)]) -> Self {
        let site = Self(TempDir::new().unwrap());
        for (name, text) in [("config.toml", ""), ("tree/cgroup.procs", "")].iter().chain(files) {
            fs::create_dir_all(site.path(name).parent().unwrap()).unwrap();
            fs::write(site.path(name), text).unwrap();
        }
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), Permissions::from_mode(mode)).unwrap();
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cgsteward"));
        command.args(arguments.split(' ')).current_dir(&self.0);
        command
    }

    /// The exit status of `check-config`, and its JSON. It lists this machine's cgroup mounts.
    fn check(&self) -> (i32, Value) {
        let output = self.command("check-config --json --config config.toml").output().unwrap();
        (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
    }

    #[track_caller]
    fn accepted(&self) -> Value {
        let (status, summary) = self.check();
        assert!(status == 0 && summary["valid"] == true, "{summary}");
        summary
    }

    #[track_caller]
    fn refusal(&self) -> String {
        let (status, summary) = self.check();
        assert!(status == 2 && summary["valid"] == false, "{summary}");
        summary["error"].as_str().unwrap().to_owned()
    }
}

fn layout(name: &str) -> String {
    format!("[[layout]]\nname = '{name}'\npath = '{name}/{{job}}'\n")
}

#[test]
fn drop_ins_are_read_in_name_order_and_tables_merge_key_by_key() {
    let site = Site::new(&[
        ("config.toml", "audit_log = 'audit'\nenforce = ['kill']\n[outside]\nenabled = true"),
        ("config.d/9-last.toml", "enforce = ['remove', 'kill_outside']"),
        ("config.d/10-first.toml", "\u{feff}enforce = ['purge']\r\noutside = { after = '1h' }\r\n"),
    ]);
    let summary = site.accepted();
    let files = ["config.toml", "config.d/10-first.toml", "config.d/9-last.toml"];
    assert_eq!(summary["files"], json!(files));
    assert_eq!(summary["enforce"], json!(["remove", "kill_outside"]));
    assert_eq!(
        summary["replaced"],
        json!([{"key": "enforce", "by": files[2], "earlier": files[..2]}])
    );
    let is_idle =
        |summary: Value| summary["warnings"].to_string().contains("kill_outside does nothing");
    assert!(!is_idle(summary));
    fs::write(site.path("config.d/z.toml"), "outside.enabled = false").unwrap();
    assert!(is_idle(site.accepted()));
    assert!(!site.path("audit").exists());
}

#[test]
fn what_editors_and_package_managers_leave_is_not_read() {
    let names = [".a.toml", "#a.toml#", "a.toml~", "a.toml.rpmnew", "a.toml.dpkg-old", "a.conf"];
    let site = Site::new(&[("config.d/a.toml", "")]);
    for name in names {
        fs::write(site.path("config.d").join(name), "enforce = ['kill']").unwrap();
    }
    symlink("nowhere", site.path("config.d/.#a.toml")).unwrap();
    symlink("/dev/null", site.path("config.d/masked.toml")).unwrap();
    let summary = site.accepted();
    assert_eq!(summary["enforce"], json!([]));
    assert_eq!(summary["skipped"].as_array().unwrap().len(), names.len() + 1);
}

#[test]
fn layouts_add_up() {
    let site = Site::new(&[
        ("config.toml", &layout("one")),
        ("config.d/two.toml", &layout("two")),
        ("tree/one/1/cgroup.procs", ""),
        ("tree/two/2/cgroup.procs", ""),
    ]);
    let scan = "scan --json --config config.toml --cgroup-root tree --socket socket";
    let report: Value =
        serde_json::from_slice(&site.command(scan).output().unwrap().stdout).unwrap();
    let schedulers = report["jobs"].as_array().unwrap().iter().map(|job| &job["scheduler"]);
    assert_eq!(Vec::from_iter(schedulers), ["one", "two"]);
}

#[test]
fn a_mistake_is_named_with_its_file_and_line_even_if_a_later_file_hides_it() {
    for (text, cause) in [
        ("\ngrace = 60".to_owned(), "line 2: time unit needed"),
        ("\n\n[web".to_owned(), "line 3: "),
        (layout("one"), "line 2: the name \"one\" is taken"),
    ] {
        let site = Site::new(&[
            ("config.toml", &layout("one")),
            ("config.d/a.toml", &text),
            ("config.d/b.toml", "grace = '1m'"),
        ]);
        let refusal = site.refusal();
        assert!(refusal.contains(&format!("\"config.d/a.toml\": {cause}")), "{refusal}");
    }
}

#[test]
fn a_drop_in_that_cannot_be_trusted_or_read_is_refused() {
    let site = Site::new(&[("config.d/a.toml", "")]);
    for (name, open, closed) in [("config.d", 0o1777, 0o775), ("config.d/a.toml", 0o666, 0o664)] {
        site.chmod(name, open);
        assert!(site.refusal().contains("any user may write to it"), "{name}");
        site.chmod(name, closed);
        site.accepted();
    }
    symlink("nowhere", site.path("config.d/b.toml")).unwrap();
    assert!(site.refusal().contains("\"b.toml\": No such file"));
    fs::create_dir(site.path("config.d/nowhere")).unwrap();
    assert!(site.refusal().contains("\"b.toml\": it is not a regular file"));
    (0..256).for_each(|number| fs::write(site.path(&format!("config.d/{number}")), "").unwrap());
    assert!(site.refusal().contains("more than 256 entries"));
}

#[test]
fn check_config_refuses_what_only_a_reload_would_find() {
    for (text, cause) in [
        ("web.config_file = 'gone.yml'", "gone.yml"),
        ("cgroup_roots = ['gone']", "gone"),
        ("cgroup_roots = ['tree']\nenforce = ['remove']", "it can be scanned, but not changed"),
    ] {
        let refusal = Site::new(&[("config.toml", text)]).refusal();
        assert!(refusal.contains(cause), "{refusal}");
    }
    let misspelt = Site::new(&[("config.toml", "kill.exempt_users = ['rooot']")]).accepted();
    assert!(misspelt["warnings"][0].as_str().unwrap().contains("rooot"));
}

#[test]
fn a_file_that_is_not_yet_in_place_is_checked_whatever_its_name() {
    let site = Site::new(&[("staged/.source", "enforce = ['remove']\naudit_log = 'new/audit'")]);
    let output = site.command("check-config --config staged/.source").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && text.starts_with("read staged/.source\n"), "{text}");
    assert!(text.ends_with("The daemon would enforce remove.\n"), "{text}");
    assert_eq!(fs::read_dir(&site.0).unwrap().count(), 3);
    for unreadable in ["staged/gone", "/dev/stdin"] {
        let mut check = site.command(&format!("check-config --config {unreadable}"));
        let check = check.stdin(Stdio::piped()).stderr(Stdio::null());
        assert_eq!(check.status().unwrap().code(), Some(2), "{unreadable}");
    }
}

#[test]
fn reload_finds_the_socket_of_a_drop_in_while_another_is_broken() {
    let site = Site::new(&[
        ("config.toml", "socket = 'replaced'"),
        ("config.d/a.toml", "socket = 'socket'\ngrase = 1"),
        ("config.d/b.toml", "[web"),
    ]);
    let listener = UnixListener::bind(site.path("socket")).unwrap();
    std::thread::spawn(move || {
        let (mut stream, answer) = (listener.accept().unwrap().0, br#"{"config_refused":"mock"}"#);
        stream.write_all(&u32::try_from(answer.len()).unwrap().to_be_bytes()).unwrap();
        stream.write_all(answer).unwrap();
        stream.read_to_end(&mut Vec::new())
    });
    let output = site.command("reload --config config.toml").output().unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().ends_with("keeps its old config: mock\n"));
}
