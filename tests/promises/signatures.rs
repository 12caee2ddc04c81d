//! Bundles, and `[trust]`: only what a trusted key has signed is taken in.

use std::fs;

use serde_json::json;
use ssh_key::{HashAlg, LineEnding, PrivateKey};

use crate::support::registry::each;
use crate::support::{Fixture, assert_holds, feed, host};

/// It trusts the key `vendor`, and has the bundle `good.skill`, which is unpacked in `files/`.
fn packed() -> Fixture {
    let place = Fixture::empty();
    place.trust("vendor");
    place.write(
        "skill/skill.toml",
        "id = 'meter'\nversion = '1.0.0'\ncommand = ['./bin/read']",
    );
    fs::create_dir(place.path("skill/bin")).unwrap();
    place.install("skill/bin/read", b"#!/bin/sh\necho 42");
    place.says(
        &["pack", "skill", "--key", "vendor", "--out", "good.skill"],
        0,
    );
    host(
        &place.path(""),
        "mkdir files && tar -xzf good.skill -C files",
    );
    place
}

/// Makes `bad.skill` of the good bundle's files, once `script` has changed them.
fn repack(place: &Fixture, script: &str) {
    host(
        &place.path(""),
        &format!("rm -rf bad; cp -a files bad; cd bad; {script}; tar -czf ../bad.skill ."),
    );
}

/// The good bundle's statement with `old` replaced, signed by the trusted key.
fn signed_as(place: &Fixture, old: &str, new: &str, namespace: &str) {
    let good = fs::read_to_string(place.path("files/sandbox.sig")).unwrap();
    let statement = good.split("-----BEGIN").next().unwrap().replace(old, new);
    let key = PrivateKey::read_openssh_file(place.path("vendor")).unwrap();
    let signature = key
        .sign(namespace, HashAlg::Sha512, statement.as_bytes())
        .unwrap();
    place.write(
        "forged",
        statement + &signature.to_pem(LineEnding::LF).unwrap(),
    );
    repack(place, "cp ../forged sandbox.sig");
}

#[test]
fn a_signed_bundle_is_published_and_added_with_the_digest_that_was_signed() {
    let place = packed();
    let published = place.json(&["publish", "good.skill"]);
    assert_eq!(place.dispatch("meter", &[]).payload(), 42);
    let signature = fs::read_to_string(place.path("files/sandbox.sig")).unwrap();
    let statement = format!(
        "skill meter@1.0.0\ndigest {}\n",
        published[0]["digest"].as_str().unwrap()
    );
    assert!(signature.starts_with(&statement), "{signature}");
    assert_holds(
        &place.audit(&["--kind", "publish"])[0]["details"]["signer"],
        &["SHA256:"],
    );
    // The signature is good however the files have come.
    assert_holds(
        place.says(&["publish", "./files"], 0),
        &["Already published"],
    );

    place.write(
        "notes/SKILL.md",
        "---\nname: notes\ndescription: Takes notes.\n---\nWrite.",
    );
    place.says(&["add", "./notes"], 1);
    place.says(
        &[
            "pack",
            "notes",
            "--key",
            "vendor",
            "--out",
            "notes/any.skill",
        ],
        0,
    );
    place.says(&["add", "notes/any.skill"], 0);
    assert_eq!(
        each(place.json(&["list"]).as_array().unwrap(), "skill_id"),
        json!(["meter", "notes"])
    );
    place.write(
        "nameless/SKILL.md",
        "---\ndescription: Takes any name.\n---\nWrite.",
    );
    assert_holds(
        place.says(
            &["pack", "nameless", "--key", "vendor", "--out", "x.skill"],
            2,
        ),
        &["needs a `name`"],
    );
    place.ssh_key("stranger");
    place.write("notes/more.md", "more");
    place.says(
        &[
            "pack",
            "notes",
            "--key",
            "stranger",
            "--out",
            "notes/any.skill",
        ],
        0,
    );
    assert_holds(place.says(&["update", "--yes"], 1), &["not in [trust]"]);
}

#[test]
fn a_bundle_that_is_unsigned_altered_or_signed_otherwise_is_refused_and_leaves_nothing() {
    let place = packed();
    let is_refused = |words: &str| {
        assert_holds(place.says(&["publish", "bad.skill"], 2), &[words]);
        assert_holds(place.says(&["add", "bad.skill"], 1), &[words]);
        assert_eq!(place.json(&["list"]), json!([]));
        assert_eq!(
            host(
                &place.path("home"),
                "find . -mindepth 2 ! -path './packages/*'"
            ),
            ""
        );
    };
    let changes = [
        ("rm sandbox.sig", "is not signed"),
        ("echo 'echo 43' >>bin/read", "has been changed"),
        ("chmod -x bin/read", "has been changed"),
        ("echo more >bin/more", "has been changed"),
        (
            "sed -i s/meter/other/ skill.toml",
            "is signed for meter@1.0.0, and holds other@1.0.0",
        ),
        ("sed -i s/1.0.0/9.0.0/ skill.toml", "and holds meter@9.0.0"),
        (
            "sed -i s/meter/other/ skill.toml sandbox.sig",
            "signature that is not valid",
        ),
        (": >sandbox.sig", "signature that is not valid"),
    ];
    for (script, words) in changes {
        repack(&place, script);
        is_refused(words);
    }
    signed_as(&place, "meter", "other", "sandbox-skill");
    is_refused("is signed for other@1.0.0");
    signed_as(&place, "meter", "meter", "git");
    is_refused("signature that is not valid");
    place.ssh_key("stranger");
    place.says(
        &["pack", "files", "--key", "stranger", "--out", "bad.skill"],
        0,
    );
    is_refused("which is not in [trust]");
    let good = fs::read(place.path("good.skill")).unwrap();
    for (bytes, words) in [
        (&good[..good.len() / 2], "bad.skill"),
        (b"PK\x03\x04", "not a bundle"),
    ] {
        place.write("bad.skill", bytes);
        is_refused(words);
    }
    assert_holds(place.says(&["publish", "./skill"], 2), &["is not signed"]);

    // The same steps make a bundle that is taken.
    signed_as(&place, "meter", "meter", "sandbox-skill");
    place.says(&["publish", "bad.skill"], 0);
}

#[test]
fn with_no_trusted_keys_a_signature_is_optional_and_still_checked() {
    let place = packed();
    place.write("home/config.toml", "");
    repack(&place, "echo more >bin/more");
    assert_holds(
        place.says(&["publish", "bad.skill"], 2),
        &["has been changed"],
    );
    repack(&place, "rm sandbox.sig");
    place.says(&["publish", "bad.skill"], 0);
}

#[test]
fn a_file_of_keys_is_read_as_people_save_it_and_one_with_no_key_lets_nothing_in() {
    let place = packed();
    let [vendor, other] =
        ["vendor", "other"].map(|name| fs::read_to_string(place.ssh_key(name)).unwrap());
    let private = fs::read_to_string(place.path("vendor")).unwrap();
    for (content, words) in [
        ("", "holds no key"),
        ("# none\n", "holds no key"),
        (&private, "line 1 is not"),
    ] {
        place.write("vendor.pub", content);
        assert_holds(
            place.says(&["publish", "./skill"], 2),
            &["vendor.pub", words],
        );
    }
    fs::remove_file(place.path("vendor.pub")).unwrap();
    assert_holds(
        place.says(&["publish", "./skill"], 2),
        &["vendor.pub", "No such file"],
    );
    place.write(
        "vendor.pub",
        format!("\u{feff}# Ours\n{other}\n  {vendor}").replace('\n', "\r\n"),
    );
    place.says(&["publish", "good.skill"], 0);
}

#[test]
fn no_key_goes_into_a_bundle() {
    let place = packed();
    fs::copy(place.path("vendor"), place.path("skill/signing")).unwrap();
    let said = place.says(
        &[
            "pack",
            "skill",
            "--key",
            "skill/signing",
            "--out",
            "new.skill",
        ],
        2,
    );
    assert_holds(said, &["signing", "may hold a key"]);
    assert!(!place.path("new.skill").exists());
}

#[test]
#[ignore = "needs ssh-keygen"]
fn the_keys_of_ssh_keygen_sign_and_it_verifies_the_signature() {
    let place = packed();
    for kind in ["ed25519", "ecdsa", "rsa"] {
        host(
            &place.path(""),
            &format!(
                "ssh-keygen -q -a 1 -t {kind} -N 'open sesame' -f {kind}; cp {kind}.pub vendor.pub"
            ),
        );
        let pack = |passphrase: &str| {
            let mut pack = place.sandbox(&["pack", "skill", "--key", kind, "--out", "new.skill"]);
            feed(&mut pack, passphrase.as_bytes()).status.success()
        };
        assert!(!pack("wrong\n") && !pack("") && pack("open sesame\n"));
        place.says(&["publish", "new.skill"], 0);
        let verify = "tar -xzf new.skill sandbox.sig; sed -n '/^-----BEGIN/,$p' sandbox.sig >armored; \
            echo \"vendor $(cat vendor.pub)\" >signers; \
            sed '/^-----BEGIN/,$d' sandbox.sig | ssh-keygen -Y verify -f signers -I vendor -n sandbox-skill -s armored";
        assert_holds(host(&place.path(""), verify), &["Good"]);
    }
}
