//! Replaces everything in a bundle that is not known to be safe. The same value always gets the same alias.
//!
//! Evidence is free text that can hold any name, so it is rebuilt from the words that we know. A first
//! pass learns the names in fields such as `user`, so that those go even if they are also our words.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::known;

/// Lower uids are the system's, and are too like counts to be replaced wherever they stand.
const FIRST_USER_UID: u32 = 1000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Kind {
    User,
    Group,
    Uid,
    Job,
    Program,
    Node,
    Path,
    /// Anything else that we do not know.
    Word,
}

/// What the values of a field are, or the keys if it is a map.
#[derive(Clone, Copy)]
enum Content {
    Names(Kind),
    /// One of a few words of ours, such as an action.
    Keyword,
    /// The name of one of the kernel's functions or caches.
    Symbol,
    Text,
}

impl Content {
    fn of(parent: &str, field: &str) -> Self {
        match field.rsplit('.').next().unwrap_or_default() {
            "user" | "users" | "exempt_users" | "account" | "scheduler_accounts" => {
                Self::Names(Kind::User)
            }
            "group" | "reader_group" | "exempt_groups" => Self::Names(Kind::Group),
            "uid" | "gid" => Self::Names(Kind::Uid),
            "job" | "array_id" | "run_id" => Self::Names(Kind::Job),
            "id" if parent == "jobs" => Self::Names(Kind::Job),
            "comm" | "programs" | "exempt_executables" | "supervisor" => Self::Names(Kind::Program),
            "node" | "nodes" | "node_name" => Self::Names(Kind::Node),
            "path" | "paths" | "directory" | "exempt_paths" | "scratch_paths" => {
                Self::Names(Kind::Path)
            }
            "wait_channel" => Self::Symbol,
            "name" if parent == "slabs" => Self::Symbol,
            "action" | "kind" | "state" | "status" | "phase" | "result" | "scheduler"
            | "enforce" => Self::Keyword,
            _ => Self::Text,
        }
    }

    /// Whether an object in such a field has names for keys.
    fn has_named_keys(field: &str) -> bool {
        ["programs", "paths", "nodes", "users"].contains(&field)
    }
}

#[derive(Default)]
pub struct Aliases {
    /// The names that fields have given, with what each is.
    names: BTreeMap<String, Kind>,
    symbols: BTreeSet<String>,
    /// For each kind, the number of each value that has been replaced.
    numbers: BTreeMap<Kind, BTreeMap<String, usize>>,
}

fn is_separator(c: char) -> bool {
    c == ' ' || "\"'`()[]{}<>,;=|*".contains(c)
}

/// Whether a word can end where this text starts.
fn ends_a_word(rest: &str) -> bool {
    rest.trim_start_matches(['.', ':']).chars().next().is_none_or(is_separator)
}

impl Aliases {
    pub fn replace_in(value: Value) -> Value {
        let mut aliases = Self::default();
        aliases.learn(&value, "", "");
        aliases.replace(value, "", "")
    }

    fn learn(&mut self, value: &Value, parent: &str, field: &str) {
        match (value, Content::of(parent, field)) {
            (Value::Array(items), _) => {
                items.iter().for_each(|item| self.learn(item, parent, field))
            }
            (Value::Object(fields), _) => {
                for (key, inner) in fields {
                    if Content::has_named_keys(field) {
                        self.learn(&key.as_str().into(), parent, field);
                    }
                    self.learn(inner, field, key);
                }
            }
            (Value::String(name), Content::Names(kind)) => self.learn_name(name, kind),
            (Value::Number(id), Content::Names(Kind::User | Kind::Group | Kind::Uid)) => {
                self.learn_name(&id.to_string(), Kind::Uid);
            }
            (Value::String(symbol), Content::Symbol) => _ = self.symbols.insert(symbol.clone()),
            _ => {}
        }
    }

    fn learn_name(&mut self, name: &str, kind: Kind) {
        let kind = match (kind, name.parse::<u32>()) {
            (Kind::User | Kind::Group | Kind::Uid, Ok(id)) if id < FIRST_USER_UID => return,
            (Kind::User | Kind::Group, Ok(_)) => Kind::Uid,
            (Kind::Job, _) if known::is_number(name) => return,
            (Kind::Program, _) if name.starts_with('/') => Kind::Path,
            // A short number as a program's name would take every such count with it.
            (Kind::Program, Ok(number)) if number < FIRST_USER_UID => return,
            _ => kind,
        };
        if !name.is_empty() && !known::is_system_name(name) {
            let known_as = self.names.entry(name.to_owned()).or_insert(kind);
            *known_as = kind.min(*known_as);
        }
    }

    fn alias(&mut self, kind: Kind, value: &str) -> String {
        let numbers = self.numbers.entry(kind).or_default();
        let next = numbers.len() + 1;
        format!("{kind}{}", numbers.entry(value.to_owned()).or_insert(next))
    }

    fn uid(&mut self, digits: &str) -> String {
        if digits == "0" { digits.to_owned() } else { self.alias(Kind::Uid, digits) }
    }

    fn replace(&mut self, value: Value, parent: &str, field: &str) -> Value {
        match (value, Content::of(parent, field)) {
            (Value::Array(items), _) => {
                items.into_iter().map(|item| self.replace(item, parent, field)).collect()
            }
            (Value::Object(fields), _) => {
                let mut replace_field = |(key, inner): (String, Value)| {
                    let is_ours = !Content::has_named_keys(field) && known::is_field(&key);
                    let shown = if is_ours { key.clone() } else { self.text(&key) };
                    (shown, self.replace(inner, field, &key))
                };
                Value::Object(fields.into_iter().map(&mut replace_field).collect())
            }
            (Value::Number(id), Content::Names(Kind::User | Kind::Group | Kind::Uid))
                if id.as_u64() != Some(0) =>
            {
                self.uid(&id.to_string()).into()
            }
            (Value::String(id), Content::Names(Kind::User | Kind::Group))
                if known::is_digits(&id) =>
            {
                self.uid(&id).into()
            }
            (Value::String(word), Content::Keyword) if known::is_word(&word) => word.into(),
            (Value::String(text), _) => self.text(&text).into(),
            (other, _) => other,
        }
    }

    fn text(&mut self, text: &str) -> String {
        let (mut safe, mut rest, mut previous) = (String::new(), text, "");
        while let Some(first) = rest.chars().next() {
            let length = self
                .length_of_name(rest)
                .unwrap_or_else(|| length_of_word(rest, safe.ends_with('"')));
            if length == 0 {
                safe.push(first);
                rest = &rest[first.len_utf8()..];
                continue;
            }
            let (word, after) = rest.split_at(length);
            let is_id =
                known::is_digits(word) && ["uid", "gid", "user", "group"].contains(&previous);
            safe += &if is_id { self.uid(word) } else { self.word(word) };
            (rest, previous) = (after, word);
        }
        safe
    }

    /// The length of the longest learnt name that the text starts with. It may have spaces in it.
    fn length_of_name(&self, text: &str) -> Option<usize> {
        let first_word = text.split(is_separator).next()?.trim_end_matches(['.', ':']);
        if first_word.is_empty() {
            return None;
        }
        let alike = self.names.range(first_word.to_owned()..).map(|(name, _)| name);
        let alike = alike.take_while(|name| name.starts_with(first_word));
        alike
            .filter(|name| text.strip_prefix(*name).is_some_and(ends_a_word))
            .map(String::len)
            .max()
    }

    fn word(&mut self, word: &str) -> String {
        if word.starts_with('/') {
            return self.path(word);
        }
        if let Some(&kind) = self.names.get(word) {
            return self.alias(kind, word);
        }
        let is_safe = known::is_word(word)
            || known::is_number(word)
            || known::is_system_name(word)
            || self.symbols.contains(word)
            || word.bytes().all(|byte| byte.is_ascii_punctuation());
        if is_safe {
            return word.to_owned();
        }
        self.alias(if word.contains('/') { Kind::Path } else { Kind::Word }, word)
    }

    /// Keeps the start of a path for as long as it is the same at every site, as in `/dev/shm/path1`.
    fn path(&mut self, path: &str) -> String {
        let (mut kept, mut parent) = (String::new(), "");
        for name in path.split('/').skip(1) {
            let is_learnt = self.names.get(name).is_some_and(|&kind| kind == Kind::User);
            let shown = if is_learnt || known::is_users_directory(parent) {
                None
            } else if let Some((start, uid, end)) = known::around_uid(name) {
                Some(format!("{start}{}{end}", self.uid(uid)))
            } else if let Some(node) = name.strip_suffix("_slurmstepd.scope") {
                Some(format!("{}_slurmstepd.scope", self.alias(Kind::Node, node)))
            } else {
                (name.is_empty() || known::is_file_name(name)).then(|| name.to_owned())
            };
            match shown {
                Some(shown) => kept = format!("{kept}/{shown}"),
                None => return format!("{kept}/{}", self.alias(Kind::Path, path)),
            }
            parent = name;
        }
        kept
    }
}

/// The length of the word that the text starts with, without the punctuation after it. A path in
/// double quotes is one word, whatever it holds.
fn length_of_word(text: &str, is_quoted: bool) -> usize {
    if is_quoted
        && text.starts_with('/')
        && let Some(length) = text.find('"')
    {
        return length;
    }
    let word = text.split(is_separator).next().unwrap_or_default();
    word.trim_end_matches(['.', ':']).len()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_name_has_one_alias_in_fields_and_in_text_even_if_it_is_one_of_our_words() {
        let record = json!({
            "action": "kill",
            "evidence": "process 12 (kill, uid 4242) of user memory holds /dev/shm/a job, and /opt/x.",
            "files": [{"path": "/dev/shm/a job", "uid": 4242}, {"path": "/opt/x", "uid": 0}],
            "processes": [{"comm": "kill", "user": "memory", "wait_channel": "rpc_wait"}],
            "programs": {"kill": 1},
        });
        let expected = json!({
            "action": "kill",
            "evidence": "process 12 (program1, uid uid1) of user user1 holds /dev/shm/path1, and /path2.",
            "files": [{"path": "/dev/shm/path1", "uid": "uid1"}, {"path": "/path2", "uid": 0}],
            "processes": [{"comm": "program1", "user": "user1", "wait_channel": "rpc_wait"}],
            "programs": {"program1": 1},
        });
        assert_eq!(Aliases::replace_in(record), expected);
    }

    #[test]
    fn text_keeps_only_what_is_known() {
        for (text, expected) in [
            ("no slurmstepd for 1m 5s; 1.5 GiB at 2026-01-02T03:04:05.678Z", None),
            ("Slurm 24.11.5 on 127.0.0.1:10906, /sys/fs/cgroup/memory/slurm/uid_0/job_8", None),
            ("10.1.2.3:80, 2001::1, 12.head, 4ever", Some("word1, word2, word3, word4")),
            ("uid 77, a\u{1b}[2J caf\u{e9} x/y", Some("uid uid1, word1[word2 word3 path1")),
            ("cannot read \"/home/a job/job\": job", Some("cannot read \"/home/path1\": job")),
            ("/run/user/77/bus /tmp/slurm", Some("/run/user/path1 /tmp/path2")),
            (
                "/system.slice/gpu7_slurmstepd.scope/job_8/mine /user.slice/user-77.slice",
                Some(
                    "/system.slice/node1_slurmstepd.scope/job_8/path1 /user.slice/user-uid1.slice",
                ),
            ),
        ] {
            assert_eq!(Aliases::default().text(text), expected.unwrap_or(text));
        }
    }
}
