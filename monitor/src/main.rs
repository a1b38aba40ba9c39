//! cgsteward finds and repairs the cgroups that batch schedulers leak. See `docs/architecture.md`.

mod cli;
mod config;
mod daemon;
mod domain;
mod execute;
mod kernel;
mod node;
mod observe;
mod scheduler;
mod serve;
#[cfg(test)]
mod testing;

fn main() -> std::process::ExitCode {
    cli::main()
}
