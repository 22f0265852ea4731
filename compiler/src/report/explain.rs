//! The report as text and JSON. Entries that differ only in their names are given once, with a count.

use std::fmt::Write;

use einfuse_ir::Origin;
use einfuse_plan::{Sizes, Symbol, human_bytes};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::fused::Fused;
use super::unfused::Unfused;
use super::{FoldOp, FoldSpec, Mask, Region, Report};

/// What became of some candidates that are alike, and why, in words.
pub struct Reason {
    pub heading: String,
    /// By label. An empty label continues the one before.
    pub facts: Vec<(&'static str, String)>,
    pub verdict: Verdict,
}

pub enum Verdict {
    /// Into these steps.
    Fused(Vec<usize>),
    /// At these nodes of the model.
    Unfused(Vec<Symbol>),
}

/// Fused regions that are alike, and the first of them.
struct Entry<'a> {
    first: &'a Fused,
    steps: Vec<usize>,
    roles: String,
    details: Vec<(&'static str, String)>,
    bytes_saved: u64,
}

impl Report {
    pub fn reasons(&self, sizes: &Sizes) -> Vec<Reason> {
        let fused =
            self.entries(sizes).into_iter().map(|Entry { first, steps, roles, details, bytes_saved }| {
                let mut facts = vec![("nodes", join(first.sources.iter(), ", ")), ("roles", roles)];
                facts.extend(details);
                for (position, rule) in first.rules.iter().enumerate() {
                    facts.push((
                        if position == 0 { "rules" } else { "" },
                        format!("{}: {}", rule.name, rule.identity),
                    ));
                }
                facts.extend(
                    first.rules.is_empty().then(|| ("rules", "none needed: the model states it".into())),
                );
                let each = if steps.len() > 1 { " each" } else { "" };
                let saves = format!("{} of memory traffic{each}", human_bytes(bytes_saved));
                facts.extend((bytes_saved > 0 || first.kind != "fold").then_some(("saves", saves)));
                let heading = format!("{}{}", first.kind, place(first.origin, steps.len()));
                Reason { heading, facts, verdict: Verdict::Fused(steps) }
            });
        let unfused = self.refusals(sizes).into_iter().map(|alike| {
            let Unfused { what, origin, reason, culprit, bytes, .. } = &alike[0];
            let each = if alike.len() > 1 { " each" } else { "" };
            let stores = bytes.map(|bytes| ("stores", format!("{}{each}", human_bytes(bytes))));
            let culprit = culprit.map(|origin| format!(" (see {})", node(origin))).unwrap_or_default();
            Reason {
                heading: format!("{what}{}", place(*origin, alike.len())),
                facts: [("because", format!("{reason}{culprit}"))].into_iter().chain(stores).collect(),
                verdict: Verdict::Unfused(alike.iter().filter_map(|each| Some(each.origin?.name)).collect()),
            }
        });
        fused.chain(unfused).collect()
    }

    pub fn to_text(&self, sizes: &Sizes) -> String {
        let mut text = String::new();
        for Reason { heading, facts, verdict } in self.reasons(sizes) {
            let verdict = if matches!(verdict, Verdict::Fused(_)) { "fused" } else { "not fused" };
            let facts = facts.into_iter().map(|(label, value)| (format!("  {label}"), value));
            for (label, value) in std::iter::once((verdict.to_owned(), heading)).chain(facts) {
                _ = writeln!(text, "{label:<10} {}", value.replace('\n', "\\n"));
            }
            text.push('\n');
        }
        let named = self
            .named
            .iter()
            .map(|(kind, &(origin, count))| ("found", format!("{kind}{}", place(origin, count))));
        for (label, value) in named.chain(self.notes().into_iter().map(|note| ("note", note))) {
            _ = writeln!(text, "{label:<10} {}\n", value.replace('\n', "\\n"));
        }
        let saturation = self.saturation;
        text + &format!(
            "{} fused, {} not fused; the e-graph grew from {} to {} nodes in {} iterations\n",
            self.fused.len(),
            self.unfused(sizes).len(),
            saturation.imported_nodes,
            saturation.nodes,
            saturation.passes
        )
    }

    pub fn to_json(&self, sizes: &Sizes) -> Value {
        let name = |origin: Option<Origin>| origin.map(|origin| origin.name.to_string());
        let module = |origin: Option<Origin>| origin.and_then(|origin| Some(origin.scope?.to_string()));
        let fused =
            self.entries(sizes).into_iter().map(|Entry { first, steps, roles, details, bytes_saved }| {
                let mut entry = json!({
                    "kind": first.kind,
                    "count": steps.len(),
                    "steps": steps,
                    "node": name(first.origin),
                    "module": module(first.origin),
                    "nodes": first.sources.iter().map(Symbol::to_string).collect::<Vec<_>>(),
                    "roles": roles,
                    "rules": first.rules.iter().map(|rule| rule.name).collect::<Vec<_>>(),
                    "bytes_saved": bytes_saved,
                });
                details.into_iter().for_each(|(label, value)| entry[label] = value.into());
                entry
            });
        let unfused = self.refusals(sizes).into_iter().map(|alike| {
            let unfused = &alike[0];
            json!({
                "kind": unfused.what,
                "count": alike.len(),
                "node": name(unfused.origin),
                "module": module(unfused.origin),
                "reason": unfused.reason,
                "see": name(unfused.culprit),
                "bytes": unfused.bytes,
            })
        });
        let found = self.named.iter().map(|(kind, &(origin, count))| {
            json!({"kind": kind, "count": count, "node": name(origin), "module": module(origin)})
        });
        let saturation = self.saturation;
        json!({
            "format": 1,
            "fused": fused.collect::<Vec<_>>(),
            "unfused": unfused.collect::<Vec<_>>(),
            "found": found.collect::<Vec<_>>(),
            "notes": self.notes(),
            "egraph": {
                "iterations": saturation.passes,
                "imported_nodes": saturation.imported_nodes,
                "nodes": saturation.nodes,
                "stopped_at_limit": saturation.stopped_at_limit,
            },
        })
    }

    /// The limits that were met, other than by one rule at one node.
    fn notes(&self) -> Vec<String> {
        let saturation = self.saturation.stopped_at_limit.then(|| "rewriting stopped at its limit".into());
        let slice = self.limit_reached.map(|(limit, origin)| {
            format!("a slice{} was not traced past {limit} {} ({})", place(origin, 1), limit.what, limit.mend)
        });
        let causes = saturation.into_iter().chain(slice);
        causes
            .map(|cause| format!("{cause}: the plan is right, but may be less fused than it could be"))
            .collect()
    }

    fn entries(&self, sizes: &Sizes) -> Vec<Entry<'_>> {
        let mut entries: IndexMap<_, Entry> = IndexMap::new();
        for ((step, first), region) in self.fused.iter().zip(self.regions(sizes)) {
            let ((roles, mut details), bytes_saved) =
                (describe(&region), first.bytes_saved.eval(sizes).unsigned_abs());
            if first.kind == "fold" && self.has_streamed_gradient(*step) {
                details.push(("gradient", "streamed too".into()));
            }
            let key = (
                first.kind,
                details.clone(),
                first.rules.iter().map(|rule| rule.name).collect::<Vec<_>>(),
                bytes_saved,
            );
            let entry = Entry { first, steps: Vec::new(), roles, details, bytes_saved };
            entries.entry(key).or_insert(entry).steps.push(*step);
        }
        entries.into_values().collect()
    }

    fn has_streamed_gradient(&self, fold: usize) -> bool {
        let sources = &self.plan.steps[fold].sources;
        let mut steps = self.backward.as_ref().unwrap_or(&self.plan).steps.iter();
        steps.any(|step| {
            step.kind() == "fold_backward" && step.sources.iter().any(|name| sources.contains(name))
        })
    }

    fn refusals(&self, sizes: &Sizes) -> Vec<Vec<Unfused>> {
        let mut entries: IndexMap<_, Vec<_>> = IndexMap::new();
        for unfused in self.unfused(sizes) {
            let operators =
                [unfused.origin, unfused.culprit].map(|origin| origin.map(|origin| origin.operator));
            entries
                .entry((unfused.what, unfused.reason.clone(), unfused.bytes, operators))
                .or_default()
                .push(unfused);
        }
        entries.into_values().collect()
    }
}

fn join(items: impl Iterator<Item = impl ToString>, separator: &str) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

fn node(origin: Origin) -> String {
    let module = origin.scope.map(|scope| format!(" in {scope}")).unwrap_or_default();
    format!("{} `{}`{module}", origin.operator, origin.name)
}

fn place(origin: Option<Origin>, count: usize) -> String {
    let at = origin.map(|origin| format!(" at {}", node(origin))).unwrap_or_default();
    if count > 1 { format!(" × {count}, the first{at}") } else { at }
}

/// The operands by role, and labelled facts that do not depend on any name.
fn describe(region: &Region) -> (String, Vec<(&'static str, String)>) {
    match region {
        Region::Attention(spec) => {
            let grouped = if spec.kv_heads < spec.heads {
                format!(" sharing {} of keys", spec.kv_heads)
            } else {
                String::new()
            };
            let values = if spec.value_width == spec.width {
                String::new()
            } else {
                format!(" ({} for values)", spec.value_width)
            };
            let shape = format!(
                "{} heads{grouped}, {} queries, {} keys, width {}{values}",
                spec.heads, spec.queries, spec.keys, spec.width
            );
            let mask = match spec.mask {
                Mask::None if spec.has_bias => "none, unless the bias is one".into(),
                mask => describe_mask(mask),
            };
            let mut details =
                vec![("shape", shape), ("scale", (spec.scale as f32).to_string()), ("mask", mask)];
            let extras =
                [(spec.has_custom_score, "a pointwise function of the product"), (spec.has_bias, "a bias")];
            let extras: Vec<&str> = extras.into_iter().filter(|extra| extra.0).map(|extra| extra.1).collect();
            details.extend((!extras.is_empty()).then(|| ("score", extras.join(", then "))));
            (format!("Q = {}, K = {}, V = {} -> {}", spec.q, spec.k, spec.v, spec.out), details)
        }
        Region::Fold(spec) => describe_fold(spec),
        Region::HeadMatmul(spec) => {
            let shape = format!("{} rows, {} heads of {} -> {}", spec.m, spec.heads, spec.a, spec.b);
            (format!("X = {}, W = {} -> {}", spec.x, spec.w, spec.out), vec![("shape", shape)])
        }
        Region::Conv(spec) => {
            let [input, output, kernel, stride, dilation] =
                [&spec.input, &spec.output, &spec.kernel, &spec.stride, &spec.dilation]
                    .map(|sizes| join(sizes.iter(), "x"));
            let padding = join(spec.padding.iter().map(|(before, after)| format!("{before}+{after}")), " ");
            let shape = format!(
                "{} images, {} channels of {input} -> {} of {output}",
                spec.batch, spec.in_channels, spec.out_channels
            );
            let filter = format!(
                "{kernel}, stride {stride}, dilation {dilation}, padding {padding}, groups {}",
                spec.groups
            );
            (
                format!("X = {}, W = {} -> {}", spec.x, spec.w, spec.out),
                vec![("shape", shape), ("filter", filter)],
            )
        }
    }
}

fn describe_mask(mask: Mask) -> String {
    let relative = |offset: i64| match offset {
        0 => "query".into(),
        _ => format!("query {} {}", if offset < 0 { '-' } else { '+' }, offset.abs()),
    };
    match mask {
        Mask::None => "none".into(),
        Mask::Causal { offset } => format!("causal: key <= {}", relative(offset)),
        Mask::Window { first, last } => format!("window: {} <= key <= {}", relative(first), relative(last)),
        Mask::Other => "by a tensor or condition".into(),
    }
}

fn describe_fold(spec: &FoldSpec) -> (String, Vec<(&'static str, String)>) {
    let (fold, counted) = match spec.op {
        FoldOp::Sum if spec.v.is_some() && spec.row_sums > 0 => {
            ("sum of weighted values, with its normaliser", 1)
        }
        FoldOp::Sum if spec.v.is_some() => ("sum of weighted values", 0),
        FoldOp::Sum => ("sum", 1),
        FoldOp::LogSumExp => ("log-sum-exp", 0),
        FoldOp::Max => ("max", 0),
    };
    let sums = match spec.row_sums.saturating_sub(counted) {
        0 => String::new(),
        1 => ", beside another sum along each row".into(),
        count => format!(", beside {count} other sums along each row"),
    };
    let argmax = if spec.has_argmax { " and argmax" } else { "" };
    let heads = if spec.heads > 1 { format!("{} heads, ", spec.heads) } else { String::new() };
    let mut shape = format!("{heads}{} queries, {} keys, width {}", spec.queries, spec.keys, spec.width);
    if ![0, spec.width].contains(&spec.value_width) {
        _ = write!(shape, " ({} for values)", spec.value_width);
    }
    let mut details = vec![("fold", format!("{fold}{argmax}{sums}")), ("shape", shape)];
    details.extend((spec.mask != Mask::None).then(|| ("mask", describe_mask(spec.mask))));
    let values = spec.v.map(|v| format!(", V = {v}")).unwrap_or_default();
    (format!("Q = {}, K = {}{values}", spec.q, spec.k), details)
}
