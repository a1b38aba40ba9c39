//! What `top` holds, and what each key does to it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use strum::VariantArray;

use crate::cli::colour::Tone;
use crate::domain::text::printable;

pub const KEPT_EVENTS: usize = 500;
const PAGE: isize = 10;
/// The least width of a column that has none of its own.
const LEAST_SHARE: u16 = 9;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, VariantArray)]
pub enum Pane {
    #[default]
    Jobs,
    Findings,
    Dying,
    Events,
    Memory,
    Devices,
}

impl Pane {
    /// Each column's title and width. A column with no width shares what is left.
    pub fn columns(self) -> &'static [(&'static str, Option<u16>)] {
        match self {
            Self::Jobs => &[
                ("SCHEDULER", Some(9)),
                ("JOB", None),
                ("USER", Some(8)),
                ("STATE", Some(7)),
                ("FINDING", Some(14)),
                ("CPU%", Some(5)),
                ("CPUS", Some(4)),
                ("MEMORY", Some(10)),
                ("LIMIT", Some(10)),
                ("MEM%", Some(4)),
                ("OOM", Some(3)),
            ],
            Self::Findings => &[("FINDING", Some(18)), ("OF", Some(20)), ("EVIDENCE", None)],
            Self::Dying => &[("OWNER", None), ("DYING", Some(8)), ("PINNED", Some(10))],
            Self::Devices => &[
                ("DEVICE", Some(20)),
                ("JOB", Some(14)),
                ("USER", Some(8)),
                ("ALLOCATED", Some(11)),
                ("UNOPENED", Some(11)),
                ("HOLDERS", None),
            ],
            Self::Memory => &[
                ("OWNER", None),
                ("SIZE", Some(10)),
                ("RECLAIMABLE", Some(11)),
                ("SHARE", Some(20)),
            ],
            Self::Events => {
                &[("UTC", Some(8)), ("EVENT", Some(9)), ("CGROUP", None), ("DETAILS", None)]
            }
        }
    }

    /// The places of the columns that are shown on a screen of this width.
    pub fn columns_within(self, width: u16) -> Vec<usize> {
        const LEAST_WANTED: [&str; 9] =
            ["CPUS", "SCHEDULER", "LIMIT", "OOM", "MEM%", "STATE", "USER", "DETAILS", "UTC"];
        let (columns, mut shown) = (self.columns(), Vec::from_iter(0..self.columns().len()));
        for title in LEAST_WANTED {
            if self.least_width(&shown) > width {
                shown.retain(|&place| columns[place].0 != title);
            }
        }
        shown
    }

    /// The width that these columns need, with a space between each two.
    pub fn least_width(self, shown: &[usize]) -> u16 {
        let widths = shown.iter().map(|&place| self.columns()[place].1.unwrap_or(LEAST_SHARE) + 1);
        widths.sum::<u16>() - 1
    }
}

#[derive(Default)]
pub struct Cell {
    pub text: String,
    /// What it sorts by, before its text.
    pub number: Option<u64>,
    /// Whether the text's end matters most, so that a narrow column keeps the end.
    pub ends_right: bool,
    pub tone: Tone,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub fn path(path: &str) -> Self {
        Self { ends_right: true, ..Self::text(path) }
    }

    pub fn number(number: Option<u64>, show: impl Fn(u64) -> String) -> Self {
        Self {
            text: number.map_or_else(|| "-".to_owned(), show),
            number,
            ends_right: true,
            tone: Tone::Plain,
        }
    }

    pub fn toned(text: impl Into<String>, tone: Tone) -> Self {
        Self { tone, ..Self::text(text) }
    }
}

pub struct Row {
    /// The selection follows it from one refresh to the next.
    pub name: String,
    pub cells: Vec<Cell>,
    pub detail: Vec<String>,
}

pub enum Update {
    Summary(String),
    /// All of a pane's rows, or why it has none.
    Rows(Pane, anyhow::Result<Vec<Row>>),
    /// New events, the newest first.
    Events(Vec<Row>),
}

#[derive(Default)]
pub struct Table {
    pub rows: Vec<Row>,
    pub trouble: Option<String>,
    pub sort: Option<usize>,
    reversed: bool,
    selected: Option<String>,
}

#[derive(Default)]
pub struct View {
    pub summary: String,
    pub pane: Pane,
    tables: [Table; Pane::VARIANTS.len()],
    pub filter: String,
    pub typing: bool,
    /// The row that is open, and how far down it is scrolled.
    pub opened: Option<(String, u16)>,
    pub closed: bool,
    pub is_coloured: bool,
}

impl View {
    pub fn table(&self, pane: Pane) -> &Table {
        &self.tables[pane as usize]
    }

    pub fn update(&mut self, update: Update) {
        match update {
            Update::Summary(summary) => self.summary = summary,
            Update::Rows(pane, rows) => {
                let table = &mut self.tables[pane as usize];
                table.trouble = rows.as_ref().err().map(|error| printable(&format!("{error:#}")));
                table.rows = rows.unwrap_or_default();
            }
            Update::Events(newer) => {
                let rows = &mut self.tables[Pane::Events as usize].rows;
                rows.splice(..0, newer);
                rows.truncate(KEPT_EVENTS);
            }
        }
    }

    /// The pane's rows, filtered and sorted. Amounts start with the largest.
    pub fn rows(&self, pane: Pane) -> Vec<&Row> {
        let (table, wanted) = (self.table(pane), self.filter.to_lowercase());
        let matches = |row: &&Row| {
            let mut texts = row.cells.iter().map(|cell| &cell.text).chain([&row.name]);
            wanted.is_empty() || texts.any(|text| text.to_lowercase().contains(&wanted))
        };
        let mut rows: Vec<_> = table.rows.iter().filter(matches).collect();
        if let Some(column) = table.sort {
            rows.sort_by(|a, b| {
                let (a, b) = (&a.cells[column], &b.cells[column]);
                let order = a.number.cmp(&b.number);
                if a.ends_right { order.reverse() } else { order }.then_with(|| a.text.cmp(&b.text))
            });
        }
        if table.reversed {
            rows.reverse();
        }
        rows
    }

    pub fn position(&self, rows: &[&Row]) -> usize {
        let selected = self.table(self.pane).selected.as_ref();
        rows.iter().position(|row| Some(&row.name) == selected).unwrap_or(0)
    }

    pub fn press(&mut self, key: KeyEvent) {
        let (pane, panes) = (self.pane as usize, Pane::VARIANTS.len());
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                self.closed = true
            }
            KeyCode::Char(letter) if self.typing => self.filter.push(letter),
            KeyCode::Backspace if self.typing => _ = self.filter.pop(),
            KeyCode::Enter if self.typing => self.typing = false,
            KeyCode::Esc | KeyCode::Enter if self.opened.is_some() => self.opened = None,
            KeyCode::Esc => (self.filter, self.typing) = (String::new(), false),
            KeyCode::Enter => self.opened = self.name_at(0).map(|name| (name, 0)),
            KeyCode::Char('q') => self.closed = true,
            KeyCode::Char('/') => (self.typing, self.opened) = (true, None),
            KeyCode::Char('r') => self.tables[pane].reversed ^= true,
            KeyCode::Char('s') => {
                let next = self.tables[pane].sort.map_or(0, |column| column + 1);
                self.tables[pane].sort = (next < self.pane.columns().len()).then_some(next);
            }
            KeyCode::Tab | KeyCode::Right => self.show((pane + 1) % panes),
            KeyCode::BackTab | KeyCode::Left => self.show((pane + panes - 1) % panes),
            KeyCode::Char(digit @ '1'..='6') => self.show(digit as usize - '1' as usize),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::PageDown => self.step(PAGE),
            KeyCode::PageUp => self.step(-PAGE),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End if self.opened.is_none() => self.step(isize::MAX),
            _ => {}
        }
    }

    fn show(&mut self, pane: usize) {
        (self.pane, self.opened) = (Pane::VARIANTS[pane], None);
    }

    fn name_at(&self, offset: isize) -> Option<String> {
        let rows = self.rows(self.pane);
        rows.get(self.position(&rows).saturating_add_signed(offset))
            .or(rows.last())
            .map(|row| row.name.clone())
    }

    fn step(&mut self, by: isize) {
        match &mut self.opened {
            Some((_, scroll)) => {
                *scroll = scroll.saturating_add_signed(by.try_into().unwrap_or(i16::MIN))
            }
            None => self.tables[self.pane as usize].selected = self.name_at(by),
        }
    }
}
