//! Holds each module to what it may use. `docs/architecture.md` has the same table.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const LAYERS: [(&str, &str); 10] = [
    ("domain", ""),
    ("kernel", "domain"),
    ("scheduler", "domain kernel"),
    ("observe", "domain kernel scheduler"),
    ("execute", "domain kernel scheduler observe"),
    ("allocator", "domain kernel scheduler observe execute"),
    ("serve", "domain"),
    ("node", "domain kernel scheduler observe execute allocator serve"),
    ("daemon", "domain kernel scheduler observe execute allocator serve node"),
    ("cli", "domain kernel scheduler observe execute allocator serve node daemon"),
];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each file of a module, without its tests.
fn files(module: &str) -> Vec<(PathBuf, String)> {
    let (mut found, mut paths) = (Vec::new(), vec![source().join(module)]);
    while let Some(path) = paths.pop() {
        if path.is_dir() && !path.ends_with("simulation") {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs")
            && !path.ends_with("tests.rs")
        {
            let text = fs::read_to_string(&path).unwrap();
            found.push((path, text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()));
        }
    }
    assert!(!found.is_empty(), "{module}");
    found
}

fn names_after<'a>(text: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(prefix)
        .skip(1)
        .filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next())
}

#[test]
fn every_directory_is_in_the_table() {
    let entries = fs::read_dir(source()).unwrap().map(|entry| entry.unwrap().path());
    let found: BTreeSet<_> =
        entries.filter(|path| path.is_dir() && !path.ends_with("testing")).collect();
    assert_eq!(found, LAYERS.map(|(module, _)| source().join(module)).into());
}

#[test]
fn each_module_uses_only_those_below_it() {
    for (module, allowed) in LAYERS {
        for (path, text) in files(module) {
            for used in names_after(&text, "crate::") {
                let allowed = [module, "testing"].contains(&used)
                    || allowed.split_whitespace().any(|name| name == used);
                assert!(allowed, "{path:?} uses {used:?}");
            }
            let depth = path.strip_prefix(source()).unwrap().iter().count()
                - usize::from(path.ends_with("mod.rs"));
            assert!(!text.contains(&"super::".repeat(depth)), "{path:?} climbs out of {module}");
        }
    }
}

#[test]
fn only_kernel_uses_the_kernels_crates() {
    for (path, text) in LAYERS
        .iter()
        .filter(|(module, _)| *module != "kernel")
        .flat_map(|(module, _)| files(module))
    {
        for name in ["aya::", "aya_log::", "procfs::", "rustix::"] {
            assert!(!text.contains(name), "{path:?} uses {name}");
        }
    }
}

#[test]
fn domain_names_no_scheduler_and_does_no_io() {
    for (path, text) in files("domain") {
        for word in [
            "slurm",
            "condor",
            "stepd",
            "sluid",
            "std::fs",
            "std::io",
            "std::net",
            "std::thread",
            "::now()",
        ] {
            assert!(!text.to_lowercase().contains(word), "{path:?} has {word:?}");
        }
    }
}

/// The parts of the model, each of which may use only those before it.
const MODEL: [&str; 19] = [
    "policy",
    "task",
    "agenda",
    "attempts",
    "budgets",
    "overdue",
    "impediments",
    "controllers",
    "jobs",
    "history",
    "processes",
    "accounting",
    "devices",
    "memory",
    "leftovers",
    "users",
    "epilogs",
    "repairs",
    "coverage",
];

#[test]
fn each_subject_of_the_model_uses_only_those_before_it() {
    let model = source().join("domain/model");
    for (path, text) in files("domain/model") {
        let below = path.strip_prefix(&model).unwrap();
        let part = Path::new(below.iter().next().unwrap()).file_stem().unwrap().to_str().unwrap();
        // These put the subjects together.
        if ["mod", "report", "run_ids", "takeover"].contains(&part) {
            continue;
        }
        let earlier = &MODEL[..=MODEL.iter().position(|name| *name == part).expect(part)];
        let depth = below.iter().count() - usize::from(path.ends_with("mod.rs"));
        let up_to_model = format!("use {}", "super::".repeat(depth));
        for used in names_after(&text, "domain::model::").chain(names_after(&text, &up_to_model)) {
            assert!(earlier.contains(&used), "{path:?} uses {used:?}");
        }
    }
}
