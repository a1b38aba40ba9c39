//! `cgsteward top`

mod collect;
mod draw;
mod view;

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use ratatui::crossterm::event;

use self::view::View;
use super::{BadInput, colour};
use crate::domain::values::parse_duration;
use crate::node::Node;
use crate::node::config::Config;

const FRAME: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Flags {
    /// The time between two refreshes
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    interval: Duration,
}

pub fn run(config: Config, flags: &Flags, json: bool) -> Result<()> {
    if json || !io::stdout().is_terminal() {
        let advice = "top needs a terminal; `scan`, `dying` and `events` print text and JSON";
        return Err(BadInput(anyhow!(advice)).into());
    }
    let stopped = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, stopped.clone())?;
    }
    let updates = collect::start(Node::new(config), flags.interval.max(FRAME));
    let (mut terminal, mut view) = (ratatui::try_init()?, View::default());
    view.is_coloured = colour::is_on_for_stdout();
    let mut show = || {
        let mut changed = true;
        while !stopped.load(Ordering::Relaxed) && !view.closed {
            for update in updates.try_iter().take(collect::QUEUE) {
                view.update(update);
                changed = true;
            }
            if changed {
                terminal.draw(|frame| draw::draw(frame, &view))?;
            }
            // A resize is an event too.
            changed = event::poll(FRAME)?;
            if changed && let Some(key) = event::read()?.as_key_press_event() {
                view.press(key);
            }
        }
        Ok(())
    };
    let result = show();
    ratatui::restore();
    result
}
