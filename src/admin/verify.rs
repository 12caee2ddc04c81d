//! Checks the audit log's hash chains, to find records that were edited or removed.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::result::{Code, Failure};
use crate::store::{Entry, Filter, Kind, Tx};

/// A record's sequence number and hash. Saved elsewhere, it vouches for that record and all before it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    pub seq: i64,
    pub hash: String,
}

/// The head of each chain, by the name of its node.
#[derive(Clone, Debug, Default)]
pub struct Heads(pub BTreeMap<String, Head>);

#[derive(Default)]
pub struct Verified {
    pub records: u64,
    /// How many earlier records retention has removed.
    pub pruned: i64,
    pub heads: Heads,
}

pub fn verify(tx: &Tx, saved: &Heads) -> Result<Verified, Failure> {
    let mut chains = BTreeMap::from_iter(saved.0.iter().map(|(node, head)| {
        (
            node.clone(),
            Chain {
                saved: Some(head),
                ..Chain::default()
            },
        )
    }));
    let in_chain = |node: &str, failure: Failure| match node {
        "" => failure,
        _ => Failure {
            message: format!("in the chain of the node {node}, {}", failure.message),
            ..failure
        },
    };
    tx.audit(
        &Filter {
            by_chain: true,
            ..Filter::default()
        },
        |entry| {
            chains
                .entry(entry.chain.clone())
                .or_default()
                .add(&entry)
                .map_err(|failure| in_chain(&entry.chain, failure))
        },
    )?;
    let mut verified = Verified::default();
    for (node, chain) in chains {
        chain.finish().map_err(|failure| in_chain(&node, failure))?;
        verified.records += chain.records;
        verified.pruned += chain.before.seq;
        verified.heads.0.insert(node, chain.last);
    }
    Ok(verified)
}

/// What is known of one node's chain, as its records are read in order.
#[derive(Default)]
struct Chain<'a> {
    saved: Option<&'a Head>,
    /// The record before the first one that is left, according to that first one.
    before: Head,
    /// The last record that retention removed, according to the latest `Prune` record.
    pruned: Head,
    last: Head,
    records: u64,
}

impl Chain<'_> {
    fn add(&mut self, entry: &Entry) -> Result<(), Failure> {
        let record = entry.record();
        let seq = entry.seq;
        if self.records == 0 {
            self.before = Head {
                seq: seq - 1,
                hash: record.prev.clone(),
            };
            self.last = self.before.clone();
        }
        if !entry.is_intact() {
            return Err(broken(seq, "was edited"));
        } else if record.node != entry.chain {
            return Err(broken(seq, "was written in another chain"));
        } else if record.seq != seq {
            return Err(broken(
                seq,
                &format!("is out of order: it was written as record {}", record.seq),
            ));
        } else if seq != self.last.seq + 1 {
            return Err(broken(self.last.seq + 1, "was removed"));
        } else if record.prev != self.last.hash {
            return Err(broken(
                self.last.seq,
                "was edited or replaced: the next one holds another hash for it",
            ));
        }
        if record.kind == Kind::Prune {
            let seq = record.details["through"].as_i64();
            let hash = record.details["hash"].as_str();
            self.pruned = Head {
                seq: seq.unwrap_or_default(),
                hash: hash.unwrap_or_default().into(),
            };
        }
        self.last = Head {
            seq,
            hash: entry.hash.clone(),
        };
        self.records += 1;
        self.compare_saved()
    }

    fn compare_saved(&self) -> Result<(), Failure> {
        match self.saved {
            Some(saved) if saved.seq == self.last.seq && *saved != self.last => Err(broken(
                saved.seq,
                "is not the saved head, so the log was rewritten at or before it",
            )),
            _ => Ok(()),
        }
    }

    fn finish(&self) -> Result<(), Failure> {
        match self.saved {
            _ if self.before != self.pruned => {
                Err(broken(self.before.seq, "was removed, and not by retention"))
            }
            Some(saved) if saved.seq > self.last.seq => Err(broken(
                saved.seq,
                &format!(
                    "was the saved head, and the log is cut after record {}",
                    self.last.seq
                ),
            )),
            Some(saved) if (1..=self.before.seq).contains(&saved.seq) => {
                let failure = broken(
                    saved.seq,
                    "was the saved head, and retention has removed it, so nothing can be checked against it",
                );
                Err(failure.suggest("Save a head more often than records are removed."))
            }
            _ => Ok(()),
        }
    }
}

fn broken(seq: i64, what: &str) -> Failure {
    Code::AUDIT_BROKEN.because(format!("record {seq} {what}"))
}

/// `NODE=SEQ:HASH` for each chain, joined by commas. Snapshots store this text, so it must not change.
impl fmt::Display for Heads {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let one = |(node, Head { seq, hash }): (&String, &Head)| {
            format!(
                "{node}{}{seq}:{hash}",
                if node.is_empty() { "" } else { "=" }
            )
        };
        let all = Vec::from_iter(self.0.iter().map(one)).join(",");
        formatter.write_str(if all.is_empty() { "0:" } else { &all })
    }
}

impl FromStr for Heads {
    type Err = &'static str;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        let pairs = written
            .split(',')
            .map(|one| one.trim().split_once('=').unwrap_or(("", one)));
        pairs
            .map(|(node, head)| Ok((node.to_owned(), head.parse()?)))
            .collect::<Result<_, _>>()
            .map(Self)
    }
}

impl FromStr for Head {
    type Err = &'static str;

    fn from_str(written: &str) -> Result<Self, Self::Err> {
        let head = written.trim().split_once(':').and_then(|(seq, hash)| {
            Some(Self {
                seq: seq.parse().ok()?,
                hash: hash.to_lowercase(),
            })
        });
        let is_valid = |head: &Self| {
            *head == Self::default() || (head.hash.len() == 64 && hex::decode(&head.hash).is_ok())
        };
        head.filter(is_valid)
            .ok_or("a head is NUMBER:HASH, as `sandbox audit verify` prints it")
    }
}
