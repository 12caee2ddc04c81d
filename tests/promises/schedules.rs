//! `[[schedule]]`: when ticks run, and what is written of them.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::gateway::{schedule, time_of};
use crate::support::http::Served;
use crate::support::registry::each;
use crate::support::{Fixture, assert_holds, eventually, needs};

const OFTEN: &str = "every = '50ms'\nto = ['log']";
const NO_ANSWER: &str = "exit_codes.1 = 'NO_ANSWER'";

fn records_of(place: &Fixture, name: &str) -> Vec<Value> {
    let mut records = place.audit(&[]);
    records.retain(|record| record["caller"] == format!("schedule:{name}"));
    records
}

fn total(records: &[Value], pointer: &str) -> usize {
    let counts = records
        .iter()
        .filter_map(|record| record.pointer(pointer)?.as_u64());
    counts.sum::<u64>() as usize
}

fn wait_for_more(place: &Fixture, name: &str, more: usize) {
    let before = place.messages(name).len();
    eventually(|| place.messages(name).len() >= before + more);
}

#[test]
fn a_message_is_the_result_with_its_name_and_time_and_without_the_skills_log() {
    let place = Fixture::empty();
    place.publish("1.0.0", "echo private >&2; cat", "", &[]);
    // The first tick does not wait for a whole period.
    place.configure(&schedule(
        "meter-2",
        "every = '1d'\ninput = { unit = 2 }\nto = ['log']",
    ));
    let server = place.serve(&[]);
    eventually(|| !place.messages("meter-2").is_empty());
    server.stop();
    let message = &place.messages("meter-2")[0];
    assert_eq!(message["payload"], json!({"unit": 2}));
    assert_eq!(message.get("stderr"), None);
    let record = &records_of(&place, "meter-2")[0];
    for key in ["time", "execution_id"] {
        assert_eq!(message[key], record[key]);
    }

    // A restart is no reason for another tick.
    let server = place.serve(&[]);
    eventually(|| !server.logged("scheduled").is_empty());
    let next = time_of(&json!({"time": server.logged("scheduled")[0]["next"]}));
    assert!((86_390_000..=86_400_001).contains(&(next - time_of(message))));
}

#[test]
fn changes_are_recorded_and_repeats_are_counted_failures_too() {
    let place = Fixture::empty();
    place.publish("1.0.0", r#"[ ! -e "$RUNS" ] && echo 1"#, NO_ANSWER, &[]);
    place.configure(
        &[
            schedule("a", OFTEN),
            schedule("all", &format!("{OFTEN}\nrecord = 'all'")),
        ]
        .concat(),
    );
    let server = place.serve(&[]);
    wait_for_more(&place, "a", 4);
    place.write("shared/runs", "");
    wait_for_more(&place, "a", 5);
    fs::remove_file(place.path("shared/runs")).unwrap();
    wait_for_more(&place, "a", 5);
    let logged = server
        .logged("call")
        .into_iter()
        .filter(|line| line["caller"] == "schedule:a");
    assert_eq!(logged.count(), 3);
    server.stop();

    let records = records_of(&place, "a");
    assert_eq!(
        each(&records, "kind"),
        json!(["call", "count", "call", "count", "call", "count"])
    );
    let code = records[2]["code"].as_str().unwrap();
    let messages = place.messages("a");
    let failed = messages
        .iter()
        .filter(|message| message["error"]["code"] == code)
        .count();
    assert_eq!(
        total(&records, &format!("/details/failures/{code}")) + 1,
        failed
    );
    assert_eq!(
        total(&records, "/details/successes") + 2,
        messages.len() - failed
    );
    let calls = records_of(&place, "all")
        .into_iter()
        .filter(|record| record["kind"] == "call");
    assert_eq!(calls.count(), place.messages("all").len());
    place.says(&["audit", "verify"], 0);
}

#[test]
fn a_steady_poll_writes_nothing_to_the_store_and_nor_does_a_dead_device() {
    needs!("sqlite");
    let place = Fixture::empty();
    place.write(
        "quick.toml",
        "extends = 'default'
health = { wait = '150ms', max_wait = '150ms' }",
    );
    let script = "case $(cat) in *good*) date +1%N;; *bad*) exit 1;; *) exit 2;; esac";
    place.publish("1.0.0", script, NO_ANSWER, &["--policy", "quick.toml"]);
    let names = ["good", "bad", "dead", "cron"];
    let table = |name| match name {
        "cron" => schedule(
            name,
            "cron = '* * * * * *'\nto = ['log']\ninput.is = 'good'",
        ),
        _ => schedule(name, &format!("{OFTEN}\ninput.is = '{name}'")),
    };
    place.configure(&names.map(table).concat());
    let _server = place.serve(&[]);
    let written = || {
        ["state.db", "state.db-wal"].map(|name| fs::read(place.path("home").join(name)).unwrap())
    };
    wait_for_more(&place, "cron", 1);
    wait_for_more(&place, "dead", 4);
    let before = written();
    let earlier = place.messages("dead").len();
    let has_had = |code: &str| {
        place.messages("dead")[earlier..]
            .iter()
            .filter(|message| message["error"]["code"] == code)
            .count()
            >= 3
    };
    eventually(|| has_had("EXECUTION_CRASHED") && has_had("SKILL_UNHEALTHY"));
    wait_for_more(&place, "cron", 1);
    assert!(written() == before);
    assert_eq!(place.messages("good")[5]["status"], "success");
    assert_eq!(place.messages("bad")[5]["error"]["code"], "NO_ANSWER");
}

#[test]
fn ticks_do_not_overlap_and_the_skipped_ones_are_counted() {
    let place = Fixture::empty();
    let script = r#"echo begin >>"$RUNS"; sleep 0.25; echo end >>"$RUNS"; echo 1"#;
    place.publish("1.0.0", script, "", &[]);
    place.configure(&schedule("a", "every = '100ms'\nto = ['log']"));
    let server = place.serve(&[]);
    wait_for_more(&place, "a", 2);
    // Nor does a changed schedule begin while the old one's call runs.
    place.configure(&schedule(
        "a",
        "every = '100ms'\nto = ['log']\ninput = { new = true }",
    ));
    eventually(|| server.logged("scheduled").len() == 2);
    wait_for_more(&place, "a", 2);
    assert!(server.metric(r#"sandbox_schedule_ticks_total{outcome="skipped",schedule="a"}"#) >= 6);
    server.stop();
    let calls = place.messages("a").len();
    assert_eq!(place.runs(), ["begin", "end"].repeat(calls));
    assert!(total(&records_of(&place, "a"), "/details/skipped") >= 2 * calls);
}

#[test]
fn dead_devices_do_not_stop_another_schedule_of_their_skill() {
    let place = Fixture::empty();
    place.publish(
        "1.0.0",
        "grep -q dead && exec sleep 20; echo 1",
        "limits.timeout = '20s'",
        &[],
    );
    let dead = (0..6).map(|unit| {
        schedule(
            &format!("dead-{unit}"),
            &format!("{OFTEN}\ninput = {{ dead = {unit} }}"),
        )
    });
    place.configure(&(String::from_iter(dead) + &schedule("live", OFTEN)));
    let server = place.serve(&[]);
    eventually(|| server.metric(r#"sandbox_calls_in_progress{state="running"}"#) >= 6);
    wait_for_more(&place, "live", 5);
    assert!(place.messages("dead-0").is_empty());
    assert!(
        place
            .messages("live")
            .iter()
            .all(|message| message["status"] == "success")
    );
}

#[test]
fn schedules_follow_the_configuration_and_a_bad_edit_changes_nothing() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.configure(&schedule("kept", OFTEN));
    let server = place.serve(&[]);
    place.configure(&[schedule("kept", OFTEN), schedule("added", OFTEN)].concat());
    wait_for_more(&place, "added", 2);
    place.configure(&schedule("kept", "every = 'often'"));
    eventually(|| !server.logged("edit_ignored").is_empty());
    wait_for_more(&place, "added", 2);

    place.configure(&schedule("kept", OFTEN));
    eventually(|| records_of(&place, "added").len() == 2);
    wait_for_more(&place, "kept", 2);
    let added = place.messages("added").len();
    wait_for_more(&place, "kept", 4);
    assert_eq!(place.messages("added").len(), added);
    assert_eq!(
        each(&server.logged("scheduled"), "name"),
        json!(["kept", "added"])
    );
}

#[test]
fn of_two_servers_one_runs_each_tick_and_the_other_takes_over() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.configure(
        &[
            schedule("every", OFTEN),
            schedule("cron", "cron = '* * * * * *'\nto = ['log']"),
        ]
        .concat(),
    );
    let first = place.serve(&[]);
    wait_for_more(&place, "cron", 1);
    let second = Served::start(
        &mut place.sandbox(&["serve", "--listen", "0"]),
        &place.path("second.log"),
    );
    wait_for_more(&place, "cron", 2);
    assert_eq!(second.logged("call").len(), 0);
    drop(first);
    wait_for_more(&place, "cron", 2);
    assert_eq!(second.logged("call").len(), 2);
    let seconds = Vec::from_iter(
        place
            .messages("cron")
            .iter()
            .map(|message| time_of(message) / 1000),
    );
    assert_eq!(BTreeSet::from_iter(&seconds).len(), seconds.len());
}

#[test]
fn a_cron_time_that_has_had_its_tick_does_not_get_another() {
    let place = Fixture::with_versions(&["1.0.0"]);
    place.configure(&schedule("a", "cron = '* * * * * *'\nto = ['log']"));
    // As a server whose clock is ahead leaves them, or this one before its clock was set back.
    let now = jiff::Timestamp::now().as_second();
    let past = format!("[[{}, {}]]", now * 1000, (now + 3) * 1000);
    place.sql(&format!(
        "INSERT INTO kept VALUES ('schedule a', 0, 0, {}, '{past}')",
        i64::MAX
    ));
    let _server = place.serve(&[]);
    wait_for_more(&place, "a", 1);
    assert!(time_of(&place.messages("a")[0]) >= (now + 4) * 1000);
}

#[test]
fn systemd_hears_that_the_server_is_ready_alive_and_stopping() {
    let place = Fixture::empty();
    let systemd = UnixDatagram::bind(place.path("notify")).unwrap();
    systemd
        .set_read_timeout(Some(Duration::from_secs(15)))
        .unwrap();
    let hear = || {
        let mut said = [0; 64];
        let length = systemd.recv(&mut said).unwrap();
        String::from_utf8_lossy(&said[..length]).trim().to_owned()
    };
    let mut command = std::process::Command::new("sh");
    let serve = place.sandbox(&["serve", "--listen", "0"]);
    command
        .args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"])
        .arg(serve.get_program())
        .args(serve.get_args());
    command
        .env("SANDBOX_HOME", place.path("home"))
        .env("NOTIFY_SOCKET", place.path("notify"));
    let server = Served::start(
        command.env("WATCHDOG_USEC", "400000"),
        &place.path("serve.log"),
    );
    assert_eq!(
        [hear(), hear(), hear()],
        ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]
    );
    std::thread::scope(|scope| {
        scope.spawn(move || while hear() != "STOPPING=1" {});
        server.stop();
    });
}

#[test]
fn a_mistake_in_a_schedule_a_trigger_or_an_output_is_named_with_its_line() {
    let trigger = |rest: &str| {
        format!("[[trigger]]\nname = 't'\nskill = 'a.b'\nmqtt = 'mqtt://localhost'\n{rest}\n")
    };
    let output = |rest: &str| format!("[outputs.up]\n{rest}\n");
    let mqtt = "mqtt = 'mqtt://localhost'\ntopic = 'site/{{name}}'";
    let cases = [
        (schedule("a", ""), "exactly one of every and cron"),
        (
            schedule("a", "every = '1s'\ncron = '* * * * *'"),
            "exactly one",
        ),
        (schedule("a", "every = '1ms'"), "at least 10ms"),
        (schedule("a", "evry = '1s'"), r#"did you mean "every""#),
        (
            schedule("a", "every = '1s'\nzone = 'UTC'"),
            "only goes with cron",
        ),
        (schedule("a", "cron = '61 * * * *'"), "is not like"),
        (schedule("a", "cron = '0 0 30 2 *'"), "no date matches"),
        (
            schedule("a", "cron = '0 6 * * *'\nzone = 'Europe/Olso'"),
            "Europe/Olso",
        ),
        (
            schedule("a", "every = '1s'\nto = ['lgo']"),
            "no [outputs.lgo]",
        ),
        (schedule("a/#", "every = '1s'"), "is not a name"),
        (schedule("a", "every = '1s'").repeat(2), "is there twice"),
        (
            schedule("t", "every = '1s'") + &trigger("topic = 'a'"),
            "name of a schedule",
        ),
        (trigger("topic = 'a/#/b'"), "# is the last"),
        (
            trigger("topic = 'a'\nkey = 'id'"),
            "same key for every message",
        ),
        (trigger("topic = 'a'\nca = '/ca.pem'"), "mqtts://"),
        (
            trigger("topic = 'a'\npassword = 'hunter2'"),
            "needs a username",
        ),
        (
            trigger("topic = 'site/#'\nto = ['up']") + &output(mqtt),
            "its own results",
        ),
        (
            trigger("topic = 'a'\nclient_id = 'x'") + &output(&format!("{mqtt}\nclient_id = 'x'")),
            "in use",
        ),
        (
            output(&format!(
                "{mqtt}\nclient_id = 'x'\n[outputs.two]\n{mqtt}\nclient_id = 'x'"
            )),
            "in use",
        ),
        (output(""), "exactly one of mqtt, url and file"),
        (output("mqtt = 'mqtt://localhost'"), "needs a topic"),
        (
            output("mqtt = 'mqtt://me:hunter2@localhost'"),
            "use username and password",
        ),
        (output("mqtt = 'localhost:1883'"), "not a broker's address"),
        (
            output("mqtt = 'mqtt://localhost'\ntopic = '{{id}}'"),
            "only placeholder",
        ),
        (output("mqtt = 'mqtt://localhost'\ntopic = 'a/+'"), "no +"),
        (output("url = 'localhost/hunter2'"), "https://"),
        (
            output("url = 'https://localhost'\nclient_cert = '/a.pem'"),
            "both client_cert and client_key",
        ),
        (output("file = 'log.jsonl'"), "absolute path"),
    ];
    let place = Fixture::empty();
    for (tables, words) in cases {
        place.configure(&tables);
        let said = place.says(&["serve", "--listen", "0"], 2);
        assert_holds(&said, &["config.toml:", words]);
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_skill_that_a_schedule_polls_is_not_probed_as_well() {
    let place = Fixture::empty();
    place.write(
        "quick.toml",
        "extends = 'default'\nrecovery.min_probe_every = '100ms'",
    );
    for id in ["other", "test.skill"] {
        let probed = format!("id = {id}\nhealth = {{ probe = {{}}, every = '100ms' }}");
        place.publish("1.0.0", "echo 1", &probed, &["--policy", "quick.toml"]);
    }
    place.configure(&schedule("a", OFTEN));
    let server = place.serve(&[]);
    eventually(|| server.logged("probe").len() >= 4);
    assert_eq!(
        each(&server.logged("probe")[..4], "skill_id"),
        json!(["other", "other", "other", "other"])
    );
}
