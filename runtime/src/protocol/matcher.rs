//! Finds the earliest receive for a message, and the earliest message for a receive.
//!
//! Receives that share a mask and a scope have one *shape*. Under a shape, everything that matches
//! falls into one bucket of a hash table, so a lookup costs one probe for each shape in use,
//! however many entries there are. A receive is filed under its own shape. A message is filed under
//! every shape that receives have asked for lately.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

const NONE: u32 = u32::MAX;
/// The most shapes that waiting messages are filed under. One more evicts the least recently used.
const MOST_INDEXES: usize = 16;
/// An index that has not been asked for in this many arrivals goes when the queue next empties.
const STALE_AFTER: u64 = 4096;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) tag: u64,
    pub(crate) space: u32,
    pub(crate) source: u32,
}

/// What a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pattern {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) space: u32,
    pub(crate) source: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    any_source: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Bucket(u64, u64);

impl std::hash::Hash for Bucket {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_u128(u128::from(self.0) << 64 | u128::from(self.1));
    }
}

impl Shape {
    #[inline]
    fn bucket(self, label: Label) -> Bucket {
        let source: u32 = if self.any_source { 0 } else { label.source };
        Bucket(label.tag & self.mask, u64::from(label.space) << 32 | u64::from(source))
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
        let shape: Shape = Shape { mask: self.mask, any_source: self.source.is_none() };
        (shape, Label { tag: self.tag, space: self.space, source: self.source.unwrap_or(0) })
    }
}

/// The neighbours in a list, or a list's first and last key.
#[derive(Clone, Copy, Default)]
struct Links {
    before: u32,
    after: u32,
}

#[inline]
fn slot<T: Clone + Default>(table: &mut Vec<T>, key: u32) -> &mut T {
    if table.len() <= key as usize {
        table.resize(key as usize + 1, T::default());
    }
    &mut table[key as usize]
}

/// For each bucket of one shape, a list of keys from earliest to latest.
struct Lists {
    shape: Shape,
    ends: HashMap<Bucket, (u32, u32)>,
}

impl Lists {
    fn new(shape: Shape) -> Self {
        Self { shape, ends: HashMap::default() }
    }

    #[inline]
    fn first(&self, label: Label) -> Option<u32> {
        self.ends.get(&self.shape.bucket(label)).map(|ends| ends.0)
    }

    #[inline]
    fn insert(&mut self, links: &mut Vec<Links>, label: Label, key: u32, orders: &[u64]) {
        let (first, last) = self.ends.entry(self.shape.bucket(label)).or_insert((NONE, NONE));
        let (mut before, mut after): (u32, u32) = (*last, NONE);
        if before != NONE && orders[before as usize] > orders[key as usize] {
            // It is coming back to its old place, which is near the front.
            (before, after) = (NONE, *first);
            while orders[after as usize] < orders[key as usize] {
                (before, after) = (after, links[after as usize].after);
            }
        }
        *slot(links, key) = Links { before, after };
        *(if before == NONE { first } else { &mut links[before as usize].after }) = key;
        *(if after == NONE { last } else { &mut links[after as usize].before }) = key;
    }

    #[inline]
    fn remove(&mut self, links: &mut [Links], label: Label, key: u32) {
        let Links { before, after } = links[key as usize];
        let Entry::Occupied(mut ends) = self.ends.entry(self.shape.bucket(label)) else {
            unreachable!("a filed key has a bucket");
        };
        if before == NONE && after == NONE {
            ends.remove();
            return;
        }
        let (first, last) = ends.get_mut();
        *(if before == NONE { first } else { &mut links[before as usize].after }) = after;
        *(if after == NONE { last } else { &mut links[after as usize].before }) = before;
    }
}

/// The receives that wait for a message. Keys are small numbers that the caller picks.
#[derive(Default)]
pub(crate) struct Posted {
    shapes: Vec<Lists>,
    links: Vec<Links>,
    orders: Vec<u64>,
    len: usize,
}

impl Posted {
    pub(crate) fn insert(&mut self, key: u32, pattern: &Pattern, order: u64) {
        let (shape, label) = pattern.split();
        let index: usize =
            self.shapes.iter().position(|lists| lists.shape == shape).unwrap_or_else(|| {
                // An empty shape is kept until another is needed, so that its table is used again.
                let empty: Option<usize> =
                    self.shapes.iter().position(|lists| lists.ends.is_empty());
                empty.inspect(|&index| self.shapes[index].shape = shape).unwrap_or_else(|| {
                    self.shapes.push(Lists::new(shape));
                    self.shapes.len() - 1
                })
            });
        *slot(&mut self.orders, key) = order;
        self.shapes[index].insert(&mut self.links, label, key, &self.orders);
        self.len += 1;
    }

    pub(crate) fn remove(&mut self, key: u32, pattern: &Pattern) {
        let (shape, label) = pattern.split();
        let index: usize =
            self.shapes.iter().position(|lists| lists.shape == shape).expect("it was inserted");
        self.shapes[index].remove(&mut self.links, label, key);
        self.len -= 1;
        if self.shapes.len() > MOST_INDEXES && self.shapes[index].ends.is_empty() {
            self.shapes.swap_remove(index);
        }
    }

    /// The earliest receive that accepts `label`.
    #[inline]
    pub(crate) fn first(&self, label: Label) -> Option<u32> {
        if self.len == 0 {
            return None;
        }
        let candidates = self.shapes.iter().filter_map(|lists| lists.first(label));
        candidates.min_by_key(|&key| self.orders[key as usize])
    }
}

struct Index {
    lists: Lists,
    links: Vec<Links>,
    /// The count of arrivals when it was last asked for.
    used: u64,
}

/// The messages that wait for a receive. Keys are small numbers that the caller picks.
#[derive(Default)]
pub(crate) struct Unexpected {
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
            index.lists.insert(&mut index.links, label, key, &self.orders);
        }
        self.len += 1;
        self.arrivals += 1;
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: u32) {
        for index in &mut self.indexes {
            index.lists.remove(&mut index.links, self.labels[key as usize], key);
        }
        self.orders[key as usize] = 0;
        self.len -= 1;
        if self.len == 0 && self.indexes.len() > 1 {
            self.indexes.retain(|index| self.arrivals - index.used < STALE_AFTER);
        }
    }

    /// The earliest message that `pattern` accepts.
    #[inline]
    pub(crate) fn first(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.len == 0 {
            return None;
        }
        let (shape, label) = pattern.split();
        let found: Option<usize> = self.indexes.iter().position(|index| index.lists.shape == shape);
        let position: usize = found.unwrap_or_else(|| self.build(shape));
        self.indexes[position].used = self.arrivals;
        self.indexes[position].lists.first(label)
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
        let mut index: Index = Index { lists: Lists::new(shape), links: Vec::new(), used: 0 };
        for key in keys {
            index.lists.insert(&mut index.links, self.labels[key as usize], key, &self.orders);
        }
        self.indexes.push(index);
        self.indexes.len() - 1
    }
}
