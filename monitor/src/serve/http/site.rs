//! How the web server is set up: our own keys, and a file in the Prometheus exporter toolkit's format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::HeaderMap;
use hyper::header::HeaderName;
use serde::Deserialize;

use super::auth::Users;
use super::tls::{Tls, TlsFile};
use crate::config::{self, WebConfig};

const HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

pub struct Site {
    pub(super) telemetry_path: String,
    pub(super) tls: Option<Tls>,
    pub(super) users: Users,
    pub(super) headers: HeaderMap,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    tls_server_config: Option<TlsFile>,
    http_server_config: HttpFile,
    basic_auth_users: Users,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HttpFile {
    /// Prometheus speaks HTTP/1.1 where HTTP/2 is not offered.
    #[serde(rename = "http2")]
    _http2: bool,
    headers: BTreeMap<String, String>,
}

impl Site {
    pub fn load(web: &WebConfig) -> Result<Self> {
        let Some(path) = &web.config_file else {
            return Self::new(web, File::default(), Path::new(""));
        };
        let load = || {
            let bytes = config::read(path)?;
            let text = config::text(&bytes)?;
            let file = serde_yaml_ng::from_str(text.trim_start_matches('\u{feff}'))?;
            Self::new(web, file, path.parent().unwrap_or(path))
        };
        load().with_context(|| format!("web config file {path:?}"))
    }

    /// The file's own paths are relative to `dir`.
    fn new(web: &WebConfig, file: File, dir: &Path) -> Result<Self> {
        let header = |(name, value): (String, String)| {
            let name: HeaderName = name.parse().map_err(|_| anyhow!("{name:?} is not a header"))?;
            ensure!(HEADERS.contains(&name.as_str()), "the header {name} cannot be set");
            let value = value.parse().with_context(|| format!("the header {name} is {value:?}"))?;
            Ok((name, value))
        };
        let headers = file.http_server_config.headers.into_iter();
        let tls = file.tls_server_config.map(|tls| Tls::new(&tls, dir)).transpose();
        Ok(Self {
            telemetry_path: web.telemetry_path.0.clone(),
            tls: tls.context("tls_server_config")?,
            users: file.basic_auth_users,
            headers: headers
                .filter(|(_, value)| !value.is_empty())
                .map(header)
                .collect::<Result<_>>()?,
        })
    }

    /// Whether this lacks the TLS or the passwords that the other has.
    pub fn is_more_open_than(&self, other: &Self) -> bool {
        self.tls.is_none() && other.tls.is_some()
            || self.users.is_empty() && !other.users.is_empty()
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_cut_short_is_more_open() {
        let site = |text: &str| {
            let file = serde_yaml_ng::from_str(text).unwrap();
            Site::new(&WebConfig::default(), file, Path::new("")).unwrap()
        };
        let guarded =
            site(&format!("basic_auth_users: {{a: '{}'}}", bcrypt::hash("b", 4).unwrap()));
        assert!(site("").is_more_open_than(&guarded));
        assert!(!guarded.is_more_open_than(&site("")) && !guarded.is_more_open_than(&guarded));
    }
}
