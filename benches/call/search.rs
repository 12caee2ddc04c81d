//! A server's search among many skills, beside the embedding of its query.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use rusqlite::{Connection, params};

use crate::contest::command;
use crate::http::Served;
use crate::{BINARY, crowd};

const VERBS: &str = "Converts Finds Checks Summarizes Sorts Merges Sends Draws Counts Archives";
const KINDS: &str = "old large private shared scanned weekly unpaid foreign signed broken";
const THINGS: &str = "invoices photos contracts tickets recipes flights readings songs maps orders";
const USERS: &str =
    "accountants pilots nurses students farmers lawyers chefs editors drivers players";

pub fn measure(scratch: &Path, rounds: usize) {
    let home = scratch.join("search");
    command(
        &home,
        &[BINARY, "publish", scratch.join("skill").to_str().unwrap()],
    )();
    let mut store = Connection::open(home.join("state.db")).unwrap();
    let tx = store.transaction().unwrap();
    crowd::add_skills(&tx).unwrap();
    for number in 1..crowd::SKILLS as usize {
        let [verb, kind, thing, users] = words(number);
        let description =
            format!("{verb} {kind} {thing} for {users}. Use it when asked about {thing}.");
        tx.execute(
            "UPDATE releases SET body = json_set(body, '$.description', ?) WHERE skill_id = ?",
            params![description, format!("other.{number}")],
        )
        .unwrap();
    }
    tx.commit().unwrap();
    let began = Instant::now();
    command(&home, &[BINARY, "search", "--setup"])();
    println!(
        "\nSetting up the default model and embedding {} skills: {:.0?}",
        crowd::SKILLS,
        began.elapsed()
    );

    let server = Served::start(
        Command::new(BINARY)
            .args(["serve", "--listen", "0"])
            .env("SANDBOX_HOME", &home),
        &home.join("log"),
    );
    let mut connection = server.connect();
    let mut search = |round: usize| {
        let [verb, kind, thing, _] = words(round * 7);
        let request = server.request(
            &format!("GET /search?q=what+{verb}+my+{kind}+{thing}"),
            &[],
            "",
        );
        let began = Instant::now();
        let answer = connection.ask(&request);
        assert_eq!(answer.json[0]["ranking"], "semantic");
        began.elapsed().as_secs_f64() * 1000.0
    };
    println!(
        "  the first search, which builds the index: {:.0} ms",
        search(0)
    );
    let mut whole = Vec::from_iter((1..=rounds).map(search));
    std::thread::sleep(Duration::from_millis(200));
    let mut embedding = Vec::from_iter(
        server
            .logged("search")
            .iter()
            .skip(1)
            .map(|line| line["embedding_ms"].as_f64().unwrap()),
    );
    let [whole, embedding] = [&mut whole, &mut embedding].map(|times| {
        times.sort_by(f64::total_cmp);
        [50, 99].map(|percent| times[times.len() * percent / 100])
    });
    println!(
        "  embedding the query    median {:6.2} ms   p99 {:6.2}",
        embedding[0], embedding[1]
    );
    println!(
        "  a search over HTTP     median {:6.2} ms   p99 {:6.2}   {:.2} x embedding (at most 2)",
        whole[0],
        whole[1],
        whole[0] / embedding[0]
    );
    crate::memory(&server, "with the model and the index");
}

/// Each of a number's last four digits picks one.
fn words(number: usize) -> [&'static str; 4] {
    let lists = [VERBS, KINDS, THINGS, USERS];
    std::array::from_fn(|place| {
        lists[place]
            .split(' ')
            .nth(number / 10usize.pow(place as u32) % 10)
            .unwrap()
    })
}
