//! How the web server is set up: our own keys, and a file in the Prometheus exporter toolkit's format.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use hyper::HeaderMap;
use hyper::header::HeaderName;
use serde::{Deserialize, Deserializer};

use super::auth::Users;
use super::tls::{Tls, TlsFile};
use crate::serve::config::WebConfig;
use crate::serve::file;

const HEADERS: [&str; 5] = [
    "content-security-policy",
    "strict-transport-security",
    "x-content-type-options",
    "x-frame-options",
    "x-xss-protection",
];

pub struct WebSettings {
    pub(super) telemetry_path: String,
    pub(super) tls: Option<Tls>,
    pub(super) users: Users,
    pub(super) headers: HeaderMap,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    tls_server_config: Option<TlsFile>,
    #[serde(deserialize_with = "or_default")]
    http_server_config: HttpFile,
    #[serde(deserialize_with = "or_default")]
    basic_auth_users: Users,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct HttpFile {
    /// Prometheus speaks HTTP/1.1 where HTTP/2 is not offered.
    #[serde(rename = "http2")]
    _http2: bool,
    #[serde(deserialize_with = "or_default")]
    headers: BTreeMap<String, Option<String>>,
}

/// A key with nothing after it is YAML's null, which the toolkit takes for an empty section.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    input: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// The error names a line and quotes none, since the file holds keys.
fn parse(text: &str) -> Result<File> {
    let options = serde_saphyr::options! { with_snippet: false };
    Ok(serde_saphyr::from_str_with_options::<Option<File>>(text, options)?.unwrap_or_default())
}

impl WebSettings {
    pub fn load(web: &WebConfig) -> Result<Self> {
        let Some(path) = &web.config_file else {
            return Self::new(web, File::default(), Path::new(""));
        };
        let load = || {
            let bytes = file::read(path)?;
            let text = file::text(&bytes)?;
            let file = parse(&text)?;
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
                .filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?)))
                .map(header)
                .collect::<Result<_>>()?,
        })
    }

    /// Whether this lacks the TLS, the check of clients or the passwords that the other has.
    pub fn is_more_open_than(&self, other: &Self) -> bool {
        let weaker = |other| self.tls.as_ref().is_none_or(|tls| tls.asks_less_than(other));
        other.tls.as_ref().is_some_and(weaker) || self.users.is_empty() && !other.users.is_empty()
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_with_no_value_is_an_empty_section() {
        for text in [
            "",
            "basic_auth_users:\nhttp_server_config:\ntls_server_config:",
            "http_server_config:\n  headers:",
            "\u{feff}http_server_config:\r\n  headers:\r\n    X-Frame-Options:",
        ] {
            let web = WebSettings::new(&WebConfig::default(), parse(text).unwrap(), Path::new(""))
                .unwrap();
            assert!(web.tls.is_none() && web.users.is_empty() && web.headers.is_empty(), "{text}");
        }
        let lists = parse("tls_server_config:\n  cipher_suites:\n  curve_preferences:").unwrap();
        assert!(lists.tls_server_config.is_some());
    }

    #[test]
    fn a_file_that_was_cut_short_at_any_line_is_refused_or_more_open() {
        let dir = tempfile::tempdir().unwrap();
        cgsteward_tests::tls::make(dir.path());
        let web = |lines: &[&str]| {
            let file = parse(&lines.join("\n"))?;
            WebSettings::new(&WebConfig::default(), file, dir.path())
        };
        let users = format!("basic_auth_users: {{a: '{}'}}", bcrypt::hash("b", 4).unwrap());
        let tls = [
            "tls_server_config:",
            "  cert_file: server.crt",
            "  key_file: server.key",
            "  client_auth_type: RequireAndVerifyClientCert",
            "  client_ca_file: ca.crt",
            "  client_allowed_sans: [client.test]",
        ];
        for lines in [&[users.as_str()][..], &tls[..3], &tls[..5], &tls] {
            let whole = web(lines).unwrap();
            assert!(!whole.is_more_open_than(&whole));
            for cut in (0..lines.len()).filter_map(|end| web(&lines[..end]).ok()) {
                assert!(cut.is_more_open_than(&whole) && !whole.is_more_open_than(&cut));
            }
        }
    }
}
