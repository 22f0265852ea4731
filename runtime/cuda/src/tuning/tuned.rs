//! A step with a choice for some buckets of sizes. All are loaded with the plan, so new sizes still compile nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use einfuse_plan::{Dim, Plan, Sizes};

use super::choice::Choice;
use super::records::{Bucket, Record};
use super::specimen::Specimen;
use crate::call::{Bind, Call, Remarked};
use crate::engine::Shared;
use crate::error::Result;
use crate::generated::{Generated, Span};

/// `W` is the form that the ways to run it are in: generated, then loaded.
pub(crate) struct Tuned<W = Generated> {
    /// The first serves the sizes that have no winner.
    pub ways: Vec<W>,
    /// Shared by the steps of a span, which must all take the same way.
    winners: Arc<Winners>,
}

struct Winners {
    /// Those of the span's first step.
    extents: Vec<Dim>,
    by_bucket: BTreeMap<Bucket, Winner>,
}

struct Winner {
    /// A position among the ways.
    way: usize,
    /// A library that may decline, at other sizes of the bucket, what it offered at those that were tried.
    library: Option<&'static str>,
    summary: String,
}

impl Tuned {
    /// One for each step of the span; `None` if nothing has been chosen for it.
    pub fn generate(shared: &Shared, plan: &Plan, span: Span) -> Option<Vec<Generated>> {
        let steps = &plan.steps[span.clone()];
        let records = shared.records.of(shared, &Specimen::new(plan, steps)?);
        let (extents, mut choices, mut by_bucket) = (steps[0].extents.clone(), Vec::new(), BTreeMap::new());
        // A step of one size needs only its winner, and so holds no second layout of a weight.
        if extents.iter().any(|extent| extent.as_const().is_none()) {
            choices.push(Choice::Untuned);
        }
        for (bucket, Record { choice, summary }) in records {
            let Some(choice) = Choice::named(&choice, shared, plan, steps) else { continue };
            let library = choice.library().filter(|_| choice.serves_other_sizes(&steps[0]));
            let way = choices.iter().position(|other| *other == choice).unwrap_or_else(|| {
                choices.push(choice);
                choices.len() - 1
            });
            by_bucket.insert(bucket, Winner { way, library, summary });
        }
        by_bucket.first_key_value()?;

        let winners = Arc::new(Winners { extents, by_bucket });
        let mut tuned: Vec<_> =
            steps.iter().map(|_| Self { ways: Vec::new(), winners: winners.clone() }).collect();
        for choice in choices {
            let ways = choice.generate(shared, plan, span.clone())?;
            tuned.iter_mut().zip(ways).for_each(|(step, way)| step.ways.push(way));
        }
        Some(tuned.into_iter().map(Generated::Tuned).collect())
    }

    pub fn load(self, load: impl FnMut(Generated) -> Result<Box<dyn Bind>>) -> Result<Box<dyn Bind>> {
        let ways: Vec<_> = self.ways.into_iter().map(load).collect::<Result<_>>()?;
        Ok(Box::new(Tuned { ways, winners: self.winners }))
    }
}

impl Bind for Tuned<Box<dyn Bind>> {
    fn bind(&self, sizes: &Sizes) -> Result<Box<dyn Call>> {
        let Winners { extents, by_bucket } = &*self.winners;
        let buckets = [Bucket::only(extents, sizes), Bucket::around(extents, sizes)];
        if let Some(Winner { way, library, summary }) =
            buckets.iter().find_map(|bucket| by_bucket.get(bucket))
        {
            let call = self.ways[*way].bind(sizes)?;
            if library.is_none_or(|name| name == call.implementation().name) {
                return Ok(Box::new(Remarked { call, remark: format!("tuned: {summary}") }));
            }
        }
        self.ways[0].bind(sizes)
    }
}
