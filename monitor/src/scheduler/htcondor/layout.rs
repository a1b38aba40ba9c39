//! HTCondor's cgroups: one for each slot, anywhere in the hierarchy. It takes no lock.

use crate::domain::job::JobName;
use crate::domain::layout::{Layout, Locking, is_systemd_unit};

pub fn recognise(names: &[&[u8]]) -> Option<Layout> {
    if names == [b"htcondor"] {
        return Some(Layout::Base);
    }
    Some(Layout::Job {
        name: slot_of_directory(names.first()?)?,
        top: 1,
        lock: Locking::Nothing,
        node: None,
    })
}

/// `[condor]_EXECUTE_SLOT@HOST[.slice]`. HTCondor 24.8.1 dropped the word and added the suffix.
fn slot_of_directory(name: &[u8]) -> Option<JobName> {
    let name = name.strip_suffix(b".slice").unwrap_or(name);
    let name = name.strip_prefix(b"condor").unwrap_or(name);
    if !name.starts_with(b"_") || is_systemd_unit(name) {
        return None;
    }
    (1..name.len() - 1).filter(|&at| name[at] == b'@').find_map(|at| slot(&name[..at]))
}

/// Finds the slot at the end of a starter's argument, or of a directory's name up to its `@`.
///
/// A slot is `PREFIXn` or `PREFIXn_m`, with a prefix that the site chooses. In a directory's name
/// an underscore also parts it from `EXECUTE`, so only the prefix's last word is kept. The numbers
/// alone are unique within a startd.
pub fn slot(text: &[u8]) -> Option<JobName> {
    let numbers = text.iter().rposition(|byte| !byte.is_ascii_digit() && *byte != b'_')?;
    let start = text[..numbers].iter().rposition(|&byte| byte == b'_').map_or(0, |at| at + 1);
    let name = &text[start..];
    let valid = name.iter().any(u8::is_ascii_alphabetic)
        && name.last().is_some_and(u8::is_ascii_digit)
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(byte));
    valid.then(|| JobName::Text(String::from_utf8_lossy(name).into()))
}
