//! The rules of a v1 devices cgroup: a default, and the exceptions to it.

use anyhow::{Context, Result};
use cgsteward_ebpf::device_rules::Exception;

use super::program::{BLOCK, CHARACTER, READ, WRITE, kind_of};
use crate::domain::devices::{Access, DeviceNumber};
use crate::domain::placement::Limits;
use crate::kernel::dir::Dir;
use crate::kernel::ebpf::LendPrograms;

const ANY: u32 = u32::MAX;
/// All that `devices.list` shows while the default is to allow.
const EVERYTHING: &str = "a *:* rwm";
/// The letters for bits 0, 1 and 2 of an access.
const LETTERS: [char; 3] = ['m', 'r', 'w'];

pub struct Rules {
    pub allows_by_default: bool,
    exceptions: Vec<Exception>,
}

pub fn read(cgroup: &Dir, programs: &LendPrograms) -> Result<Rules> {
    let list = cgroup.read("devices.list")?;
    let allows_by_default = list == EVERYTHING;
    let exceptions = match allows_by_default {
        true => programs()?.device_exceptions(cgroup)?,
        false => list
            .lines()
            .map(parse)
            .collect::<Option<_>>()
            .context("devices.list has a line that is no rule")?,
    };
    Ok(Rules { allows_by_default, exceptions })
}

/// What to write to give a new cgroup the same rules.
pub fn limits_of_v1(cgroup: &Dir, programs: &LendPrograms) -> Result<Limits> {
    let Rules { allows_by_default, exceptions } = read(cgroup, programs)?;
    let (file, first) = match allows_by_default {
        true => ("devices.deny", None),
        false => ("devices.allow", Some(("devices.deny", "a".to_owned()))),
    };
    Ok(first.into_iter().chain(exceptions.iter().map(|rule| (file, show(rule)))).collect())
}

impl Rules {
    pub fn access(&self, device: DeviceNumber) -> Access {
        let covers = |rule: &&Exception| {
            u32::from(rule.kind) == kind_of(device)
                && [ANY, device.major].contains(&rule.major)
                && [ANY, device.minor].contains(&rule.minor)
                && u32::from(rule.access) & (READ | WRITE) != 0
        };
        match (
            self.allows_by_default,
            self.exceptions.iter().filter(covers).map(|rule| rule.minor).min(),
        ) {
            (true, Some(_)) | (false, None) => Access::Denied,
            (true, None) | (false, Some(ANY)) => Access::Unnamed,
            (false, Some(_)) => Access::Granted,
        }
    }
}

fn parse(line: &str) -> Option<Exception> {
    let [kind, major, minor, access] = Vec::from_iter(line.split([' ', ':']))[..] else {
        return None;
    };
    let number = |text: &str| if text == "*" { Some(ANY) } else { text.parse().ok() };
    let bit = |letter| Some(1 << LETTERS.iter().position(|it| *it == letter)?);
    Some(Exception {
        major: number(major)?,
        minor: number(minor)?,
        kind: [("b", BLOCK), ("c", CHARACTER)].iter().find(|it| it.0 == kind)?.1.try_into().ok()?,
        access: access.chars().map(bit).sum::<Option<u16>>()?,
    })
}

fn show(&Exception { major, minor, kind, access }: &Exception) -> String {
    let [major, minor] =
        [major, minor].map(|it| if it == ANY { "*".to_owned() } else { it.to_string() });
    let letters =
        (0..).zip(LETTERS).filter(|(bit, _)| access >> bit & 1 == 1).map(|(_, letter)| letter);
    let kind = if u32::from(kind) == BLOCK { 'b' } else { 'c' };
    format!("{kind} {major}:{minor} {}", String::from_iter(letters))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_what_is_allowed_grants_only_what_it_names_and_is_written_back_the_same() {
        let lines = ["c *:* m", "c 195:1 mrw", "c 226:* rw", "b 195:2 rw"];
        let rules = Rules {
            allows_by_default: false,
            exceptions: lines.map(|line| parse(line).unwrap()).into(),
        };
        let access = [(195, 0), (195, 1), (195, 2), (226, 128)]
            .map(|(major, minor)| rules.access(DeviceNumber { is_block: false, major, minor }));
        assert_eq!(access, [Access::Denied, Access::Granted, Access::Denied, Access::Unnamed]);
        assert_eq!(Vec::from_iter(rules.exceptions.iter().map(show)), lines);
    }
}
