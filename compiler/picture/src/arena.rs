//! The arena over time: each buffer is a box from the step that writes it to the last that reads it.

use einfuse_plan::{Arena, human_bytes};
use maud::{Markup, html};

use crate::style::{QUIET, colours};
use crate::{Picture, plain};

const LEFT: f64 = 84.0;
const TOP: f64 = 8.0;
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 150.0;

impl Picture<'_> {
    pub(crate) fn arena_chart(&self, arena: &Arena) -> Markup {
        let steps = self.plan.steps.len();
        let mut born = vec![0; self.plan.buffers.len()];
        for (position, step) in self.plan.steps.iter().enumerate().rev() {
            step.writes().into_iter().for_each(|buffer| born[buffer] = position);
        }
        let tenths = |value: f64| (value * 10.0).round() / 10.0;
        let across = |steps_taken: usize| tenths(WIDTH * steps_taken as f64 / steps as f64);
        let up = |bytes: usize| tenths(HEIGHT * bytes as f64 / arena.bytes as f64);
        let bottom = TOP + HEIGHT;
        html! {
            svg .arena viewBox={"0 0 " (LEFT + WIDTH + 8.0) " " (bottom + 24.0)} {
                rect x=(LEFT) y=(TOP) width=(WIDTH) height=(HEIGHT) fill="none" stroke=(QUIET) {}
                @for (last, buffers) in arena.dead_after.iter().enumerate() {
                    @for &buffer in buffers {
                        @let (first, range) = (born[buffer], &arena.ranges[buffer]);
                        @let (strong, pale) = colours(self.kinds[first]);
                        a href={"#step-" (first)} {
                            rect .buffer x=(LEFT + across(first)) y=(tenths(bottom - up(range.end)))
                                width=(across(last + 1 - first)) height=(up(range.len()).max(0.5))
                                fill=(pale) stroke=(strong) stroke-width="0.6" {
                                title {
                                    (self.plan.label(buffer)) " (" (plain(self.plan.buffers[buffer].name)) "): "
                                    (human_bytes(range.len() as u64)) ", steps " (first) "–" (last)
                                }
                            }
                        }
                    }
                }
                text .quiet x=(LEFT - 6.0) y=(TOP + 4.0) text-anchor="end" { (human_bytes(arena.bytes as u64)) }
                text .quiet x=(LEFT - 6.0) y=(bottom - 4.0) text-anchor="end" { "0" }
                text .quiet x=(LEFT) y=(bottom + 12.0) { "step 0" }
                text .quiet x=(LEFT + WIDTH) y=(bottom + 12.0) text-anchor="end" { "step " (steps - 1) }
            }
        }
    }
}
