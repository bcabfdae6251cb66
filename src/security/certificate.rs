//! Reads a certificate's subject, names, dates and key usage.

use std::fmt::Write;

use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DistinguishedName, Error};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::{Decode, Encode, Tag, Tagged};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage, SubjectAltName};
use x509_cert::{Certificate, Version};

const COMMON_NAME: &str = "2.5.4.3";
/// The attributes that Java spells by name.
const KEYWORDS: [(&str, &str); 9] = [
    (COMMON_NAME, "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

fn parse(certificate: &CertificateDer) -> Result<Certificate, Error> {
    Certificate::from_der(certificate).or(Err(CertificateError::BadEncoding.into()))
}

/// The subject in Java's format (RFC 2253), which ACLs use: `CN=app,O=Example`.
pub(super) fn subject(certificate: &CertificateDer) -> Result<String, Error> {
    let certificate = parse(certificate)?;
    let parts = certificate.tbs_certificate().subject().iter_rdn();
    let mut parts: Vec<_> =
        parts.map(|part| part.iter().map(spell).collect::<Vec<_>>().join("+")).collect();
    parts.reverse();
    Ok(parts.join(","))
}

fn text_of(attribute: &AttributeTypeAndValue) -> Option<&str> {
    let textual = [Tag::Utf8String, Tag::PrintableString, Tag::Ia5String, Tag::TeletexString];
    str::from_utf8(attribute.value.value())
        .ok()
        .filter(|_| textual.contains(&attribute.value.tag()))
}

fn spell(attribute: &AttributeTypeAndValue) -> String {
    let oid = attribute.oid.to_string();
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == oid).map(|(_, keyword)| *keyword);
    let mut spelt = format!("{}=", keyword.unwrap_or(&oid));
    let Some(text) = keyword.and(text_of(attribute)) else {
        spelt.push('#');
        for byte in attribute.value.to_der().unwrap_or_default() {
            let _ = write!(spelt, "{byte:02x}");
        }
        return spelt;
    };
    let inner = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    for (at, character) in text.char_indices() {
        if ",=+<>#;\"\\".contains(character) || !inner.contains(&at) {
            spelt.push('\\');
        }
        spelt.push(character);
    }
    spelt
}

/// Checks that the certificate is for `name`. As in Java, its common name counts if it has no DNS
/// names.
pub(super) fn check_name(certificate: &CertificateDer, name: &ServerName) -> Result<(), Error> {
    // webpki does not read version 1, which has no place for names.
    let parsed =
        ParsedCertificate::try_from(certificate).or(Err(CertificateError::NotValidForName.into()));
    let checked = parsed.and_then(|parsed| rustls::client::verify_server_name(&parsed, name));
    let (Err(_), ServerName::DnsName(host)) = (&checked, name) else { return checked };
    let certificate = parse(certificate)?;
    let signed = certificate.tbs_certificate();
    let is_dns = |name: &GeneralName| matches!(name, GeneralName::DnsName(_));
    let has_dns_names = (signed.filter_extensions::<SubjectAltName>())
        .any(|names| names.map_or(true, |(_, names)| names.0.iter().any(is_dns)));
    let common = signed.subject().iter().filter(|it| it.oid.to_string() == COMMON_NAME).last();
    let is_named =
        common.and_then(text_of).is_some_and(|it| it.eq_ignore_ascii_case(host.as_ref()));
    if is_named && !has_dns_names { Ok(()) } else { checked }
}

/// Whether the certificate may sign others. Version 1 has no field for that, so there a self-issued
/// one counts.
pub(super) fn is_authority(certificate: &CertificateDer) -> bool {
    let Ok(certificate) = parse(certificate) else { return false };
    let signed = certificate.tbs_certificate();
    if signed.version() == Version::V1 {
        return signed.issuer() == signed.subject();
    }
    let (constraints, usage) =
        (signed.get_extension::<BasicConstraints>(), signed.get_extension::<KeyUsage>());
    constraints.is_ok_and(|found| found.is_some_and(|(_, constraints)| constraints.ca))
        && usage.is_ok_and(|found| found.is_none_or(|(_, usage)| usage.key_cert_sign()))
}

pub(super) fn public_key(
    certificate: &CertificateDer,
) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    if let Ok(parsed) = ParsedCertificate::try_from(certificate) {
        return Ok(parsed.subject_public_key_info());
    }
    let key = parse(certificate)?.tbs_certificate().subject_public_key_info().to_der();
    key.map(Into::into).or(Err(CertificateError::BadEncoding.into()))
}

pub(super) fn issuer(certificate: &CertificateDer) -> Option<DistinguishedName> {
    Some(parse(certificate).ok()?.tbs_certificate().issuer().to_der().ok()?.into())
}

/// In seconds since 1970.
pub(super) fn expiry(certificate: &CertificateDer) -> Result<u64, Error> {
    Ok(parse(certificate)?.tbs_certificate().validity().not_after.to_unix_duration().as_secs())
}

pub(super) fn check_dates(certificate: &CertificateDer, now: UnixTime) -> Result<(), Error> {
    let certificate = parse(certificate)?;
    let validity = certificate.tbs_certificate().validity();
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet.into())
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired.into())
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;

    fn made(names: &[&str], subject: &[(DnType, &str)]) -> CertificateDer<'static> {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let mut params = CertificateParams::new(names).unwrap();
        params.distinguished_name = DistinguishedName::new();
        subject.iter().for_each(|(kind, text)| params.distinguished_name.push(kind.clone(), *text));
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().der().clone()
    }

    #[test]
    fn a_subject_is_spelt_so_that_no_value_passes_for_another_attribute() {
        let email = DnType::CustomDnType(vec![1, 2, 840, 113_549, 1, 9, 1]);
        let parts =
            [(email, "a@b"), (DnType::OrganizationName, " é "), (DnType::CommonName, "a,O=b")];
        assert_eq!(
            subject(&made(&[], &parts)).unwrap(),
            r"CN=a\,O\=b,O=\ é\ ,1.2.840.113549.1.9.1=#0c03614062"
        );
    }

    #[test]
    fn the_common_name_counts_only_without_dns_names() {
        let is_for = |names: &[&str], host: &'static str| {
            let certificate = made(names, &[(DnType::CommonName, "common")]);
            check_name(&certificate, &host.try_into().unwrap()).is_ok()
        };
        assert!(is_for(&[], "COMMON") && is_for(&["::1"], "common") && is_for(&["::1"], "::1"));
        assert!(
            is_for(&["other"], "other") && !is_for(&["other"], "common") && !is_for(&[], "other")
        );
    }
}
