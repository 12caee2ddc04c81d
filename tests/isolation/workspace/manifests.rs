//! Manifests that were written for a program that starts in the skill's own folder.

use super::{listed, project};
use crate::support::{has, needs};

#[test]
fn a_command_runs_the_skills_own_files_and_never_the_workspaces() {
    needs!("namespaces_or_landlock");
    if has("vm") {
        return;
    }
    let skill = project("echo data >in.txt");
    for (folder, word) in [("skill", "own"), ("p", "planted")] {
        let python =
            format!("import helper\nprint('{word}', helper.WORD, open('in.txt').read().strip())\n");
        for file in ["main.py", "pkg/tool.py"] {
            skill.write(&format!("{folder}/{file}"), &python);
        }
        skill.write(&format!("{folder}/helper.py"), format!("WORD = '{word}'\n"));
        skill.write(
            &format!("{folder}/lib/main.sh"),
            format!("echo {word} {word} $(cat in.txt)\n"),
        );
    }
    let cases: [(&[&str], &str); 9] = [
        (&["python3", "main.py"], ""),
        (&["./main.py"], "output.cwd = true"),
        (&["python3", "-m", "pkg.tool"], ""),
        (&["python3", "-c", "import main"], ""),
        (
            &["python3", "pkg/tool.py"],
            "env.PYTHONPATH = './'\noutput.cwd = true",
        ),
        (
            &["python3", "/skill/pkg/tool.py"],
            "env.PYTHONPATH = '/skill/lib:/skill'",
        ),
        (&["lib/main.sh"], ""),
        (&["sh", "-c", "exec python3 main.py"], ""),
        (&["sh", "lib/{{name}}.sh"], ""),
    ];
    for (words, rest) in cases {
        skill.set(words, &format!("output.format = 'text'\n{rest}"));
        let reply = skill.exec(&["--workspace", "p", "--input", r#"{"name": "main"}"#]);
        assert_eq!(
            (reply.text(), &*listed(&reply.json)),
            ("own own data\n", ""),
            "{words:?}"
        );
    }
}

#[test]
fn a_callers_paths_are_the_workspaces() {
    needs!("namespaces_or_landlock");
    let skill = project("echo project >README.md");
    skill.write("skill/README.md", "skill\n");
    skill.write(
        "skill/skill.toml",
        "id = 'cat'\ncommand = ['cat', { each = 'args' }]\noutput.format = 'text'",
    );
    let input = serde_json::json!({"args": ["README.md", skill.text_path("p/README.md")]});
    assert_eq!(
        skill.call(input, &["--workspace", "p"]).text(),
        "project\nproject\n"
    );
}
