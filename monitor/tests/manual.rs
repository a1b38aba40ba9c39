//! Checks that each relative link in the manual leads to a file, and each anchor to a heading.
#![cfg(test)]

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

const TOP_PAGES: [&str; 4] = ["README.md", "CONTRIBUTING.md", "SECURITY.md", "CHANGELOG.md"];

/// The lines of a page that are outside its fenced code blocks.
fn prose(page: &str) -> Vec<&str> {
    let (mut lines, mut is_code) = (Vec::new(), false);
    for line in page.lines() {
        if line.trim_start().starts_with("```") {
            is_code = !is_code;
        } else if !is_code {
            lines.push(line);
        }
    }
    lines
}

/// The targets of a page's links and images, apart from those that lead to the web.
fn relative_links(page: &str) -> Vec<String> {
    let without_code: String = prose(page).join("\n").split('`').step_by(2).collect();
    let targets = without_code.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
    targets.filter(|target| !target.contains(':')).map(str::to_owned).collect()
}

/// The anchor of each heading, by GitHub's rules. A repeated heading gets a number.
fn anchors(page: &str) -> BTreeSet<String> {
    let mut anchors = BTreeSet::new();
    for line in prose(page).into_iter().filter(|line| line.starts_with('#')) {
        let mut plain = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        plain.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let (mut anchor, mut repeats) = (plain.clone(), 0);
        while !anchors.insert(anchor) {
            repeats += 1;
            anchor = format!("{plain}-{repeats}");
        }
    }
    anchors
}

fn resolves(page: &Path, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if anchor.is_empty() {
        return target.exists();
    }
    fs::read_to_string(target).is_ok_and(|text| anchors(&text).contains(anchor))
}

fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let docs = fs::read_dir(checkout().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut pages: BTreeSet<PathBuf> =
        docs.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect();
    pages.extend(TOP_PAGES.map(|name| checkout().join(name)));

    let mut faults = Vec::new();
    for page in &pages {
        let name = page.strip_prefix(checkout()).unwrap().display();
        match fs::read_to_string(page) {
            Ok(text) => {
                let broken = relative_links(&text).into_iter().filter(|link| !resolves(page, link));
                faults.extend(broken.map(|link| format!("{name}: {link} leads nowhere")));
            }
            Err(error) => faults.push(format!("{name}: {error}")),
        }
    }
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn a_missing_file_or_heading_does_not_resolve() {
    let page = checkout().join("docs/runbooks.md");
    let links = ["#stray", "../README.md", "#no-such", "no-such.md", "safety.md#no-such"];
    assert_eq!(links.map(|link| resolves(&page, link)), [true, true, false, false, false]);
}

#[test]
fn links_are_found_in_prose_and_not_in_code() {
    let page = "[`a`](a.md#b), ![c\nd](c.svg \"title\"), [web](https://example.org), `[e](e.md)`\n\
                ```sh\n[f](f.md)\n```\n[g](#g)";
    assert_eq!(relative_links(page), ["a.md#b", "c.svg", "#g"]);
}

#[test]
fn anchors_drop_punctuation_and_number_repeated_headings() {
    let page = "# Slurm 26.05\n## `outside_job`, or \"not\"\n```\n# comment\n```\n## A\n### A";
    let expected = ["slurm-2605", "outside_job-or-not", "a", "a-1"];
    assert_eq!(anchors(page), expected.map(str::to_owned).into());
}
