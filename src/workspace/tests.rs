//! Random edits, on both sides of a call, against the real file system.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio_util::sync::CancellationToken;

use super::index::Index;
use super::*;
use crate::base::mask::Mask;
use crate::policy::protected::Protected;

#[derive(Clone, Debug)]
enum Edit {
    Write(String, u8),
    MakeFolder(String),
    Link(String),
    Chmod(String, u32),
    Remove(String),
    Rename(String, String),
}

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    // `a-` sorts between `a` and what is in `a`.
    let path = || "(a|a-|b)(/(a|b)){0,2}";
    let edit = prop_oneof![
        3 => (path(), 0..3u8).prop_map(|(path, byte)| Edit::Write(path, byte)),
        1 => path().prop_map(Edit::MakeFolder),
        1 => path().prop_map(Edit::Link),
        1 => (path(), prop_oneof![Just(0o700), Just(0o755)]).prop_map(|(path, mode)| Edit::Chmod(path, mode)),
        1 => path().prop_map(Edit::Remove),
        1 => (path(), path()).prop_map(|(from, to)| Edit::Rename(from, to)),
    ];
    prop::collection::vec(edit, 0..8)
}

/// An edit that cannot be made is skipped. Each symlink dangles, so none leads anywhere.
fn edit(top: &Path, edits: &[Edit]) {
    let clear = |path: &str| {
        let path = top.join(path);
        let _ = fs::create_dir_all(path.parent().unwrap());
        let _ = fs::remove_dir_all(&path).or_else(|_| fs::remove_file(&path));
        path
    };
    for edit in edits {
        let _ = match edit {
            Edit::Write(path, byte) if top.join(path).is_file() => {
                fs::write(top.join(path), [*byte])
            }
            Edit::Write(path, byte) => fs::write(clear(path), [*byte]),
            Edit::MakeFolder(path) => fs::create_dir(clear(path)),
            Edit::Link(path) => symlink("nowhere", clear(path)),
            Edit::Chmod(path, mode) => {
                fs::set_permissions(top.join(path), fs::Permissions::from_mode(*mode))
            }
            Edit::Remove(path) => fs::remove_file(clear(path)),
            Edit::Rename(from, to) => fs::rename(top.join(from), top.join(to)),
        };
    }
}

fn snapshot(top: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let entries = walkdir::WalkDir::new(top)
        .min_depth(1)
        .into_iter()
        .map(Result::unwrap);
    let describe = |entry: walkdir::DirEntry| {
        let mode = entry.metadata().unwrap().permissions().mode();
        (
            entry.path().strip_prefix(top).unwrap().into(),
            (mode, fs::read(entry.path()).unwrap_or_default()),
        )
    };
    entries.map(describe).collect()
}

struct Project {
    workspace: Workspace,
    state: tempfile::TempDir,
    _folder: tempfile::TempDir,
}

impl Project {
    fn new(edits: &[Edit]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        edit(folder.path(), edits);
        Self {
            workspace: Workspace::new(&folder).unwrap(),
            state: tempfile::tempdir().unwrap(),
            _folder: folder,
        }
    }

    fn check_out(&self) -> Checkout {
        let rules = Rules::new(
            self.workspace.path(),
            &Protected::default(),
            &[],
            Vec::new(),
            Vec::new(),
        );
        let slot = Slot::claim(&self.workspace, self.state.path(), 1).unwrap();
        slot.unwrap()
            .check_out(rules, None, &CancellationToken::new())
            .unwrap()
    }
}

fn finish(checkout: Checkout, id: &str, has_succeeded: bool) -> Concluded {
    checkout
        .finish(id, &Mask::default(), 1 << 20)
        .unwrap()
        .conclude(has_succeeded)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn a_call_sees_the_workspace_and_its_changes_are_applied_and_undone_exactly(
        calls in prop::collection::vec((edits(), edits(), any::<bool>()), 1..4),
    ) {
        let project = Project::new(&[]);
        let top = project.workspace.path();
        for (number, (users, programs, has_succeeded)) in calls.into_iter().enumerate() {
            edit(top, &users);
            let before = snapshot(top);
            let checkout = project.check_out();
            prop_assert_eq!(&snapshot(checkout.path()), &before);
            edit(checkout.path(), &programs);
            let after = snapshot(checkout.path());

            let id = number.to_string();
            let concluded = finish(checkout, &id, has_succeeded);
            prop_assert!(concluded.failure.is_none());
            prop_assert_eq!(concluded.changes.is_some(), before != after);
            prop_assert_eq!(&snapshot(top), if has_succeeded { &after } else { &before });
            if has_succeeded && before != after {
                let recorded = Recorded::find(project.state.path(), None, None, Wanted::LastApplied).unwrap();
                recorded.undo().unwrap();
                prop_assert_eq!(&snapshot(top), &before);
                recorded.apply().unwrap();
                prop_assert_eq!(&snapshot(top), &after);
            }
        }
    }

    #[test]
    fn a_file_that_was_written_during_a_call_is_never_lost(first in edits(), users in edits(), programs in edits()) {
        let project = Project::new(&first);
        let top = project.workspace.path();
        let before = snapshot(top);
        let checkout = project.check_out();
        edit(checkout.path(), &programs);
        edit(top, &users);
        let theirs = snapshot(top);

        let concluded = finish(checkout, "call", true);
        let now = snapshot(top);
        if let Some(failure) = concluded.failure {
            prop_assert_eq!(failure.code, "WORKSPACE_CONFLICT");
            prop_assert_eq!(&now, &theirs);
        }
        for (path, entry) in &theirs {
            if before.get(path) != Some(entry) && !entry.1.is_empty() {
                prop_assert_eq!(now.get(path), Some(entry));
            }
        }
    }

    #[test]
    fn an_index_that_is_cut_short_is_not_used(first in edits(), cut in 1..200usize) {
        let project = Project::new(&first);
        let checkout = project.check_out();
        let path = checkout.path().join("../../index");
        finish(checkout, "call", false);
        let bytes = fs::read(path).unwrap();
        prop_assert_eq!(Index::decode(&bytes).unwrap().0.len(), snapshot(project.workspace.path()).len());
        prop_assert_eq!(Index::decode(&bytes[..bytes.len().saturating_sub(cut)]), None);
    }

    #[test]
    fn no_bytes_make_the_reader_of_gits_index_panic(version in 2..5u8, count in 0..3u8, rest in prop::collection::vec(any::<u8>(), 0..300)) {
        git_index::staged(&[b"DIRC\0\0\0", &[version, 0, 0, 0, count][..], &rest].concat()[..]);
    }
}

#[test]
fn only_the_last_hundred_change_sets_are_kept() {
    let project = Project::new(&[]);
    for number in 0..=kept::MAX_SETS {
        let checkout = project.check_out();
        fs::write(checkout.path().join("file"), "").unwrap();
        finish(checkout, &format!("{number:03}"), false);
    }
    let is_kept = |id| Recorded::find(project.state.path(), None, None, Wanted::Call(id)).is_ok();
    assert_eq!(["000", "001", "100"].map(is_kept), [false, true, true]);
}
