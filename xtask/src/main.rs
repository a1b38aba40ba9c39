//! Builds and tests cgsteward. Run it as `cargo xtask`.

mod arch;
mod bench;
mod dashboards;
mod ebpf;
mod fuzz;
mod guest;
mod package;
mod picture;
mod setup;
mod shell;
mod suite;
mod tally;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::arch::{Arch, Profile};
use crate::guest::{Guest, Kernel};
use crate::suite::Selection;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the tools and build the guest images. The other tasks do this as they need it.
    Setup,
    /// Build the kernel programs into the object that the daemon embeds.
    BuildEbpf {
        /// Change nothing, and fail if the committed object does not match its source or reads
        /// uninitialised stack.
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt, clippy and the tests, here and in guests.
    Test {
        /// Boot every kernel, scheduler and architecture, and package the release build.
        #[arg(long)]
        full: bool,
    },
    /// Run tests in QEMU guests.
    Guest {
        /// Boot only this guest. May be repeated.
        #[arg(long = "on", value_name = "GUEST", value_parser = guest::parser())]
        guests: Vec<Guest>,
        /// Boot this kernel image. Unless guests are named, run the kernel suite on v1 and v2.
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
        /// That kernel's modules, such as /lib/modules/VERSION, unless NVMe and ext4 are built in.
        #[arg(long, value_name = "DIR", requires = "kernel")]
        modules: Option<PathBuf>,
        /// Use the release build in the packages, and on arm64.
        #[arg(long, conflicts_with_all = ["binary", "script"])]
        release: bool,
        /// Run the slow tests, which take many minutes each, instead of the others.
        #[arg(long)]
        slow: bool,
        /// Test this cgsteward, such as an earlier release's, instead of the checkout's.
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
        /// Run this shell script instead of tests.
        #[arg(long, value_name = "FILE", requires = "guests", conflicts_with_all = ["slow", "binary", "filters"])]
        script: Option<PathBuf>,
        /// Run only the tests whose names contain one of these.
        filters: Vec<String>,
    },
    /// Build the .deb, the .rpm and the tarball.
    Package {
        #[arg(long, value_enum, default_value_t)]
        arch: Arch,
        /// Where to put them [default: dist, in the cache]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// Measure cgsteward beside its peers, in a scratch cgroup2 subtree and in guests.
    Bench {
        /// Measure only these.
        rows: Vec<bench::Row>,
        #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u8).range(1..))]
        rounds: u8,
        /// Measure this cgsteward, such as an earlier release's, instead of the checkout's.
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
    /// Fuzz each parser.
    Fuzz {
        /// For each parser.
        #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
        minutes: u16,
    },
    /// Run real Slurm for 20 minutes on v1 and on v2, with faults at random.
    Soak,
    /// Check the dashboards, and test the alert rules.
    Dashboards,
    /// Watch real Slurm leak a job in a guest, and cgsteward remove it.
    Demo,
    /// Make the README's picture of `top`, from real Slurm jobs in a guest.
    Picture {
        /// Show this cgsteward instead of the checkout's.
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
    },
}

fn main() -> Result<()> {
    let (task, called_in) = (Task::parse(), std::env::current_dir()?);
    std::env::set_current_dir(shell::workspace()?)?;
    match task {
        Task::Setup => {
            guest::USUAL.iter().try_for_each(Guest::build_images)?;
            setup::ebpf_toolchain().map(drop)
        }
        Task::BuildEbpf { check } => ebpf::build(check),
        Task::Test { full } => suite::everything(full),
        Task::Guest { mut guests, kernel, modules, release, slow, binary, filters, script } => {
            let [kernel, modules, binary, script] =
                [kernel, modules, binary, script].map(|path| Some(called_in.join(path?)));
            if guests.is_empty() {
                guests = if kernel.is_some() {
                    guest::FOR_ANY_KERNEL.into()
                } else {
                    guest::USUAL.into()
                };
            }
            if let Some(kernel) = kernel.map(|file| Kernel::File(file, modules)) {
                guests.iter_mut().for_each(|guest| guest.kernel = kernel.clone());
            }
            let profile = if release { Profile::Release } else { Profile::Dev };
            match script {
                Some(script) => suite::script(&guests, &script),
                None => suite::in_guests(Selection {
                    guests,
                    filters,
                    slow,
                    binary,
                    profile,
                    without_repeats: false,
                }),
            }
        }
        Task::Fuzz { minutes } => fuzz::run_each(minutes.into()),
        Task::Soak => suite::in_guests(Selection {
            guests: vec![guest::SLURM_V1, guest::SLURM_V2],
            filters: vec!["::soak::".into()],
            slow: true,
            ..Selection::default()
        }),
        Task::Dashboards => dashboards::check(),
        Task::Package { arch, out } => {
            let binary = &package::binary(arch, Profile::Release)?;
            let native = match arch {
                Arch::Amd64 => binary,
                Arch::Arm64 => &package::binary(Arch::Amd64, Profile::Dev)?,
            };
            let contents = package::Contents { arch, binary, native, release: 1 };
            let package::Packages { deb, rpm, tarball } = package::build(&contents, out)?;
            [deb, rpm, tarball].iter().for_each(|file| println!("{}", file.display()));
            Ok(())
        }
        Task::Bench { rows, rounds, binary } => {
            bench::run(&rows, rounds.into(), binary.map(|file| called_in.join(file)))
        }
        Task::Demo => suite::script(&[guest::DEMO], "xtask/guest/demo.sh".as_ref()),
        Task::Picture { binary } => picture::make(binary.map(|file| called_in.join(file))),
    }
}
