//! Certificates for a test.

use std::fs;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

use crate::support::Scratch;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let mut params =
        CertificateParams::new(hosts.iter().map(|it| it.to_string()).collect::<Vec<_>>()).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    /// Writes `<name>.pem`.
    pub fn new(scratch: &Scratch, name: &str) -> Self {
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(scratch.join(format!("{name}.pem")), issuer.pem()).unwrap();
        Self(issuer)
    }

    /// Writes a key and its certificate to `<name>.pem`. One named `expired` is.
    pub fn issue(&self, scratch: &Scratch, name: &str, hosts: &[&str]) {
        let (mut params, key) = (named(name, hosts), KeyPair::generate().unwrap());
        if name == "expired" {
            params.not_after = date_time_ymd(2001, 1, 1);
        }
        let text = key.serialize_pem() + &params.signed_by(&key, &self.0).unwrap().pem();
        fs::write(scratch.join(format!("{name}.pem")), text).unwrap();
    }
}
