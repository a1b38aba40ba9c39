//! `exempt_paths`: the files that a purge never deletes.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail};
use serde::Deserialize;

use crate::domain::ids::Uid;

const USER: &str = "${USER}";
const UID: &str = "${UID}";

/// Each path as it was written, and again with its links resolved. Variables are in braces.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct ExemptPaths(Vec<String>);

impl ExemptPaths {
    pub fn patterns(&self) -> &[String] {
        &self.0
    }

    /// The paths that cover this owner's files. If they need a name that the owner lacks, as in an
    /// outage of the directory, all of that owner's files are covered.
    pub fn of(&self, uid: Uid, name: impl FnOnce() -> Option<String>) -> Vec<PathBuf> {
        let needs_name = self.0.iter().any(|path| path.contains(USER));
        let Some(name) = (if needs_name { name() } else { Some(String::new()) }) else {
            return vec![PathBuf::from("/")];
        };
        let expand = |path: &String| path.replace(UID, &uid.0.to_string()).replace(USER, &name);
        self.0.iter().map(expand).map(PathBuf::from).collect()
    }
}

/// A path that matched nothing would leave a user's data to be deleted, so what cannot match is refused.
impl TryFrom<Vec<String>> for ExemptPaths {
    type Error = anyhow::Error;

    fn try_from(texts: Vec<String>) -> Result<Self> {
        let mut paths = Vec::new();
        for text in texts {
            let pattern = with_braces(text.trim());
            if let Some(flaw) = flaw(&pattern) {
                bail!("{text:?} {flaw}");
            }
            // A file's own path has no link in it, and the last names need not exist yet.
            let path = Path::new(&pattern);
            let real =
                |top: &Path| Some(top.canonicalize().ok()?.join(path.strip_prefix(top).ok()?));
            paths.extend(path.ancestors().find_map(real).map(|real| real.display().to_string()));
            paths.push(pattern);
        }
        Ok(Self(paths))
    }
}

/// As in a shell, a variable's name runs on to the last letter, digit or underscore.
fn with_braces(text: &str) -> String {
    let mut parts = text.split('$');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| {
        let rest = part.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        match &part[..part.len() - rest.len()] {
            "" => format!("{done}${rest}"),
            name => format!("{done}${{{name}}}{rest}"),
        }
    })
}

fn flaw(pattern: &str) -> Option<&'static str> {
    let plain = pattern.replace(USER, "_").replace(UID, "_");
    let has_specifier = plain.split('%').skip(1).any(|rest| rest.starts_with(char::is_alphabetic));
    if !plain.starts_with('/') {
        Some("must start with /")
    } else if plain.contains(['*', '?', '[']) {
        Some("must have no wildcards: a directory covers all that is below it")
    } else if plain.contains(['$', '{', '<', '`']) || has_specifier {
        Some("has a placeholder that is not expanded: only $USER, ${USER}, $UID and ${UID} are")
    } else if Path::new(&plain).components().any(|name| name == Component::ParentDir) {
        Some("must have no `..`")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ExemptPaths> {
        vec![text.to_owned()].try_into()
    }

    #[test]
    fn a_variable_stands_for_the_owner_of_each_file() {
        let of = |text, name: Option<&str>| {
            parse(text).unwrap().of(Uid(1000), || name.map(str::to_owned)).pop().unwrap()
        };
        assert_eq!(of("/dev/shm/$USER", Some("alice")), Path::new("/dev/shm/alice"));
        assert_eq!(of(" /a/${USER}_cache/$UID.d/", Some("bo")), Path::new("/a/bo_cache/1000.d"));
        assert_eq!(of("/a/${UID}", None), Path::new("/a/1000"));
        assert_eq!(of("/dev/shm/$USER", None), Path::new("/"));
    }

    #[test]
    fn a_placeholder_that_would_never_match_is_refused() {
        let names = ["$USER_cache", "$HOME", "$(whoami)", "`id -un`", "%u", "{user}", "<user>"];
        for name in names.into_iter().chain(["${USER", "$user", "$"]) {
            let refusal = parse(&format!("/dev/shm/{name}")).unwrap_err().to_string();
            assert!(refusal.contains("only $USER"), "{refusal}");
        }
        assert!(parse("/dev/shm/100%").is_ok());
    }
}
