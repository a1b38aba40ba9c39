//! Records that the kernel programs and the daemon share.
#![no_std]

pub mod cache;
pub mod census;
pub mod descent;
pub mod event;
pub mod exits;
pub mod files;
pub mod shares;

/// A fact about the running kernel's structures, which the loader looks up in its BTF.
///
/// Rust has no CO-RE relocations, so the programs read these from a table indexed by this enum.
/// All are byte offsets, unless their names say otherwise. One that the kernel lacks is zero.
/// Registers are looked up in the same way, so one object serves every architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    CgroupKn,
    CgroupRoot,
    CgroupLevel,
    CgroupAncestors,
    CgroupParent,
    CgroupSubsys,
    KernfsId,
    KernfsGeneration,
    KernfsName,
    RootHierarchyId,
    RootSubsysMask,
    TaskLeader,
    TaskTgid,
    TaskStartBoottime,
    TaskComm,
    TaskCgroups,
    TaskSignal,
    TaskMm,
    TaskFs,
    TaskExitCode,
    TaskRuntime,
    TaskRunDelay,
    TaskReadBytes,
    TaskWriteBytes,
    TaskCredentials,
    TaskRealCredentials,
    CredentialsUid,
    SignalLive,
    FsRootDentry,
    MmExecutable,
    MmArgumentsStart,
    MmArgumentsEnd,
    MmEnvironmentEnd,
    FileDentry,
    SetDefaultCgroup,
    SetSubsys,
    CssCgroup,
    CssParent,
    CssChildren,
    CssSibling,
    CssSerial,
    CssFlags,
    MemcgUsage,
    MemcgMax,
    MemcgWatermark,
    MemcgNodeinfo,
    NodeLruSizes,
    NodeLruSizesLength,
    NodeGenerationSizes,
    NodeGenerationSizesLength,
    NodeLists,
    NodeGenerationLists,
    NodeObjcg,
    FolioLru,
    FolioMemcg,
    FolioMapping,
    FolioIndex,
    FolioPages,
    HeadFlagBit,
    MappingHost,
    InodeNumber,
    InodeSuperblock,
    InodeAliases,
    InodeLocks,
    LocksLeases,
    SuperblockDevice,
    DentryAlias,
    DentryInode,
    DentryParent,
    DentryName,
    DentryReferences,
    TaskFiles,
    FilesTable,
    TableFiles,
    FileInode,
    FileMode,
    InodeMode,
    InodeOwner,
    InodeLinks,
    InodeBlocks,
    InodeWriters,
    InodeReaders,
    SuperblockMagic,
    TaskNamespaces,
    NamespacesIpc,
    IpcNumber,
    SegmentPermissions,
    SegmentId,
    SegmentOwner,
    SegmentFile,
    SegmentAttaches,
    FirstArgument,
    SecondArgument,
    ReturnValue,
    TypedTaskHelper,
    MemorySubsysIndex,
}

impl Field {
    pub const COUNT: usize = Self::MemorySubsysIndex as usize + 1;
}
