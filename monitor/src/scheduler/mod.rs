//! What each scheduler lets us learn about its jobs and its settings.

pub mod settings;
