//! Snapshots of the audit log, in a folder or in S3. Each holds the records that are new since the last one, and the
//! chains' heads. One is made only if the log still has the heads that the last one saved.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use super::session::AdminSession;
use super::verify::{Head, Heads};
use crate::base::{clock, folders, sync, text};
use crate::config::retention::Snapshots;
use crate::result::{Code, Failure};
use crate::store::{Cursor, Entry, Filter, Tx};

/// The name of the object with a snapshot's heads. A copy at the top level has the latest heads, and is written last.
const HEADS: &str = "heads";
/// The most records of one chain in one object.
const MAX_PART_RECORDS: u32 = 10_000;
/// How soon a failed snapshot is tried again, unless the period is shorter.
const RETRY_DELAY: Duration = Duration::from_secs(60);

/// The folder or the S3 prefix that snapshots are written to.
struct Destination(Arc<dyn ObjectStore>);

impl AdminSession<'_> {
    /// Takes a snapshot, unless a server that shares the store has taken one in this period.
    pub fn snapshot_if_due(&self) -> Result<(), Failure> {
        let config = self.supervisor.host.config()?;
        let Some(snapshots) = &config.audit.snapshots else {
            return Ok(());
        };
        let every = snapshots.every;
        if !self.store.write(|tx| tx.reserve_task("snapshot", every))? {
            return Ok(());
        }
        self.snapshot().map(drop).inspect_err(|_| {
            _ = self
                .store
                .write(|tx| tx.retry_task_after("snapshot", every.min(RETRY_DELAY)))
        })
    }

    /// Takes a snapshot, and returns how many records were new.
    pub fn snapshot(&self) -> Result<usize, Failure> {
        let config = self.supervisor.host.config()?;
        let unset = || Code::INVALID_CONFIG.because("config.toml has no [audit.snapshots]");
        let ends = self.read_audit_log(|tx| tx.chain_ends())?;
        let destination = Destination::open(config.audit.snapshots.as_ref().ok_or_else(unset)?)?;
        let mut heads: Heads = destination.heads()?;
        self.store.read(|tx| {
            heads
                .0
                .iter()
                .try_for_each(|(node, head)| check_head(tx, node, head))
        })?;

        let mut cursor =
            Cursor::from_iter(heads.0.iter().map(|(node, head)| (node.clone(), head.seq)));
        let folder = clock::timestamp(clock::now()).replace(':', "");
        let mut count = 0;
        let mut missed = 0;
        for part in 1.. {
            if ends.iter().all(|(node, end)| cursor.get(node) >= Some(end)) {
                break;
            }
            let entries = self.store.read(|tx| {
                tx.entries_after(
                    &mut cursor,
                    &Filter {
                        limit: Some(MAX_PART_RECORDS),
                        ..Filter::default()
                    },
                )
            })?;
            if entries.is_empty() {
                break;
            }
            destination.put(
                format!("{folder}/{part:06}.jsonl"),
                entries.iter().map(|entry| entry.line() + "\n").collect(),
            )?;
            count += entries.len();
            for Entry {
                chain, seq, hash, ..
            } in entries
            {
                missed += heads
                    .0
                    .insert(chain, Head { seq, hash })
                    .map_or(0, |last| seq - last.seq - 1);
            }
        }
        if count > 0 {
            destination.put(format!("{folder}/{HEADS}"), format!("{heads}\n"))?;
            destination.put(HEADS.into(), format!("{heads}\n"))?;
        }
        if missed > 0 {
            let gap = format!(
                "wrote {count} new records, but retention had removed {missed} since the last snapshot"
            );
            return Err(Code::RECORD_NOT_FOUND
                .because(gap)
                .suggest("Take snapshots more often, or raise audit.max_size."));
        }
        Ok(count)
    }
}

/// Checks that the log still has a saved head. If retention has removed that record, only the chain's length is
/// checked.
fn check_head(tx: &Tx, node: &str, Head { seq, hash }: &Head) -> Result<(), Failure> {
    let mut is_same = tx.chain_head(node)?.is_some_and(|(last, ..)| last >= *seq);
    tx.audit(
        &Filter {
            span: Some((node.into(), *seq..=*seq)),
            ..Filter::default()
        },
        |entry| {
            is_same &= entry.hash == *hash;
            Ok(())
        },
    )?;
    if is_same {
        return Ok(());
    }
    let failure = Code::AUDIT_BROKEN.because(format!(
        "the last snapshot ended with a record {seq} that the log no longer has"
    ));
    let remedy = "The log was cut or written anew, or this place is another store's. \
                  Keep it, and configure a new one.";
    Err(failure.suggest(remedy))
}

impl Destination {
    fn open(Snapshots { to, endpoint, .. }: &Snapshots) -> Result<Self, Failure> {
        let invalid = |why: String| {
            Code::INVALID_CONFIG.because(format!("cannot use audit.snapshots.to: {why}"))
        };
        let Some((bucket, prefix)) = to
            .strip_prefix("s3://")
            .map(|rest| rest.split_once('/').unwrap_or((rest, "")))
        else {
            if !to.starts_with('/') {
                return Err(invalid(
                    "it must be an absolute path, or s3://BUCKET/PREFIX".into(),
                ));
            }
            folders::create_private(to).map_err(|error| invalid(error.to_string()))?;
            return Ok(Self(Arc::new(
                LocalFileSystem::new_with_prefix(to)
                    .map_err(|error| invalid(error.to_string()))?
                    .with_fsync(true),
            )));
        };
        let _ = crate::base::tls::provider().install_default();
        let mut s3 = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_retry(RetryConfig {
                max_retries: 3,
                ..RetryConfig::default()
            });
        if let Some(endpoint) = endpoint {
            s3 = s3
                .with_endpoint(endpoint.as_str().trim_end_matches('/'))
                .with_allow_http(endpoint.scheme() == "http");
        }
        Ok(Self(Arc::new(PrefixStore::new(
            s3.build().map_err(|error| invalid(error.to_string()))?,
            prefix,
        ))))
    }

    fn heads(&self) -> Result<Heads, Failure> {
        match sync::background()
            .map_err(internal)?
            .block_on(async { self.0.get(&Path::from(HEADS)).await?.bytes().await })
        {
            Err(object_store::Error::NotFound { .. }) => Ok(Heads::default()),
            read => String::from_utf8_lossy(&read.map_err(write_failed)?)
                .parse()
                .map_err(|why| {
                    Code::AUDIT_BROKEN
                        .because(format!("the last snapshot's {HEADS} cannot be read: {why}"))
                }),
        }
    }

    fn put(&self, name: String, content: String) -> Result<(), Failure> {
        sync::background()
            .map_err(internal)?
            .block_on(async { self.0.put(&Path::from(name), content.into()).await })
            .map(drop)
            .map_err(write_failed)
    }
}

fn internal(error: std::io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}

fn write_failed(error: object_store::Error) -> Failure {
    Code::STORE_UNAVAILABLE.because(format!(
        "cannot write a snapshot: {}",
        text::shorten(&text::root_cause(&error), 500)
    ))
}
