//! A real Prometheus, set up from the files that we ship.

use std::collections::BTreeSet;
use std::fs::File;
use std::net::TcpStream;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::fake::Running;
use crate::steward::{get, text};
use crate::{read, sh, signal, wait_until, write};

/// Where `scrape.yml` expects the rules and the credentials.
pub const FILES: &str = "/etc/prometheus/cgsteward";
const ADDRESS: &str = "127.0.0.1:9090";
const EXAMPLE_TARGETS: &str = r#"["node001:10906", "node002:10906"]"#;

pub struct Prometheus {
    process: Running,
    config: String,
}

pub fn shipped(name: &str) -> String {
    read(format!("/guest/dashboards/{name}"))
}

/// The value on each line of a rule file that has this key.
pub fn named(key: &str, file: &str) -> BTreeSet<String> {
    let name = |line: &str| Some(line.trim().strip_prefix(&format!("- {key}: "))?.to_owned());
    shipped(file).lines().filter_map(name).collect()
}

/// The same file with seconds where it waits for minutes. No expression changes.
fn hurried(file: &str) -> String {
    let hurry = |line: &str| match line.split_once(": ") {
        // A scrape times out after one interval, and a slow guest needs the time between them too.
        Some((key, _)) if key.ends_with("interval") => format!("{key}: 7s\n"),
        Some((key, _)) if key.trim() == "for" => format!("{key}: 3s\n"),
        _ => format!("{line}\n"),
    };
    shipped(file).lines().map(hurry).collect()
}

impl Prometheus {
    /// It has no targets yet. `secure` turns on the lines for TLS and the password.
    pub fn start(secure: bool) -> Self {
        sh(&format!("rm -rf /tmp/tsdb; mkdir -p {FILES}"));
        for file in ["recording-rules.yml", "alert-rules.yml"] {
            write(format!("{FILES}/{file}"), hurried(file));
        }
        let config = hurried("scrape.yml");
        let config = if secure { config.replace("    # ", "    ") } else { config };
        write("/tmp/prometheus.yml", config.replace(EXAMPLE_TARGETS, "[]"));
        let process = Running::start(
            Command::new("prometheus")
                .args(["--config.file=/tmp/prometheus.yml", "--storage.tsdb.path=/tmp/tsdb"])
                .arg(format!("--web.listen-address={ADDRESS}"))
                .stderr(File::create("/tmp/prometheus.log").expect("a log file")),
        );
        wait_until("Prometheus to be ready", || {
            TcpStream::connect(ADDRESS).is_ok() && get(ADDRESS, "/-/ready").contains("200 OK")
        });
        Self { process, config }
    }

    pub fn scrape(&self, targets: &[&str]) {
        write("/tmp/prometheus.yml", self.config.replace(EXAMPLE_TARGETS, &format!("{targets:?}")));
        signal(self.process.pid(), Signal::HUP);
    }

    #[track_caller]
    fn api(&self, path: &str) -> Value {
        let response = get(ADDRESS, &format!("/api/v1/{path}"));
        let (_, body) = response.split_once("\r\n\r\n").expect("a body");
        let mut answer: Value = serde_json::from_str(body).expect("JSON");
        assert_eq!(answer["status"], "success", "{answer}");
        answer["data"].take()
    }

    /// The series that an expression gives now.
    #[track_caller]
    pub fn query(&self, expression: &str) -> Vec<Value> {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let data = self.api(&format!("query?query={encoded}"));
        data["result"].as_array().expect("a vector").clone()
    }

    #[track_caller]
    pub fn wait_for_data(&self, expression: &str) {
        wait_until(expression, || !self.query(expression).is_empty());
    }

    /// The values of one label among the series that an expression gives now.
    #[track_caller]
    pub fn label_values(&self, expression: &str, label: &str) -> BTreeSet<String> {
        let series = self.query(expression);
        series.iter().map(|one| text(&one["metric"][label]).to_owned()).collect()
    }

    pub fn firing(&self) -> BTreeSet<String> {
        self.label_values("ALERTS{alertstate='firing'}", "alertname")
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", sh("tail -5 /tmp/prometheus.log"));
        }
    }
}
