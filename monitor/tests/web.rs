//! The web server, the socket and reloading, with a daemon whose only root is a plain directory.
#![cfg(test)]

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use cgsteward_tests::steward::{Report, text};
use cgsteward_tests::{read, tls, wait_for, wait_until, write};
use rustix::process::{Pid, Signal, kill_process};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;

const CONFIG: &str = "slurm.bin_dir = 'none'\nhtcondor.bin_dir = 'none'\n";
const TLS: &str = "tls_server_config:\n  cert_file: server.crt\n  key_file: server.key\n";
const CLIENTS: &str = "  client_auth_type: RequireAndVerifyClientCert\n  client_ca_file: ca.crt\n";

struct Daemon {
    dir: TempDir,
    process: Child,
}

impl Daemon {
    fn start(web: &str) -> Self {
        Self::start_with(CONFIG, web)
    }

    fn start_with(config: &str, web: &str) -> Self {
        let dir = TempDir::new().unwrap();
        ["tree", "web"].iter().for_each(|name| fs::create_dir(dir.path().join(name)).unwrap());
        tls::make(&dir.path().join("web"));
        write(dir.path().join("config"), config);
        write(dir.path().join("web/web.yml"), web);
        let flags = "daemon --no-ebpf --config config --cgroup-root tree --socket socket --audit-log audit \
                     --web.listen-address 127.0.0.1:0 --web.config.file web/web.yml";
        let mut command = Command::new(env!("CARGO_BIN_EXE_cgsteward"));
        command
            .args(flags.split(' '))
            .current_dir(&dir)
            // The daemon must find no slurmd of this machine's.
            .env("PATH", dir.path())
            .stderr(File::create(dir.path().join("log")).unwrap());
        Self { process: command.spawn().unwrap(), dir }
    }

    fn log(&self) -> String {
        read(self.dir.path().join("log"))
    }

    /// The exit status of a client, and both its outputs together.
    fn client(&self, arguments: &str) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cgsteward"));
        command.args(["--config", "config", "--socket", "socket"]).args(arguments.split(' '));
        let output = command.current_dir(&self.dir).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text)
    }

    /// The lines of `status` that are about the config.
    fn config_problems(&self) -> Vec<String> {
        let (_, status) = self.client("status");
        assert!(status.contains(" finding"), "{status}");
        let problems = status.lines().filter_map(|line| line.strip_prefix("not checked: config: "));
        problems.map(str::to_owned).collect()
    }

    fn status(&self) -> Report {
        wait_for("a status", || {
            serde_json::from_str(&self.client("status --json").1).ok().map(Report)
        })
    }

    /// Waits for a finding about the node's settings that has these words in its evidence.
    fn wait_for_config_finding(&self, words: &str) {
        wait_until(words, || {
            self.status().finding("config", "").is_some_and(|finding| {
                finding["provisional"] == false && text(&finding["evidence"]).contains(words)
            })
        });
    }

    /// Waits until the series that start like this add up to the value.
    fn wait_for_metric(&self, start: &str, sum: f64) {
        let start = format!("cgsteward_{start}");
        wait_until(&format!("{start} to be {sum}"), || {
            let page = self.get("/metrics");
            let series = page.lines().filter(|line| line.starts_with(&start));
            let values =
                series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap());
            values.reduce(|a, b| a + b) == Some(sum)
        });
    }

    fn wait_until_ready(&self) {
        wait_until("the first scan", || {
            assert!(!self.log().contains("cgsteward: "), "{}", self.log());
            self.client("status").0 == 0
        });
    }

    fn connect(&self) -> TcpStream {
        let address = || Some(self.log().split_once("://")?.1.lines().next()?.to_owned());
        TcpStream::connect(wait_for("the daemon to listen", address)).unwrap()
    }

    /// Returns what it logged.
    fn reload(&self, file: &str, text: &str) -> String {
        let before = self.log().len();
        write(self.dir.path().join(file), text);
        kill_process(Pid::from_child(&self.process), Signal::HUP).unwrap();
        wait_for("the reload", || {
            Some(self.log().split_off(before)).filter(|new| new.contains(" config"))
        })
    }

    fn get(&self, path: &str) -> String {
        ask(self.connect(), path, "").unwrap_or_default()
    }

    /// `identity` names the certificate to show, if any.
    fn get_securely(&self, identity: Option<&str>, login: &str) -> io::Result<String> {
        let file = |name: String| self.dir.path().join("web").join(name);
        let certificate =
            |name| CertificateDer::from_pem_file(file(format!("{name}.crt"))).unwrap();
        let mut trusted = RootCertStore::empty();
        trusted.add(certificate("ca")).unwrap();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(trusted);
        let config = match identity {
            Some(name) => {
                let key = PrivateKeyDer::from_pem_file(file(format!("{name}.key"))).unwrap();
                builder.with_client_auth_cert(vec![certificate(name)], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        let session = ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap());
        let header = format!("Authorization: Basic {}\r\n", BASE64_STANDARD.encode(login));
        ask(StreamOwned::new(session.unwrap(), self.connect()), "/metrics", &header)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn ask(mut stream: impl Read + Write, path: &str, headers: &str) -> io::Result<String> {
    stream.write_all(format!("GET {path} HTTP/1.0\r\n{headers}\r\n").as_bytes())?;
    io::read_to_string(stream)
}

#[test]
fn a_client_needs_an_allowed_certificate_and_the_password() {
    let hash = bcrypt::hash("s:cret", 4).unwrap();
    let daemon = Daemon::start(&format!(
        "{TLS}{CLIENTS}  client_allowed_sans: [client.test]\nbasic_auth_users:\n  prom: {hash}\n\
         http_server_config:\n  headers:\n    X-Frame-Options: deny\n"
    ));
    for (login, status) in [
        ("prom:s:cret", "200"),
        ("prom:wrong", "401"),
        ("other:s:cret", "401"),
        ("", "401"),
        ("prom:s:cret", "200"),
    ] {
        let response = daemon.get_securely(Some("client"), login).unwrap();
        assert!(
            response.starts_with(&format!("HTTP/1.0 {status}"))
                && response.contains("x-frame-options: deny")
        );
        assert_eq!(response.contains("cgsteward_build_info"), status == "200");
    }
    assert!(daemon.get_securely(None, "prom:s:cret").is_err());
    assert!(daemon.get_securely(Some("server"), "prom:s:cret").is_err());
    assert!(!daemon.get("/metrics").contains("HTTP"));

    tls::make(&daemon.dir.path().join("web"));
    assert!(daemon.get_securely(Some("client"), "prom:s:cret").is_err());
    daemon.reload(
        "web/web.yml",
        &format!("{TLS}basic_auth_users: {{prom: '{}'}}", bcrypt::hash("new", 4).unwrap()),
    );
    assert!(daemon.get_securely(None, "prom:s:cret").unwrap().starts_with("HTTP/1.0 401"));
    assert!(daemon.get_securely(None, "prom:new").unwrap().starts_with("HTTP/1.0 200"));
}

#[test]
fn an_empty_list_of_allowed_names_admits_nobody() {
    let daemon = Daemon::start(&format!("{TLS}{CLIENTS}  client_allowed_sans: []\n"));
    assert!(daemon.get_securely(Some("client"), "").is_err());
    daemon.reload("web/web.yml", &format!("{TLS}{CLIENTS}"));
    assert!(daemon.get_securely(Some("client"), "").unwrap().starts_with("HTTP/1.0 200"));
}

#[test]
fn a_web_config_that_would_not_do_what_it_says_is_refused_with_its_cause() {
    for (web, cause) in [
        ("tls_server_confg: {}".to_owned(), "unknown field `tls_server_confg`"),
        ("basic_auth_users: {prom: secret}".to_owned(), "bcrypt hash"),
        ("tls_server_config: {cert_file: server.crt}".to_owned(), "give either key or key_file"),
        (
            "http_server_config: {headers: {X-Frame-Options: \"\\n\"}}".to_owned(),
            "x-frame-options is",
        ),
        (TLS.replace("server.key", "client.key"), "cert and key"),
        (TLS.replace("server.crt", "gone.crt"), "cannot read cert_file"),
        (format!("{TLS}  client_ca_file: ca.crt"), "clients are checked only with"),
        (format!("{TLS}  client_auth_type: RequireAnyClientCert"), "expected one of"),
        (format!("{TLS}  max_version: TLS11"), "leave nothing of TLS"),
    ] {
        let mut daemon = Daemon::start(&web);
        assert_eq!(wait_for("it to exit", || daemon.process.try_wait().unwrap()).code(), Some(2));
        assert!(daemon.log().contains(cause), "{}", daemon.log());
    }
}

#[test]
fn a_reload_takes_a_good_config_whole_and_a_bad_one_not_at_all() {
    let daemon = Daemon::start("# nothing yet\n");
    assert!(daemon.get("/").contains("href=\"./metrics\""));
    let log = daemon
        .reload("config", &format!("{CONFIG}web.telemetry_path = '/m'\nallocator.capacity = '1G'"));
    assert!(log.contains("`allocator.capacity` needs a restart"), "{log}");
    assert!(daemon.get("/metrics").starts_with("HTTP/1.0 404"));

    for (bad, cause) in [("grace = 'soon'", "line 1"), ("enforce = ['remove']", "not changed")] {
        assert!(daemon.reload("config", bad).contains(cause));
        wait_until("the metric", || {
            daemon.get("/m").contains("cgsteward_config_last_reload_successful 0")
        });
    }
    daemon.reload("config", CONFIG);
    wait_until("the metric", || {
        daemon.get("/metrics").contains("cgsteward_config_last_reload_successful 1")
    });
}

#[test]
fn status_says_why_the_last_reload_failed_until_one_succeeds() {
    let daemon = Daemon::start("# nothing yet\n");
    daemon.wait_until_ready();
    for (file, bad, good, cause) in [
        ("web/web.yml", "nonsense: 1", "# nothing yet\n", "web.yml"),
        ("config", "grace = 'soon'", CONFIG, "line 1"),
        ("config", "\n[web", CONFIG, "line 2"),
    ] {
        daemon.reload(file, bad);
        wait_until("the metric", || daemon.get("/metrics").contains("reload_successful 0"));
        let problems = daemon.config_problems();
        assert!(problems.len() == 1 && problems[0].contains(cause), "{problems:?}");
        assert!(problems[0].starts_with("the last reload failed"), "{problems:?}");
        let (status, said) = daemon.client("reload");
        assert!(status == 2 && said.contains("keeps its old config") && said.contains(cause));
        // The daemon's answer is that this test is no epilog.
        let (_, said) = daemon.client("epilog --job 1 --timeout 10m");
        assert!(said.contains("not part of an Epilog") && !said.contains(cause), "{said}");

        write(daemon.dir.path().join(file), good);
        assert_eq!(daemon.config_problems(), problems);
        assert_eq!(daemon.client("reload"), (0, String::new()));
        assert_eq!(daemon.config_problems(), [""; 0]);
    }
}

#[test]
fn the_daemon_starts_answers_and_reloads_with_accounts_that_are_not_found() {
    let accounts = "kill.exempt_users = ['no one']\noutside.exempt_groups = ['no one']
        reader_group = 'no one'\nallocator.group = 'no one'\nscheduler_accounts = ['no one']\n";
    let daemon = Daemon::start_with(&format!("{CONFIG}{accounts}"), "# nothing yet\n");
    daemon.wait_until_ready();
    assert_eq!(daemon.config_problems().len(), 5);
    let typo = "no user \"no one\" was found for `kill.exempt_users`";
    wait_until("the log", || daemon.log().contains(typo));
    let (_, said) = daemon.client("epilog --job 1 --timeout 10m");
    assert!(said.contains("not part of an Epilog") && !said.contains("no one"), "{said}");
    let (status, said) = daemon.client("reload");
    assert!(status == 0 && said.contains(typo), "{said}");

    write(daemon.dir.path().join("config"), format!("{CONFIG}kill.exempt_users = ['root']"));
    assert_eq!(daemon.client("reload"), (0, String::new()));
    assert_eq!(daemon.config_problems(), [""; 0]);
}

#[test]
fn a_thousand_idle_or_slow_clients_and_a_huge_header_do_not_keep_a_scrape_out() {
    rustix::process::setrlimit(rustix::process::Resource::Nofile, {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        rustix::process::Rlimit { current: limit.maximum, ..limit }
    })
    .unwrap();
    let daemon = Daemon::start("");
    let client = |number: usize| {
        let mut stream = daemon.connect();
        stream.write_all(&b"GET /metrics HTTP/1.1\r\nSlow: "[..number % 2 * 28]).unwrap();
        stream
    };
    let _crowd: Vec<_> = (0..1000).map(client).collect();
    let huge = ask(daemon.connect(), "/", &format!("Huge: {}\r\n", "x".repeat(20 << 10)));
    assert!(!huge.unwrap_or_default().contains("200 OK"));
    assert!(daemon.get("/metrics").starts_with("HTTP/1.0 200"));
    assert!(fs::read_dir(format!("/proc/{}/fd", daemon.process.id())).unwrap().count() < 200);
}

#[test]
fn beside_idle_clients_it_is_healthy_and_an_unknown_path_is_not_found() {
    let daemon = Daemon::start("");
    daemon.wait_until_ready();
    let _idlers: Vec<_> = (0..300).map(|_| daemon.connect()).collect();
    assert!(daemon.get("/healthz").starts_with("HTTP/1.0 200"));
    assert!(daemon.get("/nothing").starts_with("HTTP/1.0 404"));
}

#[test]
fn a_bad_job_id_and_malformed_requests_are_refused() {
    let daemon = Daemon::start("");
    daemon.wait_until_ready();
    let (status, said) = daemon.client("alloc --job ../x");
    assert!(status == 2 && said.contains("a job id is"), "{said}");

    let socket = daemon.dir.path().join("socket");
    let _silent = UnixStream::connect(&socket).unwrap();
    for frame in [
        &b"\0\0\0\x01{"[..],
        b"\xff\xff\xff\xff",
        b"\0\0\0\x22{\"request\":\"release\",\"job\":\"../x\"}",
    ] {
        let (mut stream, mut answer) = (UnixStream::connect(&socket).unwrap(), Vec::new());
        stream.write_all(frame).unwrap();
        stream.read_to_end(&mut answer).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains("malformed request"));
    }
}

#[test]
fn a_check_that_cannot_run_says_so_and_keeps_what_it_found() {
    let etc = TempDir::new().unwrap();
    let (conf, away) = (etc.path().join("conf"), etc.path().join("away"));
    let slurm_conf = conf.join("slurm.conf");
    fs::create_dir(&conf).unwrap();
    write(&slurm_conf, "ProctrackType=proctrack/pgid\n");
    write(conf.join("cgroup.conf"), "ConstrainCores=on\n");
    let config = format!("{CONFIG}scan_interval = '200ms'\nslurm.conf = {slurm_conf:?}");
    let daemon = Daemon::start_with(&config, "");
    daemon.wait_for_config_finding("ConstrainCores cannot be");
    // The log lags behind `status`, and the reload ends the cause of this line.
    wait_until("the log to name the version", || {
        daemon.log().contains("not checked: Slurm version: slurmd cannot be started")
    });
    daemon.reload("config", &format!("{config}\nslurm.version = '24.11'"));
    daemon.wait_for_config_finding("Slurm 24.11 will not start");
    let found = daemon.status().findings();

    fs::rename(&conf, &away).unwrap();
    wait_until("the log to say so", || {
        daemon.log().contains(&format!("cannot read {slurm_conf:?}"))
    });
    assert_eq!(daemon.status().findings(), found);
    daemon.wait_for_metric("checks_not_run", 1.0);
    assert!(daemon.client("status").1.contains("not checked: Slurm: cannot read"));

    fs::create_dir(&conf).unwrap();
    write(&slurm_conf, "");
    daemon.wait_for_metric("findings", 0.0);
    daemon.wait_for_metric("checks_not_run", 0.0);
}

#[test]
fn an_overdue_task_is_a_warning_until_it_returns() {
    let etc = TempDir::new().unwrap();
    let [slurm_conf, slurmd, pipe] =
        ["slurm.conf", "sbin/slurmd", "pipe"].map(|name| etc.path().join(name));
    fs::create_dir(etc.path().join("sbin")).unwrap();
    write(&slurm_conf, "");
    write(&slurmd, format!("#!/bin/sh\nread line <{pipe:?}\necho slurm 24.11.0\n"));
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    fs::set_permissions(&slurmd, PermissionsExt::from_mode(0o755)).unwrap();
    let config = format!(
        "htcondor.bin_dir = 'none'\noverdue_after = '1s'\n[slurm]\nbin_dir = {:?}\nconf = {slurm_conf:?}\ntimeout = '1h'\n",
        etc.path().join("bin")
    );
    let daemon = Daemon::start_with(&config, "");
    daemon.wait_until_ready();
    let line = "not checked: overdue: the check of settings has not ended after 1s";
    wait_until("the log to say so", || daemon.log().contains(line));
    daemon.wait_for_metric("blind", 1.0);
    assert!(daemon.client("status").1.contains(line));
    let (code, verdict) = daemon.client("check --cgroup-root tree --timeout 10m");
    assert!(code == 1 && verdict.contains("not checked: overdue"), "{verdict}");

    write(&pipe, "\n");
    daemon.wait_for_metric("blind", 0.0);
}
