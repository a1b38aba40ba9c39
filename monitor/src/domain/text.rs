//! Turns names that users chose into text that is safe in terminals, logs and labels.

use std::fmt;
use std::time::Duration;

/// Displays bytes as printable ASCII, with `\n`, `\xff` and the like for the rest.
#[derive(Clone, Copy)]
pub struct Printable<'a>(pub &'a [u8]);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

/// A message that may quote a user, with its control characters spelled out.
pub fn printable(message: &str) -> String {
    let spell =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    message.chars().map(spell).collect()
}

/// At most `limit` characters and `...`, cut between words where there are any.
pub fn shorten(text: &str, limit: usize) -> String {
    let Some((end, next)) = text.char_indices().nth(limit) else { return text.to_owned() };
    let whole_words = text[..end + next.len_utf8()].rsplit_once(' ').map(|(words, _)| words);
    format!("{}...", whole_words.unwrap_or(&text[..end]).trim_end_matches([',', ';', ':']))
}

/// `1 directory`, `2 directories`.
pub fn count(n: usize, one: &str, many: &str) -> String {
    format!("{n} {}", if n == 1 { one } else { many })
}

/// `a, b and 3 more`, where `shown` are the first of `total` items.
pub fn list(shown: impl IntoIterator<Item = impl ToString>, total: usize) -> String {
    let shown: Vec<_> = shown.into_iter().map(|item| item.to_string()).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}

/// `512 B`, `1.5 MiB`.
pub fn bytes(amount: u64) -> String {
    match amount.checked_ilog2().unwrap_or(0) / 10 {
        0 => format!("{amount} B"),
        power => format!(
            "{:.1} {}iB",
            amount as f64 / (1_u64 << (10 * power)) as f64,
            char::from(b" KMGTPE"[power as usize])
        ),
    }
}

/// `1m 5s`, to the second.
pub fn span(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string()
}

/// `2027-01-01 06:00:00`, from a date in RFC 3339.
pub fn to_the_second(date: &str) -> String {
    date.get(..19).unwrap_or(date).replace('T', " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_between_words() {
        let cuts = [13, 12, 8, 2].map(|limit| shorten("één two; more", limit));
        assert_eq!(cuts, ["één two; more", "één two...", "één two...", "éé..."]);
    }

    #[test]
    fn control_and_invalid_bytes_are_spelled_out() {
        assert_eq!(Printable(b"a\n\x1b[2J\xff\\").to_string(), r"a\n\x1b[2J\xff\\");
    }
}
