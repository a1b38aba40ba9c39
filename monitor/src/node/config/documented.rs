//! Holds the manual and the packaged config to the real keys and their real defaults.

use std::collections::BTreeMap;

use super::{Config, Sources};

const MANUAL: &str = include_str!("../../../../docs/configuration.md");
const PACKAGED: &str = include_str!("../../../packaging/config.toml");

/// Each dotted key with its default, which is `None` where it depends on the node or is unset.
type Defaults = BTreeMap<String, Option<String>>;

/// The dotted keys below a prefix. The error for an unknown key lists those that a table has.
fn real_keys(prefix: &str) -> Vec<String> {
    let error = Config::parse(format!("{prefix}probe = 1").as_bytes()).unwrap_err().to_string();
    let known = error.split_once("`probe`, expected");
    let Some((_, known)) = known else { return vec![prefix.trim_end_matches('.').to_owned()] };
    let names = known.split('`').skip(1).step_by(2);
    // Layouts have their own page, and only the unit tests have the toy repair.
    let names = names.filter(|name| !["layout", "toy"].contains(name));
    names.flat_map(|name| real_keys(&format!("{prefix}{name}."))).collect()
}

/// The rows of the manual's tables of keys. A default is a cell that is all code.
fn in_manual() -> Defaults {
    let tables = MANUAL.split("| Key | Default | Meaning |\n|---|---|---|\n").skip(1);
    let rows = tables.flat_map(|table| table.lines().take_while(|line| line.starts_with('|')));
    let code = |cell: &str| Some(cell.trim().strip_prefix('`')?.strip_suffix('`')?.to_owned());
    let entry = |row: &str| {
        let cells = Vec::from_iter(row.split('|'));
        (code(cells[1]).unwrap(), code(cells[2]))
    };
    rows.map(entry).collect()
}

/// Each key that the packaged file has commented out, with the rest of its line.
fn in_packaged_file() -> BTreeMap<String, &'static str> {
    let (mut found, mut table) = (BTreeMap::new(), String::new());
    for line in PACKAGED.lines().filter(|line| !line.starts_with("# ")) {
        if let Some(name) = line.strip_prefix('[') {
            table = name.replace(']', ".");
        } else if let Some((key, value)) = line.trim_start_matches('#').split_once(" = ") {
            found.insert(format!("{table}{key}"), value);
        }
    }
    found
}

fn is_default(text: &str) -> bool {
    let config = Config { sources: Sources::default(), ..Config::parse(text.as_bytes()).unwrap() };
    format!("{config:?}") == format!("{:?}", Config::default())
}

#[test]
fn the_manual_has_every_key_with_its_real_default() {
    let mut real = real_keys("");
    real.sort();
    assert_eq!(Vec::from_iter(in_manual().into_keys()), real);
    for (key, default) in in_manual() {
        assert!(default.is_none_or(|value| is_default(&format!("{key} = {value}"))), "{key}");
    }
}

#[test]
fn the_packaged_file_sets_nothing_and_shows_the_manuals_keys_and_defaults() {
    assert!(Config::parse(PACKAGED.as_bytes()).unwrap().sources.settings.is_empty());
    let mut shown = Defaults::new();
    for (key, value) in in_packaged_file() {
        Config::parse(format!("{key} = {value}").as_bytes()).expect(&key);
        shown.insert(key, (!value.ends_with("# example")).then(|| value.to_owned()));
    }
    assert_eq!(shown, in_manual());
}

#[test]
fn the_manuals_first_example_is_valid() {
    let example = MANUAL.split("<<'END'\n").nth(1).unwrap().split("END\n").next().unwrap();
    assert!(!is_default(example));
}
