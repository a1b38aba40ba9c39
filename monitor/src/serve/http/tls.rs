//! TLS, as the exporter toolkit's `tls_server_config` describes it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::version::{TLS12, TLS13};
use rustls::{NamedGroup, RootCertStore, ServerConfig};
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use webpki::EndEntityCert;

use super::settings::or_default;
use crate::serve::file::read;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsFile {
    cert: Option<String>,
    cert_file: Option<PathBuf>,
    key: Option<String>,
    key_file: Option<PathBuf>,
    client_ca: Option<String>,
    client_ca_file: Option<PathBuf>,
    client_auth_type: ClientAuth,
    client_allowed_sans: Option<Vec<String>>,
    min_version: Option<Version>,
    max_version: Option<Version>,
    #[serde(deserialize_with = "or_default")]
    cipher_suites: Vec<String>,
    prefer_server_cipher_suites: Option<bool>,
    #[serde(deserialize_with = "or_default")]
    curve_preferences: Vec<Curve>,
}

/// The toolkit's other two take any certificate, and so authenticate no one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
enum ClientAuth {
    #[default]
    #[serde(rename = "NoClientCert")]
    Never,
    #[serde(rename = "VerifyClientCertIfGiven")]
    IfGiven,
    #[serde(rename = "RequireAndVerifyClientCert")]
    Always,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Version {
    Tls10,
    Tls11,
    Tls12,
    Tls13,
}

#[derive(Clone, Copy, Deserialize)]
enum Curve {
    X25519,
    #[serde(rename = "CurveP256")]
    P256,
    #[serde(rename = "CurveP384")]
    P384,
    #[serde(rename = "CurveP521")]
    P521,
}

pub struct Tls {
    acceptor: TlsAcceptor,
    clients: ClientAuth,
    /// If there is a list, even an empty one, a client's certificate must have a name in it.
    allowed: Option<Vec<ServerName<'static>>>,
}

impl Tls {
    pub fn new(file: &TlsFile, dir: &Path) -> Result<Self> {
        let pem = |name: &str, inline: &Option<String>, path: &Option<PathBuf>| match (inline, path)
        {
            (Some(text), None) => Ok(text.clone().into_bytes()),
            (None, Some(path)) => read(&dir.join(path))
                .with_context(|| format!("cannot read {name}_file {:?}", dir.join(path))),
            _ => bail!("give either {name} or {name}_file"),
        };
        let certificates = |name, inline, path| {
            let found: Result<Vec<_>, _> =
                CertificateDer::pem_slice_iter(&pem(name, inline, path)?).collect();
            found
                .ok()
                .filter(|found| !found.is_empty())
                .with_context(|| format!("{name} is not a PEM certificate"))
        };
        let chain = certificates("cert", &file.cert, &file.cert_file)?;
        let key = PrivateKeyDer::from_pem_slice(&pem("key", &file.key, &file.key_file)?);
        let key = key.context("key is not a PEM private key without a passphrase")?;

        let provider = Arc::new(file.provider());
        let verifier = if file.client_auth_type == ClientAuth::Never {
            let unused = file.client_ca.is_some()
                || file.client_ca_file.is_some()
                || file.client_allowed_sans.is_some();
            ensure!(
                !unused,
                "clients are checked only with client_auth_type: RequireAndVerifyClientCert"
            );
            WebPkiClientVerifier::no_client_auth()
        } else {
            let mut authorities = RootCertStore::empty();
            for authority in certificates("client_ca", &file.client_ca, &file.client_ca_file)? {
                authorities.add(authority).context("client_ca")?;
            }
            let builder =
                WebPkiClientVerifier::builder_with_provider(authorities.into(), provider.clone());
            match file.client_auth_type {
                ClientAuth::IfGiven => builder.allow_unauthenticated().build()?,
                _ => builder.build()?,
            }
        };

        let range =
            file.min_version.unwrap_or(Version::Tls12)..=file.max_version.unwrap_or(Version::Tls13);
        let versions = [(Version::Tls13, &TLS13), (Version::Tls12, &TLS12)].into_iter();
        let versions: Vec<_> = versions
            .filter_map(|(name, version)| range.contains(&name).then_some(version))
            .collect();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)
            .context("the versions, cipher suites and curves leave nothing of TLS 1.2 or 1.3")?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)
            .context("cert and key")?;
        server.ignore_client_order = file.prefer_server_cipher_suites.unwrap_or(true);

        let name = |name: &String| {
            ServerName::try_from(name.clone()).with_context(|| {
                format!("client_allowed_sans takes DNS names and IP addresses, not {name:?}")
            })
        };
        let allowed = file.client_allowed_sans.as_ref();
        let allowed =
            allowed.map(|names| names.iter().map(name).collect::<Result<_>>()).transpose()?;
        Ok(Self { acceptor: Arc::new(server).into(), clients: file.client_auth_type, allowed })
    }

    pub fn asks_less_than(&self, other: &Self) -> bool {
        self.clients < other.clients || self.allowed.is_none() && other.allowed.is_some()
    }

    pub async fn accept(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>> {
        let stream = self.acceptor.accept(stream).await?;
        if let Some(allowed) = &self.allowed {
            let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            let leaf = EndEntityCert::try_from(leaf.context("no client certificate")?)?;
            let has = |allowed: &ServerName| match allowed {
                // Exactly: a wildcard in the certificate does not match.
                ServerName::DnsName(name) => {
                    leaf.valid_dns_names().any(|found| found == name.as_ref())
                }
                address => leaf.verify_is_valid_for_subject_name(address).is_ok(),
            };
            ensure!(allowed.iter().any(has), "the client's name is not allowed");
        }
        Ok(stream)
    }
}

impl TlsFile {
    /// As in Go, the list of cipher suites does not bind TLS 1.3.
    fn provider(&self) -> CryptoProvider {
        let mut provider = aws_lc_rs::default_provider();
        provider.cipher_suites.retain(|suite| {
            let name = suite.suite().as_str().unwrap_or_default();
            self.cipher_suites.is_empty()
                || suite.tls13().is_some()
                || self.cipher_suites.iter().any(|listed| listed == name)
        });
        if !self.curve_preferences.is_empty() {
            let group = |curve: &Curve| {
                let name = match curve {
                    Curve::X25519 => NamedGroup::X25519,
                    Curve::P256 => NamedGroup::secp256r1,
                    Curve::P384 => NamedGroup::secp384r1,
                    Curve::P521 => NamedGroup::secp521r1,
                };
                aws_lc_rs::ALL_KX_GROUPS.iter().copied().find(|group| group.name() == name)
            };
            provider.kx_groups = self.curve_preferences.iter().filter_map(group).collect();
        }
        provider
    }
}
