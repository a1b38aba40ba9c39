//! Allocation of CPUs and memory to our own jobs.
