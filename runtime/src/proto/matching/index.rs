//! Finds the earliest receive for a message, and the earliest message for a receive.
//!
//! Receives that share a mask and a scope have one *shape*. Under a shape, everything that matches
//! falls into one bucket of a hash table, so a lookup costs one probe for each shape in use,
//! however many entries there are. A receive is indexed under its own shape. A message is indexed under
//! every shape that receives have asked for lately.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use super::list::{Ends, Links, slot};
use crate::proto::hashing::RunMap;
use crate::proto::ids::{ConnectionId, Id};
use crate::wire::frame::Space;

/// The most shapes that waiting messages are indexed under. One more evicts the least recently used.
const MOST_INDEXES: usize = 16;
/// An index that has not been asked for in this many arrivals goes when the queue next empties.
const STALE_AFTER: u64 = 4096;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) tag: u64,
    pub(crate) space: Space,
    pub(crate) source: ConnectionId,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) space: Space,
    pub(crate) source: Option<ConnectionId>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    any_source: bool,
}

/// A space with a source, and a masked tag.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Bucket(u64, u64);

impl Shape {
    #[inline]
    fn bucket(self, label: Label) -> Bucket {
        let source = if self.any_source { 0 } else { label.source.index() as u64 };
        Bucket(u64::from(label.space.0) << 32 | source, label.tag & self.mask)
    }
}

impl Pattern {
    #[inline]
    pub(crate) fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & self.mask == 0
            && self.space == label.space
            && self.source.is_none_or(|source| source == label.source)
    }

    #[inline]
    fn split(&self) -> (Shape, Label) {
        let shape = Shape { mask: self.mask, any_source: self.source.is_none() };
        (shape, Label { tag: self.tag, space: self.space, source: self.source.unwrap_or_default() })
    }
}

/// For each bucket of one shape, its keys from earliest to latest.
struct Buckets {
    shape: Shape,
    lists: RunMap<Bucket, Ends>,
    /// Keys that came back to their old places, with their orders. Finding such a place in a list
    /// would take a walk, and a peer's death or a mass cancellation brings many back at once.
    returned: BTreeSet<(Bucket, u64, u32)>,
}

impl Buckets {
    fn new(shape: Shape) -> Self {
        Self { shape, lists: RunMap::default(), returned: BTreeSet::new() }
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.lists.is_empty() && self.returned.is_empty()
    }

    #[inline]
    fn first(&self, label: Label, orders: &[u64]) -> Option<u32> {
        let bucket = self.shape.bucket(label);
        let listed = self.lists.get(&bucket).and_then(Ends::first);
        if self.returned.is_empty() {
            return listed;
        }
        let returned = self.returned.range((bucket, 0, 0)..(bucket, u64::MAX, 0)).next();
        let candidates = listed.into_iter().chain(returned.map(|&(.., key)| key));
        candidates.min_by_key(|&key| orders[key as usize])
    }

    #[inline]
    fn insert(&mut self, links: &mut Links, label: Label, key: u32, orders: &[u64]) {
        let (bucket, order) = (self.shape.bucket(label), orders[key as usize]);
        let ends = self.lists.entry(bucket).or_default();
        if ends.last().is_some_and(|last| orders[last as usize] > order) {
            self.returned.insert((bucket, order, key));
        } else {
            links.push(ends, key);
        }
    }

    #[inline]
    fn remove(&mut self, links: &mut Links, label: Label, key: u32, order: u64) {
        let bucket = self.shape.bucket(label);
        if !self.returned.is_empty() && self.returned.remove(&(bucket, order, key)) {
            return;
        }
        let Entry::Occupied(mut ends) = self.lists.entry(bucket) else {
            unreachable!("an indexed key has a bucket");
        };
        links.remove(ends.get_mut(), key);
        if ends.get().first().is_none() {
            ends.remove();
        }
    }
}

/// The receives that wait for a message. Keys are small numbers that the caller picks.
#[derive(Default)]
pub(super) struct Posted {
    /// The receive that was inserted last. It is indexed only when another follows, so a program that
    /// waits for one message at a time never touches a hash table.
    latest: Option<(u32, Pattern)>,
    shapes: Vec<Buckets>,
    links: Links,
    orders: Vec<u64>,
    indexed: usize,
}

impl Posted {
    #[inline]
    pub(crate) fn insert(&mut self, key: u32, pattern: &Pattern, order: u64) {
        *slot(&mut self.orders, key) = order;
        if let Some((key, pattern)) = self.latest.replace((key, *pattern)) {
            self.index(key, &pattern);
        }
    }

    fn index(&mut self, key: u32, pattern: &Pattern) {
        let (shape, label) = pattern.split();
        let index =
            self.shapes.iter().position(|buckets| buckets.shape == shape).unwrap_or_else(|| {
                // An empty shape is kept until another is needed, so that its table is used again.
                let empty = self.shapes.iter().position(|buckets| buckets.is_empty());
                empty.inspect(|&index| self.shapes[index].shape = shape).unwrap_or_else(|| {
                    self.shapes.push(Buckets::new(shape));
                    self.shapes.len() - 1
                })
            });
        self.shapes[index].insert(&mut self.links, label, key, &self.orders);
        self.indexed += 1;
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: u32, pattern: &Pattern) {
        if self.latest.take_if(|(latest, _)| *latest == key).is_none() {
            self.unindex(key, pattern);
        }
    }

    fn unindex(&mut self, key: u32, pattern: &Pattern) {
        let (shape, label) = pattern.split();
        let index =
            self.shapes.iter().position(|buckets| buckets.shape == shape).expect("it was inserted");
        self.shapes[index].remove(&mut self.links, label, key, self.orders[key as usize]);
        self.indexed -= 1;
        if self.shapes.len() > MOST_INDEXES && self.shapes[index].is_empty() {
            self.shapes.swap_remove(index);
        }
    }

    /// The earliest receive that accepts `label`.
    #[inline(always)]
    pub(crate) fn first(&self, label: Label) -> Option<u32> {
        let latest = self.latest.as_ref().filter(|(_, it)| it.accepts(label)).map(|(key, _)| *key);
        if self.indexed == 0 { latest } else { self.first_indexed(label, latest) }
    }

    fn first_indexed(&self, label: Label, latest: Option<u32>) -> Option<u32> {
        let candidates = self.shapes.iter().filter_map(|it| it.first(label, &self.orders));
        candidates.chain(latest).min_by_key(|&key| self.orders[key as usize])
    }
}

struct Index {
    buckets: Buckets,
    links: Links,
    /// The count of arrivals when it was last asked for.
    used: u64,
}

/// The messages that wait for a receive. Keys are small numbers that the caller picks.
#[derive(Default)]
pub(super) struct Unexpected {
    indexes: Vec<Index>,
    labels: Vec<Label>,
    /// Zero where a key is not in use.
    orders: Vec<u64>,
    len: usize,
    arrivals: u64,
}

impl Unexpected {
    /// `order` is above zero.
    #[inline]
    pub(crate) fn insert(&mut self, key: u32, label: Label, order: u64) {
        *slot(&mut self.labels, key) = label;
        *slot(&mut self.orders, key) = order;
        for index in &mut self.indexes {
            index.buckets.insert(&mut index.links, label, key, &self.orders);
        }
        self.len += 1;
        self.arrivals += 1;
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: u32) {
        for index in &mut self.indexes {
            let (label, order) = (self.labels[key as usize], self.orders[key as usize]);
            index.buckets.remove(&mut index.links, label, key, order);
        }
        self.orders[key as usize] = 0;
        self.len -= 1;
        if self.len == 0 && self.indexes.len() > 1 {
            self.indexes.retain(|index| self.arrivals - index.used < STALE_AFTER);
        }
    }

    /// The earliest message that `pattern` accepts.
    #[inline(always)]
    pub(crate) fn first(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.len == 0 { None } else { self.look_up(*pattern) }
    }

    fn look_up(&mut self, pattern: Pattern) -> Option<u32> {
        let (shape, label) = pattern.split();
        let found = self.indexes.iter().position(|index| index.buckets.shape == shape);
        let position = found.unwrap_or_else(|| self.build(shape));
        self.indexes[position].used = self.arrivals;
        self.indexes[position].buckets.first(label, &self.orders)
    }

    #[cold]
    fn build(&mut self, shape: Shape) -> usize {
        if self.indexes.len() == MOST_INDEXES {
            self.indexes.sort_by_key(|index| std::cmp::Reverse(index.used));
            self.indexes.pop();
        }
        let in_use = (0..self.orders.len() as u32).filter(|&key| self.orders[key as usize] != 0);
        let mut keys: Vec<u32> = in_use.take(self.len).collect();
        keys.sort_by_key(|&key| self.orders[key as usize]);
        let mut index = Index { buckets: Buckets::new(shape), links: Links::default(), used: 0 };
        for key in keys {
            index.buckets.insert(&mut index.links, self.labels[key as usize], key, &self.orders);
        }
        self.indexes.push(index);
        self.indexes.len() - 1
    }
}
