//! The cgroups of our own jobs.
