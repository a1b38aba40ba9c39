//! cgsteward finds and repairs the cgroups that batch schedulers leak. See `docs/architecture.md`.
//!
//! This is a library only so that a fuzzer can link it. The interface is the command line.

mod allocator;
mod cli;
mod daemon;
mod domain;
mod execute;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod kernel;
mod node;
mod observe;
mod scheduler;
mod serve;
#[cfg(test)]
mod testing;

pub use self::cli::main;
