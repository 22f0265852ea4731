//! Decides which products are large enough, beside their operands, to be streamed rather than stored.

use egg::Id;
use einfuse_ir::{Attention, Contraction, Graph, Op};
use einfuse_plan::{Dim, Form, Sizes};

use super::egraph::EGraph;
use crate::draft::NARROW;
use crate::options::{Options, enlarged};

/// Fewer scores than this stay in the nearest cache.
const FEWEST_SCORES: i64 = 1 << 12;
/// From this many scores on, their memory matters more than the product that a gradient does again.
const VAST: i64 = 1 << 25;
/// The most that the hidden width of an MLP is taken to be, as a multiple of its input's.
const MLP_RATIO: i64 = 8;
/// The most classes that the search for a product visits.
const SEARCHED: usize = 128;

#[derive(Clone, Debug)]
pub struct Streaming {
    pub options: Options,
    now: Sizes,
    pub large: Sizes,
}

/// The sizes of a product, as a fold would see it.
struct Shape {
    scores: i64,
    queries: i64,
    keys: i64,
    /// The depth, or the width of the values if that is more.
    inner: i64,
}

impl Shape {
    fn pays(&self, has_values: bool) -> bool {
        let Self { scores, queries, keys, inner } = *self;
        let is_narrow = inner <= NARROW && scores >= FEWEST_SCORES && queries >= 2 * inner;
        keys >= inner.saturating_mul(2) && (is_narrow || (!has_values && scores >= VAST))
    }
}

impl Streaming {
    pub fn new(graph: &Graph, options: &Options, sizes: &Sizes) -> Self {
        Self { options: *options, now: sizes.clone(), large: enlarged(graph, sizes) }
    }

    /// Whether some fold of a product might pay, if it has at most this many keys.
    pub fn may_pay(&self, product: &Contraction, most_keys: Option<&Dim>) -> bool {
        let Contraction { extents, kept, reads, form } = product;
        let pays_at = |sizes: &Sizes| {
            let size = |is_counted: &dyn Fn(usize) -> bool| {
                let counted = (0..extents.len()).filter(|&digit| is_counted(digit));
                counted.fold(1_i64, |size, digit| size.saturating_mul(extents[digit].eval(sizes)))
            };
            let [a, b] =
                [1, 0].map(|other| size(&|digit| digit < *kept && !reads[other].varies_along(digit)));
            let (scores, inner) = (size(&|digit| digit < *kept), size(&|digit| digit >= *kept));
            let most_keys = most_keys.map_or(i64::MAX, |keys| keys.eval(sizes));
            let pays =
                |queries, keys: i64| Shape { scores, queries, keys: keys.min(most_keys), inner }.pays(false);
            inner > 1 && (pays(a, b) || pays(b, a))
        };
        *form == Form::Plain && (pays_at(&self.large) || (self.now != self.large && pays_at(&self.now)))
    }

    /// Why no fold of a product along these keys pays, with values of this width or with none.
    pub fn objection(
        &self,
        product: &Contraction,
        keys: &Dim,
        width: Option<Dim>,
        has_weight: bool,
    ) -> Option<String> {
        let sizes = if has_weight { &self.now } else { &self.large };
        let Contraction { extents, kept, reads, .. } = product;
        let size = |digits: &mut dyn Iterator<Item = usize>| {
            digits.map(|digit| &extents[digit]).product::<Dim>().eval(sizes)
        };
        let [a, b] =
            [0, 1].map(|side| size(&mut (0..*kept).filter(|&digit| !reads[side].varies_along(digit))));
        let (keys, width) =
            (keys.eval(sizes), width.map(|width| width.eval(sizes)).filter(|&width| width > 1));
        let (scores, inner) =
            (size(&mut (0..*kept)), size(&mut (*kept..extents.len())).max(width.unwrap_or(1)));
        let queries = if keys == a { b } else { a };
        (!Shape { scores, queries, keys, inner }.pays(width.is_some())).then(|| match width {
            _ if inner <= NARROW || keys < 2 * inner => {
                format!("{queries} rows of {keys} are too few, beside operands that are {inner} wide, for streaming to pay")
            }
            Some(_) => format!("its operands are {inner} wide, and a fold with values holds at most {NARROW} in registers"),
            None => format!("its operands are over {NARROW} wide, and then streaming pays only from {VAST} scores on"),
        })
    }

    /// Whether a fold pays at the sizes at hand, or at large ones. A weight is packed for the product that it is in, so
    /// with one only the sizes at hand count.
    pub fn pays(&self, fold: &Attention, has_weight: bool) -> bool {
        let roles = [&fold.queries, &fold.keys, &fold.depth, &fold.width].map(|role| fold.size(role));
        // An MLP has the form of a sum with values, but too few keys to share its gradient among processors.
        let may_be_mlp = fold.has_values
            && (roles[1].as_const().is_some() || roles[2].as_const().is_none())
            && fold.queries.iter().all(|&digit| fold.extents[digit] != roles[1]);
        let pays_at = |sizes: &Sizes| {
            let [queries, keys, depth, width] = roles.each_ref().map(|size| size.eval(sizes));
            let shape = Shape { scores: fold.scores().eval(sizes), queries, keys, inner: depth.max(width) };
            shape.pays(fold.has_values) && !(may_be_mlp && keys <= shape.inner.saturating_mul(MLP_RATIO))
        };
        pays_at(&self.now) || (!has_weight && pays_at(&self.large))
    }
}

/// Whether a class is a pointwise function, a softmax or a join of a product that is wanted. It needs no index arithmetic,
/// so it is how a rule for folds declines nearly every node.
pub fn leads_to_product(egraph: &EGraph, class: Id, is_wanted: impl Fn(&Contraction) -> bool) -> bool {
    let (mut classes, mut next) = (vec![egraph.find(class)], 0);
    while let Some(&class) = classes.get(next) {
        for id in egraph.behind_views(class) {
            match &egraph.operation(id).op {
                Op::Contract(product) if is_wanted(product) => return true,
                Op::Map(_) | Op::Softmax(_) | Op::Concat(_) | Op::View(_)
                    if classes.len() + egraph.arity(id) <= SEARCHED =>
                {
                    for arg in egraph.member(id).args {
                        if !egraph.class(arg).is_fixed && !classes.contains(&arg) {
                            classes.push(arg);
                        }
                    }
                }
                _ => {}
            }
        }
        next += 1;
    }
    false
}
