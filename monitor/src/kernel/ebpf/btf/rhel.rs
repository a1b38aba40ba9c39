//! The loader against the layouts of RHEL's kernels, cut down to the types that it looks at.
//!
//! A line is a type and its members. A member is one word, unless it is `name:type`, `name*words`
//! or `(name)`, which lies in an anonymous union, as one does that RHEL has changed within its kABI.

use super::types::{ARRAY, ENUM, INT, STRUCT, UNION};
use super::*;
use crate::kernel::ebpf::cache::{FILE_PATH, FOLIOS};
use crate::kernel::ebpf::census::{CENSUS, PAGE_COUNTS};
use crate::kernel::ebpf::descent::START;
use crate::kernel::ebpf::device_rules::DEVICE_RULES;
use crate::kernel::ebpf::exits::{THREAD_IO, THREAD_TIMES};
use crate::kernel::ebpf::file_hooks;
use crate::kernel::ebpf::probes::{PROBES, REGISTERS};
use crate::kernel::ebpf::tmpfs::DESCRIBE;

const RHEL_8_6: &str = "
    cgroup_subsys_state cgroup ss sibling*2 children*2 flags serial_nr parent
    cgroup self:cgroup_subsys_state level kn root ancestor_ids subsys*14
    cgroup_root kf_root subsys_mask hierarchy_id
    css_set subsys*14 dfl_cgrp
    kernfs_node parent name priv (id)
    kernfs_root kn next_generation
    task_struct state tgid group_leader start_time real_start_time real_cred cred comm*2 cgroups mm fs files nsproxy signal exit_code se:sched_entity sched_info:sched_info ioac:task_io_accounting real_parent
    sched_entity load exec_start sum_exec_runtime
    sched_info pcount run_delay
    task_io_accounting rchar wchar read_bytes write_bytes
    cred usage uid
    signal_struct sigcnt live
    path mnt dentry
    fs_struct users root:path
    file f_u*2 f_path:path f_inode f_mode
    fdtable max_fds fd
    files_struct count fdt
    nsproxy count uts_ns ipc_ns
    ns_common stashed ops inum
    ipc_namespace count user_ns ns:ns_common
    kern_ipc_perm lock deleted id key uid
    shmid_kernel shm_perm:kern_ipc_perm shm_file shm_nattch
    mm_struct (arg_start) (arg_end) (env_end) (exe_file) (env_start)
    page_counter usage max
    mem_cgroup css:cgroup_subsys_state memory:page_counter nodeinfo
    lruvec lists*10
    mem_cgroup_per_node lruvec:lruvec lru_zone_size*25
    page flags (lru) (mapping) (index) (memcg_data)
    folio
    address_space host
    inode i_mode i_uid i_sb i_ino (i_nlink) i_blocks (i_dentry) i_writecount i_readcount i_flctx i_private
    file_lock_context flc_lock flc_flock*2 flc_posix*2 flc_lease*2
    lockref (count)
    super_block s_list*2 s_dev s_magic
    qstr hash_len name
    d_u d_alias*2
    dentry d_flags d_parent d_name:qstr d_u:d_u d_inode d_lockref:lockref
    dev_cgroup css:cgroup_subsys_state exceptions*2 behavior
    dev_exception_item major minor type access list*2
    pt_regs r8 ax cx dx si di
    enum bpf_func_id BPF_FUNC_unspec BPF_FUNC_get_current_task_btf
    enum pageflags PG_locked PG_lru PG_head
    enum cgroup_subsys_id cpuset_cgrp_id cpu_cgrp_id cpuacct_cgrp_id io_cgrp_id memory_cgrp_id devices_cgrp_id";

/// Each of the others lists what differs from the one before it.
const RHEL_8_10: &str = "kernfs_root kn id_highbits";
const RHEL_9_0: &str = "
    kernfs_node parent name priv id
    task_struct state tgid group_leader start_time start_boottime real_cred cred comm*2 cgroups mm fs files nsproxy signal exit_code se:sched_entity sched_info:sched_info ioac:task_io_accounting real_parent";
const RHEL_9_6: &str = "
    cgroup self:cgroup_subsys_state level kn root ancestors subsys*14
    lru_gen_folio max_seq folios*80 nr_pages*40
    lruvec lists*10 lrugen:lru_gen_folio
    folio (flags) (lru) (mapping) (index) (memcg_data) (_folio_nr_pages)";
const ON_ARM64: &str = "pt_regs (regs*31)";

const RELEASES: [&str; 5] = [RHEL_8_6, RHEL_8_10, RHEL_9_0, RHEL_9_6, ON_ARM64];

/// The id of the first type, a 64-bit integer.
const WORD: u32 = 1;

#[derive(Default)]
struct Encoder<'a> {
    table: BTreeMap<&'a str, Vec<&'a str>>,
    types: Vec<u32>,
    strings: Vec<u8>,
    count: u32,
}

impl Encoder<'_> {
    fn string(&mut self, text: &str) -> u32 {
        let offset = self.strings.len().try_into().unwrap();
        self.strings.extend(text.bytes().chain([0]));
        offset
    }

    fn add(&mut self, name: &str, (kind, items): (u32, usize), size: u32, rest: &[u32]) -> u32 {
        let name = self.string(name);
        self.types.extend([name, kind << 24 | u32::try_from(items).unwrap(), size]);
        self.types.extend(rest);
        self.count += 1;
        self.count
    }

    /// Returns its id and its size.
    fn composite(&mut self, kind: u32, name: &str, members: &[&str]) -> (u32, u32) {
        let (mut encoded, mut size) = (Vec::new(), 0);
        for member in members {
            let (name, (id, bytes)) = if let Some(inner) = member.strip_prefix('(') {
                ("", self.composite(UNION, "", &[inner.trim_end_matches(')')]))
            } else if let Some((name, kind)) = member.split_once(':') {
                (name, self.composite(STRUCT, "", &self.table[kind].clone()))
            } else if let Some((name, words)) = member.split_once('*') {
                let words = words.parse().unwrap();
                (name, (self.add("", (ARRAY, 0), 0, &[WORD, WORD, words]), words * 8))
            } else {
                (*member, (WORD, 8))
            };
            encoded.extend([self.string(name), id, size * 8]);
            size += bytes;
        }
        (self.add(name, (kind, members.len()), size, &encoded), size)
    }
}

fn layout(tables: &[&str]) -> Layout {
    Layout::parse(&encode(tables)).unwrap()
}

fn encode(tables: &[&str]) -> Vec<u8> {
    let mut encoder = Encoder { strings: vec![0], ..Encoder::default() };
    encoder.add("long", (INT, 0), 8, &[64]);
    for line in tables.iter().flat_map(|table| table.lines()) {
        match &Vec::from_iter(line.split_whitespace())[..] {
            ["enum", name, values @ ..] => {
                let pairs = values.iter().zip(0..).flat_map(|(name, n)| [encoder.string(name), n]);
                let pairs = Vec::from_iter(pairs);
                encoder.add(name, (ENUM, values.len()), 4, &pairs);
            }
            [name, members @ ..] => drop(encoder.table.insert(name, members.to_vec())),
            [] => {}
        }
    }
    for (name, members) in encoder.table.clone().into_iter().filter(|(_, all)| !all.is_empty()) {
        encoder.composite(STRUCT, name, &members);
    }
    let [types, strings] =
        [encoder.types.len() * 4, encoder.strings.len()].map(|bytes| bytes.try_into().unwrap());
    let words = [0x1_eb9f, 24, 0, types, types, strings].into_iter().chain(encoder.types);
    words.flat_map(u32::to_le_bytes).chain(encoder.strings).collect()
}

/// Each program that could not be loaded, and why.
fn refused(layout: &Layout) -> Vec<(&'static str, String)> {
    let on_demand = [CENSUS, PAGE_COUNTS, FOLIOS, FILE_PATH, START, DESCRIBE, DEVICE_RULES]
        .map(|one| (one.name, one.fields));
    let needs = PROBES.iter().map(|probe| (probe.name, probe.fields));
    let needs = needs
        .chain(on_demand)
        .chain([("files", file_hooks::FIELDS), ("kprobes", &[REGISTERS][..])]);
    needs
        .filter_map(|(name, fields)| Some((name, layout.require(fields).err()?.to_string())))
        .collect()
}

#[test]
fn every_program_finds_its_fields_in_each_release() {
    for last in 0..RELEASES.len() {
        let layout = layout(&RELEASES[..=last]);
        assert_eq!(refused(&layout), [], "{}", RELEASES[last]);
        layout
            .require(&[
                THREAD_TIMES,
                THREAD_IO,
                &[Field::TaskExitCode, Field::TaskParent, Field::MmEnvironmentStart],
            ])
            .unwrap();
    }
}

#[test]
fn each_field_is_found_under_the_name_that_it_has_there() {
    let expected = [
        (Field::TaskStartBoottime, [Some(32); 5]),
        (Field::KernfsId, [Some(24); 5]),
        (Field::KernfsGeneration, [Some(8), None, None, None, None]),
        (Field::CgroupParent, [Some(64); 5]),
        (Field::CgroupAncestors, [None, None, None, Some(96), Some(96)]),
        (Field::NodeLruSizes, [Some(80), Some(80), Some(80), Some(1048), Some(1048)]),
        (Field::NodeLruSizesLength, [Some(200); 5]),
        (Field::NodeGenerationLists, [None, None, None, Some(88), Some(88)]),
        (Field::NodeObjcg, [None; 5]),
        (Field::FolioMemcg, [Some(32); 5]),
        (Field::FolioPages, [None, None, None, Some(40), Some(40)]),
        (Field::DentryAlias, [Some(32); 5]),
        (Field::InodeLinks, [Some(32); 5]),
        (Field::InodeReaders, [Some(64); 5]),
        (Field::IpcNumber, [Some(32); 5]),
        (Field::SegmentOwner, [Some(32); 5]),
        (Field::TypedTaskHelper, [Some(1); 5]),
        (Field::SecondArgument, [Some(32), Some(32), Some(32), Some(32), Some(8)]),
        (Field::MemorySubsysIndex, [Some(4); 5]),
    ];
    let layouts = [0, 1, 2, 3, 4].map(|last| layout(&RELEASES[..=last]));
    for (field, values) in expected {
        assert_eq!(layouts.each_ref().map(|layout| layout.get(field)), values, "{field:?}");
    }
}

#[test]
fn a_missing_field_costs_only_the_programs_that_read_it() {
    let task = "task_struct state tgid group_leader real_cred cred comm cgroups files nsproxy";
    let refused = refused(&layout(&[RHEL_8_6, task]));
    let reason =
        "the kernel's BTF has no task_struct.start_boottime or task_struct.real_start_time";
    assert_eq!(
        refused,
        ["attach", "attach_origin", "oom_kill", "descent_start", "files"]
            .map(|name| (name, reason.into()))
    );
}

#[test]
fn every_field_has_its_names() {
    assert!(FIELDS.iter().zip(0..).all(|((field, ..), index)| *field as usize == index));
}

#[test]
fn btf_that_is_cut_short_is_refused() {
    let btf = encode(&RELEASES);
    for length in 0..btf.len() {
        assert_eq!(Layout::parse(&btf[..length]).err().unwrap().to_string(), "it is cut short");
    }
}
