//! The rules.
//!
//! Each is directed and local, and only adds an equality: cost chooses later. A rule that makes a kernel knows
//! one canonical form, and other spellings reach it through the rest. A rule may change rounding, never
//! meaning. `docs/architecture.md` says how to add one.

mod attention;
mod choices;
mod conv;
mod guards;
mod heads;
mod parts;
mod probabilities;
mod products;
mod softmax;
mod stacks;

use egg::Id;
use einfuse_ir::{Fold, Op};
use einfuse_plan::{Form, Func};

use super::matcher::{At, Found, Matcher};

/// Why a rule did not apply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    NotThePattern,
    /// It came close enough for a user to wonder.
    Near {
        /// The e-node that was left unfused.
        subject: Id,
        reason: String,
    },
}

/// The element that equals the root's, or why there is none.
pub type Outcome<T = At> = Result<T, Miss>;

/// Turns a failed look-up or test into [`Miss::NotThePattern`].
trait OrMiss<T> {
    fn or_miss(self) -> Outcome<T>;
}

impl<T> OrMiss<T> for Option<T> {
    fn or_miss(self) -> Outcome<T> {
        self.ok_or(Miss::NotThePattern)
    }
}

impl OrMiss<()> for bool {
    fn or_miss(self) -> Outcome<()> {
        self.then_some(()).or_miss()
    }
}

/// Tries both operands of a product in one role, and keeps the more telling miss.
fn either_side(mut attempt: impl FnMut(usize) -> Outcome) -> Outcome {
    attempt(0).or_else(|first| {
        attempt(1).map_err(|second| if first == Miss::NotThePattern { second } else { first })
    })
}

#[derive(Debug)]
pub struct Rule {
    pub name: &'static str,
    /// The identity that it stands for.
    pub identity: &'static str,
    pub starts_at: fn(&Op) -> bool,
    pub rewrite: fn(&mut Matcher, &Found) -> Outcome,
    /// Whether the left side can overflow or lose digits where the right cannot, and so must never be chosen over it.
    pub stabilises: bool,
}

fn is_plain_product(op: &Op) -> bool {
    matches!(op, Op::Contract(product) if product.form == Form::Plain)
}

fn is_quotient(op: &Op) -> bool {
    matches!(op, Op::Map(Func::Div | Func::Mul))
}

pub static RULES: [&Rule; 22] = [
    &Rule {
        name: "sum-of-products",
        identity: "Σ a·b → contract(a, b)",
        starts_at: |op| matches!(op, Op::Reduce(Fold::SUM, _)),
        rewrite: products::sum_of_products,
        stabilises: false,
    },
    &Rule {
        name: "no-sum",
        identity: "contract(a, b) over nothing → a·b",
        starts_at: |op| {
            is_plain_product(op)
                && matches!(op, Op::Contract(product) if product.kept == product.extents.len())
        },
        rewrite: products::no_sum,
        stabilises: false,
    },
    &Rule {
        name: "scalar-out",
        identity: "contract(c·a, b) → c·contract(a, b)",
        starts_at: is_plain_product,
        rewrite: products::scalar_out,
        stabilises: false,
    },
    &Rule {
        name: "block-diagonal",
        identity: "contract(x, diag(w₁, …, wₙ)) → contract(xₕ, wₕ) for each h",
        starts_at: is_plain_product,
        rewrite: heads::block_diagonal,
        stabilises: false,
    },
    &Rule {
        name: "as-exp",
        identity: "where(c, exp s, 0) → exp where(c, s, −∞); w·exp s → exp(s + ln w); bˢ → exp(s·ln b)",
        starts_at: |op| matches!(op, Op::Map(Func::Select | Func::Mul | Func::Div | Func::Pow | Func::Abs)),
        rewrite: softmax::as_exp,
        stabilises: false,
    },
    &Rule {
        name: "softmax",
        identity: "exp s / Σ exp s → softmax s",
        starts_at: is_quotient,
        rewrite: softmax::by_hand,
        stabilises: true,
    },
    &Rule {
        name: "normalise-first",
        identity: "contract(exp s, v) / Σ exp s → contract(exp s / Σ exp s, v)",
        starts_at: is_quotient,
        rewrite: softmax::normalise_first,
        stabilises: true,
    },
    &Rule {
        name: "softmax-from-log",
        identity: "exp(s − lse s) → softmax s",
        starts_at: |op| *op == Op::Map(Func::Exp),
        rewrite: softmax::from_log_space,
        stabilises: true,
    },
    &Rule {
        name: "log-sum-exp",
        identity: "log Σ exp x → lse x",
        starts_at: |op| *op == Op::Map(Func::Log),
        rewrite: softmax::log_sum_exp,
        stabilises: true,
    },
    &Rule {
        name: "log-softmax",
        identity: "log softmax x → (x − m) − lse(x − m), m = max x",
        starts_at: |op| *op == Op::Map(Func::Log),
        rewrite: softmax::log_of_softmax,
        stabilises: true,
    },
    &Rule {
        name: "lse-unshift",
        identity: "m + lse(x − m) → lse x, m = max x",
        starts_at: |op| *op == Op::Map(Func::Add),
        rewrite: softmax::unshift_log_sum_exp,
        stabilises: false,
    },
    &Rule {
        name: "softmax-unshift",
        identity: "softmax(s − max s) → softmax s",
        starts_at: |op| matches!(op, Op::Softmax(_)),
        rewrite: softmax::unshift,
        stabilises: false,
    },
    &Rule {
        name: "mask-out",
        identity: "contract(where(c, p, 0), v) → where(any c, contract(p·c, v), 0), p a softmax",
        starts_at: is_plain_product,
        rewrite: probabilities::mask_out,
        stabilises: false,
    },
    &Rule {
        name: "gate-out",
        identity: "contract(p·g, v) → g·contract(p, v), or contract(p, g·v), p a softmax",
        starts_at: is_plain_product,
        rewrite: probabilities::gate_out,
        stabilises: false,
    },
    &Rule {
        name: "distribute",
        identity: "contract(p ± q, v) → contract(p, v) ± contract(q, v), p and q softmaxes",
        starts_at: is_plain_product,
        rewrite: probabilities::distribute,
        stabilises: false,
    },
    &Rule {
        name: "softmax-by-parts",
        identity: "contract(softmax concat(s₁, s₂), v) → Σₙ exp(lse sₙ − lse s)·contract(softmax sₙ, vₙ)",
        starts_at: is_plain_product,
        rewrite: parts::softmax_by_parts,
        stabilises: false,
    },
    &Rule {
        name: "keys-first",
        identity: "contract(p, v) over keys and h → Σₕ contract(p, v) over keys, p a softmax",
        starts_at: is_plain_product,
        rewrite: probabilities::keys_first,
        stabilises: false,
    },
    &Rule {
        name: "concat-down",
        identity: "concat(f(x₁), …, f(xₙ)) → f(concat(x₁, …, xₙ)); concat of slices → one view",
        starts_at: |op| matches!(op, Op::Concat(_)),
        rewrite: stacks::concat_down,
        stabilises: false,
    },
    &Rule {
        name: "shifted-sum",
        identity: "x[i + a]·w₁ + x[i + b]·w₂ + … → contract(windows of x, w)",
        starts_at: |op| *op == Op::Map(Func::Add),
        rewrite: stacks::shifted_sum,
        stabilises: false,
    },
    &CONV,
    &HEAD_MATMUL,
    &ATTENTION,
];

pub static CONV: Rule = Rule {
    name: "conv",
    identity: "contract(windows of x, w) → conv(x, w)",
    starts_at: is_plain_product,
    rewrite: conv::recognise,
    stabilises: false,
};

pub static HEAD_MATMUL: Rule = Rule {
    name: "head-matmul",
    identity: "contract(xₕ, wₕ) for each h → head_matmul(x, w)",
    starts_at: |op| {
        is_plain_product(op) || matches!(op, Op::View(view) if view.extents.len() > 2 && !view.broadcasts())
    },
    rewrite: heads::recognise,
    stabilises: false,
};

pub static ATTENTION: Rule = Rule {
    name: "attention",
    identity: "contract(softmax f(contract(q, k)), v) → attention(q, k, v, f)",
    starts_at: is_plain_product,
    rewrite: attention::recognise,
    stabilises: false,
};
