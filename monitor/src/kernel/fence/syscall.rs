//! The calls of `bpf(2)` for device programs. aya can neither read a program's instructions, nor attach
//! one so that it outlives us.
#![allow(unsafe_code, reason = "these commands have no safe wrapper")]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use zerocopy::{FromZeros, IntoBytes};

use super::program::Instruction;
use crate::kernel::dir::Dir;

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// A program below the cgroup then runs as well as ours, and never in its place.
const ALLOW_MULTI: u32 = 2;
/// The kernel's own limit for a cgroup.
const MAX_PROGRAMS: u32 = 64;
const MAX_INSTRUCTIONS: usize = 1 << 16;

/// Takes `union bpf_attr` as words. Newer kernels write to fields beyond those that are given, so there
/// is room for all of it.
///
/// # Safety
/// Each address in it must be valid for what the command does there.
unsafe fn bpf(command: u32, fields: &[u32]) -> io::Result<(i32, [u32; 32])> {
    let mut attributes = [0; 32];
    attributes[..fields.len()].copy_from_slice(fields);
    // SAFETY: the attributes are valid for their size, and the caller vouches for the rest.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(&attributes))
    };
    let result = i32::try_from(result).ok().filter(|result| *result >= 0);
    Ok((result.ok_or_else(io::Error::last_os_error)?, attributes))
}

/// As two words of the attributes.
fn address<T>(pointer: *const T) -> [u32; 2] {
    zerocopy::transmute!(pointer.expose_provenance() as u64)
}

fn word(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// The device programs of this very cgroup, as the verifier left them.
pub fn attached_programs(cgroup: &Dir) -> Result<Vec<Vec<Instruction>>> {
    let (cgroup, mut ids) = (Arc::<OwnedFd>::from(cgroup.clone()), [0_u32; MAX_PROGRAMS as usize]);
    let [low, high] = address(ids.as_mut_ptr());
    // SAFETY: the kernel writes at most that many ids.
    let query = unsafe {
        bpf(PROG_QUERY, &[word(&cgroup), ATTACH_CGROUP_DEVICE, 0, 0, low, high, MAX_PROGRAMS])
    };
    let (_, answer) =
        query.context("cannot list its device programs, which takes CAP_NET_ADMIN")?;
    ids.iter().take(answer[6] as usize).map(|&id| instructions(id)).collect()
}

fn instructions(id: u32) -> Result<Vec<Instruction>> {
    // SAFETY: the command takes no address, and returns a new descriptor.
    let program = unsafe { OwnedFd::from_raw_fd(bpf(PROG_GET_FD_BY_ID, &[id])?.0) };
    // Gives the length in bytes, and whether the kernel has left the address of the instructions as it was.
    let read = |room: &mut [Instruction]| {
        // The first ten words of `struct bpf_prog_info`.
        let mut info = [0_u32; 10];
        info[5] = room.as_bytes().len().try_into()?;
        info[8..].copy_from_slice(&address(room.as_mut_ptr()));
        let [low, high] = address(info.as_mut_ptr());
        // SAFETY: the kernel writes at most the 40 bytes of `info`, and the length of `room`.
        unsafe { bpf(OBJ_GET_INFO_BY_FD, &[word(&program), 40, low, high]) }?;
        anyhow::Ok((info[5] as usize, info[8..] != [0, 0]))
    };
    let count = read(&mut [])?.0 / size_of::<Instruction>();
    ensure!((1..=MAX_INSTRUCTIONS).contains(&count), "its device program has {count} instructions");
    let mut all = vec![Instruction::new_zeroed(); count];
    ensure!(
        read(&mut all)?.1,
        "the kernel hides its device program, as with net.core.bpf_jit_harden=2"
    );
    Ok(all)
}

pub fn attach(cgroup: &Dir, program: &[Instruction]) -> Result<()> {
    let ([low, high], license) = (address(program.as_ptr()), address(c"MIT".as_ptr()));
    let name: [u32; 4] = zerocopy::transmute!(*b"cgsteward_fence\0");
    let start = [PROG_TYPE_CGROUP_DEVICE, program.len().try_into()?, low, high];
    // SAFETY: the kernel reads the instructions and the license, and returns a new descriptor.
    let loaded = unsafe { bpf(PROG_LOAD, &[&start[..], &license, &[0; 6], &name].concat()) };
    // SAFETY: as above.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded.context("cannot load a device program")?.0) };
    let cgroup = Arc::<OwnedFd>::from(cgroup.clone());
    // SAFETY: the command takes no address.
    unsafe { bpf(PROG_ATTACH, &[word(&cgroup), word(&loaded), ATTACH_CGROUP_DEVICE, ALLOW_MULTI]) }
        .context("cannot attach a device program")?;
    Ok(())
}
