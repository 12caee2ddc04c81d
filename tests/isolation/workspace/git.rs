//! A workspace that is a git repository.

use super::parallel::Paused;
use super::tracer::{kill_apply_once, traced_project};
use super::{call, in_project, listed, project};
use crate::support::{Fixture, assert_holds, has, needs};

const GIT: &str = "git -c user.name=A -c user.email=a@example.com";

/// `None` in a virtual machine, which has no git.
fn repository(options: &str) -> Option<Fixture> {
    let script = format!(
        "git init -q {options}; echo 1 >a; echo 1 >b; echo .env >.gitignore; echo key >.env; git add .; {GIT} commit -qm first"
    );
    (!has("vm")).then(|| project(&script))
}

#[test]
fn looking_at_a_repository_changes_nothing() {
    needs!("namespaces_or_landlock");
    for (options, version) in [("", 2), ("", 4), ("--object-format=sha256", 2)] {
        let Some(skill) = repository(options) else {
            return;
        };
        in_project(
            &skill,
            &format!("git update-index --index-version {version}"),
        );
        let reply = call(
            &skill,
            "cp .git/index $TMPDIR; git status --short; git log --format=%s; ! cmp -s .git/index $TMPDIR/index",
            &[],
        );
        assert_eq!((reply.text(), reply.json.get("changes")), ("first\n", None));
    }
}

#[test]
fn a_commit_is_applied_and_undone_although_the_users_git_refreshes_its_index() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    let refresh = |time| {
        in_project(
            &skill,
            &format!(
                "cksum .git/index >../sum; touch -d @{time} b; git status -s; ! cksum .git/index | cmp -s - ../sum"
            ),
        )
    };
    let paused = Paused::start(
        &skill,
        "one",
        &format!("echo 2 >a; {GIT} commit -qam second"),
        "",
    );
    refresh(1000);
    assert_eq!(listed(&paused.finish().json), "modified .git, modified a");
    assert_eq!(
        in_project(&skill, "git fsck; git status -s; git log --format=%s"),
        "second\nfirst\n"
    );

    refresh(2000);
    in_project(&skill, "git branch mine");
    skill.says(&["undo"], 0);
    assert_eq!(
        in_project(
            &skill,
            "git status -s; git log --format=%s; git show mine:a"
        ),
        "first\n2\n"
    );
}

#[test]
fn what_the_user_stages_meanwhile_is_a_conflict() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    let paused = Paused::start(&skill, "one", "echo 2 >a; git add a", "");
    in_project(&skill, "echo 2 >b; git add b");
    paused.finish().fails("WORKSPACE_CONFLICT", ".git/index");
    assert_eq!(in_project(&skill, "git status -s"), "M  b\n");
}

#[test]
fn a_hidden_file_is_never_committed_as_deleted_or_empty() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    in_project(
        &skill,
        &format!("echo token >.npmrc; git add .; {GIT} commit -qm second"),
    );
    call(
        &skill,
        &format!("echo 2 >a; {GIT} commit -qam all || {GIT} commit -qm one a"),
        &[],
    )
    .payload();
    assert_eq!(
        in_project(&skill, "git show HEAD:.npmrc HEAD:a"),
        "token\n2\n"
    );
}

#[test]
fn a_new_repository_is_applied_without_anything_that_git_would_run() {
    needs!("namespaces_or_landlock");
    if has("vm") {
        return;
    }
    let skill = project("");
    let made = call(
        &skill,
        &format!("git init -q; echo >a; git add a; {GIT} commit -qm first"),
        &[],
    );
    assert_eq!(
        (&*listed(&made.json), made.json.get("warnings")),
        ("added .git, added a", None)
    );
    let script = "echo >.git/hooks/pre-commit; git config core.pager less; git init -q --bare bare; git -C bare config core.pager less; \
        mkdir later; cp bare/config later";
    call(&skill, script, &[]).payload();
    call(&skill, "cp -r bare/HEAD bare/refs bare/objects later", &[]).payload();
    let found = in_project(
        &skill,
        "git log --format=%s; grep -rl pager .git/config bare || true; ls .git/hooks | grep -v sample || ls later",
    );
    assert_eq!(found, "first\nconfig\n");
}

#[test]
fn a_worktree_works_with_the_grant_that_its_failure_names() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    in_project(&skill, "git worktree add -q ../tree");
    super::set(&skill, "git log --format=%s");
    let failed = skill.exec(&["--workspace", "tree"]);
    let repository = skill.text_path("p/.git");
    assert_holds(
        &failed.json["denied"],
        &[&format!("--allow-read {repository}")],
    );
    assert_eq!(
        skill
            .exec(&["--workspace", "tree", "--allow-read", &repository])
            .text(),
        "first\n"
    );
}

#[test]
fn calls_together_do_not_make_a_repository_whose_settings_one_of_them_wrote() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    let config = r"printf '[core]\n\tpager = less\n' >config";
    call(&skill, "mkdir refs; git init -q objects", &[]).payload();
    let second = format!("rm -rf objects; cp .git/HEAD HEAD; {config}");
    assert_eq!(call(&skill, &second, &[]).code(), "WORKSPACE_CONFLICT");

    in_project(&skill, "mkdir early late");
    let signs = "cp ../.git/HEAD .; mkdir objects refs";
    for (folder, first, second) in [("early", config, signs), ("late", signs, config)] {
        let early = call(&skill, &format!("cd {folder}; {first}"), &["--dry-run"]);
        call(&skill, &format!("cd {folder}; {second}"), &[]).payload();
        assert_holds(
            skill.says(&["apply", super::id(&early)], 1),
            &["WORKSPACE_CONFLICT"],
        );
    }
    call(&skill, "git init -q --bare bare", &[]).payload();
}

#[test]
fn the_folder_that_the_settings_name_for_hooks_is_frozen() {
    needs!("namespaces_or_landlock");
    let Some(skill) = repository("") else { return };
    let plant = "mkdir -p tools/hooks; echo >tools/hooks/pre-commit";
    assert_eq!(
        listed(&call(&skill, plant, &["--dry-run"]).json),
        "added tools/hooks/pre-commit"
    );
    in_project(&skill, "git config core.hooksPath tools/hooks");
    assert_eq!(listed(&call(&skill, plant, &[]).json), "added tools");
}

#[test]
fn what_a_repositorys_settings_include_or_run_is_frozen_at_any_depth() {
    needs!("namespaces_or_landlock");
    if has("vm") {
        return;
    }
    for top in [".", "a/b/c/d/e"] {
        let skill = project(&format!(
            "git init -q {top}; cd {top}; mkdir team run; git config -f team/first core.hooksPath run
            git config -f team/first includeIf.onbranch:other.path second"
        ));
        let plant = format!("cd {top}; echo >>team/first; echo >team/second; echo >run/pre-commit");
        let changes = |flags| listed(&call(&skill, &plant, flags).json).replace("a/b/c/d/e/", "");
        assert_eq!(
            changes(&["--dry-run"]),
            "added run/pre-commit, modified team/first, added team/second"
        );
        in_project(
            &skill,
            &format!("git -C {top} config include.path ../team/first"),
        );
        assert_eq!(changes(&[]), "");
    }
}

#[test]
fn rolling_back_keeps_the_objects_that_the_users_later_commit_needs() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    in_project(
        &skill,
        &format!("git init -q; git add .; {GIT} commit -qm first"),
    );
    call(
        &skill,
        &format!("echo skill >edit; {GIT} commit -qam skill"),
        &["--dry-run"],
    )
    .payload();
    kill_apply_once(&skill, "git -C p log --format=%s | grep -q skill");
    in_project(
        &skill,
        &format!("echo >new; git add new; {GIT} commit -qm user"),
    );
    assert_holds(skill.says(&["list"], 0), &["was rolled back"]);
    assert_eq!(
        in_project(&skill, "git fsck; git log --format=%s"),
        "user\nskill\nfirst\n"
    );
}

#[test]
fn rolling_back_leaves_no_list_of_objects_that_were_never_placed() {
    needs!("namespaces_or_landlock");
    let Some(skill) = traced_project() else {
        return;
    };
    in_project(
        &skill,
        &format!("git init -q; git add .; {GIT} commit -qm first"),
    );
    call(
        &skill,
        &format!("echo skill >edit; {GIT} commit -qam skill; git gc -q"),
        &["--dry-run"],
    )
    .payload();
    kill_apply_once(&skill, "[ -e p/.git/objects/info/commit-graph ]");
    assert_holds(skill.says(&["list"], 0), &["was rolled back"]);
    assert_eq!(
        in_project(&skill, "git fsck; git log --format=%s"),
        "first\n"
    );
}

#[test]
fn undo_does_not_take_apart_a_repository_that_the_user_has_used_since() {
    needs!("namespaces_or_landlock");
    if has("vm") {
        return;
    }
    let skill = project("echo >a");
    call(
        &skill,
        "git init -q; mkdir .git/rebase-merge; echo >.git/rebase-merge/git-rebase-todo",
        &[],
    )
    .payload();
    assert_holds(
        skill.says(&["diff"], 0),
        &["added rebase-merge/git-rebase-todo"],
    );
    in_project(&skill, "git hash-object -w a");
    assert_holds(skill.says(&["undo"], 1), &["WORKSPACE_CONFLICT"]);
    in_project(&skill, "git fsck; test -f .git/HEAD");
}
