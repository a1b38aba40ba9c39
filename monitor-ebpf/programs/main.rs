//! The kernel programs. They only read: every decision is made in userspace.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(internal_features, reason = "`core` has no atomic add for this target")]
#![allow(unsafe_code, reason = "kernel memory is reached through raw pointers and helpers")]

mod cache;
mod census;
mod descent;
mod device_rules;
mod events;
mod exits;
mod file_hooks;
mod files;
mod kernel;
mod shares;
mod tmpfs;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
