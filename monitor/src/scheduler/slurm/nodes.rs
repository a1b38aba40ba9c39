//! What slurm.conf's `NodeName` lines say of this node.

use super::Slurm;
use super::conf::{Conf, Entry};
use crate::kernel::system;

/// What slurm.conf may call this node, without asking Slurm.
pub fn own_names(config: &Slurm) -> Vec<String> {
    let host = system::host_name();
    let short = host.split('.').next().unwrap_or_default().to_owned();
    config.node_name.clone().map_or(vec![short, host], |name| vec![name])
}

/// Gives the entry for a key on this node's line, or else on the last `NodeName=DEFAULT` line before it.
/// `None` also if no line is this node's, as with a dynamic node.
pub fn setting<'c>(conf: &'c Conf, node: &str, key: &str) -> Option<&'c Entry> {
    let on_line = |name: &Entry, key: &str| {
        let is_it = |entry: &&Entry| entry.line == name.line && entry.key.eq_ignore_ascii_case(key);
        conf.in_records.iter().rfind(is_it)
    };
    let hosts =
        conf.in_records.iter().filter(|entry| entry.key.eq_ignore_ascii_case("NodeHostname"));
    let by_host = hosts.into_iter().find(|hosts| hostlist_has(&hosts.value, node));
    let mut default = None;
    for name in conf.entries.iter().filter(|entry| entry.key.eq_ignore_ascii_case("NodeName")) {
        if name.value.eq_ignore_ascii_case("DEFAULT") {
            default = on_line(name, key).or(default);
        } else if hostlist_has(&name.value, node) || by_host.is_some_and(|it| it.line == name.line)
        {
            return on_line(name, key).or(default);
        }
    }
    None
}

/// Whether a list such as `login,r[1-2]n[01-16,20]` has this name. It is not expanded, since it can be long.
pub fn hostlist_has(list: &str, name: &str) -> bool {
    super::gres::split(list).any(|pattern| matches(pattern, name))
}

fn matches(pattern: &str, name: &str) -> bool {
    let parts =
        pattern.split_once('[').and_then(|(start, rest)| Some((start, rest.split_once(']')?)));
    let Some((start, (ranges, after))) = parts else { return pattern == name };
    let Some(rest) = name.strip_prefix(start) else { return false };
    let is_in = |digits: &str, range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = digits.parse::<u64>().ok()?;
        let is_padded_alike = digits == format!("{number:0width$}", width = first.len().min(20));
        Some(is_padded_alike && (first.parse().ok()?..=last.parse().ok()?).contains(&number))
    };
    (1..=rest.bytes().take_while(u8::is_ascii_digit).count()).any(|length| {
        let (digits, rest) = rest.split_at(length);
        ranges.split(',').any(|range| is_in(digits, range) == Some(true)) && matches(after, rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_gets_the_value_of_its_own_line_or_of_the_default_before_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "NodeName=early\r\nnodename=default realmemory=1\nNodeName=DEFAULT CPUs=2
            NodeName=login,r[1-2]n[01-16,20]\nNodeName=n[8-10] \\\n RealMemory=2
            NodeName=alias NodeHostname=host RealMemory=3\nNodeName=DEFAULT RealMemory=4";
        std::fs::write(&file, text).unwrap();
        let conf = Conf::read(file.path()).unwrap();
        let value = |node| setting(&conf, node, "RealMemory").map_or("-", |entry| &entry.value);
        let nodes =
            ["early", "login", "r2n09", "r1n20", "r1n9", "r3n01", "n10", "n08", "host", "n1"];
        assert_eq!(nodes.map(value).concat(), "-111--2-3-");
    }
}
