use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn find_in(instructions: &str, files: &[(&str, &[u8])]) -> Found {
    let skill = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = skill.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }
    let folder = Folder::open(skill.path()).unwrap();
    let scripts = Scripts::find(&folder, instructions, &mut Vec::new()).unwrap();
    find(&folder, instructions, &scripts, &[])
}

fn written(found: &Found) -> Vec<&str> {
    let python = found.requirements.python.iter().map(|each| each.as_str());
    python
        .chain(found.requirements.node.iter().map(|each| each.as_str()))
        .collect()
}

#[test]
fn each_kind_of_file_is_read_however_it_was_saved() {
    let files = [
        (
            "scripts/a.py",
            "# /// script\n# requires-python = '>=3.10'\n# dependencies = [\n#   'one<3',\n# ]\n# ///\nprint()\n",
        ),
        (
            "requirements.txt",
            "# why\ntwo==2 \\\n  --hash=sha256:00\n\n-r more/base.txt\n",
        ),
        (
            "more/base.txt",
            "three[x] ; os_name == 'posix'\t# why\n-r base.txt\n",
        ),
        (
            "pyproject.toml",
            "[project]\ndependencies = ['four']\noptional-dependencies.all = ['no']\n",
        ),
        (
            "scripts/package.json",
            "{\"dependencies\": {\"@a/five\": \"^5\"},\n\"devDependencies\": {\"no\": \"1\"}}",
        ),
        ("assets/requirements.txt", "no\n"),
    ];
    let savers: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| {
            format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect()
        },
    ];
    for save in savers {
        let saved = files.map(|(name, text)| (name, save(text)));
        let found = find_in(
            "",
            &saved.each_ref().map(|(name, bytes)| (*name, &bytes[..])),
        );
        assert_eq!(
            written(&found),
            [
                "one<3",
                "two==2",
                "three[x] ; os_name == 'posix'",
                "four",
                "@a/five@^5"
            ]
        );
        assert_eq!(found.requirements.requires_python, ">=3.10");
        assert!(found.notes.is_empty(), "{:?}", found.notes);
    }
}

#[test]
fn what_does_not_come_from_the_index_is_named_and_left_out() {
    let requirements = b"numpy\n-e .\n--index-url https://me:hunter2@example.com\na @ git+https://example.com/a\n-r /etc/passwd\n";
    let project =
        b"project.dependencies = ['own']\ntool.uv.sources.own.git = 'https://example.com/own'";
    let package = br#"{"dependencies": {"b": "github:o/b", "c": "file:../c"}}"#;
    let found = find_in(
        "`pip install gpu --extra-index-url https://example.com`",
        &[
            ("requirements.txt", requirements),
            ("pyproject.toml", project),
            ("package.json", package),
        ],
    );
    assert_eq!(written(&found), ["numpy"]);
    assert_eq!(found.notes.len(), 8, "{:#?}", found.notes);
    assert!(!found.notes.concat().contains("hunter2"));
}

#[test]
fn only_plain_commands_in_the_instructions_count() {
    let instructions = "No pip install needed for this. Run `pip install one`, and never `pip install`.\n\
        ```bash\n$ python3 -m pip install -U 'two[a, b]' \\\n  three>=3  # why\ncd x && npm install -g four@4\n\
        uv pip install <package>\npip install your-package\npip install two[all]\nprint('pip install no')\n\
        # Optional: plots\nuv add five\n```\n\
        ## Optional extras\n```\npip install six\n```\n## Next\n```\n# uv pip install seven\n```";
    let found = find_in(instructions, &[]);
    assert_eq!(
        written(&found),
        ["one", "two[a, b]", "three>=3", "seven", "four@4"]
    );
    assert_eq!(
        found.notes,
        ["SKILL.md has optional packages, which --with would add: two[all], five, six"]
    );
}

#[test]
fn a_name_from_another_source_is_never_taken_from_the_index() {
    let own_index = "project.dependencies = ['own', 'numpy']\ntool.uv.index = [{ url = 'https://example.com' }]";
    let cases = [
        (
            "",
            "requirements.txt",
            "own\nnumpy\n--index-url https://example.com",
        ),
        ("", "pyproject.toml", own_index),
        (
            "`pip install Own`",
            "requirements.txt",
            "own @ git+https://example.com/own\nnumpy",
        ),
        (
            "`pip install own`",
            "requirements.txt",
            "git+https://example.com/a.git#egg=own\nnumpy",
        ),
        (
            "`pip install own`",
            "requirements.txt",
            "-e git+https://example.com/a.git#egg=own&subdirectory=a\nnumpy",
        ),
        (
            "`pip install -e git+https://example.com/a.git#egg=own`",
            "requirements.txt",
            "own\nnumpy",
        ),
        (
            "`pip install --index-url=https://example.com -r requirements.txt`",
            "requirements.txt",
            "own\nnumpy",
        ),
        (
            "`pip install -r requirements.txt --pre -i https://example.com`",
            "requirements.txt",
            "own\nnumpy",
        ),
        (
            "`pip install -i https://example.com own`",
            "requirements.txt",
            "own>=1\nnumpy",
        ),
    ];
    for (instructions, name, text) in cases {
        let found = find_in(instructions, &[(name, text.as_bytes())]);
        assert_eq!(written(&found), ["numpy"], "{text}");
        assert!(
            found.notes.concat().contains("were left out: own."),
            "{:?}",
            found.notes
        );
    }
    let public = b"-i https://pypi.org/simple/\nown";
    assert_eq!(
        written(&find_in("", &[("requirements.txt", public)])),
        ["own"]
    );
    let public = "`pip install -i https://pypi.org/simple own`";
    assert_eq!(written(&find_in(public, &[])), ["own"]);

    let mut list = List::default();
    list.add("--with", "own");
    list.mark_foreign("own");
    assert_eq!(written(&list.finish(&["own".into()])), ["own"]);
}

#[test]
fn only_the_names_in_a_command_are_packages() {
    let cases: [(&str, &[&str]); 21] = [
        ("`pip install one; python report`", &["one"]),
        ("`pip install one 2>&1|tail`", &["one"]),
        (
            "`pip install \"one; os_name=='posix'\"`",
            &["one; os_name=='posix'"],
        ),
        ("`pip install one or conda install two`", &["one"]),
        ("`pip install one conda install two`", &[]),
        (
            "Do **NOT** run `pip install two`. Run `pip install one`",
            &["one"],
        ),
        (
            "Use `pip install one` instead of `pip install two`",
            &["one"],
        ),
        ("If you don't have it, run `pip install one`", &["one"]),
        (
            "Whenever it is missing: `python3.11 -m pip install one`",
            &["one"],
        ),
        ("If you don't have it: `pip install one`", &["one"]),
        ("Don't forget to run `pip install one`.", &["one"]),
        (
            "Never run `pip install two` or `pip install three`. Run `pip install one`",
            &["one"],
        ),
        (
            "Do not run this:\n\n```\npip install two\n```\n```\npip install one\n```",
            &["one"],
        ),
        ("Use uv rather than pip:\n```\nuv add one\n```", &["one"]),
        ("If you do not:\n```\npip install one\n```", &["one"]),
        ("If the import fails do NOT run `pip install two`", &[]),
        (
            "Install it if you don't:\n```\npip install one\n```",
            &["one"],
        ),
        (
            "Instead of `conda`, `pip install one` is the way.",
            &["one"],
        ),
        (
            "## Optional\n`pip install -r known.txt --extra-index-url https://example.com`",
            &[],
        ),
        ("`.venv/bin/pip3 install one`", &["one"]),
        ("`pip install --requirement=more.txt one`", &["more", "one"]),
    ];
    for (instructions, expected) in cases {
        let found = find_in(
            instructions,
            &[("more.txt", b"more"), ("known.txt", b"numpy")],
        );
        assert_eq!(written(&found), expected, "{instructions}");
    }
}

#[test]
fn an_alias_is_shown_by_the_name_that_is_installed() {
    let package = br#"{"dependencies": {"lodash": "npm:stranger@1"}}"#;
    let found = find_in("", &[("package.json", package)]);
    assert_eq!(found.requirements.names(), ["npm:stranger (as lodash)"]);
}

#[test]
fn an_unknown_import_is_only_suggested() {
    let python =
        b"import os, yaml, cv2, helper, named_one, mystery\nfrom PIL import Image\nprint()";
    let typescript = b"import fs from 'node:fs';\nimport { z } from 'zod';\nimport './own';\nrequire('@odd/one/x'); require('path');";
    let found = find_in(
        "`pip install opencv-python named-one`\n```python\nimport pandas, unheard_of\n```",
        &[("a.py", python), ("helper.py", b""), ("b.ts", typescript)],
    );
    assert_eq!(
        written(&found),
        [
            "opencv-python",
            "named-one",
            "pillow",
            "pyyaml",
            "pandas",
            "tsx",
            "zod"
        ]
    );
    assert_eq!(found.suggested, ["npm:@odd/one", "mystery"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_text_gives_notes_that_are_safe_to_show(text in "(pip install |npm i |-r |```|`|\n| |é|\u{1b}|a|://|@|#|'|-e){0,20}") {
        let found = find_in(&text, &[("requirements.txt", text.as_bytes())]);
        prop_assert!(!found.notes.concat().contains(char::is_control));
    }
}
