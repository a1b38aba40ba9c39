//! Lays out a table. Widths are measured before colour is added, so colour moves no column.

use unicode_width::UnicodeWidthStr;

use super::colour::Tone;
use crate::domain::text::printable;

const GAP: usize = 2;

pub struct Cell {
    lines: Vec<String>,
    tone: Tone,
}

impl Cell {
    /// A newline continues the cell on the next line. Any other control character is spelled out.
    pub fn new(text: &str, tone: Tone) -> Self {
        Self { lines: text.split('\n').map(printable).collect(), tone }
    }

    pub fn plain(text: &str) -> Self {
        Self::new(text, Tone::Plain)
    }
}

pub fn render<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
    is_coloured: bool,
) -> String {
    let header = header.map(|title| Cell::new(title, Tone::Heading));
    let rows = Vec::from_iter([header].into_iter().chain(rows));
    let widths: [usize; N] = std::array::from_fn(|column| {
        let lines = rows.iter().flat_map(|row| &row[column].lines);
        lines.map(|line| line.width()).max().unwrap_or(0)
    });
    let mut table = String::new();
    for row in &rows {
        let height = row.iter().map(|cell| cell.lines.len()).max().unwrap_or(0);
        for line in 0..height {
            for (cell, width) in row.iter().zip(widths) {
                let text = cell.lines.get(line).map_or("", String::as_str);
                table.push_str(&cell.tone.paint(text, is_coloured));
                table.extend(std::iter::repeat_n(' ', width - text.width() + GAP));
            }
            table.truncate(table.trim_end_matches(' ').len());
            table.push('\n');
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example(is_coloured: bool) -> String {
        let rows = [
            [Cell::plain("山田"), Cell::new("ok", Tone::Good), Cell::plain("one\ntwo")],
            [Cell::plain("\x1b[2J"), Cell::new("PROBLEM", Tone::Critical), Cell::plain("")],
        ];
        render(["USER", "RESULT", "DETAIL"], rows, is_coloured)
    }

    #[test]
    fn columns_line_up_with_wide_characters_several_lines_and_escapes() {
        let expected = [
            "USER       RESULT   DETAIL",
            "山田       ok       one",
            "                    two",
            r"\u{1b}[2J  PROBLEM",
        ];
        assert_eq!(Vec::from_iter(example(false).lines()), expected);
    }

    #[test]
    fn colour_changes_nothing_else() {
        let coloured = example(true);
        assert!(coloured.contains("\x1b[32mok\x1b[0m"), "{coloured:?}");
        assert_eq!(anstream::adapter::strip_str(&coloured).to_string(), example(false));
    }
}
