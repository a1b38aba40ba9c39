//! Reads the schedulers' settings.
