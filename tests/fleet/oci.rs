//! `push` and `pull`.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::support::server::{Server, response};
use crate::support::services::Service;
use crate::support::{Fixture, assert_holds, feed, host};

/// The password is `hunter2`.
const USERS: &str = "ada:$2b$04$EzFgh0LDKH2h8G31G/KW.OR5VzjBxT662eQn3kUoe9bA5uZH6FlW2";

/// An OCI registry, and a fixture that has logged in to it.
fn registry() -> (Service, Fixture, String) {
    let mut service = Service::new("docker-registry serve config.yml");
    let mut place = Fixture::sh("cat link", "version = '1.2.0'\nneeds.env = ['A']");
    let address = format!("127.0.0.1:{}", service.port);
    let folder = service.folder.path();
    let config = json!({"version": 0.1, "http": {"addr": address}, "storage": {"filesystem": {"rootdirectory": folder}}, "auth": {"htpasswd": {"realm": "test", "path": "users"}}});
    fs::write(folder.join("config.yml"), config.to_string())
        .and_then(|()| fs::write(folder.join("users"), USERS))
        .unwrap();
    service.start();
    place.write(
        "docker/config.json",
        json!({"auths": {&address: {"auth": BASE64_STANDARD.encode("ada:hunter2")}}}).to_string(),
    );
    place.env.insert("DOCKER_CONFIG", place.text_path("docker"));
    (service, place, address)
}

/// Puts `layer` in the registry as `evil:latest`, by hand.
fn plant(address: &str, layer: &[u8]) {
    let curl = |words: &[&str], body: &[u8]| {
        let output = feed(
            std::process::Command::new("curl")
                .args([
                    "-sf",
                    "--noproxy",
                    "*",
                    "-u",
                    "ada:hunter2",
                    "--data-binary",
                    "@-",
                ])
                .args(words),
            body,
        );
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let blob = |kind: &str, content: &[u8]| {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(content)));
        let to = curl(
            &[
                "-w",
                "%header{location}",
                &format!("http://{address}/v2/evil/blobs/uploads/"),
            ],
            b"",
        );
        curl(
            &[
                "-XPUT",
                "-HContent-Type: application/octet-stream",
                &format!("{to}&digest={digest}"),
            ],
            content,
        );
        json!({"mediaType": format!("application/vnd.sandbox.skill.{kind}"), "digest": digest, "size": content.len()})
    };
    let manifest = json!({"schemaVersion": 2, "config": blob("config.v1+json", b"{}"), "layers": [blob("layer.v1.tar+gzip", layer)]});
    curl(
        &[
            "-XPUT",
            "-HContent-Type: application/vnd.oci.image.manifest.v1+json",
            &format!("http://{address}/v2/evil/manifests/latest"),
        ],
        manifest.to_string().as_bytes(),
    );
}

#[test]
#[ignore = "needs docker-registry"]
fn a_pushed_skill_is_pulled_by_its_digest_and_granted_nothing() {
    let (_registry, mut place, address) = registry();
    let name = format!("{address}/team/thing");
    host(
        &place.path("skill"),
        "mkdir .git data; echo secret >.git/config; echo 1 >data/one; ln -s data/one link; chmod +x data/one",
    );
    let pinned = place.prints(&["push", "./skill", &name]);
    assert!(pinned.starts_with(&format!("{name}:1.2.0@sha256:")));
    let published = place.json(&["publish", "./skill", "--allow-env", "A"])[0]["digest"].take();
    assert_eq!(place.prints(&["push", "test.skill", &name]), pinned);
    place.write("skill/data/one", "2");
    assert_ne!(place.prints(&["push", "./skill", &name]), pinned);

    assert_eq!(place.prints(&["pull", &pinned]), pinned);
    place
        .dispatch("./thing", &[])
        .fails("GRANT_REQUIRED", "--allow-env A");
    assert_eq!(
        place.json(&["publish", "./thing", "--allow-env", "A"])[0]["digest"],
        published
    );
    assert!(!place.path("thing/.git").exists());
    place.says(&["pull", &format!("{name}:1.2.0"), "newer"], 0);
    assert_eq!(
        place.dispatch("./newer", &["--allow-env", "A"]).payload(),
        2
    );

    assert_holds(place.says(&["pull", &pinned], 2), &["cannot make ./thing"]);
    assert_holds(
        place.says(&["pull", &format!("{name}:9"), "x"], 1),
        &["SKILL_NOT_FOUND"],
    );
    assert_holds(
        place.says(&["push", "./skill", "team/thing"], 2),
        &["must begin with its registry"],
    );
    place.env.insert("DOCKER_CONFIG", place.text_path("none"));
    assert_holds(place.says(&["pull", &pinned, "x"], 1), &["UNAUTHENTICATED"]);
    assert_holds(
        place.says(&["push", "./skill", &name], 1),
        &["UNAUTHENTICATED"],
    );
}

#[test]
#[ignore = "needs docker-registry and curl"]
fn a_hostile_archive_writes_nothing_outside_and_cannot_fill_the_disk() {
    let (_registry, place, address) = registry();
    let outside = place.text_path("into/escaped");
    let long = "a".repeat(1 << 20);
    let archives: [(&[_], _); 7] = [
        (
            &[(EntryType::Regular, "../../escaped", 1u64)],
            "is no path within",
        ),
        (&[(EntryType::Regular, &outside, 1)], "is no path within"),
        (
            &[
                (EntryType::Symlink, "up", 0),
                (EntryType::Regular, "up/escaped", 1),
            ],
            "cannot be made a folder",
        ),
        (
            &[(EntryType::Link, "hard", 0)],
            "is not a file, a folder or a symlink",
        ),
        (
            &[(EntryType::Fifo, "pipe", 0)],
            "is not a file, a folder or a symlink",
        ),
        (&[(EntryType::Regular, "bomb", 1 << 32)], "more than 256MiB"),
        (&[(EntryType::Regular, &long, 1)], "header is too large"),
    ];
    for (entries, words) in archives {
        let mut archive = Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            Default::default(),
        ));
        for (kind, path, size) in entries {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_size(*size);
            header.set_mode(0o4755);
            archive
                .append_pax_extensions([("path", path.as_bytes()), ("linkpath", b"../..")])
                .unwrap();
            archive
                .append_data(&mut header, "short", &b"x"[..usize::from(*size > 0)])
                .unwrap();
        }
        plant(&address, &archive.into_inner().unwrap().finish().unwrap());
        assert_holds(
            place.says(&["pull", &format!("{address}/evil"), "into/it"], 2),
            &[words],
        );
        assert_eq!(fs::read_dir(place.path("into")).unwrap().count(), 0);
    }
}

#[test]
fn an_endless_manifest_is_not_read_to_its_end() {
    let registry = Server::new(|request| {
        response(
            "200 OK",
            &" ".repeat(if request.contains("/manifests/") {
                256 << 20
            } else {
                0
            }),
        )
    });
    assert_holds(
        Fixture::empty().says(&["pull", &format!("{}/evil", registry.address())], 2),
        &["answer is too large"],
    );
}

#[test]
fn a_folder_with_a_key_in_it_is_not_pushed() {
    let server = Server::new(|_| response("404 Not Found", ""));
    let place = Fixture::sh("echo 1", "");
    let push = ["push", "./skill", &format!("{}/a", server.address())];
    place.write("skill/config/.env", "KEY=1");
    assert_holds(place.says(&push, 2), &["config/.env", "nothing was packed"]);
    assert!(server.requests().is_empty());

    host(&place.path("skill/config"), "mv .env .env.example");
    place.sandbox(&push).output().unwrap();
    assert!(!server.requests().is_empty());
}

#[test]
#[ignore = "needs an OCI registry"]
fn a_pushed_skill_is_added_and_locked_by_its_digest() {
    let (_service, place, address) = registry();
    let reference = format!("{address}/team/demo:stable");
    let push = |answer: &str| {
        place.set(&["echo", answer], "");
        place.prints(&["push", "./skill", &reference])
    };
    let pinned = push("1");
    place.says(&["add", &reference], 0);
    let shown = place.json(&["show", "test.skill"]);
    assert!(
        pinned.ends_with(shown["commit"].as_str().unwrap()),
        "{shown}"
    );
    let file = place.write("skills.lock", place.prints(&["lock"]));

    push("2");
    place.says(&["update", "--yes"], 0);
    assert_eq!(place.dispatch("test.skill", &[]).payload(), 2);
    place.says(&["remove", "test.skill", "--all"], 0);
    place.says(&["sync", &file], 0);
    assert_eq!(place.dispatch("test.skill", &[]).payload(), 1);
}

#[test]
#[ignore = "needs docker-registry"]
fn with_trusted_keys_only_a_signed_artifact_is_pulled_or_added() {
    let (_service, place, address) = registry();
    place.set(&["echo", "1"], "version = '1.2.0'");
    place.ssh_key("stranger");
    place.trust("vendor");
    let [unsigned, foreign, signed] =
        ["unsigned", "foreign", "signed"].map(|tag| format!("{address}/meter:{tag}"));
    place.says(&["push", "./skill", &unsigned], 0);
    place.says(&["push", "./skill", &foreign, "--key", "stranger"], 0);
    place.says(&["push", "./skill", &signed, "--key", "vendor"], 0);
    for (reference, words) in [(&unsigned, "is not signed"), (&foreign, "not in [trust]")] {
        assert_holds(place.says(&["pull", reference, "got"], 2), &[words]);
        assert_holds(
            place.says(&["add", &format!("oci://{reference}")], 1),
            &[words],
        );
        assert!(!place.path("got").exists());
        assert_eq!(place.json(&["list"]), json!([]));
    }
    place.says(&["add", &format!("oci://{signed}")], 0);
    place.says(&["remove", "test.skill", "--all"], 0);
    place.says(&["pull", &signed, "got"], 0);
    assert_holds(place.says(&["publish", "./got"], 0), &["signed by the key"]);
}
