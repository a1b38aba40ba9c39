//! What cgsteward knows and decides. Nothing here does I/O, and time is an argument.

pub mod alloc;
pub mod event;
pub mod health;
pub mod ids;
pub mod memory;
pub mod path;
pub mod text;
