//! The kernel's names for what the programs read.

use cgsteward_ebpf::Field;

use self::Source::{Enumerator, Offset, Size};

#[derive(Clone, Copy)]
pub enum Source {
    Offset,
    Size,
    Enumerator,
}

/// Each field with every name that it has had. The first that the kernel has counts.
pub const FIELDS: [(Field, Source, &[&str]); Field::COUNT] = [
    (Field::CgroupKn, Offset, &["cgroup.kn"]),
    (Field::CgroupRoot, Offset, &["cgroup.root"]),
    (Field::CgroupLevel, Offset, &["cgroup.level"]),
    // Linux 6.1 and RHEL 9.3.
    (Field::CgroupAncestors, Offset, &["cgroup.ancestors"]),
    (Field::CgroupParent, Offset, &["cgroup.self.parent"]),
    (Field::CgroupSubsys, Offset, &["cgroup.subsys"]),
    (Field::KernfsId, Offset, &["kernfs_node.id"]),
    // Before Linux 5.5 and RHEL 8.9.
    (Field::KernfsGeneration, Offset, &["kernfs_root.next_generation"]),
    (Field::KernfsName, Offset, &["kernfs_node.name"]),
    (Field::RootHierarchyId, Offset, &["cgroup_root.hierarchy_id"]),
    (Field::RootSubsysMask, Offset, &["cgroup_root.subsys_mask"]),
    (Field::TaskLeader, Offset, &["task_struct.group_leader"]),
    (Field::TaskTgid, Offset, &["task_struct.tgid"]),
    (
        Field::TaskStartBoottime,
        Offset,
        &["task_struct.start_boottime", "task_struct.real_start_time"],
    ),
    (Field::TaskComm, Offset, &["task_struct.comm"]),
    (Field::TaskCgroups, Offset, &["task_struct.cgroups"]),
    (Field::TaskSignal, Offset, &["task_struct.signal"]),
    (Field::TaskMm, Offset, &["task_struct.mm"]),
    (Field::TaskFs, Offset, &["task_struct.fs"]),
    (Field::SignalLive, Offset, &["signal_struct.live"]),
    (Field::FsRootDentry, Offset, &["fs_struct.root.dentry"]),
    (Field::MmExecutable, Offset, &["mm_struct.exe_file"]),
    (Field::MmArgumentsStart, Offset, &["mm_struct.arg_start"]),
    (Field::MmArgumentsEnd, Offset, &["mm_struct.arg_end"]),
    (Field::MmEnvironmentEnd, Offset, &["mm_struct.env_end"]),
    (Field::FileDentry, Offset, &["file.f_path.dentry"]),
    (Field::SetDefaultCgroup, Offset, &["css_set.dfl_cgrp"]),
    (Field::SetSubsys, Offset, &["css_set.subsys"]),
    (Field::CssCgroup, Offset, &["cgroup_subsys_state.cgroup"]),
    (Field::CssParent, Offset, &["cgroup_subsys_state.parent"]),
    (Field::CssChildren, Offset, &["cgroup_subsys_state.children"]),
    (Field::CssSibling, Offset, &["cgroup_subsys_state.sibling"]),
    (Field::CssSerial, Offset, &["cgroup_subsys_state.serial_nr"]),
    (Field::CssFlags, Offset, &["cgroup_subsys_state.flags"]),
    (Field::MemcgUsage, Offset, &["mem_cgroup.memory.usage"]),
    (Field::MemcgMax, Offset, &["mem_cgroup.memory.max"]),
    (Field::MemcgWatermark, Offset, &["mem_cgroup.memory.watermark"]),
    (Field::MemcgNodeinfo, Offset, &["mem_cgroup.nodeinfo"]),
    (Field::NodeLruSizes, Offset, &["mem_cgroup_per_node.lru_zone_size"]),
    (Field::NodeLruSizesLength, Size, &["mem_cgroup_per_node.lru_zone_size"]),
    (Field::NodeGenerationSizes, Offset, &["mem_cgroup_per_node.lruvec.lrugen.nr_pages"]),
    (Field::NodeGenerationSizesLength, Size, &["mem_cgroup_per_node.lruvec.lrugen.nr_pages"]),
    (Field::NodeLists, Offset, &["mem_cgroup_per_node.lruvec.lists"]),
    (
        Field::NodeGenerationLists,
        Offset,
        &["mem_cgroup_per_node.lruvec.lrugen.folios", "mem_cgroup_per_node.lruvec.lrugen.lists"],
    ),
    // It came with the change that hands a removed cgroup's pages to its parent.
    (Field::NodeObjcg, Offset, &["mem_cgroup_per_node.objcg"]),
    (Field::FolioLru, Offset, &["folio.lru", "page.lru"]),
    (Field::FolioMemcg, Offset, &["folio.memcg_data", "page.memcg_data", "page.mem_cgroup"]),
    (Field::FolioMapping, Offset, &["folio.mapping", "page.mapping"]),
    (Field::FolioIndex, Offset, &["folio.index", "page.index"]),
    (Field::FolioPages, Offset, &["folio._nr_pages", "folio._folio_nr_pages"]),
    (Field::HeadFlagBit, Enumerator, &["pageflags.PG_head"]),
    (Field::MappingHost, Offset, &["address_space.host"]),
    (Field::InodeNumber, Offset, &["inode.i_ino"]),
    (Field::InodeSuperblock, Offset, &["inode.i_sb"]),
    (Field::InodeAliases, Offset, &["inode.i_dentry"]),
    (Field::InodeLocks, Offset, &["inode.i_flctx"]),
    (Field::LocksLeases, Offset, &["file_lock_context.flc_lease"]),
    (Field::SuperblockDevice, Offset, &["super_block.s_dev"]),
    (Field::DentryAlias, Offset, &["dentry.d_alias", "dentry.d_u.d_alias"]),
    (Field::DentryParent, Offset, &["dentry.d_parent"]),
    (Field::DentryName, Offset, &["dentry.d_name.name"]),
    (Field::DentryReferences, Offset, &["dentry.d_lockref.count"]),
    // On x86-64, and on arm64.
    (Field::FirstArgument, Offset, &["pt_regs.di", "pt_regs.regs.0"]),
    (Field::SecondArgument, Offset, &["pt_regs.si", "pt_regs.regs.1"]),
    (Field::ReturnValue, Offset, &["pt_regs.ax", "pt_regs.regs.0"]),
    (Field::MemorySubsysIndex, Enumerator, &["cgroup_subsys_id.memory_cgrp_id"]),
];
