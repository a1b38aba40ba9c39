//! Turns names that users chose into text that is safe in terminals, logs and labels.

use std::fmt;

/// Displays bytes as printable ASCII, with `\n`, `\xff` and the like for the rest.
#[derive(Clone, Copy)]
pub struct Escaped<'a>(pub &'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_ascii().fmt(f)
    }
}

/// `1 directory`, `2 directories`.
pub fn count(n: usize, one: &str, many: &str) -> String {
    format!("{n} {}", if n == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_invalid_bytes_are_spelled_out() {
        assert_eq!(Escaped(b"a\n\x1b[2J\xff\\").to_string(), r"a\n\x1b[2J\xff\\");
    }
}
