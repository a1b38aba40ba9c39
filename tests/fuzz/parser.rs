//! Fuzzes the parser that `$PARSER` names. Run it through `cargo xtask fuzz`.
#![no_main]

use std::sync::LazyLock;

use cgsteward::fuzz::{PARSERS, Parser};

static PARSER: LazyLock<Parser> = LazyLock::new(|| {
    let wanted = std::env::var("PARSER").unwrap_or_default();
    PARSERS.iter().find(|(name, _)| *name == wanted).expect("$PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));
