//! Finds repeated layers, as runs of steps that come again at once.

use std::cmp::Reverse;
use std::ops::Range;

/// Far more steps than a layer has. It keeps the search linear.
const LONGEST_PERIOD: usize = 256;
/// Hiding fewer steps saves no room.
const FEWEST_HIDDEN: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    pub start: usize,
    pub period: usize,
    /// Including the first, which is shown.
    pub times: usize,
}

impl Repeat {
    pub fn hidden(&self) -> Range<usize> {
        self.start + self.period..self.start + self.period * self.times
    }

    pub fn description(&self) -> String {
        let first = match self.period {
            1 => format!("step {}", self.start),
            period => format!("steps {}–{}", self.start, self.start + period - 1),
        };
        let (again, hidden) = (self.times - 1, self.hidden());
        let times = if again == 1 { "time" } else { "times" };
        format!("{first}, {again} more {times}: steps {}–{}", hidden.start, hidden.end - 1)
    }
}

/// Repeats that do not overlap, in order. Those that hide the most are taken first.
pub fn find<T: PartialEq>(steps: &[T]) -> Vec<Repeat> {
    let mut runs: Vec<(usize, Range<usize>)> = Vec::new();
    for period in 1..=LONGEST_PERIOD.min(steps.len() / 2) {
        let mut start = 0;
        for position in period..=steps.len() {
            if steps.get(position) != Some(&steps[position - period]) {
                runs.extend((position - start >= 2 * period).then_some((period, start..position)));
                start = position - period + 1;
            }
        }
    }
    runs.sort_by_key(|(period, run)| Reverse((run.len() / period - 1) * period));

    let (mut is_taken, mut repeats) = (vec![false; steps.len()], Vec::new());
    for (period, run) in runs {
        let start = run.clone().find(|&position| !is_taken[position]).unwrap_or(run.end);
        let free = (start..run.end).take_while(|&position| !is_taken[position]).count();
        let repeat = Repeat { start, period, times: free / period };
        if repeat.hidden().len() >= FEWEST_HIDDEN {
            is_taken[start..repeat.hidden().end].fill(true);
            repeats.push(repeat);
        }
    }
    repeats.sort_by_key(|repeat| repeat.start);
    repeats
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(steps: &str) -> Vec<(usize, usize, usize)> {
        find(steps.as_bytes()).iter().map(|repeat| (repeat.start, repeat.period, repeat.times)).collect()
    }

    #[test]
    fn whole_layers_win_over_repeats_inside_them() {
        assert_eq!(found("xaaaabaaaabaaaaby"), [(1, 5, 3)]);
    }

    #[test]
    fn stages_fold_apart() {
        assert_eq!(found("abcabcxdefdefdef"), [(0, 3, 2), (7, 3, 3)]);
    }

    #[test]
    fn short_and_absent_repeats_stay_open() {
        assert_eq!([found("ababc"), found("abcdef"), found("")], [[]; 3]);
    }
}
