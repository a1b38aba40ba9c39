//! Keeps the version and the changelog in step, so that two releases cannot share a section.

/// Returns the version in each section's heading, from the top.
fn versions() -> Vec<&'static str> {
    let changelog = include_str!("../../CHANGELOG.md");
    changelog.lines().filter_map(|line| line.strip_prefix("## ")).collect()
}

fn numbers(version: &str) -> Vec<u32> {
    let numbers: Result<_, _> = version.split('.').map(str::parse).collect();
    numbers.unwrap_or_else(|_| panic!("the heading {version:?} in CHANGELOG.md is not a version"))
}

#[test]
fn the_version_heads_the_changelog() {
    assert_eq!(
        versions().first(),
        Some(&env!("CARGO_PKG_VERSION")),
        "the first section of CHANGELOG.md must be for the version in Cargo.toml"
    );
}

#[test]
fn each_version_is_later_than_the_one_below_it() {
    let versions = versions();
    assert!(
        versions.is_sorted_by(|upper, lower| numbers(upper) > numbers(lower)),
        "CHANGELOG.md must list each version once, newest first, and it lists {versions:?}"
    );
}
