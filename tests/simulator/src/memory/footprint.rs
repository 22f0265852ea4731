//! The bytes that a piece of work reads and writes, from which races between launches are found.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::fault::{Fault, Kind, Result};

const PAGE_BYTES: u64 = 1 << 14;

/// Disjoint ranges of addresses, in order.
#[derive(Default)]
pub struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        Self(ranges)
    }
}

impl Ranges {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    /// The first address that is also in `range`.
    #[inline]
    pub fn find(&self, range: &Range<u64>) -> Option<u64> {
        let next = self.0.get(self.0.partition_point(|own| own.end <= range.start))?;
        (next.start < range.end).then(|| next.start.max(range.start))
    }

    fn common(&self, other: &Self) -> Option<u64> {
        let (few, many) = if self.0.len() < other.0.len() { (self, other) } else { (other, self) };
        few.0.iter().find_map(|range| many.find(range))
    }

    /// The size of all the 32-byte sectors that the ranges touch.
    pub fn sector_bytes(&self) -> u64 {
        let sectors: Self = self.iter().map(|range| range.start / 32..range.end.div_ceil(32)).collect();
        sectors.iter().map(|range| 32 * (range.end - range.start)).sum()
    }
}

/// Gathers accesses, in whatever order they come.
#[derive(Default)]
pub struct ByteSet {
    /// The lanes of a warp mostly continue each other's accesses, which then only lengthen this.
    run: Range<u64>,
    long_runs: Vec<Range<u64>>,
    /// A bit for each byte of the short runs.
    pages: FxHashMap<u64, Box<[u64; PAGE_BYTES as usize / 64]>>,
}

impl ByteSet {
    #[inline]
    pub fn insert(&mut self, address: u64, length: usize) {
        let end = address.saturating_add(length as u64);
        if self.run.start <= address && address <= self.run.end {
            self.run.end = self.run.end.max(end);
        } else {
            self.start_run(address..end);
        }
    }

    fn start_run(&mut self, next: Range<u64>) {
        let Range { mut start, end } = std::mem::replace(&mut self.run, next);
        if end - start > PAGE_BYTES {
            return self.long_runs.push(start..end);
        }
        while start < end {
            let page = self.pages.entry(start / PAGE_BYTES).or_insert_with(|| Box::new([0; _]));
            let bits = (end - start).min(64 - start % 64);
            page[(start % PAGE_BYTES / 64) as usize] |= u64::MAX >> (64 - bits) << (start % 64);
            start += bits;
        }
    }

    pub fn into_ranges(self) -> Ranges {
        let mut runs = self.long_runs;
        runs.push(self.run);
        for (page, words) in self.pages {
            for (index, mut bits) in words.into_iter().enumerate() {
                let base = page * PAGE_BYTES + 64 * index as u64;
                while bits != 0 {
                    let first = bits.trailing_zeros();
                    let end = first + (bits >> first).trailing_ones();
                    bits &= u64::MAX.unbounded_shl(end);
                    let run = base + u64::from(first)..base + u64::from(end);
                    match runs.last_mut() {
                        Some(last) if last.end == run.start => last.end = run.end,
                        _ => runs.push(run),
                    }
                }
            }
        }
        runs.into_iter().collect()
    }
}

#[derive(Default)]
pub struct Footprint {
    /// What a message calls the work, such as "a copy".
    pub name: String,
    pub reads: Ranges,
    pub writes: Ranges,
}

impl Footprint {
    /// An address in the range that this work touches, and that it or another's access writes.
    #[inline]
    pub fn conflict(&self, range: &Range<u64>, is_write: bool) -> Option<u64> {
        self.writes.find(range).or_else(|| self.reads.find(range).filter(|_| is_write))
    }

    /// Fails unless the two may run at the same time.
    pub fn check_independent(&self, earlier: &Self, why: &str) -> Result {
        let pairs = [
            ("read", &self.reads, "write", &earlier.writes),
            ("write", &self.writes, "write", &earlier.writes),
            ("write", &self.writes, "read", &earlier.reads),
        ];
        let race = pairs.into_iter().find_map(|(own_verb, own, verb, theirs)| -> Option<Fault> {
            let address = own.common(theirs)?;
            Some(Kind::Race.because(format!(
                "race: a {own_verb} by {} is not ordered after a {verb} by {} at global address {address:#x}, {why}",
                self.name, earlier.name
            )))
        });
        race.map_or(Ok(()), Err)
    }
}
