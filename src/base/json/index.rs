//! How a document is held: as compact text, and the place of each value and key in it.
//!
//! A place takes eight bytes, and a value at least two bytes of text. A tree of `Value`s can take sixty times its text.

use std::collections::BTreeMap;

use super::tokens::tokens;

/// An object with more fields than this has its keys sorted, so that a lookup need not read them all.
const MAX_UNSORTED: usize = 16;

/// A value or a key, by its position among all of them in the text. A key's value is the next node.
pub type NodeId = u32;

pub struct Index {
    /// With no white space, and with strings escaped as `serde_json` does it. So equal keys have equal text.
    pub text: String,
    spans: Vec<Span>,
    /// The keys of each large object, ordered by their text.
    sorted_keys: BTreeMap<NodeId, Box<[NodeId]>>,
}

#[derive(Clone, Copy)]
struct Span {
    start: u32,
    end: u32,
}

impl Index {
    /// Indexes valid, compact JSON of less than 4 GiB. Also returns a key that its object has twice, if there is one.
    pub fn new(mut text: String) -> (Self, Option<NodeId>) {
        assert!(u32::try_from(text.len()).is_ok(), "offsets have 32 bits");
        text.shrink_to_fit();
        let mut index = Self {
            spans: spans(&text),
            text,
            sorted_keys: BTreeMap::new(),
        };
        let mut repeated = None;
        let mut keys = Vec::new();
        for object in 0..index.spans.len() as NodeId {
            if index.first_byte(object) != b'{' {
                continue;
            }
            keys.clear();
            keys.extend(index.keys(object));
            keys.sort_unstable_by_key(|key| (index.text_of(*key), *key));
            repeated = repeated.or_else(|| index.repeated(&keys));
            if keys.len() > MAX_UNSORTED {
                let keys = std::mem::take(&mut keys);
                index.sorted_keys.insert(object, keys.into());
            }
        }
        (index, repeated)
    }

    fn repeated(&self, sorted: &[NodeId]) -> Option<NodeId> {
        let mut pairs = sorted.windows(2);
        let pair = pairs.find(|pair| self.text_of(pair[0]) == self.text_of(pair[1]))?;
        Some(pair[1])
    }

    /// The bytes that this holds besides the text.
    pub fn size(&self) -> usize {
        let sorted = self.sorted_keys.values().map(|keys| size_of_val(&**keys));
        self.spans.capacity() * size_of::<Span>() + sorted.sum::<usize>()
    }

    pub fn text_of(&self, node: NodeId) -> &str {
        let span = self.spans[node as usize];
        &self.text[span.start as usize..span.end as usize]
    }

    pub fn first_byte(&self, node: NodeId) -> u8 {
        self.text.as_bytes()[self.spans[node as usize].start as usize]
    }

    /// The first node that is neither `node` nor within it.
    pub fn after(&self, node: NodeId) -> NodeId {
        let span = self.spans[node as usize];
        if !matches!(self.first_byte(node), b'[' | b'{') {
            return node + 1;
        }
        let rest = &self.spans[node as usize..];
        let at_most = rest.len().min((span.end - span.start) as usize);
        node + rest[..at_most].partition_point(|inner| inner.start < span.end) as NodeId
    }

    /// An array's items, or an object's keys and values in turn.
    pub fn children(&self, node: NodeId) -> Children<'_> {
        Children {
            index: self,
            next: node + 1,
            end: self.after(node),
        }
    }

    pub fn keys(&self, object: NodeId) -> impl Iterator<Item = NodeId> {
        self.children(object).step_by(2)
    }

    pub fn count_keys(&self, object: NodeId) -> usize {
        match self.sorted_keys.get(&object) {
            Some(keys) => keys.len(),
            None => self.keys(object).count(),
        }
    }

    /// The value under a key, which is given as JSON text.
    pub fn find(&self, object: NodeId, quoted: &str) -> Option<NodeId> {
        let key = match self.sorted_keys.get(&object) {
            Some(keys) => {
                let found = keys.binary_search_by_key(&quoted, |key| self.text_of(*key));
                keys[found.ok()?]
            }
            None => self.keys(object).find(|key| self.text_of(*key) == quoted)?,
        };
        Some(key + 1)
    }
}

fn spans(text: &str) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    let mut open = Vec::new();
    for token in tokens(text) {
        let span = Span {
            start: token.start as u32,
            end: token.end as u32,
        };
        match text.as_bytes()[token.start] {
            b',' | b':' => {}
            b'[' | b'{' => {
                open.push(spans.len());
                spans.push(span);
            }
            b']' | b'}' => spans[open.pop().expect("the brackets match")].end = span.end,
            _ => spans.push(span),
        }
    }
    spans.shrink_to_fit();
    spans
}

pub struct Children<'a> {
    index: &'a Index,
    next: NodeId,
    end: NodeId,
}

impl Iterator for Children<'_> {
    type Item = NodeId;

    fn next(&mut self) -> Option<NodeId> {
        if self.next == self.end {
            return None;
        }
        let child = self.next;
        self.next = self.index.after(child);
        Some(child)
    }
}
