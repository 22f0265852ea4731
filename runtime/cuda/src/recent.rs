//! A small map that forgets what was used longest ago.

use std::collections::VecDeque;

pub(crate) struct Recent<K, V> {
    /// The latest first.
    entries: VecDeque<(K, V)>,
    capacity: usize,
}

impl<K: PartialEq, V> Recent<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self { entries: VecDeque::new(), capacity }
    }

    /// Counts as a use.
    pub fn get(&mut self, key: &K) -> Option<&mut V> {
        let position = self.entries.iter().position(|entry| entry.0 == *key)?;
        let entry = self.entries.remove(position)?;
        self.entries.push_front(entry);
        self.entries.front_mut().map(|entry| &mut entry.1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.retain(|other| *other != key);
        self.entries.push_front((key, value));
        self.entries.truncate(self.capacity);
    }

    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) {
        self.entries.retain(|entry| keep(&entry.0));
    }

    /// Empties the map, giving the oldest entry first.
    pub fn take(&mut self) -> impl Iterator<Item = (K, V)> + use<K, V> {
        std::mem::take(&mut self.entries).into_iter().rev()
    }

    /// The oldest entry first. It does not count as a use.
    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.entries.iter().rev()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }
}
