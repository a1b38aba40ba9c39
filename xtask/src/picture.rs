//! Makes the README's picture from what a terminal showed in a guest with real Slurm jobs.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anstyle::RgbColor;
use anstyle_svg::{Palette, Term};
use anyhow::{Context, Result, ensure};

use crate::arch::Profile;
use crate::guest::{self, Clock, Payload};
use crate::package;

const FILE: &str = "docs/top.svg";
/// The script prints the terminal's screen between two of these lines.
const MARK: &str = "--- screen ---\n";

pub fn make(binary: Option<PathBuf>) -> Result<()> {
    let guest = &guest::DEMO;
    let binary = binary.map_or_else(|| package::binary(guest.arch, Profile::Dev), Ok)?;
    let payload = Payload {
        programs: &[("cgsteward".to_owned(), binary)],
        files: &[],
        script: fs::read_to_string("xtask/guest/picture.sh")?,
        memory_mib: 3072,
        timeout: Duration::from_mins(20),
        clock: Clock::Host,
    };
    let verdict = guest::boot(guest, &payload, |line| println!("{line}"))?;
    ensure!(verdict.status == 0, "the script exited with status {}", verdict.status);
    let screen = verdict.output.split(MARK).nth(1).context("the script printed no screen")?;
    let terminal = Term::new().palette(palette()).min_width_px(0);
    fs::write(FILE, terminal.render_svg(screen)).with_context(|| format!("cannot write {FILE}"))?;
    println!("wrote {FILE}");
    Ok(())
}

/// The eight colours of a terminal, light enough to read on a dark ground. The bright ones are the same.
fn palette() -> Palette {
    let colours = [
        RgbColor(0x1c, 0x1f, 0x26),
        RgbColor(0xff, 0x70, 0x70),
        RgbColor(0x7c, 0xd0, 0x80),
        RgbColor(0xf0, 0xc8, 0x60),
        RgbColor(0x78, 0xa8, 0xf8),
        RgbColor(0xd0, 0x98, 0xf0),
        RgbColor(0x68, 0xd0, 0xd8),
        RgbColor(0xdc, 0xe0, 0xe6),
    ];
    Palette(std::array::from_fn(|index| colours[index % colours.len()]))
}
