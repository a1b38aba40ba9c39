//! The proofs that allow a repair. Each exists only here, and is pure.
//!
//! A planner calls a proof on what the model knows. Just before it acts, the executor calls the same
//! proof on what it has read afresh. Whether a job's files may go is `leftovers::Survey::kept`.

pub mod job_end;
#[cfg(test)]
mod tests;
pub mod user_gone;
pub mod user_jobs;
pub mod victims;
