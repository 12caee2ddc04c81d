//! A flow of ten steps, beside its ten calls.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::Duration;

use sandbox::{Grants, Request, Sandbox};

use crate::BINARY;
use crate::contest::{self, Call, Contender, INPUT, command};

const STEPS: usize = 10;

/// Each step is the published echo, and takes the payload of the one before.
pub fn compare(scratch: &Path, rounds: usize, settle: Duration) {
    let runtime = &contest::runtime();
    let folder = scratch.join("skill");
    let home = scratch.join("flows");
    let file = scratch.join("flow.yaml");
    command(&home, &[BINARY, "publish", folder.to_str().unwrap()])();
    let step = |number: usize| {
        let input = number
            .checked_sub(1)
            .map_or(".".into(), |last| format!("steps.s{last}.payload"));
        format!("- {{ id: s{number}, skill: bench.echo, input: '{{{{{input}}}}}' }}\n")
    };
    fs::write(
        &file,
        format!(
            "name: bench.flow\nsteps:\n{}",
            String::from_iter((0..STEPS).map(step))
        ),
    )
    .unwrap();
    let sandbox = &Sandbox::with_home(&home);
    let flow = &sandbox
        .load(&file, &Grants::new().allow_skill("bench.echo"))
        .unwrap();

    let keys = Cell::new(0);
    let request = &|is_keyed: bool| match Request::from_json(INPUT) {
        request if is_keyed => request.idempotency_key(keys.replace(keys.get() + 1).to_string()),
        request => request,
    };
    let calls = |is_keyed| -> Call {
        let one = move |_| {
            serde_json::to_string(
                &runtime.block_on(sandbox.dispatch("bench.echo", request(is_keyed))),
            )
            .unwrap()
        };
        Box::new(move || (0..STEPS).map(one).collect())
    };
    let whole = |is_keyed| -> Call {
        Box::new(move || {
            serde_json::to_string(&runtime.block_on(sandbox.call(flow, request(is_keyed)))).unwrap()
        })
    };
    let contenders = &mut [
        Contender::new("ten calls", None, calls(false)),
        Contender::new("a ten-step flow", Some(("ten calls", 1.2)), whole(false)),
        Contender::new("ten calls with keys", None, calls(true)),
        Contender::new(
            "the flow with a key",
            Some(("ten calls with keys", 1.2)),
            whole(true),
        ),
    ];
    contest::interleave(contenders, rounds, settle);
}
