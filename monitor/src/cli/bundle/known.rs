//! What is known to say nothing about a site or its users, and so may stay in a bundle.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

/// The words of our own messages and fields, in lower case. A word that is missing here is replaced,
/// which makes a message harder to read and does no other harm.
static WORDS: LazyLock<BTreeSet<&str>> =
    LazyLock::new(|| include_str!("words.txt").split_whitespace().collect());

/// The names of files and directories that are the same at every site.
static FILE_NAMES: LazyLock<BTreeSet<&str>> =
    LazyLock::new(|| include_str!("file-names.txt").split_whitespace().collect());

/// The accounts and programs of the system and the schedulers, which need no alias.
const SYSTEM_NAMES: &str = "root slurm condor munge nobody cgsteward systemd sshd sh bash \
                            slurmd slurmstepd condor_starter condor_startd pbs_mom";
const UNITS: [&str; 12] = ["", "ns", "us", "ms", "s", "m", "h", "d", "days", "k", "g", "%"];

pub fn is_system_name(name: &str) -> bool {
    SYSTEM_NAMES.split_whitespace().any(|known| known == name)
}

pub fn is_word(word: &str) -> bool {
    let word = word.to_lowercase();
    WORDS.contains(word.as_str()) || WORDS.contains(word.strip_suffix('s').unwrap_or_default())
}

/// Whether this can be the name of a JSON field or of a config key.
pub fn is_field(name: &str) -> bool {
    is_word(name) || name.split(['_', '.', '-']).all(is_word)
}

pub fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// A count, a size, a duration, a version, a time or a job's id. Of addresses, only those that every host has.
pub fn is_number(word: &str) -> bool {
    let address = word.parse::<SocketAddr>().map(|it| it.ip()).or_else(|_| word.parse::<IpAddr>());
    if let Ok(address) = address {
        return address.is_loopback() || address.is_unspecified();
    }
    let figures = word.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == '%');
    let unit = word[figures.len()..].to_lowercase();
    figures.contains(|c: char| c.is_ascii_digit())
        && figures.bytes().all(|byte| byte.is_ascii_digit() || b".:_-+T".contains(&byte))
        && (UNITS.contains(&unit.as_str()) || word.contains('T') && unit == "z")
}

pub fn is_file_name(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    FILE_NAMES.contains(name)
        || ["job_", "step_", "task_", "nvidia", "renderD", "card"].contains(&stem)
}

/// Whether users choose the names in a directory with this name.
pub fn is_users_directory(name: &str) -> bool {
    ["tmp", "shm", "home", "scratch", "mqueue", "hugepages"].contains(&name)
}

/// Splits a cgroup's name around the uid in it.
pub fn around_uid(name: &str) -> Option<(&'static str, &str, &'static str)> {
    [("uid_", ""), ("user-", ".slice"), ("user@", ".service")].into_iter().find_map(
        |(start, end)| {
            let uid = name.strip_prefix(start)?.strip_suffix(end)?;
            is_digits(uid).then_some((start, uid, end))
        },
    )
}
