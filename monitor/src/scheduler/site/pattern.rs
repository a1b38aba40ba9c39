//! The `path` of a `[[layout]]`.

use serde::Deserialize;

use crate::domain::layout::MAX_DEPTH;

const JOB: &str = "{job}";
const MAX_ID_BYTES: usize = 64;

/// One name's literal pieces. A wildcard stands between each two.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Glob(Vec<String>);

impl Glob {
    /// What each wildcard stands for. An earlier one takes as little as it can.
    fn captures<'n>(&self, name: &'n str) -> Option<Vec<&'n str>> {
        let (first, others) = self.0.split_first()?;
        let rest = name.strip_prefix(first)?;
        let Some((last, middle)) = others.split_last() else {
            return rest.is_empty().then(Vec::new);
        };
        let (mut rest, mut captures) = (rest.strip_suffix(last)?, Vec::new());
        for piece in middle {
            let (capture, after) = rest.split_once(piece)?;
            captures.push(capture);
            rest = after;
        }
        captures.push(rest);
        Some(captures)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    names: Vec<Glob>,
    /// Which of the last name's wildcards is the job's id.
    job: usize,
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (text, wildcards) = (text.trim().trim_matches('/'), text.replace(JOB, "*"));
        let names = Vec::from_iter(wildcards.trim().trim_matches('/').split('/'));
        let last = text.rsplit('/').next().unwrap_or_default();
        let faults = [
            (
                text.len() > 1024 || names.len() > MAX_DEPTH / 2,
                "this may have 12 names and 1024 bytes at most",
            ),
            (
                text.starts_with("sys/fs/cgroup"),
                "leave out the mount point, as /proc/PID/cgroup does",
            ),
            (
                wildcards.contains(['{', '}', '?', '[', ']']),
                "the only wildcards are `{job}` and `*`",
            ),
            (text.matches(JOB).count() != 1, "this must have `{job}` once"),
            (!last.contains(JOB), "this must end at the name that has `{job}`"),
            (wildcards.contains("**"), "some text must stand between two wildcards"),
            (
                names.iter().any(|name| ["", ".", ".."].contains(name)),
                "no name may be empty, `.` or `..`",
            ),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|(applies, _)| *applies) {
            return Err(fault);
        }
        let glob = |name: &str| Glob(name.split('*').map(str::to_owned).collect());
        let job = last.split(JOB).next().unwrap_or_default().matches('*').count();
        Ok(Self { names: names.into_iter().map(glob).collect(), job })
    }
}

impl Pattern {
    pub fn depth(&self) -> usize {
        self.names.len()
    }

    /// The job's id, if a path that starts with these names is in a job.
    pub fn job<'n>(&self, names: &[&'n [u8]]) -> Option<&'n str> {
        let mut captures = Vec::new();
        for (glob, name) in self.names.iter().zip(names.get(..self.depth())?) {
            captures = glob.captures(str::from_utf8(name).ok()?)?;
        }
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-[]".contains(&byte);
        captures.get(self.job).copied().filter(|id| {
            id.len() <= MAX_ID_BYTES
                && id.starts_with(|first: char| first.is_ascii_alphanumeric())
                && id.bytes().all(is_plain)
        })
    }

    /// A path that it matches.
    pub fn example(&self) -> String {
        self.names.iter().flat_map(|glob| ["/".to_owned(), glob.0.join("1")]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(pattern: &str, path: &'static str) -> Option<&'static str> {
        let names = Vec::from_iter(path.split('/').map(str::as_bytes));
        Pattern::try_from(pattern.to_owned()).unwrap().job(&names)
    }

    #[test]
    fn a_wildcard_stays_within_one_name() {
        assert_eq!(job(" /u*/j{job}.slice/ ", "u7/j12.slice/own"), Some("12"));
        assert_eq!(job("*shell-*-{job}.service", "imp-shell-0-fPY6.service"), Some("fPY6"));
        assert_eq!(job("q/{job}-*", "q/7-a-b"), Some("7"));
        for path in
            ["u7", "u7/x/j12.slice", "u7/j.slice", "u7/j...slice", "u7/j1 2.slice", "v/j1.slice"]
        {
            assert_eq!(job("u*/j{job}.slice", path), None, "{path}");
        }
        assert_eq!(job("ab{job}ba", "aba"), None);
    }
}
