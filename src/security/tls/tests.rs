use std::fs;
use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    date_time_ymd,
};
use rustls::client::ResolvesClientCert;
use rustls::{Connection, ServerConnection, SignatureScheme};
use tempfile::TempDir;

use super::*;
use crate::config::{NodeConfig, Properties, Protection};
use crate::security::Security;

/// A certificate with its key, and those of its issuers but the root.
struct Holder {
    issuer: Issuer<'static, KeyPair>,
    certificate: rcgen::Certificate,
    chain: String,
    is_root: bool,
}

type Change = fn(&mut CertificateParams);
const AUTHORITY: Change = |params| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
const LEAF: Change = |params| params.is_ca = IsCa::ExplicitNoCa;
const NO_CONSTRAINTS: Change = |_| {};
const MAY_NOT_SIGN: Change = |params| params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
const EXPIRED: Change = |params| params.not_after = date_time_ymd(2001, 1, 1);
const FROM_3000: Change = |params| params.not_before = date_time_ymd(3000, 1, 1);

impl Holder {
    fn new(name: &str, signer: Option<&Self>, changes: &[Change]) -> Self {
        let mut params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        changes.iter().for_each(|change| change(&mut params));
        let key = KeyPair::generate().unwrap();
        let certificate = match signer {
            Some(signer) => params.signed_by(&key, &signer.issuer).unwrap(),
            None => params.self_signed(&key).unwrap(),
        };
        let above = signer.filter(|signer| !signer.is_root).map_or("", |signer| &signer.chain);
        let (chain, is_root) = (certificate.pem() + above, signer.is_none());
        Self { issuer: Issuer::new(params, key), certificate, chain, is_root }
    }

    fn keystore(&self) -> String {
        self.issuer.key().serialize_pem() + &self.chain
    }
}

/// One end of a connection, which asks the other for a certificate.
struct End {
    files: TempDir,
    tls: Tls,
}

impl End {
    fn new(own: &Holder, trusted: &[&Holder]) -> Self {
        let (files, mut properties) = (TempDir::new().unwrap(), Properties::default());
        let trusted = trusted.iter().map(|holder| holder.certificate.pem()).collect();
        for (store, text) in [("keystore", own.keystore()), ("truststore", trusted)] {
            let path = files.path().join(store);
            fs::write(&path, text).unwrap();
            properties.set(&format!("ssl.{store}.location"), path.to_str().unwrap());
        }
        properties.set("security.protocol", "SSL");
        properties.set("ssl.client.auth", "requested");
        let tls = Tls::load(&Protection::of_client(&properties).unwrap().tls.unwrap()).unwrap();
        Self { files, tls }
    }

    /// By a rename, since two writes of one length can get the same time of change.
    fn replace(&self, store: &str, text: &str) {
        let new = self.files.path().join("new");
        fs::write(&new, text).unwrap();
        fs::rename(new, self.files.path().join(store)).unwrap();
        self.tls.current();
    }

    fn serves(&self, holder: &Holder) -> bool {
        self.tls.current().certificate.as_ref() == Some(holder.certificate.der())
    }

    fn accept(&self, client: Arc<ClientConfig>) -> Result<(), Error> {
        let client = ClientConnection::new(client, "localhost".try_into().unwrap())?;
        let server = ServerConnection::new(self.tls.current().server.clone().unwrap())?;
        let (mut from, mut to) = (Connection::from(client), Connection::from(server));
        while from.is_handshaking() || to.is_handshaking() {
            let mut bytes = Vec::new();
            from.write_tls(&mut bytes).unwrap();
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                to.read_tls(&mut rest).unwrap();
                to.process_new_packets()?;
            }
            (from, to) = (to, from);
        }
        Ok(())
    }

    /// Whether it takes `shown` from a client, which must be the same as from a server.
    fn trusts(&self, shown: &Holder, own: &Holder) -> bool {
        let other = End::new(shown, &[own]);
        let as_server = self.accept(other.tls.current().client.clone()).is_ok();
        assert_eq!(other.accept(self.tls.current().client.clone()).is_ok(), as_server);
        as_server
    }
}

#[tokio::test]
async fn the_end_of_a_handshake_gets_no_delayed_ack() {
    let own = Holder::new("own", None, &[]);
    let End { files, tls } = End::new(&own, &[&own]);
    let keystore = files.path().join("keystore");
    let config = NodeConfig::from_pairs(&[
        ("listeners", "SSL://127.0.0.1:0"),
        ("ssl.keystore.type", "PEM"),
        ("ssl.keystore.location", keystore.to_str().unwrap()),
    ]);
    let security = Security::load(&config.unwrap()).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let client = std::thread::spawn(move || tls.connect(&mut socket, "localhost").map(|_| socket));
    let (accepted, _) = listener.accept().await.unwrap();
    let (stream, _) = security.listener("SSL").accept(accepted).await.unwrap();
    let socket = stream.detach(Vec::new()).unwrap().socket;
    assert!(rustix::net::sockopt::tcp_quickack(socket).unwrap());
    client.join().unwrap().unwrap();
}

#[test]
fn only_authorities_issue_and_a_pinned_certificate_matches_only_itself() {
    let (own, root) = (Holder::new("own", None, &[]), Holder::new("root", None, &[AUTHORITY]));
    for (changes, may_issue) in [
        (&[AUTHORITY][..], true),
        (&[LEAF], false),
        (&[NO_CONSTRAINTS], false),
        (&[AUTHORITY, MAY_NOT_SIGN], false),
    ] {
        for signer in [None, Some(&root)] {
            let pinned = Holder::new("app", signer, changes);
            let end = End::new(&own, &[&pinned]);
            assert!(end.trusts(&pinned, &own));
            assert_eq!(end.trusts(&Holder::new("admin", Some(&pinned), &[]), &own), may_issue);
            assert!(!end.trusts(&Holder::new("app", signer, changes), &own));
        }
        let between = Holder::new("intermediate", Some(&root), changes);
        let below = Holder::new("admin", Some(&between), &[]);
        assert_eq!(End::new(&own, &[&root]).trusts(&below, &own), may_issue);
    }
    let expired = Holder::new("app", None, &[EXPIRED]);
    assert!(!End::new(&own, &[&expired]).trusts(&expired, &own));
}

/// A client that notes which issuers the server names.
#[derive(Debug, Default)]
struct Hints(Mutex<Vec<Vec<u8>>>);

impl ResolvesClientCert for Hints {
    fn resolve(&self, hints: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.lock().unwrap().extend(hints.iter().map(|hint| hint.to_vec()));
        None
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[test]
fn a_server_names_the_issuers_that_it_takes_if_they_fit() {
    let own = Holder::new("own", None, &[]);
    let named = |trusted: &[&Holder]| {
        let hints = Arc::new(Hints::default());
        let mut client = (*End::new(&own, &[&own]).tls.current().client).clone();
        client.client_auth_cert_resolver = hints.clone();
        End::new(&own, trusted).accept(client.into()).unwrap();
        let name = |der: &Vec<u8>| {
            <x509_cert::name::Name as x509_cert::der::Decode>::from_der(der).unwrap().to_string()
        };
        hints.0.lock().unwrap().iter().map(name).collect::<Vec<_>>()
    };
    let [a, b] = ["a", "b"].map(|name| Holder::new(name, None, &[AUTHORITY]));
    let pinned = ["one", "two"].map(|name| Holder::new(name, Some(&b), &[]));
    assert_eq!(named(&[&a, &pinned[0], &pinned[1]]), ["CN=a", "CN=b"]);
    let long = ["c", "d"].map(|name| Holder::new(&name.repeat(16_000), None, &[AUTHORITY]));
    assert!(named(&[&a, &long[0], &long[1]]).is_empty());
}

#[test]
fn a_valid_certificate_is_replaced_only_by_a_valid_one() {
    let root = Holder::new("root", None, &[AUTHORITY]);
    let [issuer, lapsed] = [&[AUTHORITY][..], &[AUTHORITY, EXPIRED]]
        .map(|changes| Holder::new("intermediate", Some(&root), changes));
    let node = |signer, changes| Holder::new("node", Some(signer), changes);
    let (first, next, early) =
        (node(&issuer, &[]), node(&issuer, &[]), node(&issuer, &[FROM_3000]));
    let (end, whole) = (End::new(&first, &[&root]), next.keystore());
    let second_certificate = whole.rfind("-----BEGIN").unwrap();
    for bad in [
        node(&issuer, &[EXPIRED]).keystore(),
        node(&lapsed, &[]).keystore(),
        first.issuer.key().serialize_pem() + &next.chain,
        next.chain.clone(),
        String::new(),
        whole[..second_certificate - 10].into(),
        whole[..second_certificate + 7].into(),
        whole[..second_certificate + 100].into(),
        early.keystore(),
    ] {
        end.replace("keystore", &bad);
        assert!(end.serves(&first), "{bad}");
    }
    let in_3001 = UnixTime::since_unix_epoch(Duration::from_secs(1031 * 366 * 86_400));
    assert_eq!(end.tls.at(in_3001).certificate.as_ref(), Some(early.certificate.der()));
    end.replace("keystore", &whole);
    assert!(end.serves(&next) && !end.tls.has_expired_certificate());

    let end = End::new(&node(&lapsed, &[EXPIRED]), &[&root]);
    assert!(end.tls.has_expired_certificate());
    let with_the_same_chain = node(&lapsed, &[]);
    end.replace("keystore", &with_the_same_chain.keystore());
    assert!(end.serves(&with_the_same_chain));
}

#[test]
fn a_trust_store_is_replaced_only_by_a_usable_one_whatever_the_key_store_holds() {
    let own = Holder::new("own", None, &[]);
    let [old, new] = ["old", "new"].map(|name| Holder::new(name, None, &[AUTHORITY]));
    let [of_old, of_new] = [&old, &new].map(|signer| Holder::new("app", Some(signer), &[]));
    let end = End::new(&own, &[&old]);
    for bad in [
        String::new(),
        new.chain.clone() + &old.chain[..100],
        new.chain.clone() + "-----BEGIN CERTIFICATE-----\nMIIB\n-----END CERTIFICATE-----\n",
        Holder::new("lapsed", None, &[AUTHORITY, EXPIRED]).chain,
        Holder::new("early", None, &[AUTHORITY, FROM_3000]).chain,
    ] {
        end.replace("truststore", &bad);
        assert!(end.trusts(&of_old, &own) && !end.trusts(&of_new, &own), "{bad}");
    }
    end.replace("keystore", "");
    end.replace("truststore", &new.chain);
    assert!(!end.trusts(&of_old, &own) && end.trusts(&of_new, &own));
}
