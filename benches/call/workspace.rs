//! A call that changes one file in a workspace of 20,000, beside the same call with a write grant.

use std::fs;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use crate::BINARY;
use crate::contest::{self, Contender, command};

const FOLDERS: usize = 1000;
const FILES_PER_FOLDER: usize = 20;
const FILE_BYTES: usize = 1000;
const MOST_EXTRA_MS: f64 = 150.0;

/// A write grant is searched for protected paths, but not in `node_modules`. So it costs most if the files are the
/// project's own, and the workspace's extra time shows in full if they are its packages'.
pub fn compare(scratch: &Path, rounds: usize, settle: Duration) {
    for part in ["src", "node_modules"] {
        let top = scratch.join(format!("workspace-{part}"));
        let project = top.join("project");
        fill(&project.join(part));
        let skill = top.join("skill");
        fs::create_dir(&skill).unwrap();
        // Each call writes other bytes, and then echoes its input.
        let script = r#"cd "${SKILL_WORKSPACE:-$0}" && cat "$SKILL_CONTEXT" >changed.json && cat"#;
        let [project, skill] = [&project, &skill].map(|path| path.to_str().unwrap());
        let manifest =
            format!("id = 'bench.change'\ncommand = ['sh', '-c', '{script}', '{project}']");
        fs::write(Path::new(skill).join("skill.toml"), manifest).unwrap();
        let exec = |flag| command(&top.join("home"), &[BINARY, "exec", skill, flag, project]);

        // A folder that has just changed is searched anew for each call.
        thread::sleep(Duration::from_secs(3));
        let began = Instant::now();
        let first = exec("--workspace")();
        assert!(first.contains(r#""applied":true"#), "{first}");
        println!(
            "\nWith {} files in {part}, the first call took {:.2?}",
            FOLDERS * FILES_PER_FOLDER,
            began.elapsed()
        );
        rustix::fs::syncfs(fs::File::open(project).unwrap()).unwrap();

        let mut contenders =
            ["--allow-write", "--workspace"].map(|flag| Contender::new(flag, None, exec(flag)));
        contest::interleave(&mut contenders, rounds, settle);
        let extra = contenders[1].percentile(50) - contenders[0].percentile(50);
        let verdict = if extra <= MOST_EXTRA_MS {
            "within"
        } else {
            "OVER"
        };
        println!("  {extra:.0} ms more with a workspace ({verdict} {MOST_EXTRA_MS})");
    }
}

fn fill(top: &Path) {
    for folder in 0..FOLDERS {
        let folder = top.join(format!("package-{}/module-{folder}", folder % 20));
        fs::create_dir_all(&folder).unwrap();
        for file in 0..FILES_PER_FOLDER {
            fs::write(folder.join(format!("source-{file}.js")), [b'x'; FILE_BYTES]).unwrap();
        }
    }
}
