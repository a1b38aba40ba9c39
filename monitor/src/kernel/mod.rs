//! The kernel as cgsteward sees it: cgroupfs, /proc and eBPF.

pub mod alloc;
pub mod ebpf;
pub mod memory;
