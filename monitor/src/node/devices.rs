//! The `[devices]` section of the config, and the files that tell the vendors' exporters whose each GPU is.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Deserializer, de};

use crate::domain::devices::GpuMapping;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DevicesConfig {
    pub paths: Vec<PathBuf>,
    #[serde(deserialize_with = "directory")]
    dcgm_directory: Option<PathBuf>,
    #[serde(deserialize_with = "directory")]
    jobstats_directory: Option<PathBuf>,
}

fn directory<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    let path = Some(PathBuf::deserialize(input)?).filter(|path| path.is_absolute());
    path.map(Some).ok_or_else(|| de::Error::custom("this must start with /"))
}

impl DevicesConfig {
    pub(super) fn writes_mapping(&self) -> bool {
        self.dcgm_directory.is_some() || self.jobstats_directory.is_some()
    }

    /// A GPU with no job has an empty file, since one that vanishes under a reader is an error there.
    pub(super) fn write_mapping(&self, mapping: &GpuMapping) -> Result<()> {
        for (gpu, jobs) in mapping {
            let ids = String::from_iter(jobs.iter().map(|(id, _)| format!("{id}\n")));
            // jobstats has room for one job, and takes only a number.
            let only = match &jobs[..] {
                [(id, Some(uid))] if id.parse::<u64>().is_ok() => format!("{id} {}\n", uid.0),
                _ => String::new(),
            };
            let files = [
                (&self.dcgm_directory, &gpu.index.to_string(), ids),
                (&self.jobstats_directory, &gpu.uuid, only),
            ];
            for (directory, name, text) in files {
                let Some(directory) = directory else { continue };
                replace(directory, name, &text)
                    .with_context(|| format!("cannot write {:?}", directory.join(name)))?;
            }
        }
        Ok(())
    }
}

/// A reader finds the old text or the new one. Neither exporter takes the name of the file in between.
fn replace(directory: &Path, name: &str, text: &str) -> io::Result<()> {
    let new = directory.join(".cgsteward");
    fs::create_dir_all(directory)?;
    fs::remove_file(&new).ok();
    let mut file = File::create_new(&new)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all(text.as_bytes())?;
    fs::rename(new, directory.join(name))
}
