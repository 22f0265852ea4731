//! One page that needs no network and runs no script.

use einfuse_compiler::{Reason, Verdict};
use einfuse_plan::{Arena, human_bytes};
use indexmap::IndexMap;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::style::{WARNING, colours};
use crate::{Picture, plain};

impl Picture<'_> {
    pub fn to_html(&self) -> String {
        let arena = Arena::new(self.plan, self.sizes);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) ": einfuse plan" }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    main {
                        (self.summary(&arena))
                        h2 { "The arena over time" }
                        @if arena.bytes == 0 { p { "Nothing is stored between steps." } } @else { (self.arena_chart(&arena)) }
                        h2 { "From nodes to steps" }
                        p .hint {
                            "Squares are inputs, and hollow dots are views, which are read in place. Weights and \
                             arithmetic on shapes are left out. Select a step to see its code."
                        }
                        @if !self.repeats.is_empty() {
                            input #fold type="checkbox" checked;
                            label for="fold" { "Fold repeated layers" }
                            div .folded { (self.diagram(&self.folded(), true)) }
                        }
                        div .unfolded { (self.diagram(&self.unfolded(), true)) }
                    }
                    aside {
                        h2 { "What was fused, and why" }
                        @if self.reasons.is_empty() { p { "The model has no attention, per-head product or convolution." } }
                        // What did not fuse is the news.
                        @let is_fused = |reason: &&Reason| matches!(reason.verdict, Verdict::Fused(_));
                        @for reason in self.reasons.iter().filter(|reason| !is_fused(reason)) { (self.reason(reason)) }
                        @for reason in self.reasons.iter().filter(is_fused) { (self.reason(reason)) }
                    }
                    @for step in 0..self.plan.steps.len() { (self.step_panel(step)) }
                }
            }
        };
        page.into_string()
    }

    fn summary(&self, arena: &Arena) -> Markup {
        let mut counts: IndexMap<&str, usize> = IndexMap::new();
        self.kinds.iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
        html! {
            h1 { (self.title) }
            p {
                "Plan for " (self.plan.target.to_string()) ": " (self.plan.steps.len())
                @if self.plan.steps.len() == 1 { " step, " } @else { " steps, " }
                (human_bytes(arena.bytes as u64)) " arena"
                @for (name, size) in self.sizes.iter() { ", " (plain(name)) " = " (size) }
            }
            p { "In all: " (self.total_floor()) }
            ul .legend {
                @for (kind, count) in counts {
                    @let (strong, pale) = colours(kind);
                    li style={"border-color:" (strong) ";background:" (pale)} { (count) " " (kind) }
                }
            }
        }
    }

    fn reason(&self, reason: &Reason) -> Markup {
        let (verdict, colour) = match &reason.verdict {
            Verdict::Fused(steps) => ("Fused: ", colours(self.kinds[steps[0]]).0),
            Verdict::Unfused(_) => ("Not fused: ", WARNING),
        };
        html! {
            article style={"border-color:" (colour)} {
                h3 { (verdict) (plain(&reason.heading)) }
                dl { @for (label, value) in &reason.facts { dt { (label) } dd { (plain(value)) } } }
            }
        }
    }

    fn step_panel(&self, position: usize) -> Markup {
        let step = &self.plan.steps[position];
        html! {
            section .panel id={"step-" (position)} {
                // No element has this name, so following it closes the panel without scrolling.
                a .close href="#closed" { "Close" }
                h2 { "Step " (self.step_heading(position)) }
                p { (self.step_work(position)) }
                pre { @for line in self.plan.code(step) { (plain(line)) "\n" } }
                h3 { "Launches" }
                ul { @for launch in self.launches_of(position) { li { (launch.to_string()) ": " (plain(&launch.reason)) } } }
                h3 { "From" }
                ul { @for source in &step.sources { li { (plain(source)) } } }
                @if let Some(reason) = self.why_fused(position) { (self.reason(reason)) }
            }
        }
    }
}
