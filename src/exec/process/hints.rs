//! Suggestions for failures that a sandbox commonly causes, chosen by matching the end of the program's output. A skill
//! controls its output and so can pick its hint. No hint therefore suggests granting more than a runtime or one file.

/// How many bytes at the end of a log are searched.
const TAIL: usize = 2048;

/// How a suggestion begins that names what the program was refused.
pub const REFUSED: &str = "It was refused";
/// How a suggestion ends if only user namespaces would help.
pub const NO_NAMESPACES: &str =
    "on a host without user namespaces. `sandbox doctor` says how to get them.";

/// The first this many of [`HINTS`] are for causes that have nothing to do with a refusal.
const OTHER_CAUSES: usize = 2;

/// Each hint with the strings that trigger it. The first match wins.
const HINTS: [(&[&str], &str); 6] = [
    (
        &["$'\\r'", "\r: not found", "\r: invalid option"],
        "The script has CRLF line endings, which a shell cannot read. Save it with LF.",
    ),
    (
        &[
            "No module named",
            "Cannot find module",
            "Cannot find package",
            "cannot load such file",
            "pip install",
            "command not found",
            ": not found",
            "error while loading shared libraries",
        ],
        "A module or a program seems to be missing. Install it in a venv, or a conda or Node prefix, \
         and pass that with --runtime DIR. For an added skill: sandbox update NAME --with PACKAGE.",
    ),
    (
        &["Read-only file system", "read-only file system"],
        "Its own folder is read-only, and so is an input that is too large to copy. Have it write under /out, which comes \
         back in the result or under --out.",
    ),
    (
        &[
            "failure in name resolution",
            "Could not resolve host",
            "EAI_AGAIN",
            "Network is unreachable",
        ],
        "A skill reaches only the hosts of --allow-host.",
    ),
    (
        &["Permission denied", "permission denied"],
        "It can write only in $TMPDIR, $HOME and $SKILL_OUT.",
    ),
    (
        &[
            "No such file or directory",
            "no such file or directory",
            "ile not found",
            "does not exist",
        ],
        "It sees no host file unless it is given one: --file FIELD=PATH shows that as /in/NAME.",
    ),
];

/// What a program in a workspace is told in place of the hint that a string triggers.
const WORKSPACE_HINTS: [(&str, &str); 3] = [
    (
        "Read-only file system",
        "Its own folder is read-only. Have it write in the workspace, where it starts.",
    ),
    (
        "Permission denied",
        "It can write only in the workspace, $TMPDIR and $HOME, and cannot open hidden files such as .env. Use \
         relative paths: on a host without user namespaces the workspace has another path, $SKILL_WORKSPACE.",
    ),
    (
        "No such file or directory",
        "It starts in the workspace, and its own files are in $SKILL_DIR. It sees no other files of the user's unless \
         they are granted.",
    ),
];

/// The hint that fits a workspace, if `suggestion` is one that does not, or if there is none and `log` has a cause.
pub fn for_workspace(suggestion: Option<&str>, log: &str) -> Option<&'static str> {
    // A program with root's rights to files gets this error for a hidden file's placeholder.
    let suggestion = match suggestion {
        None if log.contains("No such device or address") => from_log("Permission denied")?,
        suggestion => suggestion?,
    };
    let mut hints = WORKSPACE_HINTS.into_iter();
    hints.find_map(|(trigger, hint)| (from_log(trigger) == Some(suggestion)).then_some(hint))
}

pub fn from_log(log: &str) -> Option<&'static str> {
    let tail = crate::base::text::tail(log, TAIL);
    let hint = HINTS
        .iter()
        .find(|(patterns, _)| patterns.iter().any(|pattern| tail.contains(pattern)));
    hint.map(|(_, hint)| *hint)
}

/// Whether `log` shows a cause that is no refusal of the sandbox's.
pub fn has_other_cause(log: &str) -> bool {
    from_log(log).is_some_and(|found| HINTS[..OTHER_CAUSES].iter().any(|(_, hint)| *hint == found))
}

/// Whether `suggestion` is one of these hints, and not a skill's own words.
pub fn is_hint(suggestion: &str) -> bool {
    HINTS.iter().any(|(_, hint)| *hint == suggestion)
}
