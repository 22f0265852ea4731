//! What a rule is, and the ways in which it can decline.

use egg::Id;
use einfuse_ir::Op;
use einfuse_ir::limits::Limit;
use einfuse_plan::Form;

use super::matcher::{At, Found, Matcher};

#[derive(Debug)]
pub struct Rule {
    pub name: &'static str,
    /// Everything that `rewrite` does, as `explain` prints it.
    pub identity: &'static str,
    pub starts_at: fn(&Op) -> bool,
    /// Given one element of the e-node that the rule starts at, returns an equal element.
    pub rewrite: fn(&mut Matcher, &Found) -> Outcome,
    /// Whether the left side must never be chosen over the right, whatever they cost.
    pub supersedes: bool,
    /// Whether it waits until the others have finished.
    pub is_last: bool,
    /// Whether no rule ever sees its right side.
    pub is_terminal: bool,
}

impl Rule {
    pub const fn new(
        name: &'static str,
        identity: &'static str,
        starts_at: fn(&Op) -> bool,
        rewrite: fn(&mut Matcher, &Found) -> Outcome,
    ) -> Self {
        Self { name, identity, starts_at, rewrite, supersedes: false, is_last: false, is_terminal: false }
    }

    /// For a rule whose left side can overflow or lose digits, or is always slower in a way that costs do not see.
    pub const fn superseding(self) -> Self {
        Self { supersedes: true, ..self }
    }

    /// For a rule whose results no kernel should be built on, since the model's own spelling makes a better one.
    pub const fn last(self) -> Self {
        Self { is_last: true, ..self }
    }

    /// For a rule whose right side would only hide its left side from the rules that look for that.
    pub const fn terminal(self) -> Self {
        Self { is_terminal: true, ..self }
    }
}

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

impl Miss {
    pub fn at_limit(subject: Id, limit: Limit) -> Self {
        let reason = format!("the rules look through at most {limit} {}; {}", limit.what, limit.mend);
        Self::Near { subject, reason }
    }
}

/// The element that equals the root's, or why there is none.
pub type Outcome<T = At> = Result<T, Miss>;

/// Turns a failed look-up or test into [`Miss::NotThePattern`].
pub trait OrMiss<T> {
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

/// Tries each of two operands in one role. If both fail, a near miss is the one to keep.
pub fn either_side(mut attempt: impl FnMut(usize) -> Outcome) -> Outcome {
    attempt(0).or_else(|first| {
        attempt(1).map_err(|second| if first == Miss::NotThePattern { second } else { first })
    })
}

pub fn is_plain_product(op: &Op) -> bool {
    matches!(op, Op::Contract(product) if product.form == Form::Plain)
}
