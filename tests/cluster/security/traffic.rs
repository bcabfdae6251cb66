//! Who may see the traffic, its users, and the metric of certificates.

use super::tls::with_certificates;
use super::{ADMIN, client_file, connect_as, sasl_client, start_with_admin, with_acls, with_sasl};
use crate::monitoring::{address, sum};
use crate::support::{ALL, Layout};
use crate::traffic::find;

#[test]
fn top_and_the_loggers_take_permissions_and_top_counts_by_user() {
    let layout = with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"]);
    let cluster = start_with_admin(with_acls(layout));
    let app = sasl_client("SASL_PLAINTEXT", "PLAIN", "app", "app-secret");
    let app = client_file(&cluster, "app", &app);
    cluster.run(&format!("topics --create --topic orders {ADMIN}"));
    connect_as(&cluster, "app").produce("orders", 0, ALL, &["denied"]).unwrap_err();
    let refusal = cluster.refusal(&format!("top {app}"));
    assert!(refusal.contains("the Describe permission on the cluster"), "{refusal}");

    cluster.run(&format!(
        "acls --add --allow-principal User:app --operation Describe --cluster {ADMIN}"
    ));
    let top = cluster.run_json(&format!("top {app}"));
    assert_eq!(find(&top["users"]["rows"], "name", "User:app")["total"]["errors"], 1);
    assert_eq!(find(&top["topics"]["rows"], "name", "orders")["total"]["errors"], 1);
    assert_eq!(find(&top["clients"]["rows"], "name", "test")["user"], "User:app");

    for change in ["--describe", "--alter --add-config root=TRACE"] {
        let refusal = cluster.refusal(&format!("configs --broker-logger 1 {change} {app}"));
        assert!(refusal.contains("_CONFIGS on the cluster"), "{refusal}");
    }
}

#[test]
fn each_certificate_shows_its_expiry() {
    let layout = Layout::combined(1)
        .with("listeners=SSL://127.0.0.1:0,PLAINTEXT://127.0.0.1:0")
        .with("controller.quorum.voters=");
    let (mut cluster, _) = with_certificates(layout);
    cluster.start_all();
    let node = [address(&mut cluster, 1)];
    for (role, name) in [("own", "node"), ("trusted", "ca")] {
        let pem = std::fs::read(cluster.scratch.join(format!("{name}.pem"))).unwrap();
        let certificate = openssl::x509::X509::from_pem(&pem).unwrap();
        let left = openssl::asn1::Asn1Time::from_unix(0).unwrap().diff(certificate.not_after());
        let expiry = left.map(|it| f64::from(it.days) * 86_400.0 + f64::from(it.secs)).unwrap();
        let labels = format!(r#"listener="SSL",role="{role}",subject="CN={name}""#);
        let series = format!("corelane_certificate_expiry_timestamp_seconds{{{labels}}}");
        assert_eq!(sum(&node, &series), expiry, "{series}");
    }
}
