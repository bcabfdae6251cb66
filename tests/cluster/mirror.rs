//! `corelane mirror` between two clusters. `tests/interop` runs it against Kafka.

use std::fs;
use std::time::{Duration, Instant};

use corelane::ids::LeaderEpoch;
use corelane::wire::batch::stamp;
use corelane::wire::mirror::{self, Run};
use corelane::wire::records::{BatchBuilder, Codec};
use kafka_protocol::ResponseError;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::retention::delete_records;
use crate::security::{
    ADMIN, client_file, connect_as, sasl_client, start_with_admin, with_acls, with_sasl,
};
use crate::support::{
    ALL, Cluster, EARLIEST, Flow, Layout, Process, Producer, batch_of, numbered, padded, wait_for,
    wait_until,
};
use crate::transactions::clients::{abort, begin, commit};
use crate::transactions::{read, small};

const CONTROLLER: i32 = 100;
const CUT_OVER: &str = "--cut-over --quiet-period-ms 0";

fn cluster(nodes: i32) -> Cluster {
    let layout = small(Layout::combined(nodes)).with("group.initial.rebalance.delay.ms=0");
    layout.with("log.cleaner.backoff.ms=50").with("log.segment.delete.delay.ms=0").start()
}

/// The command, without the target's address.
fn mirror(source: &Cluster, flags: &str) -> String {
    format!("mirror --from {} {flags}", source.address(1))
}

/// Waits for a report after the present one, of which `holds`.
#[track_caller]
fn wait_for_report(running: &Process, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let seen = running.stdout().lines().count().max(1);
    wait_for(what, || {
        let stdout = running.stdout();
        let reports = stdout.lines().skip(seen).filter_map(|it| serde_json::from_str(it).ok());
        reports.last().filter(&holds)
    })
}

fn problem_of(report: &Value, name: &str) -> String {
    let topic = report["topics"].as_array().unwrap().iter().find(|it| it["topic"] == name);
    topic.and_then(|topic| topic["problem"].as_str()).unwrap_or_default().into()
}

fn end_of(cluster: &Cluster, topic: &str, partition: i32) -> i64 {
    cluster.connect_leader(topic, partition).high_watermark(topic, partition)
}

#[track_caller]
fn wait_until_copied(source: &Cluster, target: &Cluster, topic: &str, partition: i32) {
    let end = end_of(source, topic, partition);
    wait_until("the copy reaches the source's end", || end_of(target, topic, partition) == end);
}

fn transact(producer: &Producer, topic: &str, value: &str, commits: bool) {
    producer.write(topic, 0, &[value]);
    if commits { commit(producer).unwrap() } else { abort(producer) }
}

fn committed_offset(cluster: &Cluster, group: &str) -> Value {
    let mut tool = cluster.spawn_tool(&format!("groups --describe --group {group} --json"), "");
    tool.wait_exit();
    let rows: Value = serde_json::from_str(&tool.stdout()).unwrap_or_default();
    rows[0]["current_offset"].clone()
}

fn set_offset(cluster: &Cluster, group: &str, offset: i64) {
    let flags = format!("--group {group} --topic orders --to-offset {offset}");
    cluster.run(&format!("groups --reset-offsets {flags} --execute"));
}

/// Starts a mirror, and waits until it has caught up.
fn follow(source: &Cluster, target: &Cluster, flags: &str) -> Process {
    let running = target.spawn_tool(&mirror(source, &format!("--json {flags}")), "");
    wait_for_report(&running, "it has caught up", |report| report["lag"] == 0);
    running
}

fn write_keys(producer: &Producer, round: usize) {
    for key in 0..20 {
        let key = if key % 5 == 0 { format!("once-{round}-{key}") } else { format!("key-{key}") };
        producer.send("table", Some(0), Some(&key), &padded("value", round..round + 1, 300)[0]);
    }
    assert!(producer.flush().iter().all(Result::is_ok));
}

#[test]
fn records_keep_their_offsets_through_crashes_compaction_and_the_cut_over() {
    let (mut source, mut target) = (cluster(1), cluster(3));
    let compacted =
        ["cleanup.policy=compact", "internal.segment.bytes=4000", "min.cleanable.dirty.ratio=0"];
    source.create_topic("orders", 2, 1, &["max.message.bytes=4000000", "retention.ms=987654321"]);
    source.create_topic("table", 1, 1, &compacted);
    source.create_topic("payments", 1, 1, &[]);
    let settings = ["enable.idempotence=true", "compression.type=lz4", "message.max.bytes=4000000"];
    let (producer, keyed) =
        (source.producer(&settings), source.producer(&["batch.num.messages=1"]));
    producer.write("orders", 0, &numbered("early", 0..30));
    producer.write("orders", 1, &numbered("deleted", 0..7));
    let mut leader = source.connect_leader("orders", 0);
    assert_eq!(delete_records(&mut leader, 2, 0, 12), Ok(12));
    assert_eq!(delete_records(&mut leader, 2, 1, 7), Ok(7));
    leader.produce("orders", 0, ALL, &[&"x".repeat(3_000_000)]).unwrap();
    (0..5).for_each(|round| write_keys(&keyed, round));
    wait_until("the source has gaps", || source.records("table", 0).len() < 70);
    let payer = begin(&source, &[]);
    transact(&payer, "payments", "aborted", false);
    transact(&payer, "payments", "paid", true);
    source.run("groups --reset-offsets --group billing --topic orders:0 --to-offset 20 --execute");

    let mut running = target.spawn_tool(&mirror(&source, "--json"), "");
    wait_for_report(&running, "it has caught up", |it| it["lag"] == 0 && it["groups"] == 1);
    assert_eq!(target.records("orders", 0), source.records("orders", 0));
    wait_until("the group's offset is copied", || committed_offset(&target, "billing") == 20);
    let mut copy = target.connect_leader("orders", 0);
    assert_eq!(copy.produce("orders", 0, ALL, &["intruder"]), Err(ResponseError::PolicyViolation));
    // The marker of a refused transaction must take none of the source's offsets.
    let intruder = begin(&target, &[]);
    intruder.send("payments", Some(0), None, "intruder");
    assert!(intruder.flush()[0].is_err());
    abort(&intruder);

    // Each side and the mirror itself die in turn, and records arrive in between.
    let victim = target.leader("table", 0);
    payer.write("payments", 0, &["spans a crash"]);
    wait_until_copied(&source, &target, "payments", 0);
    target.kill(victim);
    (5..10).for_each(|round| write_keys(&keyed, round));
    wait_until_copied(&source, &target, "table", 0);
    running.signal(Signal::KILL);
    commit(&payer).unwrap();
    source.run("topics --alter --topic orders --partitions 3");
    source.run("configs --alter --topic orders --add-config retention.ms=-1");
    target.kill_all();
    target.start_all();
    let mut running = target.spawn_tool(&mirror(&source, "--json"), "");
    wait_for_report(&running, "it has caught up again", |it| it["lag"] == 0);
    source.kill(1);
    wait_for_report(&running, "it names the outage", |it| it["lag"].is_null());
    source.start(1);
    producer.write("orders", 0, &numbered("late", 0..30));
    source.connect_leader("orders", 2).produce("orders", 2, ALL, &["in a new partition"]).unwrap();
    transact(&payer, "payments", "aborted again", false);
    wait_until("the copy is compacted", || target.records("table", 0).len() < 100);
    wait_until("the last marker is written", || end_of(&source, "payments", 0) == 8);

    target.run(&mirror(&source, "--verify"));
    assert!(target.run(&mirror(&source, CUT_OVER)).stdout.contains("opened 3 topics"));
    assert!(running.wait_exit().success());
    assert!(target.run("topics --describe --topic orders").stdout.contains("retention.ms=-1"));
    for partition in 0..3 {
        assert_eq!(target.records("orders", partition), source.records("orders", partition));
    }
    let mut emptied = target.connect_leader("orders", 1);
    assert_eq!(emptied.offset_at("orders", 1, EARLIEST).unwrap().0, 7);
    assert_eq!(emptied.produce("orders", 1, ALL, &["next"]), Ok(7));
    // Both clusters issue the same producer ids, and a new producer starts at sequence 0.
    let fresh = target.producer(&["enable.idempotence=true"]);
    assert_eq!(fresh.write("orders", 0, &numbered("fresh", 0..30))[0].offset, 61);
    transact(&intruder, "payments", "moved", true);
    target.wait_until_whole("payments");
    target.kill(target.leader("payments", 0));
    wait_until("only the committed records are read", || {
        read(&target, ("payments", 0), "read_committed") == ["paid", "spans a crash", "moved"]
    });
    assert_eq!(read(&target, ("payments", 0), "read_uncommitted").len(), 5);
    target.run(&mirror(&source, "--verify"));
}

#[test]
fn a_cut_over_waits_for_a_still_source_and_names_late_records() {
    let (source, target) = (cluster(1), cluster(1));
    source.create_topic("orders", 1, 1, &[]);
    let producer = begin(&source, &[]);
    producer.write("orders", 0, &["first"]);
    let refusal = target.refusal(&mirror(&source, CUT_OVER));
    assert!(refusal.contains("transaction is open") && refusal.contains("orders-0"), "{refusal}");
    commit(&producer).unwrap();
    wait_until("the marker is written", || end_of(&source, "orders", 0) == 2);

    source.run("groups --reset-offsets --group billing --topic orders --to-earliest --execute");
    let mut member = source.spawn_tool("consume --topic orders --group billing", "");
    member.wait_for_line("first");
    let refusal = target.refusal(&mirror(&source, CUT_OVER));
    assert!(refusal.contains("have members") && refusal.contains("billing"), "{refusal}");
    member.signal(Signal::INT);
    member.wait_exit();

    let mut leader = source.connect_leader("orders", 0);
    let mut waiting = target.spawn_tool(&mirror(&source, "--cut-over --quiet-period-ms 60000"), "");
    wait_until("it refuses", || {
        leader.produce("orders", 0, ALL, &["more"]).unwrap();
        waiting.exit_status().is_some()
    });
    assert!(waiting.stderr().contains("still arriving"), "{}", waiting.stderr());

    // A consumer that assigns itself its partitions commits without being a member.
    let mut waiting = target.spawn_tool(&mirror(&source, "--cut-over --quiet-period-ms 3000"), "");
    waiting.wait_for_line("lag");
    waiting.pause();
    set_offset(&source, "billing", 3);
    waiting.signal(Signal::CONT);
    assert!(waiting.wait_exit().code() == Some(1) && waiting.stderr().contains("still committing"));
    let refused = target.connect(1).produce("orders", 0, ALL, &["early"]);
    assert_eq!(refused, Err(ResponseError::PolicyViolation));

    let mut hasty = target.spawn_tool(&mirror(&source, "--cut-over --quiet-period-ms 3000"), "");
    hasty.wait_for_line("opened 1");
    hasty.pause();
    let late = leader.produce("orders", 0, ALL, &["late", "later"]).unwrap();
    hasty.signal(Signal::CONT);
    assert_eq!(hasty.wait_exit().code(), Some(1));
    let offsets = format!("offsets {late} to {}", late + 1);
    assert!(hasty.stderr().contains(&format!("orders-0: {offsets} (not copied)")));
    let lack = format!("orders-0 lacks {offsets}");
    assert!(target.refusal(&mirror(&source, CUT_OVER)).contains(&lack));
    assert!(target.run(&mirror(&source, "--dry-run")).stdout.contains(&lack));
    assert_eq!(committed_offset(&target, "billing"), committed_offset(&source, "billing"));
    let taken = target.connect_leader("orders", 0).produce("orders", 0, ALL, &["new", "newer"]);
    assert_eq!(taken, Ok(late));
    assert!(target.refusal(&mirror(&source, CUT_OVER)).contains("orders-0 has other records"));
    let mut verify = target.spawn_tool(&mirror(&source, "--verify"), "");
    assert_eq!(verify.wait_exit().code(), Some(1));
    assert!(verify.stdout().contains(&format!("the records at offset {late} differ")));
}

#[test]
fn a_group_follows_a_reset_but_keeps_what_it_has_read_here() {
    let (source, target) = (cluster(1), cluster(1));
    source.create_topic("orders", 1, 1, &[]);
    source.producer(&[]).write("orders", 0, &numbered("order", 0..10));
    ["moved", "reset"].into_iter().for_each(|group| set_offset(&source, group, 5));
    let mut running = follow(&source, &target, "");
    wait_until("both are copied", || committed_offset(&target, "reset") == 5);
    // Like many consumers, this names no leader epoch.
    set_offset(&target, "moved", 8);
    set_offset(&source, "reset", 2);
    wait_until("the reset is copied", || committed_offset(&target, "reset") == 2);
    wait_until("it warns", || running.stderr().contains("\"moved\" keeps offset 8 of orders-0"));
    target.run(&mirror(&source, CUT_OVER));
    assert!(running.wait_exit().success());
    assert_eq!(committed_offset(&target, "moved"), 8);

    // Running it again passes only while the source has nothing more.
    assert!(target.run(&mirror(&source, CUT_OVER)).stdout.contains("opened 0 topics"));
    set_offset(&source, "reset", 4);
    let refusal = target.refusal(&mirror(&source, CUT_OVER));
    assert!(refusal.contains("\"reset\" is at offset 4 of orders-0"), "{refusal}");
    source.run("topics --delete --topic orders");
    source.create_topic("orders", 1, 1, &[]);
    assert!(target.refusal(&mirror(&source, CUT_OVER)).contains("created it again"));
}

#[test]
fn what_a_running_mirror_copies_during_the_cut_over_is_named_and_left_stable() {
    let layout = small(Layout::separate(1, 1)).with("broker.session.timeout.ms=60000");
    let (source, mut target) = (cluster(1), layout.start());
    source.create_topic("orders", 1, 1, &[]);
    let (mut leader, producer) = (source.connect_leader("orders", 0), begin(&source, &[]));
    leader.produce("orders", 0, ALL, &["first"]).unwrap();
    let running = follow(&source, &target, "");

    // Without its controller, the cut-over waits between its last look and the opening.
    target.pause(CONTROLLER);
    let mut cut_over = target.spawn_tool(&mirror(&source, CUT_OVER), "");
    cut_over.wait_for_line("the source is still");
    cut_over.pause();
    leader.produce("orders", 0, ALL, &["copied"]).unwrap();
    producer.write("orders", 0, &["undecided"]);
    wait_until_copied(&source, &target, "orders", 0);
    drop(running);
    leader.produce("orders", 0, ALL, &["left behind"]).unwrap();
    target.resume(CONTROLLER);
    cut_over.signal(Signal::CONT);

    assert_eq!(cut_over.wait_exit().code(), Some(1));
    for line in ["1 to 2 (copied)", "3 to 3 (not copied)", "from offset 2, aborted here"] {
        assert!(cut_over.stderr().contains(line), "{}", cut_over.stderr());
    }
    target.connect(1).produce("orders", 0, ALL, &["after"]).unwrap();
    assert_eq!(read(&target, ("orders", 0), "read_committed"), ["first", "copied", "after"]);
}

#[test]
fn appends_in_flight_survive_crashes_and_the_source_may_fail_over() {
    let (mut source, mut target) = (cluster(3), cluster(1));
    source.create_topic_on("orders", &[2, 3, 1], &[]);
    let producer = source.producer(&["enable.idempotence=true"]);
    let leave_in_flight = |target: &mut Cluster, running: &Process, prefix| {
        target.pause(1);
        producer.write("orders", 0, &numbered(prefix, 0..50));
        wait_for_report(running, "it lags", |it| it["topics"][0]["lag"].as_i64() > Some(0));
    };
    let running = follow(&source, &target, "");
    leave_in_flight(&mut target, &running, "lost with the target");
    target.kill(1);
    target.start(1);
    wait_until_copied(&source, &target, "orders", 0);
    wait_for_report(&running, "it has caught up", |report| report["lag"] == 0);
    leave_in_flight(&mut target, &running, "sent by a dead mirror");
    drop(running);
    target.resume(1);

    let running = follow(&source, &target, "");
    source.kill(2);
    producer.write("orders", 0, &numbered("from the new leader", 0..50));
    wait_until_copied(&source, &target, "orders", 0);
    assert_eq!(target.records("orders", 0), source.records("orders", 0));
    assert_eq!(end_of(&target, "orders", 0), 150);

    target.run("topics --alter --topic orders --partitions 2");
    wait_for_report(&running, "it names the extra partition", |report| {
        problem_of(report, "orders").contains("the copy has 2 partitions, and the source only 1")
    });
}

#[test]
fn of_two_open_transactions_the_one_whose_marker_was_deleted_is_aborted() {
    let (source, target) = (cluster(1), cluster(1));
    source.create_topic("orders", 1, 1, &[]);
    let producers = ["a", "b", "c"].map(|id| begin(&source, &[&format!("transactional.id={id}")]));
    producers.iter().for_each(|producer| drop(producer.write("orders", 0, &["deleted"])));
    drop(follow(&source, &target, ""));
    let end = |index: usize, end| {
        commit(&producers[index]).unwrap();
        wait_until("the marker is written", || end_of(&source, "orders", 0) == end);
    };
    end(2, 4);
    assert_eq!(delete_records(&mut source.connect_leader("orders", 0), 2, 0, 4), Ok(4));
    producers[1].write("orders", 0, &["kept"]);
    end(1, 6);

    let _running = follow(&source, &target, "");
    end(0, 7);
    wait_until_copied(&source, &target, "orders", 0);
    assert_eq!(read(&target, ("orders", 0), "read_committed"), ["kept"]);
}

#[test]
fn a_marker_that_the_source_has_deleted_leaves_no_transaction_open() {
    let (source, target) = (cluster(1), cluster(1));
    source.create_topic("orders", 1, 1, &[]);
    let producer = begin(&source, &[]);
    producer.write("orders", 0, &["deleted"]);
    drop(follow(&source, &target, ""));
    commit(&producer).unwrap();
    wait_until("the marker is written", || end_of(&source, "orders", 0) == 2);
    let mut leader = source.connect_leader("orders", 0);
    leader.produce("orders", 0, ALL, &["deleted too", "kept"]).unwrap();
    assert_eq!(delete_records(&mut leader, 2, 0, 3), Ok(3));

    let warnings = target.run(&mirror(&source, CUT_OVER)).stderr;
    assert!(warnings.contains("deleted offsets 1 to 2"), "{warnings}");
    assert_eq!(read(&target, ("orders", 0), "read_committed"), ["kept"]);
}

#[test]
fn a_failing_topic_is_named_and_a_forced_cut_over_says_what_may_be_missing() {
    let (mut source, target) = (cluster(1), cluster(1));
    let write = |source: &Cluster, topic, values: &[&str]| {
        source.connect_leader(topic, 0).produce(topic, 0, ALL, values).unwrap();
    };
    for topic in ["cut", "healthy", "recreated", "regrown", "taken"] {
        source.create_topic(topic, 1, 1, &[]);
        write(&source, topic, &["first"]);
    }
    target.create_topic("taken", 1, 1, &[]);
    let (data, backup) = (source.data_dir(1), source.scratch.join("backup"));
    source.stop(1);
    let copied = std::process::Command::new("cp").arg("-a").args([&data, &backup]).status();
    assert!(copied.unwrap().success());
    source.start(1);
    ["cut", "regrown"].into_iter().for_each(|topic| write(&source, topic, &["lost"]));
    let mut earlier = follow(&source, &target, "--exclude-topic taken");

    source.stop(1);
    wait_for_report(&earlier, "it names the side that is down", |report| {
        problem_of(report, "healthy").starts_with("in the source")
    });
    earlier.pause();
    fs::remove_dir_all(&data).and_then(|()| fs::rename(&backup, &data)).unwrap();
    source.start(1);
    ["other", "and more"].into_iter().for_each(|value| write(&source, "regrown", &[value]));
    source.run("topics --delete --topic recreated");
    source.create_topic("recreated", 1, 1, &[]);
    write(&source, "recreated", &["new"]);
    earlier.signal(Signal::CONT);
    let running = target.spawn_tool(&mirror(&source, "--json"), "");
    let expected = [
        ("cut", "ends before offset 2"),
        ("recreated", "created it again"),
        ("regrown", "other records before offset 2"),
        ("taken", "which is no mirror"),
    ];
    for (process, expected) in [(&running, &expected[..]), (&earlier, &expected[..3])] {
        wait_for_report(process, "it names each topic's problem", |report| {
            expected.iter().all(|(topic, problem)| problem_of(report, topic).contains(problem))
        });
    }
    assert!(running.stdout().lines().next().unwrap().contains("topic taken"));
    assert!(target.refusal(&mirror(&source, CUT_OVER)).contains("cannot be copied"));
    let producer = begin(&source, &[]);
    producer.write("healthy", 0, &["undecided"]);
    wait_until_copied(&source, &target, "healthy", 0);
    assert_eq!(target.values("regrown", 0), ["first", "lost"]);

    let rows = target.run_json(&mirror(&source, "--cut-over --force --topic re.*"));
    let columns = |row: &Value| json!([row["missing_from"], row["source_end"], row["source_was"]]);
    assert_eq!(columns(&rows[0]), json!([0, 1, "created again"]));
    assert_eq!(columns(&rows[1]), json!([0, 3, "truncated"]));

    source.kill(1);
    let mut opened = target.run_json("mirror --cut-over --force --topic healthy");
    assert!(opened[0]["last_record"].take().is_string());
    let row = json!({"topic": "healthy", "partition": 0, "missing_from": 2, "source_end": null,
        "source_was": null, "last_record": null, "aborted": 1});
    assert_eq!(opened, json!([row]));
    write(&target, "healthy", &["after"]);
    assert_eq!(read(&target, ("healthy", 0), "read_committed"), ["first", "after"]);
    let refused = target.connect(1).produce("cut", 0, ALL, &["after"]);
    assert_eq!(refused, Err(ResponseError::PolicyViolation));
}

#[test]
fn a_forced_cut_over_opens_what_it_can_but_never_the_copies_of_two_sources() {
    let mut target = Layout::separate(2, 1).start();
    for (name, broker, source) in [("down", 2, "a"), ("other", 1, "b"), ("up", 1, "a")] {
        let origin = format!("mirror.source={source}/id");
        target.create_topic_on(name, &[broker], &["mirror.active=true", &origin]);
    }
    target.stop(2);
    let refusal = target.refusal("mirror --cut-over --force --from mistyped");
    assert!(refusal.contains("\"mistyped\"") && refusal.contains("from 2 clusters"), "{refusal}");
    let refusal = target.refusal("mirror --cut-over --force --exclude-topic other");
    assert!(refusal.contains("opened 1 topics") && refusal.contains("\n  down: "), "{refusal}");
    let written = ["up", "other"].map(|name| target.connect(1).produce(name, 0, ALL, &["new"]));
    assert_eq!(written, [Ok(0), Err(ResponseError::PolicyViolation)]);
}

#[test]
fn a_mirrors_open_transactions_count_against_the_limit_on_producers() {
    // That is room for 16,384 producers.
    let cluster = Layout::combined(1).with("shard.memory.bytes=16777216").start();
    cluster.create_topic("orders", 1, 1, &["mirror.active=true"]);
    let mut leader = cluster.connect_leader("orders", 0);
    let mut open = |ids: std::ops::Range<i64>| {
        let mut run = Vec::new();
        for id in ids.clone() {
            let mut builder = BatchBuilder::new(Codec::None);
            builder.producer(mirror::copied_producer(id), 0, 0).transactional();
            let mut batch = builder.push(0, None, None, &[]).finish().to_vec();
            stamp(&mut batch, id, LeaderEpoch(0));
            run.extend(batch);
        }
        leader.produce_batch("orders", 0, mirror::ACKS, Run::encode(run, ids.start))
    };
    assert_eq!(open(0..16_000), Ok(16_000));
    assert_eq!(open(16_000..16_385), Err(ResponseError::NotEnoughReplicas));
    assert_eq!(open(16_000..16_384), Ok(16_384));
}

#[test]
fn acls_and_quotas_are_copied_and_only_an_administrator_writes_at_given_offsets() {
    let secured =
        || start_with_admin(with_acls(with_sasl(Layout::combined(1), "SASL_PLAINTEXT", &["app"])));
    let (source, target) = (secured(), secured());
    let grant = "--allow-principal User:app --operation Write --topic orders";
    source.run(&format!("topics {ADMIN} --create --topic orders"));
    source.run(&format!("acls {ADMIN} --add {grant}"));
    source.run(&format!("quotas {ADMIN} --user app --producer-byte-rate 1000000"));
    source.run_with_input(&format!("users {ADMIN} --add billing"), "secret\n");
    let lines = padded("line", 0..300, 1000).join("\n") + "\n";
    source.run_with_input(&format!("produce {ADMIN} --topic orders"), &lines);

    let flags = format!("{ADMIN} --from-config admin.properties");
    let listed = target.run(&mirror(&source, &format!("{flags} --dry-run"))).stdout;
    assert!(listed.contains("the SCRAM passwords of billing"), "{listed}");
    assert_eq!(target.run(&format!("topics {ADMIN} --list")).stdout, "");
    let began = Instant::now();
    let running =
        target.spawn_tool(&mirror(&source, &format!("{flags} --json --throttle 100K")), "");
    wait_for_report(&running, "it has caught up", |report| report["lag"] == 0);
    assert!(began.elapsed() > Duration::from_millis(2500), "it was not throttled");
    let are_equal = |list: &str| {
        let [theirs, ours] = [&source, &target].map(|it| it.run(&format!("{list} {ADMIN}")).stdout);
        theirs == ours
    };
    wait_until("both are copied", || are_equal("acls --list") && are_equal("quotas --list"));

    let probe = |user| {
        let run = Run::encode(Vec::new(), 0);
        connect_as(&target, user).produce_batch("orders", 0, mirror::ACKS, run)
    };
    assert_eq!(
        [probe("admin"), probe("app")],
        [Ok(300), Err(ResponseError::ClusterAuthorizationFailed)]
    );
    let after_a_hole = Run::encode(Vec::new(), 301);
    let refused =
        connect_as(&target, "admin").produce_batch("orders", 0, mirror::ACKS, after_a_hole);
    assert_eq!(refused, Err(ResponseError::OutOfOrderSequenceNumber));
    source.run(&format!("acls {ADMIN} --remove --force {grant}"));
    wait_until("the ACL is removed here too", || are_equal("acls --list"));

    // All rights to a topic are not enough to end its mirror, or to take records out of it.
    let everything = "--allow-principal User:app --operation All --resource-pattern-type prefixed";
    target.run(&format!("acls {ADMIN} --add {everything} --topic orders"));
    let app =
        client_file(&target, "app", &sasl_client("SASL_PLAINTEXT", "PLAIN", "app", "app-secret"));
    target.run(&format!("configs {app} --alter --topic orders --add-config mirror.active=true"));
    for change in [
        "configs --alter --topic orders --delete-config mirror.active",
        "configs --alter --topic orders --add-config mirror.source=a/b",
        "topics --create --topic orders-2 --config mirror.active=true",
    ] {
        let refusal = target.refusal(&format!("{change} {app}"));
        assert!(refusal.contains("CLUSTER_AUTHORIZATION_FAILED"), "{refusal}");
    }
    let deleted = delete_records(&mut connect_as(&target, "app"), 2, 0, 1);
    assert_eq!(deleted, Err(ResponseError::ClusterAuthorizationFailed));

    source.run(&format!("acls {ADMIN} --add {}", grant.replace("allow", "deny")));
    let warnings = target.run(&mirror(&source, &format!("{flags} {CUT_OVER}"))).stderr;
    assert!(
        warnings.contains("keeps a producer out") && warnings.contains("User:app"),
        "{warnings}"
    );
}

#[test]
fn an_old_leader_drops_what_it_has_in_a_gap_of_the_new_leaders_log() {
    let mut cluster =
        Layout::separate(2, 1).proxied().with("replica.lag.time.max.ms=600000").start();
    cluster.create_topic_on("table", &[1, 2], &["mirror.active=true"]);
    let run = |follows, base, value| {
        let mut batch = batch_of(&[value]).to_vec();
        stamp(&mut batch, base, LeaderEpoch(0));
        Run::encode(batch, follows)
    };
    let mut leader = cluster.connect_leader("table", 0);
    for _retry in 0..2 {
        assert_eq!(leader.produce_batch("table", 0, mirror::ACKS, run(0, 0, "first")), Ok(1));
    }
    cluster.set_flow(2, 1, Flow::Stall);
    leader.send_produce("table", 0, mirror::ACKS, run(1, 3, "since compacted"));
    wait_until("the leader has it", || cluster.connect(1).log_end("table") == 4);
    cluster.stop(1);

    let mut leader = cluster.connect_leader("table", 0);
    assert_eq!(leader.produce_batch("table", 0, mirror::ACKS, run(1, 9, "last")), Ok(10));
    cluster.set_flow(2, 1, Flow::Pass);
    cluster.start(1);
    cluster.wait_for_isr("table", &[1, 2]);
    assert_eq!(cluster.values("table", 0), ["first", "last"]);
    cluster.assert_same_segments("table", &[1, 2]);
}
