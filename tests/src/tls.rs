//! Certificates for the tests' own servers and clients.

use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

use crate::write;

/// Writes `ca.crt`, and a `.crt` and a `.key` that it signed for `server` and for `client`.
pub fn make(dir: &Path) {
    let subject = |name: &str, hosts: &[&str]| {
        let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
        let mut subject = CertificateParams::new(hosts).expect("valid names");
        subject.distinguished_name.push(DnType::CommonName, name);
        (subject, KeyPair::generate().expect("a key"))
    };
    let (mut authority, key) = subject("ca", &[]);
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    write(dir.join("ca.crt"), authority.self_signed(&key).expect("a certificate").pem());
    let issuer = Issuer::new(authority, key);
    for (name, hosts) in [("server", &["127.0.0.1", "localhost"][..]), ("client", &["client.test"])]
    {
        let (subject, key) = subject(name, hosts);
        let signed = subject.signed_by(&key, &issuer).expect("a certificate");
        write(dir.join(format!("{name}.crt")), signed.pem());
        write(dir.join(format!("{name}.key")), key.serialize_pem());
    }
}
