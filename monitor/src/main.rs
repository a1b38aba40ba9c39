//! Finds and repairs the cgroups that batch schedulers leak.

mod domain;
mod kernel;
mod scheduler;

fn main() {}
