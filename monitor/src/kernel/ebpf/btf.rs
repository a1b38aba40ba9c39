//! Looks up, in the running kernel's BTF, where the fields are that the programs read.

use anyhow::{Result, anyhow};
use btfparse::{ErrorKind, Integer32Value, Offset, Readable, TypeInformation, TypeVariant};
use cgsteward_ebpf::Field;

const OFFSETS: [(Field, &str, &str); 26] = [
    (Field::CgroupKn, "cgroup", "kn"),
    (Field::CgroupRoot, "cgroup", "root"),
    (Field::CgroupLevel, "cgroup", "level"),
    (Field::CgroupAncestors, "cgroup", "ancestors"),
    (Field::KernfsId, "kernfs_node", "id"),
    (Field::KernfsName, "kernfs_node", "name"),
    (Field::RootHierarchyId, "cgroup_root", "hierarchy_id"),
    (Field::RootSubsysMask, "cgroup_root", "subsys_mask"),
    (Field::TaskLeader, "task_struct", "group_leader"),
    (Field::TaskTgid, "task_struct", "tgid"),
    (Field::TaskStartBoottime, "task_struct", "start_boottime"),
    (Field::TaskComm, "task_struct", "comm"),
    (Field::TaskCgroups, "task_struct", "cgroups"),
    (Field::SetDefaultCgroup, "css_set", "dfl_cgrp"),
    (Field::SetSubsys, "css_set", "subsys"),
    (Field::CssCgroup, "cgroup_subsys_state", "cgroup"),
    (Field::CssParent, "cgroup_subsys_state", "parent"),
    (Field::CssChildren, "cgroup_subsys_state", "children"),
    (Field::CssSibling, "cgroup_subsys_state", "sibling"),
    (Field::CssSerial, "cgroup_subsys_state", "serial_nr"),
    (Field::CssFlags, "cgroup_subsys_state", "flags"),
    (Field::MemcgUsage, "mem_cgroup", "memory.usage"),
    (Field::MemcgMax, "mem_cgroup", "memory.max"),
    (Field::MemcgNodeinfo, "mem_cgroup", "nodeinfo"),
    (Field::NodeLruSizes, "mem_cgroup_per_node", "lru_zone_size"),
    (Field::NodeGenerationSizes, "mem_cgroup_per_node", "lruvec.lrugen.nr_pages"),
];

/// Fields whose size is needed too.
const SIZES: [(Field, Field); 2] = [
    (Field::NodeLruSizes, Field::NodeLruSizesLength),
    (Field::NodeGenerationSizes, Field::NodeGenerationSizesLength),
];

/// `None` for what this kernel lacks. Each program says what it cannot do without.
pub struct Layout([Option<u32>; Field::COUNT]);

impl Layout {
    pub fn read() -> Result<Self> {
        let file = Blob(std::fs::read("/sys/kernel/btf/vmlinux")?);
        let types = TypeInformation::new(&file).map_err(|error| anyhow!("{}", error.message()))?;
        let mut table = [None; Field::COUNT];
        for (&id, variant) in types.get() {
            match variant {
                TypeVariant::Struct(found) => {
                    let wanted =
                        OFFSETS.iter().filter(|(_, name, _)| found.name().as_deref() == Some(name));
                    for &(field, _, path) in wanted {
                        let Ok((member, Offset::ByteOffset(offset))) = types.offset_of(id, path)
                        else {
                            continue;
                        };
                        table[field as usize] = Some(offset);
                        for (_, length) in SIZES.iter().filter(|(sized, _)| *sized == field) {
                            table[*length as usize] =
                                types.size_of(member).ok().and_then(|size| size.try_into().ok());
                        }
                    }
                }
                TypeVariant::Enum(found) if found.name().as_deref() == Some("cgroup_subsys_id") => {
                    let memory =
                        found.named_value_list().iter().find(|item| item.name == "memory_cgrp_id");
                    table[Field::MemorySubsysIndex as usize] =
                        memory.map(|item| match item.value {
                            Integer32Value::Signed(index) => index.cast_unsigned(),
                            Integer32Value::Unsigned(index) => index,
                        });
                }
                _ => {}
            }
        }
        Ok(Self(table))
    }

    pub fn get(&self, field: Field) -> Option<u32> {
        self.0[field as usize]
    }

    pub fn table(&self) -> [u32; Field::COUNT] {
        self.0.map(Option::unwrap_or_default)
    }
}

struct Blob(Vec<u8>);

impl Readable for Blob {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes =
            usize::try_from(offset).ok().and_then(|start| self.0.get(start..)?.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "it is cut short"))?,
        );
        Ok(())
    }
}

/// Parsing BTF takes tens of megabytes in small pieces, which glibc would keep.
#[allow(unsafe_code, reason = "malloc_trim has no safe wrapper")]
pub fn release_memory() {
    // SAFETY: it takes no pointer, and touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
