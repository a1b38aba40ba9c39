//! Reads Slurm's config files by Slurm's own rules.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::domain::text::printable;

/// For a file together with all that it includes.
const MAX_BYTES: usize = 16 << 20;
const MAX_FILES: usize = 256;
const MAX_REFUSALS: usize = 20;
/// The other pairs on a line that starts with one of these describe that thing, not the cluster.
const RECORDS: [&str; 6] =
    ["nodename", "partitionname", "downnodes", "frontendname", "nodeset", "poweraction"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    file: PathBuf,
    number: usize,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} line {}", printable(&self.file.to_string_lossy()), self.number)
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub key: String,
    pub value: String,
    pub line: Line,
}

#[derive(Debug, Default)]
pub struct Conf {
    pub entries: Vec<Entry>,
    /// The pairs that follow the first on a line such as `NodeName=`.
    pub in_records: Vec<Entry>,
    /// Lines that would stop Slurm, and why.
    pub refusals: Vec<(Line, String)>,
    /// Those of them that include a pattern.
    pub patterns: Vec<Line>,
    /// Files that start with a byte order mark. We read past it, and Slurm does not.
    pub marked: Vec<Line>,
}

struct Reader {
    conf: Conf,
    directory: PathBuf,
    /// The chain of includes that led here.
    open: Vec<PathBuf>,
    files: usize,
    bytes: usize,
}

impl Conf {
    pub fn read(file: &Path) -> Result<Self> {
        let directory = file.parent().unwrap_or(file).to_owned();
        let mut reader =
            Reader { conf: Self::default(), directory, open: Vec::new(), files: 0, bytes: 0 };
        reader.read(file)?;
        Ok(reader.conf)
    }

    /// Of a repeated key, the last one wins.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.iter().rfind(|entry| entry.key.eq_ignore_ascii_case(key))
    }

    /// In lower case. Empty if it is not set.
    pub fn word(&self, key: &str) -> String {
        self.entry(key).map(|entry| entry.value.to_lowercase()).unwrap_or_default()
    }

    pub fn is_on(&self, key: &str) -> bool {
        boolean(&self.word(key)) == Some(true)
    }
}

pub fn boolean(value: &str) -> Option<bool> {
    match value.to_lowercase().as_str() {
        "yes" | "up" | "true" | "1" => Some(true),
        "no" | "down" | "false" | "0" => Some(false),
        _ => None,
    }
}

impl Reader {
    fn read(&mut self, file: &Path) -> Result<()> {
        let real = file.canonicalize().with_context(|| format!("cannot read {file:?}"))?;
        ensure!(!self.open.contains(&real), "{file:?} includes itself: there is an Include loop");
        ensure!(real.is_file(), "{file:?} is not a regular file");
        let mut bytes = Vec::new();
        let room = (MAX_BYTES - self.bytes) as u64 + 1;
        File::open(file)
            .and_then(|opened| opened.take(room).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {file:?}"))?;
        (self.files, self.bytes) = (self.files + 1, self.bytes + bytes.len());
        ensure!(
            self.bytes <= MAX_BYTES,
            "{file:?} is too large: the limit is 16 MiB with all includes"
        );
        ensure!(
            self.files <= MAX_FILES,
            "{file:?} is one file too many: the limit is {MAX_FILES} includes"
        );
        ensure!(
            !bytes.contains(&0),
            "{file:?} holds NUL bytes, as UTF-16 does: save it as plain text"
        );

        let text = String::from_utf8_lossy(&bytes);
        let line = |number| Line { file: file.to_owned(), number };
        self.conf.marked.extend(text.starts_with('\u{feff}').then(|| line(1)));
        if let Some((number, _)) =
            (1..).zip(text.lines()).find(|(_, text)| text.trim_end().contains('\r'))
        {
            self.refuse(
                line(number),
                "a carriage return alone does not end a line; save it with LF line ends".to_owned(),
            );
        }
        self.open.push(real);
        for (number, statement) in statements(text.trim_start_matches('\u{feff}')) {
            self.interpret(&statement, line(number))?;
        }
        self.open.pop();
        Ok(())
    }

    fn interpret(&mut self, statement: &str, line: Line) -> Result<()> {
        let mut rest = statement;
        if let Some((word, after)) = statement.split_once(is_blank)
            && word.eq_ignore_ascii_case("include")
        {
            let after = after.trim_start_matches(is_blank);
            let (name, after) = after.split_once(is_blank).unwrap_or((after, ""));
            let cluster =
                if name.contains("%c") { self.conf.word("ClusterName") } else { String::new() };
            let file = self.directory.join(name.replace("%c", &cluster));
            if name.contains('*') && self.conf.refusals.len() < MAX_REFUSALS {
                self.conf.patterns.push(line.clone());
            }
            if name.contains('*') || !file.is_file() {
                self.refuse(
                    line,
                    format!(
                        "it includes {file:?}, and there is no such file; Slurm expands no pattern"
                    ),
                );
                return Ok(());
            }
            self.read(&file).with_context(|| line.to_string())?;
            rest = after;
        }
        let entry = |key: &str, value| Entry {
            key: key.to_owned(),
            value: printable(value),
            line: line.clone(),
        };
        while let Some((key, value, after)) = pair(rest) {
            self.conf.entries.push(entry(key, value));
            if RECORDS.contains(&key.to_lowercase().as_str()) {
                let pairs = std::iter::successors(pair(after), |(.., after)| pair(after));
                self.conf.in_records.extend(pairs.map(|(key, value, _)| entry(key, value)));
                return Ok(());
            }
            if pair(after).is_some() {
                self.refuse(
                    line.clone(),
                    format!("it takes one setting a line, and another follows {key}"),
                );
            }
            rest = after;
        }
        let rest: String = rest.trim_matches(is_blank).chars().take(60).collect();
        if !rest.is_empty() {
            self.refuse(line, format!("{rest:?} is not of the form Key=Value"));
        }
        Ok(())
    }

    fn refuse(&mut self, line: Line, reason: String) {
        if self.conf.refusals.len() < MAX_REFUSALS {
            self.conf.refusals.push((line, reason));
        }
    }
}

fn is_blank(c: char) -> bool {
    c.is_ascii_whitespace() || c == '\x0b'
}

/// Each logical line with the number of its first real one, and no comments or escapes.
fn statements(text: &str) -> Vec<(usize, String)> {
    let (mut found, mut continued) = (Vec::<(usize, String)>::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        let mut statement = found.pop_if(|_| continued).unwrap_or((number, String::new()));
        let mut characters = line.chars();
        continued = false;
        while let Some(c) = characters.next().filter(|&c| c != '#') {
            if c != '\\' {
                statement.1.push(c);
                continue;
            }
            let after = characters.as_str();
            continued = !after.starts_with('#')
                && after.trim_start_matches(is_blank).chars().next().is_none_or(|next| next == '#');
            if continued {
                break;
            }
            statement.1.extend(characters.next());
        }
        found.extend((!statement.1.is_empty() || continued).then_some(statement));
    }
    found
}

/// `Key = Value` or `Key="a value"`, and what follows it.
fn pair(text: &str) -> Option<(&str, &str, &str)> {
    let text = text.trim_start_matches(is_blank);
    let (key, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.')?);
    let rest = rest.trim_start_matches(is_blank);
    let rest = rest
        .strip_prefix(['+', '-', '*', '/'])
        .unwrap_or(rest)
        .strip_prefix('=')?
        .trim_start_matches(is_blank);
    let quoted = rest.strip_prefix('"').and_then(|inside| inside.split_once('"'));
    let quoted = quoted.filter(|(_, after)| after.chars().next().is_none_or(is_blank));
    let (value, after) = quoted.unwrap_or_else(|| rest.split_once(is_blank).unwrap_or((rest, "")));
    (!key.is_empty() && !rest.is_empty()).then_some((key, value, after))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn read(files: &[(&str, &[u8])]) -> Result<Conf> {
        let dir = tempfile::tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, bytes)| std::fs::write(dir.path().join(name), bytes).unwrap());
        Conf::read(&dir.path().join(files[0].0))
    }

    #[test]
    fn a_file_as_people_save_it_gives_the_same_settings() {
        let main = b"\xef\xbb\xbf# caf\xe9 A=9\r\nclustername = Big\r\nINCLUDE %c.conf\r\nC=x,\\ # c\r\ny\r\n\
                     NodeName=n1 A=7\r\nD=\"a \\# b\"  \r\na=2";
        let conf = read(&[("slurm.conf", main), ("big.conf", b"B=yes")]).unwrap();
        assert_eq!(["A", "b", "C", "D"].map(|key| conf.word(key)), ["2", "yes", "x,y", "a # b"]);
        assert_eq!(
            (conf.entry("D").unwrap().line.number, conf.refusals.len(), conf.marked.len()),
            (7, 0, 1)
        );
    }

    #[test]
    fn what_slurm_would_refuse_is_named_with_its_line() {
        let conf =
            read(&[("c", b"A=1\nB\n\nC=\nD=a b\nInclude gone\nE=\"a # b\" \nF=1 G=2\n")]).unwrap();
        assert!(read(&[("c", b"# c\rA=1\r")]).unwrap().refusals[0].1.contains("carriage return"));
        assert_eq!(
            conf.refusals.iter().map(|(line, _)| line.number).collect::<Vec<_>>(),
            [2, 4, 5, 6, 8]
        );
    }

    #[test]
    fn a_loop_and_an_oversized_file_are_refused() {
        let error = |files: &[(&str, &[u8])]| format!("{:#}", read(files).unwrap_err());
        assert!(error(&[("a", b"Include b\n"), ("b", b"Include ./a\n")]).contains("Include loop"));
        assert!(error(&[("a", &vec![b'#'; MAX_BYTES + 1])]).contains("too large"));
        assert!(error(&[("a", &b"Include b\n".repeat(1000)), ("b", b"")]).contains("too many"));
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn any_text_is_split_without_a_panic(text in "[aé=\"\\\\# \r\n+]{0,24}") {
            for (_, statement) in statements(&text) {
                prop_assert!(pair(&statement).is_none_or(|(key, _, rest)| !key.is_empty() && rest.len() < statement.len()));
            }
        }
    }
}
