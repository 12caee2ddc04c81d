//! A store that version 0.1.0 wrote opens whole. tests/fixtures/format-1/README.md says what is in it.

mod audit;
mod calls;
mod flows;
mod health;
#[cfg(feature = "redis")]
mod jobs;
mod old_store;
mod registry;
#[path = "../support/mod.rs"]
mod support;

/// Makes a test on SQLite of each check, and one test on PostgreSQL of them all, so that one server is enough.
/// Each check gets a new copy of the store.
macro_rules! on_both_back_ends {
    ($($(#[$gate:meta])* $module:ident::$check:ident,)*) => {
        mod sqlite {
            $(
                $(#[$gate])*
                #[test]
                fn $check() {
                    crate::$module::$check(crate::old_store::OldStore::sqlite());
                }
            )*
        }

        #[cfg(feature = "postgres")]
        #[test]
        #[ignore = "needs PostgreSQL"]
        fn every_check_holds_on_postgresql() {
            let server = support::services::Service::postgres("");
            $(
                $(#[$gate])*
                {
                    println!("{}", stringify!($check));
                    $module::$check(old_store::OldStore::postgres(&server));
                }
            )*
        }
    };
}

on_both_back_ends! {
    audit::the_log_verifies_and_gives_each_record_as_it_was,
    audit::a_new_record_extends_the_chain,
    audit::successes_that_were_only_counted_get_their_record,
    #[cfg(feature = "snapshots")]
    audit::the_next_snapshot_is_not_due_and_has_only_what_is_new,
    calls::a_key_gives_its_first_result_and_nothing_runs,
    calls::a_key_is_still_bound_to_its_input_and_its_caller,
    calls::a_dedupe_window_is_still_shared_among_callers,
    calls::a_lost_call_runs_again_only_if_it_is_idempotent,
    calls::a_key_that_a_skill_sent_is_still_its_own,
    calls::the_cached_fallback_comes_back,
    calls::skills_find_the_state_that_they_left,
    calls::a_rule_still_holds_and_another_goes_on_counting,
    flows::a_flow_goes_on_by_its_route_and_with_its_versions,
    flows::a_flow_goes_on_undoing,
    health::an_unhealthy_skill_is_still_refused,
    health::a_flows_own_skill_has_the_same_health_key_and_grants,
    health::health_survives_under_a_built_in_policy,
    health::health_survives_under_every_kind_of_grant,
    health::a_suspect_is_still_refused_and_others_are_not,
    health::timeouts_and_failed_probes_go_on_counting,
    registry::commands_print_what_they_printed,
    registry::a_version_has_the_same_digest_and_terms_when_it_is_published_again,
    registry::rows_are_written_back_with_all_that_they_had,
    registry::a_rollback_goes_to_the_former_version,
    registry::a_canary_keeps_its_users_and_its_samples,
    registry::only_a_live_token_works,
    registry::a_search_uses_the_stored_vectors,
}

#[cfg(feature = "postgres")]
#[test]
#[ignore = "needs PostgreSQL"]
fn the_sqlite_store_moves_to_postgresql() {
    let server = support::services::Service::postgres("");
    let mut old = old_store::OldStore::sqlite();
    old.place.env.insert("SANDBOX_STORE", server.url());
    old.says(&["store", "move"], 0);
    registry::commands_print_what_they_printed(old);
}
