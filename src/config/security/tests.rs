use super::*;

const SCRAM: &str = "ScramLoginModule required username=\"node\" password=\"hunter2\";";
const VOTERS: (&str, &str) = ("controller.quorum.voters", "1@a:9093,2@b:9093,3@c:9093");
const SASL: [(&str, &str); 3] = [
    ("listeners", "SASL_PLAINTEXT://:9092"),
    ("sasl.enabled.mechanisms", "SCRAM-SHA-512"),
    ("listener.name.sasl_plaintext.scram-sha-512.sasl.jaas.config", SCRAM),
];
const TLS: [(&str, &str); 3] = [
    ("listeners", "SSL://:9092"),
    ("ssl.keystore.location", "node.pem"),
    ("ssl.truststore.location", "ca.pem"),
];

fn load(base: &[(&str, &str)], more: &[(&str, &str)]) -> Result<NodeConfig> {
    NodeConfig::from_pairs(&[base, more].concat())
}

#[test]
fn a_listeners_own_keys_win_and_sasl_takes_only_its_own_client_auth() {
    let more = [
        ("listeners", "SSL://:1,SASL_SSL://:2,Inner://:3"),
        ("listener.security.protocol.map", "INNER:sasl_ssl"),
        ("ssl.client.auth", "required"),
        ("listener.name.Inner.ssl.client.auth", "requested"),
        ("listener.name.inner.ssl.keystore.location", "inner.pem"),
        ("sasl.enabled.mechanisms", "SCRAM-SHA-256"),
        ("listener.name.outer.ssl.client.auth", "required"),
        ("listener.name.inner.plian.sasl.jaas.config", SCRAM),
    ];
    let config = load(&TLS, &more).unwrap();
    let tls = |name: &str| config.security.listeners[name].tls.clone().unwrap();
    let asks = ["SSL", "SASL_SSL", "INNER"].map(|name| tls(name).client_auth);
    assert_eq!(asks, [ClientAuth::Required, ClientAuth::None, ClientAuth::Requested]);
    assert_eq!(
        tls("INNER").keystore,
        [KeySource::File("ssl.keystore.location", "inner.pem".into())]
    );
    let warnings = config.warnings.join("\n");
    assert!(warnings.contains("listener.name.outer."), "{warnings}");
    assert!(
        warnings.contains("plian") && warnings.contains("holds for SASL_SSL only"),
        "{warnings}"
    );
    assert!(!warnings.contains("no effect"), "{warnings}");
}

#[test]
fn an_open_controller_listener_is_guarded_as_the_brokers_is() {
    let combined = load(&SASL, &[VOTERS]).unwrap().security;
    assert_eq!(combined.listeners["CONTROLLER"].login.as_ref().unwrap().user, "node");
    assert_eq!(combined.to_controllers, [combined.listeners["CONTROLLER"].clone()]);

    let broker = load(&SASL, &[VOTERS, ("node.id", "4"), ("process.roles", "broker")]).unwrap();
    let ways = broker.security.to_controllers.iter().map(Protection::authenticates);
    assert_eq!(ways.collect::<Vec<_>>(), [true, false]);

    let certified = load(&TLS, &[("ssl.client.auth", "required")]).unwrap();
    assert!(certified.security.listeners["CONTROLLER"].authenticates());
    assert!(!load(&TLS, &[]).unwrap().security.is_closed());
}

#[test]
fn a_controller_listener_takes_the_brokers_tls_unless_it_has_a_protocol() {
    let ways = |brokers: &str, more: &[(&str, &str)]| {
        let listeners = format!("{brokers}://:9092");
        let base = [VOTERS, TLS[1], TLS[2], SASL[1], ("sasl.jaas.config", SCRAM)];
        let config = load(&base, &[&[("listeners", &*listeners)], more].concat()).unwrap();
        let ways = config.security.to_controllers.iter().map(Protection::protocol);
        (ways.collect::<Vec<_>>().join(" "), config.warnings.concat().contains("in the clear"))
    };
    let named = |protocol| [("listener.security.protocol.map", protocol)];
    let broker = [("node.id", "4"), ("process.roles", "broker")];
    assert_eq!(ways("SASL_SSL", &[]), ("SASL_SSL SASL_PLAINTEXT".into(), false));
    assert_eq!(ways("SASL_SSL", &broker), ("SASL_SSL SASL_PLAINTEXT PLAINTEXT".into(), false));
    assert_eq!(ways("SSL", &[]), ("SSL PLAINTEXT".into(), false));
    assert_eq!(ways("SSL", &named("CONTROLLER:PLAINTEXT")), ("PLAINTEXT".into(), true));
    let own = named("CONTROLLER:SASL_PLAINTEXT");
    assert_eq!(ways("SASL_SSL", &own), ("SASL_PLAINTEXT".into(), true));
    assert_eq!(ways("PLAINTEXT", &[]), ("PLAINTEXT".into(), false));
}

#[test]
fn a_clients_security_keys_are_obeyed_or_refused() {
    let client = |lines: &str| {
        Protection::of_client(&Properties::parse(lines.replace(' ', "\n").as_bytes(), "file")?)
    };
    for (lines, remedy) in [
        ("security.protocl=SSL", "did you mean security.protocol?"),
        ("security.protocol=SSL ssl.truststore.locaton=ca.pem", "ssl.truststore.location?"),
        ("security.protocol=SSL ssl.ca.location=ca.pem", "in ssl.truststore.location instead"),
        ("security.protocol=SSL ssl.provider=BCJSSE", "security providers"),
        ("security.protocol=SASL_SSL sasl.mechanism=PLAIN sasl.login.class=a.B", "a Java class"),
        ("security.protocol=SASL_SSL sasl.mechanism=OAUTHBEARER", "fetch no tokens"),
        ("sasl.username=app", "write sasl.jaas.config"),
        ("bootstrap.controllers=a:9093", "set bootstrap.servers"),
    ] {
        let error = client(lines).unwrap_err().to_string();
        assert!(error.contains(remedy), "{lines}: {error}");
    }
    let shared = "security.protocol=SSL ssl.protocol=TLSv1.2 ssl.ca.location=ca.pem linger.ms=5 \
                  ssl.truststore.location=ca.pem ssl.truststore.password=x ssl.key.location=key";
    assert!(client(shared).unwrap().tls.is_some());
}

#[test]
fn a_scram_password_in_the_file_makes_a_user_only_if_nodes_log_in_with_it() {
    let example = "ScramLoginModule required username=admin password=example user_other=example;";
    let more = [
        ("listeners", "SASL_PLAINTEXT://:1,OUTER://:2"),
        ("listener.security.protocol.map", "OUTER:SASL_PLAINTEXT"),
        ("listener.name.outer.scram-sha-512.sasl.jaas.config", example),
    ];
    for protection in load(&SASL, &more).unwrap().security.listeners.into_values() {
        let users = protection.sasl.unwrap().users.into_iter().map(|login| login.user);
        assert_eq!(users.collect::<Vec<_>>(), ["node"]);
    }
}

#[test]
fn a_jaas_file_serves_each_listener_and_client_that_has_no_entry_of_its_own() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = r#"
        Client { org.apache.zookeeper.server.auth.DigestLoginModule required; };
        KafkaServer {
            ScramLoginModule required username="node" password="a";
            PlainLoginModule required user_all="b";
        };
        outer.KafkaServer { PlainLoginModule required user_outer="c"; };
        KafkaClient { ScramLoginModule required username="app" password="d"; };"#;
    std::fs::write(&file, text).unwrap();
    let jaas = (keys::JAAS_FILE, file.path().to_str().unwrap());
    let more = [
        ("listeners", "SASL_PLAINTEXT://:1,OUTER://:2,OWN://:3"),
        ("listener.security.protocol.map", "OUTER:SASL_PLAINTEXT,OWN:SASL_PLAINTEXT"),
        ("sasl.enabled.mechanisms", "SCRAM-SHA-512,PLAIN"),
        ("listener.name.own.plain.sasl.jaas.config", "PlainLoginModule required user_own=e;"),
    ];
    let listeners = load(&[VOTERS, jaas], &more).unwrap().security.listeners;
    let users = ["SASL_PLAINTEXT", "OUTER", "OWN"].map(|name| {
        let users = listeners[name].sasl.iter().flat_map(|sasl| &sasl.users);
        users.map(|login| &*login.user).collect::<Vec<_>>().join(" ")
    });
    assert_eq!(users, ["all node", "outer node", "own node"]);
    let client =
        format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n{}={}", jaas.0, jaas.1);
    let client = Protection::of_client(&Properties::parse(client.as_bytes(), "file").unwrap());
    assert_eq!(client.unwrap().login.unwrap().user, "app");
}

#[test]
fn oauthbearer_needs_signed_tokens_of_a_known_issuer_and_audience() {
    let prefixed = "listener.name.sasl_plaintext.oauthbearer.sasl.oauthbearer.expected.audience";
    let base = [
        SASL[0],
        VOTERS,
        ("sasl.enabled.mechanisms", "OAUTHBEARER"),
        ("sasl.jaas.config", "OAuthBearerLoginModule required clientId=node clientSecret=hunter2;"),
        ("sasl.oauthbearer.jwks.endpoint.url", "file:///etc/keys.json"),
        ("sasl.oauthbearer.expected.issuer", "us"),
        (prefixed, "a, b"),
    ];
    let config = load(&base, &[]).unwrap();
    let listener = &config.security.listeners["SASL_PLAINTEXT"];
    let oauth = listener.sasl.clone().unwrap().oauth.unwrap();
    assert_eq!(oauth.jwks, JwksSource::File("/etc/keys.json".into()));
    assert_eq!((oauth.audiences, &*config.warnings), (vec!["a".into(), "b".into()], &[][..]));
    assert_eq!(listener.login.as_ref().unwrap().mechanism, Mechanism::Scram(ScramHash::Sha512));
    assert!(
        load(&base, &[(base[5].0, ""), ("sasl.oauthbearer.allow.unverified.issuer", "true")])
            .is_ok()
    );
    for (key, value, remedy) in [
        (prefixed, "", "any audience"),
        (base[5].0, "", "any issuer"),
        (base[4].0, "https://app:hunter2@issuer/keys", "must be https://HOST/PATH"),
        (base[3].0, "OAuthBearerLoginModule required;", "add clientId and clientSecret"),
        ("sasl.oauthbearer.jwt.validator.class", "com.example.Validator", "a Java class"),
    ] {
        let error = load(&base, &[(key, value)]).unwrap_err().to_string();
        assert!(error.contains(remedy) && !error.contains("hunter2"), "{key}: {error}");
    }
}

#[test]
fn only_a_cluster_of_one_does_without_a_login() {
    let alone = load(&SASL[..2], &[]).unwrap().security;
    let login = alone.listeners["SASL_PLAINTEXT"].login.as_ref().unwrap();
    assert!(alone.super_users.contains(&format!("User:{}", login.user)));
    let error = load(&SASL[..2], &[VOTERS]).unwrap_err().to_string();
    assert!(error.ends_with(SASL[2].0), "{error}");
}

#[test]
fn a_refusal_names_its_remedy_and_no_secret() {
    let jaas = SASL[2].0;
    for (base, key, value, remedy) in [
        (&TLS, "ssl.keystore.type", "JCEKS", "keytool -importkeystore"),
        (&TLS, "ssl.keystore.location", "", "has no certificate"),
        (&TLS, "ssl.keystore.location", "-----BEGIN hunter2", "put PEM text in ssl.keystore.key"),
        (&TLS, "ssl.client.auth", "yes", "expected none or requested or required"),
        (&TLS, "principal.builder.class", "com.example.Builder", "names a Java class"),
        (&TLS, "http.token", "hunter2", "at least 16"),
        (&TLS, "super.users", "User:a,User:b", "User:admin;User:ops"),
        (&TLS, "authorizer.class.name", "kafka.security.authorizer.AclAuthorizer", AUTHORIZER),
        (&TLS, "security.inter.broker.protocol", "SASL_SSL", "one of the client listeners: SSL"),
        (&SASL, "sasl.enabled.mechanisms", "GSSAPI", "set sasl.enabled.mechanisms"),
        (&SASL, "sasl.enabled.mechanisms", "SCRAM-SHA-512,OAUTHBEARER", "only signed tokens"),
        (&SASL, "sasl.login.class", "com.example.Login", "names a Java class"),
        (&SASL, "delegation.token.secret.key", "hunter2", "use SCRAM"),
        (&TLS, "listener.name.ssl.ssl.trustmanager.algorithm", "Spiffe", "security providers"),
        (&SASL, "sasl.enabled.mechanisms", "PLAIN", "sasl_plaintext.plain.sasl.jaas.config="),
        (&SASL, "sasl.mechanism.inter.broker.protocol", "SCRAM-SHA-256", "add it to sasl.enabled"),
        (&SASL, jaas, "ScramLoginModule required password=hunter2", "must end with `;`"),
        (&SASL, jaas, "ScramLoginModule required password=hunter2;", "both a username and"),
        (&SASL, jaas, "hunter2 required;", "needs ScramLoginModule"),
    ] {
        let error = load(base, &[(key, value)]).unwrap_err().to_string();
        assert!(error.contains(remedy) && !error.contains("hunter2"), "{key}: {error}");
    }
}

#[test]
fn nothing_that_shows_a_nodes_settings_has_a_secret() {
    let more =
        [("ssl.key.password", "hunter2"), ("http.token", "hunter2-hunter2-"), ("MIIhunter2", "")];
    let config = load(&SASL, &more).unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
}
