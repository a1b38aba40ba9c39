//! What each colour means. anstream decides whether a stream is given any.

use std::io;
use std::sync::LazyLock;

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};

use crate::domain::report::{Finding, State};

/// What a piece of text means to its reader. The words always say it too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    #[default]
    Plain,
    Heading,
    Good,
    /// The three tones of trouble come last, with the worst at the end.
    Uncertain,
    Warning,
    Critical,
}

impl Tone {
    /// Only a finding that would drain the node is critical.
    pub fn of_finding(finding: &Finding) -> Self {
        if finding.provisional {
            Self::Uncertain
        } else if finding.drains() {
            Self::Critical
        } else {
            Self::Warning
        }
    }

    pub fn of_state(state: State) -> Self {
        match state {
            State::Running => Self::Good,
            State::Ended => Self::Warning,
            State::Unknown => Self::Uncertain,
        }
    }

    /// The tone of a check's result. Only these columns are looked at, because in any other a
    /// user could have chosen the word.
    pub fn of_cell(column: &str, text: &str) -> Self {
        match (column, text) {
            ("RESULT" | "HERE", "ok") => Self::Good,
            ("RESULT", "not checked") => Self::Uncertain,
            ("HERE", "MISSING") => Self::Warning,
            ("RESULT", "PROBLEM") => Self::Critical,
            _ => Self::Plain,
        }
    }

    pub fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Heading => Style::new().bold(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Uncertain => AnsiColor::Cyan.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Critical => AnsiColor::Red.on_default().bold(),
        }
    }

    pub fn for_stdout(self, text: &str) -> String {
        self.paint(text, is_on_for_stdout())
    }

    pub fn for_stderr(self, text: &str) -> String {
        self.paint(text, AutoStream::choice(&io::stderr()) != ColorChoice::Never)
    }

    pub fn paint(self, text: &str, is_coloured: bool) -> String {
        if !is_coloured || text.is_empty() {
            return text.to_owned();
        }
        let style = self.style();
        format!("{style}{text}{style:#}")
    }
}

pub fn is_on_for_stdout() -> bool {
    static CHOICE: LazyLock<ColorChoice> = LazyLock::new(|| AutoStream::choice(&io::stdout()));
    *CHOICE != ColorChoice::Never
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::report::FindingKind;

    #[test]
    fn a_finding_is_critical_only_if_it_would_drain_the_node() {
        let finding = |kind| Finding::of_node(kind, String::new(), String::new());
        let findings = [
            finding(FindingKind::Stray),
            finding(FindingKind::Leaked),
            Finding { provisional: true, ..finding(FindingKind::Stray) },
        ];
        let expected = [Tone::Critical, Tone::Warning, Tone::Uncertain];
        assert_eq!(findings.each_ref().map(Tone::of_finding), expected);
    }

    #[test]
    fn a_user_whose_name_is_a_result_gets_no_colour() {
        assert_eq!(Tone::of_cell("RESULT", "ok"), Tone::Good);
        assert_eq!(Tone::of_cell("USER", "ok"), Tone::Plain);
    }
}
