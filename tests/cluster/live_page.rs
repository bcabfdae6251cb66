//! What the live page shows, and to whom. `tests/interop/test_live_page.py` has it in a browser.

use corelane::client::Client;
use regex_lite::Regex;

use crate::monitoring::{address, exchange, get};
use crate::security::{ADMIN, start_with_admin, with_acls, with_sasl};
use crate::support::{ALL, Layout, wait_until};

const TOKEN: &str = "Authorization: Bearer 0123456789abcdef\r\n";

/// The headers of a browser that has `host` in its address bar.
fn browser(host: &str) -> String {
    format!("Host: {host}\r\nConnection: keep-alive\r\n")
}

/// The text of each cell in a section's table.
pub fn rows(address: &str, path: &str, section: &str) -> Vec<Vec<String>> {
    let (page, tag) = (get(address, path).1, Regex::new("<[^>]*>").unwrap());
    let section = page.split(&format!("<section id=\"{section}\">")).nth(1).unwrap_or_default();
    let body = section.split("</section>").next().unwrap().split("<tbody>").nth(1);
    let cells = |row: &str| {
        row.split_terminator("</td>").map(|cell| tag.replace_all(cell, "").into()).collect()
    };
    let rows = body.unwrap_or_default().split("</tbody>").next().unwrap();
    rows.split_terminator("</tr>").map(cells).collect()
}

/// The status, and the values of the records that are shown.
fn records(address: &str, headers: &str, form: &str) -> (u16, Vec<String>) {
    let length = form.len();
    let request = format!(
        "POST /topic?name=orders HTTP/1.1\r\n{headers}Content-Length: {length}\r\n\r\n{form}"
    );
    let reply = exchange(address, request.as_bytes());
    assert!(!reply.contains("-secret"), "it repeats a password: {reply}");
    let value = Regex::new(r#"class="value"><code dir="ltr">([^<]*)"#).unwrap();
    (reply[9..12].parse().unwrap(), value.captures_iter(&reply).map(|it| it[1].into()).collect())
}

fn shown(values: &[&str]) -> (u16, Vec<String>) {
    (200, values.iter().map(|&value| value.into()).collect())
}

const REFUSED: (u16, Vec<String>) = (403, Vec::new());

#[test]
fn groups_are_listed_by_lag_and_the_last_can_be_reached() {
    let mut cluster = Layout::combined(1).with("offsets.topic.num.partitions=1").start();
    let topics = ["a", "b", "c", "d", "e", "f"];
    for topic in topics {
        cluster.create_topic(topic, 1, 1, &[]);
        cluster.connect(1).produce(topic, 0, ALL, &["order"; 9]).unwrap();
    }
    let mut client = Client::connect(&cluster.bootstrap_servers(), Default::default()).unwrap();
    let offsets = |e, f| topics.map(|topic| (topic.into(), 0)).into_iter().zip([9, 9, 9, 9, e, f]);
    for group in 0..204 {
        client.group_admin().commit(&format!("g{group:03}"), &offsets(9, 9).collect()).unwrap();
    }
    client.group_admin().commit("late", &offsets(7, 2).collect()).unwrap();

    let address = address(&mut cluster, 1);
    let names = |path| rows(&address, path, "groups").into_iter().map(|row| row[0].clone());
    wait_until("the page has the groups", || names("/").next().is_some_and(|it| it == "late"));
    let first = &rows(&address, "/", "groups")[0];
    assert_eq!(first[5..], ["9", "f: 7, e: 2, a: 0, b: 0, c: 0 and 1 more"]);
    assert!(names("/groups?groups.page=5").eq(["g199", "g200", "g201", "g202", "g203"]));
    assert!(names("/groups?groups.page=99999").eq(names("/groups?groups.page=5")));
    assert!(names("/groups?groups.find=G203").eq(["g203"]));
    assert_eq!(rows(&address, "/group?name=late", "topics").len(), 6);
    assert_eq!(rows(&address, "/topic?name=e", "groups")[0][5], "2");
    assert_eq!(get(&address, "/group?name=early").0, 404);
}

#[test]
fn an_open_node_shows_records_and_clients_only_on_its_own_machine_and_origin() {
    let mut cluster = Layout::combined(1).start();
    cluster.create_topic("orders", 2, 1, &[]);
    cluster.connect(1).produce("orders", 0, ALL, &["first", "second"]).unwrap();
    let at = address(&mut cluster, 1);
    let local = browser(&at);
    assert_eq!(records(&at, &local, ""), shown(&["second", "first"]));
    assert_eq!(records(&at, &local, "partition=1"), shown(&[]));
    let statuses = ["partition=2", "partition=-1", "partition=x", &"a".repeat(9000)];
    assert_eq!(statuses.map(|form| records(&at, &local, form).0), [404, 404, 400, 413]);

    let sees_clients = |headers: &str| {
        let reply = exchange(&at, format!("GET /traffic HTTP/1.1\r\n{headers}\r\n").as_bytes());
        reply.contains(r#"<section id="connections">"#)
    };
    assert!(sees_clients(&local));
    assert!(sees_clients(&format!("{local}Referer: http://{at}/topics\r\n")));
    let port = at.rsplit(':').next().unwrap();
    let proxied = format!("{local}X-Forwarded-For: 192.0.2.7\r\n");
    for headers in [
        String::new(),
        proxied.clone(),
        browser(&format!("other.example:{port}")),
        // Proxies that keep the host.
        browser(&format!("192.0.2.1:{port}")),
        browser("localhost:1"),
        // Proxies that rewrite it.
        format!("Host: {at}\r\nConnection: close\r\n"),
        format!("Host: {at}\r\n"),
        format!("{local}Referer: http://proxy.example/\r\n"),
        format!("{local}Origin: http://proxy.example\r\n"),
    ] {
        assert_eq!(records(&at, &headers, ""), REFUSED, "{headers}");
        assert!(!sees_clients(&headers), "{headers}");
    }

    for (setting, expected) in [("all", shown(&["second", "first"])), ("none", REFUSED)] {
        cluster.stop(1);
        cluster.set(1, &format!("http.records={setting}"));
        cluster.start(1);
        let at = address(&mut cluster, 1);
        for headers in [&browser(&at), &proxied] {
            wait_until("it obeys the setting", || records(&at, headers, "") == expected);
        }
        for header in ["Origin: http://localhost:1", "Origin: null", "Sec-Fetch-Site: same-site"] {
            let headers = format!("{}{header}\r\n", browser(&at));
            assert_eq!(records(&at, &headers, ""), REFUSED, "{header}");
        }
        assert_eq!(records(&at, "Host: other.example\r\n", ""), REFUSED);
    }
}

#[test]
fn a_secured_node_shows_records_only_to_a_user_who_may_read_them() {
    let layout = with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["reader", "writer"]);
    let mut cluster = start_with_admin(with_acls(layout).with("http.token=0123456789abcdef"));
    cluster.run(&format!("topics --create --topic orders --partitions 1 {ADMIN}"));
    cluster.run_with_input(&format!("produce --topic orders {ADMIN}"), "private\n");
    for rule in ["Read --allow-principal User:reader", "Write --allow-principal User:writer"] {
        cluster.run(&format!("acls --add --topic orders --operation {rule} {ADMIN}"));
    }
    let at = address(&mut cluster, 1);
    let token = browser(&at) + TOKEN;
    let reader = "user=reader&password=reader-secret";
    wait_until("the reader sees it", || records(&at, &token, reader) == shown(&["private"]));
    assert_eq!(records(&at, &browser(&at), reader), (401, Vec::new()));
    for form in [
        "",
        "user=admin",
        "user=admin&password=0123456789abcdef",
        "user=reader&password=wrong",
        "user=writer&password=writer-secret",
        "access=anonymous+on+PLAINTEXT",
    ] {
        assert_eq!(records(&at, &token, form), REFUSED, "{form}");
    }
}

#[test]
fn an_acl_that_names_a_host_is_held_against_the_visitors_address() {
    let layout = with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["reader"]);
    let layout = layout.with("http.token=0123456789abcdef").with("http.listener=[::1]:0");
    let mut cluster = start_with_admin(with_acls(layout));
    cluster.run(&format!("topics --create --topic orders --partitions 1 {ADMIN}"));
    cluster.run_with_input(&format!("produce --topic orders {ADMIN}"), "private\n");
    let at = address(&mut cluster, 1);
    let allow = |host: &str| {
        let rule = format!("--operation Read --allow-principal User:reader --allow-host {host}");
        cluster.run(&format!("acls --add --topic orders {rule} {ADMIN}"));
    };
    let token = browser(&at) + TOKEN;
    let reader = "user=reader&password=reader-secret";
    // The node reaches its listener from this address, and the visitor comes from ::1.
    allow("127.0.0.1");
    assert_eq!(records(&at, &token, reader), REFUSED);
    allow("::1");
    wait_until("the reader sees it", || records(&at, &token, reader) == shown(&["private"]));
}
