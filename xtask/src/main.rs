//! Builds, tests and packages cgsteward.

fn main() {}
