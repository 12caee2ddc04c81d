//! Jumps of the wall clock, and reboots. Only the commands of these tests see the wrong time.

use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::support::registry::{ID, each};
use crate::support::{Fixture, assert_holds, feed, needs};

const PAY: &str = "echo paid >>$RUNS; wc -l <$RUNS";
const KEY: [&str; 2] = ["--idempotency-key", "k"];
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;

/// A fixture whose commands go by [`set_clock`].
fn place() -> Fixture {
    let mut place = Fixture::empty();
    let library = place.text_path("wrong_clock.so");
    let mut cc = Command::new("cc");
    cc.args(["-x", "c", "-", "-shared", "-fPIC", "-o", &library]);
    let built = feed(&mut cc, include_bytes!("wrong_clock.c"));
    assert!(built.status.success(), "{built:?}");
    place.env.insert("LD_PRELOAD", library);
    place
}

/// Puts the clock of later commands this many seconds ahead.
fn set_clock(place: &mut Fixture, error: i64) {
    place.env.insert("CLOCK_ERROR", error.to_string());
}

fn back_to_1970() -> i64 {
    60 - UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

/// Makes the store's last reading of the clocks one from another boot.
fn reboot(place: &Fixture) {
    place.sql(r#"UPDATE clock SET body = replace(body, '"boot":"', '"boot":"earlier ')"#);
}

fn pay(place: &Fixture, flags: &[&str]) -> Value {
    place.dispatch(ID, flags).payload().clone()
}

#[test]
fn a_clock_that_is_two_years_ahead_deletes_no_record_and_frees_no_key() {
    let mut place = place();
    place.publish("1.0.0", PAY, "dedupe = '1h'", &[]);
    assert_eq!([pay(&place, &KEY), pay(&place, &["--input", "1"])], [1, 2]);
    for (error, paid) in [(2 * YEAR, 3), (0, 4)] {
        set_clock(&mut place, error);
        assert_eq!(pay(&place, &["--input", &error.to_string()]), paid);
        assert_eq!([pay(&place, &KEY), pay(&place, &["--input", "1"])], [1, 2]);
    }
    let records = place.audit(&[]);
    assert_eq!(each(&records, "seq"), Value::from_iter(1..=9));
    assert!(records[3]["time"].as_str() > records[8]["time"].as_str());
}

#[test]
fn a_boot_in_1970_and_then_ntp_deletes_no_record_and_frees_no_key() {
    let mut place = place();
    set_clock(&mut place, back_to_1970());
    place.publish("1.0.0", PAY, "", &[]);
    assert_eq!(pay(&place, &KEY), 1);
    set_clock(&mut place, 0);
    assert_eq!(pay(&place, &["--idempotency-key", "other"]), 2);
    assert_eq!(pay(&place, &KEY), 1);
    let records = place.audit(&[]);
    assert_eq!(each(&records, "seq"), json!([1, 2, 3, 4]));
    assert_holds(&records[0]["time"], &["1970-01-01"]);
}

#[test]
fn keys_and_records_expire_for_one_command_in_each_boot() {
    needs!("sqlite");
    let mut place = place();
    place.write("home/config.toml", "audit.max_age = '30d'");
    place.publish("1.0.0", PAY, "", &[]);
    let mut paid = vec![pay(&place, &KEY)];
    for boots in 1..=4 {
        reboot(&place);
        set_clock(&mut place, boots * 20 * DAY);
        paid.push(pay(&place, &KEY));
    }
    assert!(paid[2] != 1 && paid[4] != paid[2], "{paid:?}");
    assert!(place.audit(&["--kind", "publish"]).is_empty());
    place.says(&["audit", "verify"], 0);
}

#[test]
fn a_dedupe_window_ends_overnight_and_when_the_clock_goes_back() {
    needs!("sqlite");
    let mut place = place();
    place.publish("1.0.0", PAY, "dedupe = '8h'", &[]);
    assert_eq!([pay(&place, &[]), pay(&place, &[])], [1, 1]);
    reboot(&place);
    set_clock(&mut place, 16 * HOUR);
    assert_eq!([pay(&place, &[]), pay(&place, &[])], [2, 2]);

    let mut place = self::place();
    place.publish("1.0.0", PAY, "dedupe = '50ms'", &[]);
    assert_eq!(pay(&place, &[]), 1);
    set_clock(&mut place, -YEAR);
    std::thread::sleep(Duration::from_millis(60));
    assert_eq!(pay(&place, &[]), 2);
}

#[test]
fn a_wrong_clock_makes_no_token_live_longer() {
    needs!("sqlite");
    let mut place = place();
    place.publish("1.0.0", "echo 1", "", &[]);
    let create =
        |place: &Fixture, name, time| place.prints(&["token", "create", name, "--expires", time]);
    let brief = create(&place, "brief", "50ms");
    let daily = create(&place, "daily", "1d");
    let call = |place: &Fixture, token: &str| place.dispatch(ID, &["--token", token]);
    std::thread::sleep(Duration::from_millis(60));

    set_clock(&mut place, -30);
    call(&place, &daily).payload();
    call(&place, &brief).fails("UNAUTHENTICATED", "is expired");
    set_clock(&mut place, back_to_1970());
    call(&place, &daily).fails("UNAUTHENTICATED", "clock is before");
    set_clock(&mut place, 2 * DAY);
    call(&place, &daily).fails("UNAUTHENTICATED", "is expired");
    set_clock(&mut place, 0);
    call(&place, &daily).payload();

    set_clock(&mut place, 2 * DAY);
    create(&place, "daily", "1d");
    set_clock(&mut place, 0);
    call(&place, &daily).fails("UNAUTHENTICATED", "is expired");
}

#[test]
fn the_wall_clock_ends_a_dedupe_window_only_where_a_repeat_does_no_harm() {
    needs!("sqlite");
    for (idempotent, runs) in [(true, 2), (false, 1)] {
        let mut place = place();
        place.publish(
            "1.0.0",
            PAY,
            &format!("dedupe = '5m'\nidempotent = {idempotent}"),
            &[],
        );
        assert_eq!([pay(&place, &[]), pay(&place, &[])], [1, 1]);
        set_clock(&mut place, DAY);
        assert_eq!(pay(&place, &[]), runs);
    }
}

#[test]
fn a_wrong_clock_makes_no_cached_fallback_staler() {
    needs!("sqlite");
    let script = r#"test -e $RUNS || { echo 1; exit; }; echo '{"error": {"code": "DOWN", "message": ""}}'; exit 1"#;
    for (cache, error, is_used) in [
        ("1h", 0, true),
        ("1h", -30, true),
        ("50ms", -30, false),
        ("1h", back_to_1970(), false),
        ("1h", DAY, false),
    ] {
        let mut place = place();
        place.publish("1.0.0", script, &format!("fallback.cache = '{cache}'"), &[]);
        place.dispatch(ID, &[]).payload();
        place.write("shared/runs", "");
        std::thread::sleep(Duration::from_millis(60));
        set_clock(&mut place, error);
        let reply = place.dispatch(ID, &[]);
        assert_eq!(
            reply.json["fallback"]["tier"] == "cache",
            is_used,
            "{cache} {error}: {}",
            reply.json
        );
    }
}
