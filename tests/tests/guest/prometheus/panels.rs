//! Reads the dashboards that we ship, and compares their panels with what the daemons export.

use std::collections::BTreeSet;

use cgsteward_tests::prometheus::{Prometheus, shipped};
use cgsteward_tests::steward::text;
use serde_json::Value;

use super::NODE;

fn dashboard(file: &str) -> Value {
    serde_json::from_str(&shipped(file)).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

#[track_caller]
fn find<'a>(list: &'a Value, pointer: &str, wanted: &str) -> &'a Value {
    let found = items(list).find(|item| item.pointer(pointer).is_some_and(|value| value == wanted));
    found.unwrap_or_else(|| panic!("nothing has {wanted} as its {pointer}"))
}

/// A target's query with a value for each variable, as Grafana would send it.
fn query(target: &Value) -> String {
    let variables = [
        ("$instance", NODE),
        ("$scheduler", "slurm"),
        ("$job_id", "1"),
        ("$__range", "1h"),
        ("$__interval", "1h"),
        ("$__rate_interval", "15m"),
    ];
    let expression = text(&target["expr"]).to_owned();
    variables.iter().fold(expression, |text, (name, value)| text.replace(name, value))
}

pub fn queries(file: &str) -> Vec<String> {
    let dashboard = dashboard(file);
    items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"])).map(query).collect()
}

/// The daemon exports a series for each of its kinds, repairs and schedulers, even at zero, so its
/// metrics are the lists that the dashboards are held to.
pub fn assert_each_finding_repair_and_scheduler_is_shown(prometheus: &Prometheus) {
    let kinds = prometheus.label_values("cgsteward_findings", "kind");
    let repairs = prometheus.label_values("cgsteward_repairs_total", "action");
    let schedulers = prometheus.label_values("cgsteward_jobs", "scheduler");
    assert!(kinds.contains("stray") && repairs.contains("purge") && schedulers.contains("pbs"));

    let shown = |panel: &Value, label| {
        // Some panels leave out a series for as long as it is zero.
        prometheus.label_values(&query(&panel["targets"][0]).replace(" > 0", ""), label)
    };
    for (file, findings, jobs) in [
        ("fleet.json", "Findings by kind", "Running jobs by scheduler"),
        ("node.json", "Findings now", "Jobs by scheduler and state"),
    ] {
        let dashboard = dashboard(file);
        let panel = |title| find(&dashboard["panels"], "/title", title);
        let (findings, jobs) = (panel(findings), panel(jobs));
        let repair_table = panel("Repairs in this time range");
        assert_eq!(shown(findings, "kind"), kinds, "{file} must show each kind");
        assert_eq!(explained(findings, "meaning"), kinds, "{file} must explain each kind");
        assert_eq!(shown(repair_table, "action"), repairs, "{file} must show each repair");
        let described = explained(repair_table, r"action\result");
        assert_eq!(described, repairs, "{file} must explain each repair");
        assert_eq!(shown(jobs, "scheduler"), schedulers, "{file} must show each scheduler");
    }

    let job = dashboard("job.json");
    let menu = text(&find(&job["templating"]["list"], "/name", "scheduler")["query"]);
    let selector =
        menu.strip_prefix("label_values(").and_then(|rest| rest.strip_suffix(", scheduler)"));
    let offered = prometheus.label_values(selector.expect("a query"), "scheduler");
    assert_eq!(offered, schedulers, "job.json must offer each scheduler");
}

/// The values that a table's column replaces with words.
fn explained(table: &Value, column: &str) -> BTreeSet<String> {
    let column = find(&table["fieldConfig"]["overrides"], "/matcher/options", column);
    let mappings = &find(&column["properties"], "/id", "mappings")["value"][0]["options"];
    mappings.as_object().expect("value mappings").keys().cloned().collect()
}
