//! What a report's evidence says about enforcing each repair, and which exemptions would help.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use strum::VariantArray;

use super::sum::{Exemptions, RepairReport};
use crate::domain::action::Repair;
use crate::domain::ids::Uid;

/// To exempt one of these would exempt every script that it runs. A version may follow the name.
const INTERPRETERS: [&str; 16] = [
    "sh", "bash", "dash", "zsh", "tcsh", "csh", "ksh", "busybox", "python", "perl", "ruby", "java",
    "node", "R", "julia", "lua",
];

/// The field names are a public interface.
#[derive(Debug, PartialEq, Serialize)]
pub struct Advice {
    pub standing: BTreeMap<Repair, Standing>,
    /// The repairs that look safe, with those that every node enforces already.
    pub enforce: BTreeSet<Repair>,
    /// A list that would gain something is given whole, since it replaces the config's. Another is empty.
    #[serde(flatten)]
    pub exemptions: Exemptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// Every node enforces it.
    Enforced,
    /// It would have been made, and no target that is not exempt by now proved alive or was used again.
    LooksSafe,
    NotYet,
    /// It would never have been made, or none of its targets was followed in full.
    NoEvidence,
}

impl Advice {
    pub fn from(report: &RepairReport) -> Self {
        let standing = Repair::VARIANTS.iter().map(|&repair| (repair, standing(report, repair)));
        let standing = BTreeMap::from_iter(standing);
        let is_wanted =
            |repair: &Repair| matches!(standing[repair], Standing::Enforced | Standing::LooksSafe);
        let mut new = Exemptions::default();
        report.repairs.iter().for_each(|sum| new.add(&sum.would_spare));
        let whole = |new: &BTreeSet<String>, old: &BTreeSet<String>| match new.is_empty() {
            true => BTreeSet::new(),
            false => new | old,
        };
        let old = &report.exemptions;
        let exemptions = Exemptions {
            exempt_executables: whole(&new.exempt_executables, &old.exempt_executables),
            exempt_paths: whole(&new.exempt_paths, &old.exempt_paths),
        };
        Self { enforce: standing.keys().copied().filter(is_wanted).collect(), standing, exemptions }
    }
}

/// A repair that was made leaves no target to follow, so only dry runs are evidence.
fn standing(report: &RepairReport, repair: Repair) -> Standing {
    if report.nodes.values().all(|node| node.enforce.contains(&repair)) {
        return Standing::Enforced;
    }
    match report.repairs.iter().find(|sum| sum.action == repair && !sum.enforced) {
        Some(sum) if sum.later_alive > sum.exempted_since => Standing::NotYet,
        Some(sum) if sum.count > sum.partly_followed => Standing::LooksSafe,
        _ => Standing::NoEvidence,
    }
}

/// Puts the placeholders of `exempt_paths` where the path has its owner's name or uid as a whole word.
pub fn with_placeholders(path: &str, uid: Uid, name: &str) -> String {
    replace_word(&replace_word(path, &uid.0.to_string(), "${UID}"), name, "${USER}")
}

fn replace_word(text: &str, word: &str, placeholder: &str) -> String {
    let (mut done, mut end) = (String::new(), 0);
    for (start, _) in text.match_indices(word).filter(|_| !word.is_empty()) {
        let (before, after) = (&text[..start], &text[start + word.len()..]);
        if !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric) {
            done.extend([&text[end..start], placeholder]);
            end = start + word.len();
        }
    }
    done + &text[end..]
}

/// A user chooses these names. One that is escaped, or that the config would not read as it stands, is
/// never offered for pasting.
fn is_plain_path(path: &str) -> bool {
    path.starts_with('/')
        && !path.ends_with("...")
        && path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+@:=, ".contains(c))
        && !path.ends_with(' ')
}

pub fn executable_to_exempt(program: &str) -> Option<String> {
    let name =
        program.rsplit('/').next()?.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    let is_interpreter = INTERPRETERS.contains(&name.trim_start_matches("platform-"));
    (is_plain_path(program) && !is_interpreter).then(|| program.to_owned())
}

pub fn path_to_exempt(path: &str, uid: Uid, name: &str) -> Option<String> {
    is_plain_path(path).then(|| with_placeholders(path, uid, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_word_becomes_a_placeholder() {
        let exempt = |path| path_to_exempt(path, Uid(1000), "al");
        assert_eq!(exempt("/dev/shm/al_cache.1000").unwrap(), "/dev/shm/${USER}_cache.${UID}");
        assert_eq!(exempt("/local/alpha/10001").unwrap(), "/local/alpha/10001");
    }

    #[test]
    fn a_name_that_would_not_paste_as_it_stands_is_not_offered() {
        for path in ["/tmp/a\\\"]\\nenforce", "/tmp/$USER", "/tmp/a*", "/tmp/%u", "/tmp/a ", "comm"]
        {
            assert_eq!(path_to_exempt(path, Uid(1), "al"), None, "{path}");
        }
    }

    #[test]
    fn an_interpreter_is_never_offered_as_an_exemption() {
        for program in ["/usr/bin/python3.11", "/bin/bash", "/usr/libexec/platform-python3.6"] {
            assert_eq!(executable_to_exempt(program), None, "{program}");
        }
        assert_eq!(executable_to_exempt("/usr/bin/ssh-agent").unwrap(), "/usr/bin/ssh-agent");
    }
}
