//! Copies of the audit log, in a folder or in S3. Each has what is new since the last, and the chains' heads, and is
//! made only if the log still has the heads that were saved then.

use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use super::AdminSession;
use super::verify::{Head, Heads};
use crate::base::{clock, sync, text};
use crate::config::keeping::Snapshots;
use crate::result::{Code, Failure};
use crate::store::{Cursor, Entry, Filter, Tx};

/// At the top it is the latest snapshot's, and is written last.
const HEADS: &str = "heads";
/// The most records of one chain in one object.
const PART: u32 = 10_000;
/// A snapshot that has failed is tried again after this many milliseconds, unless its period is shorter.
const RETRY: i64 = 60_000;

struct Place(Arc<dyn ObjectStore>);

impl AdminSession<'_> {
    /// For one of all the servers, once in each period.
    pub fn snapshot_if_due(&self) -> Result<(), Failure> {
        let Some(every) = self
            .supervisor
            .host
            .config()?
            .audit
            .snapshots
            .as_ref()
            .map(|snapshots| clock::millis(snapshots.every))
        else {
            return Ok(());
        };
        if !self
            .store
            .write(|tx| tx.is_first("snapshot", clock::now() + every))?
        {
            return Ok(());
        }
        self.snapshot().map(drop).inspect_err(|_| {
            _ = self
                .store
                .write(|tx| tx.ask_again("snapshot", clock::now() + every.min(RETRY)))
        })
    }

    /// Returns how many records were new.
    pub fn snapshot(&self) -> Result<usize, Failure> {
        let config = self.supervisor.host.config()?;
        let unset = || Code::INVALID_CONFIG.because("config.toml has no [audit.snapshots]");
        let ends = self.log(|tx| tx.ends())?;
        let place = Place::open(config.audit.snapshots.as_ref().ok_or_else(unset)?)?;
        let mut heads: Heads = place.heads()?;
        self.store.read(|tx| {
            heads
                .0
                .iter()
                .try_for_each(|(node, head)| check(tx, node, head))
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
            let news = self.store.read(|tx| {
                tx.news(
                    &mut cursor,
                    &Filter {
                        limit: Some(PART),
                        ..Filter::default()
                    },
                )
            })?;
            if news.is_empty() {
                break;
            }
            place.put(
                format!("{folder}/{part:06}.jsonl"),
                news.iter().map(|entry| entry.line() + "\n").collect(),
            )?;
            count += news.len();
            for Entry {
                chain, seq, hash, ..
            } in news
            {
                missed += heads
                    .0
                    .insert(chain, Head { seq, hash })
                    .map_or(0, |last| seq - last.seq - 1);
            }
        }
        if count > 0 {
            [format!("{folder}/{HEADS}"), HEADS.into()]
                .into_iter()
                .try_for_each(|name| place.put(name, format!("{heads}\n")))?;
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

/// Retention may have removed the record. Then only the chain's length can be checked.
fn check(tx: &Tx, node: &str, Head { seq, hash }: &Head) -> Result<(), Failure> {
    let mut is_same = tx.head(node)?.is_some_and(|(last, ..)| last >= *seq);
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
    let broken = || {
        Code::AUDIT_BROKEN.because(format!(
            "the last snapshot ended with a record {seq} that the log no longer has"
        ))
    };
    is_same.then_some(()).ok_or_else(|| broken().suggest("The log was cut or written anew, or this place is another store's. Keep it, and configure a new one."))
}

impl Place {
    fn open(Snapshots { to, endpoint, .. }: &Snapshots) -> Result<Self, Failure> {
        let invalid = |why: String| {
            Code::INVALID_CONFIG.because(format!("cannot use audit.snapshots.to: {why}"))
        };
        let Some((bucket, prefix)) = to
            .strip_prefix("s3://")
            .map(|rest| rest.split_once('/').unwrap_or((rest, "")))
        else {
            let folder = Some(to).filter(|to| to.starts_with('/')).ok_or_else(|| {
                invalid("it must be an absolute path, or s3://BUCKET/PREFIX".into())
            })?;
            std::os::unix::fs::DirBuilderExt::mode(
                std::fs::DirBuilder::new().recursive(true),
                0o700,
            )
            .create(folder)
            .map_err(|error| invalid(error.to_string()))?;
            return Ok(Self(Arc::new(
                LocalFileSystem::new_with_prefix(folder)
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
            read => String::from_utf8_lossy(&read.map_err(failed)?)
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
            .map_err(failed)
    }
}

fn internal(error: std::io::Error) -> Failure {
    Code::INTERNAL.because(error.to_string())
}

fn failed(error: object_store::Error) -> Failure {
    Code::STORE_UNAVAILABLE.because(format!(
        "cannot write a snapshot: {}",
        text::shorten(&text::cause(&error), 500)
    ))
}
