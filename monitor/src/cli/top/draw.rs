//! Lays `top` out on a screen of any size.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Block, Borders, Paragraph, TableState, Tabs, Wrap};
use strum::VariantArray;

use super::view::{Cell, Pane, Row, View};
use crate::cli::colour::Tone;

pub fn draw(frame: &mut Frame, view: &View) {
    let events = if view.pane == Pane::Events || view.opened.is_some() {
        0
    } else {
        frame.area().height / 4
    };
    let heights = [
        Constraint::Length(1),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(events),
        Constraint::Length(1),
    ];
    let [summary, tabs, main, tail, keys] = Layout::vertical(heights).areas(frame.area());

    frame.render_widget(
        Line::from(vec!["cgsteward  ".bold(), view.summary.as_str().into()]),
        summary,
    );
    let title = |pane: Pane| {
        let (rows, title) = (&view.table(pane).rows, format!("{} {pane:?}", pane as usize + 1));
        match pane {
            Pane::Jobs | Pane::Findings => format!("{title} ({})", rows.len()),
            Pane::Dying | Pane::Events | Pane::Memory | Pane::Devices => title,
        }
    };
    frame.render_widget(
        Tabs::new(Pane::VARIANTS.iter().copied().map(title)).select(view.pane as usize),
        tabs,
    );

    match &view.opened {
        Some((name, scroll)) => {
            let row = view.table(view.pane).rows.iter().find(|row| row.name == *name);
            let text = row.map_or_else(|| format!("{name} has gone"), |row| row.detail.join("\n"));
            let text = Paragraph::new(text).wrap(Wrap { trim: false }).scroll((*scroll, 0));
            frame.render_widget(text.block(Block::new().borders(Borders::TOP)), main);
        }
        None => table(frame, main, view, view.pane),
    }
    let rule = Block::new().borders(Borders::TOP);
    table(frame, rule.inner(tail), view, Pane::Events);
    frame.render_widget(rule, tail);

    let help = match &view.filter {
        filter if view.typing => format!("filter: {filter}_   Enter keep  Esc clear"),
        _ if view.opened.is_some() => "Esc back  Up/Down scroll  q quit".to_owned(),
        filter if keys.width < 75 => match filter.as_str() {
            "" => "Tab pane  Enter detail  s sort  / filter  q quit".to_owned(),
            filter => format!("q quit  Esc clear  filter: {filter}"),
        },
        filter if !filter.is_empty() => {
            format!("filter: {filter}   Esc clear  Enter detail  s sort  q quit")
        }
        _ => {
            "Tab pane  Up/Down select  Enter detail  s sort  r reverse  / filter  q quit".to_owned()
        }
    };
    frame.render_widget(Line::from(help).dim(), keys);

    // crossterm honours NO_COLOR with a reset, which would also take the mark off the selected row.
    if !view.is_coloured {
        frame.buffer_mut().content.iter_mut().for_each(|cell| cell.fg = Color::Reset);
    }
}

fn table(frame: &mut Frame, area: Rect, view: &View, pane: Pane) {
    let (table, rows) = (view.table(pane), view.rows(pane));
    if rows.is_empty() {
        let nothing = match &table.trouble {
            Some(trouble) => trouble.clone(),
            None if view.summary.is_empty() => "looking".to_owned(),
            None if table.rows.is_empty() => format!(
                "no {}",
                format!("{pane:?}").to_lowercase().replace("dying", "dying cgroups")
            ),
            None => "nothing matches the filter".to_owned(),
        };
        return frame.render_widget(Paragraph::new(nothing).wrap(Wrap { trim: true }), area);
    }
    let (columns, shown) = (pane.columns(), pane.columns_within(area.width));
    let heading = |&column: &usize| {
        let title = aligned(columns[column].0, &rows[0].cells[column]).bold();
        if table.sort == Some(column) { title.underlined().cyan() } else { title }
    };
    let header = widgets::Row::new(shown.iter().map(heading));
    let spare = area.width.saturating_sub(pane.least_width(&shown));
    let widths = shown.iter().map(|&column| match columns[column] {
        // The longest kinds are shown whole where there is room.
        ("FINDING", Some(width)) => Constraint::Length(width + spare.min(5)),
        (_, Some(width)) => Constraint::Length(width),
        (_, None) => Constraint::Fill(1),
    });
    let mut state =
        TableState::new().with_selected((pane == view.pane).then(|| view.position(&rows)));
    let widget =
        widgets::Table::new(rows.into_iter().map(|one| row(one, &shown)), widths).header(header);
    frame.render_stateful_widget(
        widget.row_highlight_style(Style::new().reversed()),
        area,
        &mut state,
    );
}

fn row<'a>(row: &'a Row, shown: &[usize]) -> widgets::Row<'a> {
    let cells = shown.iter().map(|&column| &row.cells[column]);
    widgets::Row::new(cells.map(|cell| aligned(&cell.text, cell).style(style(cell.tone))))
}

fn style(tone: Tone) -> Style {
    let mut style = Style::new();
    if let Some(anstyle::Color::Ansi(colour)) = tone.style().get_fg_color() {
        style = style.fg(Color::Indexed(anstyle::Ansi256Color::from_ansi(colour).index()));
    }
    if tone.style().get_effects().contains(anstyle::Effects::BOLD) { style.bold() } else { style }
}

fn aligned<'a>(text: &'a str, cell: &Cell) -> Line<'a> {
    if cell.ends_right { Line::from(text).right_aligned() } else { Line::from(text) }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;

    use super::super::view::Update;
    use super::*;

    fn owners(sizes: &[(&str, u64)]) -> Update {
        let row = |&(name, size): &(&str, u64)| {
            let number = || Cell::number(Some(size), |size| size.to_string());
            Row {
                name: name.to_owned(),
                cells: vec![Cell::text(name), number(), number()],
                detail: vec![format!("all about {name}")],
            }
        };
        Update::Rows(Pane::Dying, Ok(sizes.iter().map(row).collect()))
    }

    fn after(view: &mut View, keys: &str, (width, height): (u16, u16)) -> String {
        for key in keys.chars() {
            view.press(
                match key {
                    '\n' => KeyCode::Enter,
                    '\x1b' => KeyCode::Esc,
                    letter => KeyCode::Char(letter),
                }
                .into(),
            );
        }
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| draw(frame, view)).unwrap();
        terminal.backend().to_string()
    }

    #[test]
    fn rows_are_sorted_filtered_and_opened_and_the_selection_follows_its_row() {
        let mut view = View::default();
        view.update(owners(&[("beta", 9), ("alpha", 10), ("gamma", 100)]));
        let mut order = |keys| {
            let screen = after(&mut view, keys, (80, 24));
            let mut names: Vec<_> = ["alpha", "beta", "gamma"]
                .into_iter()
                .filter_map(|name| Some((screen.find(name)?, name)))
                .collect();
            names.sort();
            Vec::from_iter(names.into_iter().map(|(_, name)| name)).join(" ")
        };
        assert_eq!(order("3s"), "alpha beta gamma");
        assert_eq!(order("s"), "gamma alpha beta");
        assert_eq!(order("r"), "beta alpha gamma");
        assert_eq!(order("/MM\n"), "gamma");
        assert_eq!(order("\x1bj"), "beta alpha gamma");

        view.update(owners(&[("beta", 9), ("alpha", 1000), ("gamma", 100)]));
        assert!(after(&mut view, "\n", (80, 24)).contains("all about alpha"));
        view.update(owners(&[]));
        assert!(after(&mut view, "", (80, 24)).contains("alpha has gone"));
        after(&mut view, "q", (80, 24));
        assert!(view.closed);
    }

    #[test]
    fn a_narrow_screen_shows_whole_what_tells_most_of_a_job() {
        let texts =
            "slurm 1234567_8 postgres running partial_attach 12800 64 1023.9MiB 2.0GiB 51 3";
        let cells = texts.split(' ').map(Cell::text).collect();
        let row = Row { name: String::new(), cells, detail: vec![] };
        let mut view = View::default();
        view.update(Update::Rows(Pane::Jobs, Ok(vec![row])));
        let screen = after(&mut view, "", (50, 24));
        assert!(screen.contains("1234567_8 postgres partial_attach 12800 1023.9MiB"), "{screen}");
        assert!(screen.contains("4 Events") && screen.contains("q quit"), "{screen}");
        assert!(after(&mut view, "", (80, 24)).contains("LIMIT      MEM% OOM"));
    }

    #[test]
    fn a_wide_screen_shows_the_longest_kind_whole_and_in_colour_only_if_that_is_on() {
        let mut cells = Vec::from_iter(Pane::Jobs.columns().iter().map(|_| Cell::text("-")));
        cells[4] = Cell::toned("controller_missing?", Tone::Critical);
        let row = Row { name: String::new(), cells, detail: vec![] };
        let mut view = View::default();
        view.update(Update::Rows(Pane::Jobs, Ok(vec![row])));
        assert!(after(&mut view, "", (100, 24)).contains("controller_missing?"));
        for (is_coloured, colour) in [(true, Color::Indexed(1)), (false, Color::Reset)] {
            view.is_coloured = is_coloured;
            let mut terminal = Terminal::new(TestBackend::new(100, 24)).unwrap();
            let screen = terminal.draw(|frame| draw(frame, &view)).unwrap().buffer;
            let mark = screen.content.iter().find(|cell| cell.symbol() == "?").unwrap();
            assert_eq!(mark.fg, colour);
            assert!(mark.modifier.contains(ratatui::style::Modifier::REVERSED));
        }
    }

    #[test]
    fn every_column_fits_100_by_24_and_no_size_breaks_it() {
        let mut view = View::default();
        for &pane in Pane::VARIANTS {
            let cells = pane.columns().iter().map(|_| Cell::text("x".repeat(200))).collect();
            view.update(Update::Rows(
                pane,
                Ok(vec![Row { name: String::new(), cells, detail: vec![] }]),
            ));
            let screen = after(&mut view, &(pane as usize + 1).to_string(), (100, 24));
            assert!(
                pane.columns().iter().all(|(title, _)| screen.contains(title))
                    && screen.contains("q quit"),
                "{screen}"
            );
            for size in [(1, 1), (5, 3), (20, 60), (300, 2)] {
                assert_eq!(after(&mut view, "", size).lines().count(), usize::from(size.1));
            }
        }
    }
}
