//! Which paths of a client's server a skill may ask for.

use percent_encoding::percent_decode_str;

/// Whether `path` matches one of `rules`, if there are any. A rule's final `*` matches any suffix.
///
/// Servers differ in what they take for `..`, so anything that one of them might read that way is refused.
pub fn allow(rules: Option<&[String]>, path: &str) -> bool {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let decoded = decode(&decode(path));
    let is_parent_segment = |segment: &str| {
        segment.split([';', '?', '#']).next().is_some_and(|name| {
            name.trim().starts_with("..") && name.trim().bytes().all(|byte| byte == b'.')
        })
    };
    let matches = |rule: &String| {
        rule.strip_suffix('*')
            .map_or(path == rule, |start| path.starts_with(start))
    };
    path.starts_with('/')
        && !decoded.contains(char::is_control)
        && !decoded.split(['/', '\\']).any(is_parent_segment)
        && rules.is_none_or(|rules| rules.iter().any(matches))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_path_must_match_a_rule_and_never_climb() {
        let rules = ["/me".into(), "/contacts/*".into()];
        for path in ["/me", "/contacts/", "/contacts/7/a%2Fb", "/contacts/a..b"] {
            assert!(allow(Some(&rules), path), "{path}");
        }
        for path in [
            "/",
            "/me/x",
            "/contacts",
            "//contacts/7",
            "/contacts/../x",
            "/contacts/%2e%2E/x",
            "/contacts/..;/x",
            "/contacts/%252e%252e%2fx",
            "/contacts/..\\x",
            "/contacts/%00",
        ] {
            assert!(!allow(Some(&rules), path), "{path}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn an_allowed_path_stays_under_the_clients_url(path in r"/(a|/|\.|%2e|%2f|\\|\t){0,8}") {
            let mut url = url::Url::parse("https://server.test/").unwrap();
            url.set_path(&format!("/base{path}"));
            prop_assert!(!allow(None, &path) || url.path().starts_with("/base/"));
        }
    }
}
