//! Checks the dashboards and the rules, without a daemon.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::setup;
use crate::shell::{cached, run};

const DASHBOARDS: [&str; 3] = ["fleet", "node", "job"];
/// Grafana generates the types in `@grafana/schema` from the schema that its server uses.
const GRAFANA: &str = "11.6.0";
const TYPESCRIPT: &str = "5.8.3";

pub fn check() -> Result<()> {
    let promtool = setup::prometheus()?.join("promtool");
    for arguments in [
        "check config --syntax-only scrape.yml",
        "check rules --lint-fatal recording-rules.yml alert-rules.yml",
        "test rules tests/alerts.yml tests/records.yml",
    ] {
        run(Command::new(&promtool).args(arguments.split(' ')).current_dir("dashboards"))?;
    }
    let rules = text("dashboards/alert-rules.yml")?;
    let alerts =
        check_alerts(&rules, &text("dashboards/tests/alerts.yml")?, &text("docs/runbooks.md")?)?;

    let (mut panels, mut program) = (0, text("dashboards/tests/schema.ts")?);
    for name in DASHBOARDS {
        let file = format!("dashboards/{name}.json");
        let json = text(&file)?;
        panels += check_panels(&json, name == "fleet").with_context(|| file.clone())?;
        if name != "job" {
            check_advice(&rules, &json).context(file)?;
        }
        program += &format!("const {name}: Checked = {json};\n");
    }
    check_schema(&program)?;
    println!("{alerts} alerts are tested, and {panels} panels fit Grafana {GRAFANA}'s schema");
    Ok(())
}

fn text(file: &str) -> Result<String> {
    fs::read_to_string(file).with_context(|| format!("cannot read {file}"))
}

/// Returns the number of alerts. promtool has parsed both files, so it is enough to cut them at keys.
fn check_alerts(rules: &str, cases: &str, runbooks: &str) -> Result<usize> {
    let headings = runbooks.lines().filter_map(|line| line.strip_prefix("## "));
    let anchors: BTreeSet<_> =
        headings.map(|heading| heading.to_lowercase().replace('`', "").replace(' ', "-")).collect();
    let alerts: Vec<_> = rules.split("- alert: ").skip(1).collect();
    ensure!(!alerts.is_empty(), "found no alert");
    for rule in &alerts {
        let name = first_word(rule);
        let cases = cases.split("alertname: ").filter(|case| first_word(case) == name);
        let has = |words| cases.clone().any(|case| case.contains(words));
        ensure!(has("exp_labels:"), "{name} has no case in which it fires");
        ensure!(has("exp_alerts: []"), "{name} has no case in which it stays quiet");
        let anchor = rule.split_once("/runbooks.md#").map(|(_, rest)| first_word(rest));
        let linked = anchor.is_some_and(|anchor| anchors.contains(anchor));
        ensure!(linked, "{name} links to no section of docs/runbooks.md");
    }
    Ok(alerts.len())
}

fn first_word(text: &str) -> &str {
    text.split([' ', ',', '\'', '\n']).next().unwrap_or_default()
}

/// Checks that a dashboard says what to do about each alert that names a node.
fn check_advice(rules: &str, json: &str) -> Result<()> {
    for rule in rules.split("- alert: ").filter(|rule| rule.contains("$labels.instance")) {
        let name = first_word(rule);
        let mapping = format!(r#""{name}": {{"text": "#);
        ensure!(json.contains(&mapping), "the table of alerts has no advice for {name}");
    }
    Ok(())
}

/// A panel's place on Grafana's grid, which is 24 columns wide.
#[derive(Clone, Copy, Deserialize)]
struct GridPos {
    x: u32,
    y: u32,
    w: u32,
    h: u32,
}

/// Grafana pushes panels that overlap out of their places, and reads a row's panels in file order.
fn check_layout(panels: &[Value]) -> Result<()> {
    let (mut taken, mut row_top) = (BTreeSet::new(), 0);
    for panel in panels {
        let (title, place) = (&panel["title"], GridPos::deserialize(&panel["gridPos"])?);
        ensure!(place.x + place.w <= 24, "{title} is wider than the grid");
        ensure!(place.y >= row_top, "{title} is listed under a row that is below it");
        if panel["type"] == "row" {
            row_top = place.y;
        }
        for x in place.x..place.x + place.w {
            for y in place.y..place.y + place.h {
                ensure!(taken.insert((x, y)), "{title} overlaps another panel");
            }
        }
    }
    Ok(())
}

/// Returns the number of panels, without the rows that group them.
fn check_panels(json: &str, of_fleet: bool) -> Result<usize> {
    let dashboard: Value = serde_json::from_str(json)?;
    let all = dashboard["panels"].as_array().context("no panels")?;
    check_layout(all)?;
    let ids = BTreeSet::from_iter(all.iter().map(|panel| panel["id"].as_u64()));
    ensure!(ids.len() == all.len(), "two panels have the same id");
    let panels = Vec::from_iter(all.iter().filter(|panel| panel["type"] != "row"));
    for panel in &panels {
        let title = &panel["title"];
        for field in ["/title", "/description", "/fieldConfig/defaults/unit", "/targets/0/expr"] {
            let value = panel.pointer(field).and_then(Value::as_str);
            ensure!(value.is_some_and(|value| !value.is_empty()), "{title} has no {field}");
        }
        ensure!(panel["datasource"]["uid"] == "$datasource", "{title} ignores $datasource");
        for target in panel["targets"].as_array().into_iter().flatten().filter(|_| of_fleet) {
            let cheap = is_cheap(target["expr"].as_str().unwrap_or(""), target["instant"] == true);
            ensure!(
                cheap,
                "{title} may read only `fleet:` rules, or other rules' top at an instant"
            );
        }
    }
    Ok(panels.len())
}

/// Whether a query stays quick however many nodes there are.
fn is_cheap(query: &str, instant: bool) -> bool {
    let bounded = instant && (query.starts_with("topk(") || query.starts_with("bottomk("));
    let words = query.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    let metrics: Vec<_> = words.filter(|word| word.contains("cgsteward_")).collect();
    let allowed = |name: &&str| name.starts_with("fleet:") || bounded && name.contains(':');
    !metrics.is_empty() && metrics.iter().all(allowed)
}

fn check_schema(program: &str) -> Result<()> {
    setup::install(&[("node", "nodejs"), ("npm", "npm")])?;
    let packages = cached(&format!("grafana-schema-{GRAFANA}-{TYPESCRIPT}"), |dir| {
        run(Command::new("npm")
            .args(["install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix"])
            .arg(dir)
            .args([format!("@grafana/schema@{GRAFANA}"), format!("typescript@{TYPESCRIPT}")]))
    })?;
    // Imports are resolved from the file's own directory.
    let file = tempfile::Builder::new().prefix("check").suffix(".ts").tempfile_in(&packages)?;
    fs::write(&file, program)?;
    let options =
        "--noEmit --pretty --strict --skipLibCheck --target es2022 --moduleResolution node10";
    run(Command::new("node")
        .arg("node_modules/typescript/bin/tsc")
        .args(options.split(' '))
        .arg(file.path())
        .current_dir(&packages))
    .context("a dashboard does not fit Grafana's schema")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_alert_needs_both_cases_of_its_own_and_a_runbook() {
        let rule = "- alert: Down\n  runbook_url: 'x/runbooks.md#daemon-down'\n";
        let fires = "- alertname: Down\n  exp_alerts:\n  - exp_labels: {}\n";
        let quiet = "- {alertname: Down, exp_alerts: []}\n";
        let check = |cases: &[&str], runbooks| {
            check_alerts(rule, &cases.concat(), runbooks).map_err(|error| error.to_string())
        };
        assert_eq!(check(&[fires, quiet], "## Daemon down"), Ok(1));
        assert!(check(&[fires, quiet], "## Down").unwrap_err().contains("no section"));
        assert!(check(&[quiet], "## Daemon down").unwrap_err().contains("fires"));
        let anothers = quiet.replace("Down", "Downcast");
        assert!(check(&[fires, &anothers], "## Daemon down").unwrap_err().contains("quiet"));
    }

    #[test]
    fn an_alert_that_names_a_node_needs_advice() {
        let rules = "- alert: Down\n  summary: '{{ $labels.instance }}'\n- alert: NotScraped\n";
        assert!(check_advice(rules, r#"{"Down": {"text": "Start it."}}"#).is_ok());
        assert!(check_advice(rules, r#"{"Downcast": {"text": "Cheer up."}}"#).is_err());
    }

    #[test]
    fn panels_may_touch_but_not_overlap_or_leave_their_row() {
        let panel =
            |kind, x, y| json!({"type": kind, "gridPos": {"x": x, "y": y, "w": 12, "h": 4}});
        let beside = |kind, x, y| check_layout(&[panel(kind, 0, 4), panel("stat", x, y)]).is_ok();
        assert!(beside("stat", 12, 0) && beside("row", 0, 8));
        assert!(!beside("stat", 11, 7) && !beside("stat", 13, 4) && !beside("row", 12, 0));
    }

    #[test]
    fn the_fleet_view_never_reads_every_node_over_time() {
        assert!(is_cheap("sum(fleet:cgsteward_findings:sum)", false));
        assert!(is_cheap("topk(20, instance:cgsteward_memcg_dying:sum)", true));
        assert!(!is_cheap("topk(20, instance:cgsteward_memcg_dying:sum)", false));
        assert!(!is_cheap("instance:cgsteward_memcg_dying:sum", true));
        assert!(!is_cheap("topk(20, cgsteward_memcg_live)", true));
        assert!(!is_cheap("sum(up)", true));
    }
}
