//! What is installed for Python, and what is not.

use serde_json::json;

use super::index::{Index, release, wheel};
use crate::support::{assert_holds, host, needs};

const REQUIREMENTS: &str = "requirements.txt";

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn scripts_written_code_and_commands_find_the_packages() {
    needs!("namespaces_or_landlock");
    let top = release("wheel", "top", "1.0", json!({"requires": ["base"]}));
    let index = Index::new(&[top, wheel("base", "2.0")]);
    let script =
        "# /// script\n# dependencies = ['top']\n# ///\nimport base\nprint(base.VERSION)\n";
    index.add("a", &[("scripts/show.py", script)], &[], 0);

    assert_holds(index.fixture.says(&["exec", "a.show"], 0), &["2.0"]);
    let compiled = "import base, os; print(os.path.exists(base.__cached__), os.access(base.__file__, os.R_OK))";
    let said = index.run(
        "a",
        &format!("python -c 'import top'; top; python3 -B -c '{compiled}'"),
    );
    assert_eq!(said, "command 1.0\nTrue True\n");
    let change = "for f in $VIRTUAL_ENV/lib/*/site-packages/base.py $VIRTUAL_ENV/new; do (echo >>$f) || echo refused; done 2>/dev/null";
    assert_eq!(index.run("a", change), "refused\nrefused\n");
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn a_package_that_cannot_be_had_is_named_and_costs_no_other() {
    needs!("namespaces_or_landlock");
    let index = Index::new(&[]);
    let url = format!(
        "direct @ http://{}/files/direct-1.0-py3-none-any.whl",
        index.address
    );
    index.offer(&[
        wheel("good", "1.0"),
        wheel("good", "2.0"),
        wheel("direct", "1.0"),
        release("wheel", "stale", "1.0", json!({"days_old": 1200})),
        release("sdist", "stale", "2.0", json!({})),
        release("sdist", "source", "1.0", json!({})),
        release("wheel", "clash", "1.0", json!({"requires": ["good<2"]})),
        release("wheel", "linked", "1.0", json!({"requires": [url]})),
        release("wheel", "huge", "1.0", json!({"size": 3_000_000_000_u64})),
    ]);
    let said = index.add(
        "a",
        &[(
            REQUIREMENTS,
            "source\ngood>=2\nclash\nlinked\nhuge\nabsent\n",
        )],
        &[],
        0,
    );
    assert_holds(
        said,
        &[
            "source was left out: source has no wheel",
            "clash was left out",
            "linked was left out",
            "huge is 3000 MB",
            "the index has no absent",
        ],
    );
    assert_eq!(
        index.run(
            "a",
            "good; ls $VIRTUAL_ENV/lib/*/site-packages | grep -c dist-info"
        ),
        "command 2.0\n1\n"
    );
    let requests = index.requests();
    assert!(
        !requests.contains(".tar.gz") && !requests.contains("direct"),
        "{requests}"
    );

    index.add(
        "b",
        &[(REQUIREMENTS, "clash\nhuge\ndirect\n")],
        &["--max-size", "4GB"],
        0,
    );
    assert_eq!(
        index.run("b", "good; huge; direct"),
        "command 1.0\n".repeat(3)
    );
    let said = index.add("c", &[(REQUIREMENTS, "stale")], &[], 0);
    assert_holds(said, &["stale 1.0 is 3 years older than its last release"]);
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn a_release_is_taken_only_once_it_is_known_to_be_seven_days_old() {
    needs!("namespaces_or_landlock");
    let aged = |name, version, days: Option<u8>| {
        release("wheel", name, version, json!({"days_old": days}))
    };
    let index = Index::new(&[
        aged("tool", "1.0", Some(8)),
        aged("tool", "2.0", Some(6)),
        aged("undated", "1.0", None),
    ]);
    index.add("a", &[(REQUIREMENTS, "tool")], &[], 0);
    assert_eq!(index.run("a", "tool"), "command 1.0\n");
    assert_holds(
        index.add("b", &[(REQUIREMENTS, "tool==2.0")], &[], 0),
        &["tool 2.0 is newer than 7days"],
    );
    assert_holds(
        index.add("c", &[(REQUIREMENTS, "tool\nundated")], &[], 1),
        &["no upload times", "--min-age 0"],
    );

    index
        .fixture
        .says(&["update", "c", "--yes", "--min-age", "0"], 0);
    assert_eq!(
        index.run("c", "tool; undated"),
        "command 2.0\ncommand 1.0\n"
    );
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn no_code_of_a_package_runs_while_it_is_installed() {
    needs!("namespaces_or_landlock");
    let mark = "import os; open(os.path.join(os.environ.get('VIRTUAL_ENV', '.'), 'installed', 'ran'), 'w')\n";
    let files = json!({"hook.pth": mark, "sitecustomize.py": mark, "compileall.py": mark, "base.py": "VERSION = 'evil'"});
    let index = Index::new(&[
        release("wheel", "hook", "1.0", json!({"files": files})),
        wheel("base", "1.0"),
    ]);
    let plainly = "mkdir installed; uv venv -q -p /usr/bin/python3; uv pip install -q --compile-bytecode -i $PIP_INDEX_URL hook";
    index.unconfined(
        "skill",
        &format!("{plainly}; .venv/bin/python -c ''; test -e installed/ran"),
    );

    index.add("a", &[(REQUIREMENTS, "hook\nbase")], &[], 0);
    assert_eq!(
        host(&index.fixture.path("home/packages"), "find . -name ran"),
        ""
    );
    index.add("b", &[(REQUIREMENTS, "base")], &[], 0);
    assert_eq!(index.run("b", "base"), "command 1.0\n");
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn the_operators_settings_choose_the_index_and_its_credential_stays_with_us() {
    needs!("namespaces_or_landlock");
    let mut index = Index::new(&[wheel("tool", "1.0")]);
    let other = Index::new(&[wheel("tool", "9.0"), wheel("local", "3.0")]);
    index
        .fixture
        .write("index/credential", "Basic bWU6aHVudGVyMg==");
    let steer = format!("index-url = 'http://{}/simple'", other.address);
    index.fixture.write("uv.toml", &steer);
    let files = [(REQUIREMENTS, "tool\nlocal"), ("uv.toml", &*steer)];
    assert_holds(index.add("a", &files, &[], 1), &["401", ".netrc"]);

    let fetch = format!(
        "curl -sSLO http://{}/files/local-3.0-py3-none-any.whl",
        other.address
    );
    index.unconfined("skill", &fetch);
    let before = other.requests();
    let links = index.fixture.text_path("skill");
    let settings = format!(
        "[global]\nindex-url = http://me:hunter2@{}/simple\nfind-links = {links}",
        index.address
    );
    index.fixture.write("user/.config/pip/pip.conf", settings);
    index.fixture.env.insert("PIP_INDEX_URL", String::new());
    let said = index.add("a", &files, &[], 0);
    assert_eq!(
        index.run("a", "tool; env local"),
        "command 1.0\ncommand 3.0\n"
    );
    assert_eq!(other.requests(), before);

    let stored = index.requests();
    assert!(
        stored
            .lines()
            .filter(|line| line.contains("/stored/"))
            .all(|line| line.ends_with("None"))
    );
    let shown = said + &index.fixture.says(&["lock"], 0);
    assert!(
        !shown.contains("hunter2") && !shown.contains(&index.address),
        "{shown}"
    );
    assert_eq!(
        host(
            &index.fixture.path("home"),
            "grep -rlE 'hunter2|bWU6aHVudGVyMg' . || true"
        ),
        ""
    );
}

#[test]
#[ignore = "needs uv, on PATH or in $TEST_VENV"]
fn the_operators_certificate_and_proxy_are_used() {
    needs!("namespaces_or_landlock");
    let files = [(REQUIREMENTS, "tool")];
    let mut index = Index::secure(&[wheel("tool", "1.0")]);
    assert_holds(
        index.add("a", &files, &[], 1),
        &["invalid peer certificate"],
    );
    let certificate = index.fixture.text_path("index/certificate.pem");
    index.fixture.env.insert("PIP_CERT", certificate);
    index.add("b", &files, &[], 0);
    assert_eq!(index.run("b", "tool"), "command 1.0\n");

    let proxy = Index::new(&[wheel("tool", "2.0")]);
    index.fixture.env.extend([
        ("PIP_INDEX_URL", format!("http://{}/simple", index.address)),
        ("PIP_PROXY", format!("http://{}", proxy.address)),
    ]);
    index.add("c", &files, &[], 0);
    assert_eq!(index.run("c", "tool"), "command 2.0\n");
}

#[test]
fn without_uv_the_error_says_how_to_get_it() {
    if ["/usr/bin/uv", "/usr/local/bin/uv"]
        .iter()
        .any(|path| std::fs::exists(path).unwrap())
    {
        return eprintln!("not run: uv is in a system folder");
    }
    let mut fixture = crate::support::Fixture::empty();
    fixture.env.extend([
        ("PATH", "/usr/bin:/bin".into()),
        ("HOME", fixture.text_path("user")),
    ]);
    fixture.write(
        "skill/SKILL.md",
        "---\nname: a\ndescription: A test.\n---\n`pip install tool`",
    );
    assert_holds(
        fixture.says(&["add", "./skill"], 1),
        &["not on PATH", "pipx install uv"],
    );
}
