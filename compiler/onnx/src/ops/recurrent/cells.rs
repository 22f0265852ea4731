//! The equations of each recurrent cell.

use std::ops::Range;

use einfuse_core::{DType, Scalar, Stage, Term};
use einfuse_ir::{Error, Result, Value, ensure};

use crate::attribute::Attributes;
use crate::expr::{Expr, e};
use crate::ops::activation::softplus;

#[derive(Clone, Copy)]
pub(super) enum Cell {
    Plain,
    /// The reset gate scales either the hidden state, or that state's product and bias.
    Gru {
        resets_product: bool,
    },
    /// A coupled cell forgets as much as it takes in.
    Lstm {
        is_coupled: bool,
        has_peepholes: bool,
    },
}

type Formula = fn(&Expr, f64, f64) -> Expr;

/// Each has its name, the defaults of as many of alpha and beta as it takes, and its formula.
const ACTIVATIONS: &[(&str, &[f32], Formula)] = &[
    ("Relu", &[], |x, _, _| x.max(0.0)),
    ("Tanh", &[], |x, _, _| x.tanh()),
    ("Sigmoid", &[], |x, _, _| x.sigmoid()),
    ("Affine", &[1.0, 0.0], |x, alpha, beta| x * alpha + beta),
    ("LeakyRelu", &[0.01], |x, alpha, _| x.lt(0.0).select(x * alpha, x)),
    ("ThresholdedRelu", &[1.0], |x, alpha, _| x.gt(alpha).select(x, 0.0)),
    ("ScaledTanh", &[1.0, 1.0], |x, alpha, beta| (x * beta).tanh() * alpha),
    ("HardSigmoid", &[0.2, 0.5], |x, alpha, beta| (x * alpha + beta).clamp(0.0, 1.0)),
    ("Elu", &[1.0], |x, alpha, _| x.lt(0.0).select(x.expm1() * alpha, x)),
    ("Softsign", &[], |x, _, _| x / (x.abs() + 1.0)),
    ("Softplus", &[], |x, _, _| softplus(x)),
];

struct Activation {
    formula: Formula,
    alpha_and_beta: [f64; 2],
    clip: Option<f64>,
}

impl Activation {
    fn of(&self, x: Expr) -> Expr {
        self.unclipped(&self.clip.map_or(x.clone(), |limit| x.clamp(-limit, limit)))
    }

    fn unclipped(&self, x: &Expr) -> Expr {
        (self.formula)(x, self.alpha_and_beta[0], self.alpha_and_beta[1])
    }
}

impl Cell {
    pub fn gates(self) -> i64 {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    pub fn states(self) -> usize {
        if let Self::Lstm { .. } = self { 2 } else { 1 }
    }

    /// A GRU's is the bias of its last product, and an LSTM's are its peepholes.
    pub fn parameters(self) -> usize {
        match self {
            Self::Gru { resets_product: true } => 1,
            Self::Lstm { has_peepholes: true, .. } => 3,
            _ => 0,
        }
    }

    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Plain => &["Tanh"],
            Self::Gru { .. } => &["Sigmoid", "Tanh"],
            Self::Lstm { .. } => &["Sigmoid", "Tanh", "Tanh"],
        }
    }

    /// The stages of each direction.
    pub fn stages(self, attrs: &Attributes, directions: usize) -> Result<Vec<Vec<Stage>>> {
        let defaults = self.default_activations();
        let mut names = attrs.texts("activations")?.unwrap_or_else(|| defaults.repeat(directions));
        // The standard's own default for a plain cell names two, whatever the direction.
        if matches!(self, Self::Plain) && names.len() == 2 {
            names.truncate(directions);
        }
        let (given, needed) = (names.len(), defaults.len() * directions);
        ensure!(given == needed, "attribute `activations` names {given} functions, and must name {needed}");
        Ok(activations(attrs, &names)?.chunks(defaults.len()).map(|own| self.equations(own)).collect())
    }

    fn equations(self, activations: &[Activation]) -> Vec<Stage> {
        let [f, g, h] = [0, 1, 2].map(|n| &activations[n % activations.len()]);
        let blend = |update: Expr, new: Expr, old: Expr| (e(1.0) - &update) * new + update * old;
        match self {
            Self::Plain => vec![stage(0..1, |s| vec![f.of(s.gate(0))])],
            Self::Gru { resets_product: true } => vec![stage(0..3, |s| {
                let recalled = s.read(Term::Product(2)) + s.read(Term::Parameter(0));
                let new = g.of(s.read(Term::Input(2)) + f.of(s.gate(1)) * recalled);
                vec![blend(f.of(s.gate(0)), new, s.state(0))]
            })],
            Self::Gru { resets_product: false } => vec![
                stage(0..2, |s| vec![f.of(s.gate(1)) * s.state(0), f.of(s.gate(0)), s.state(0)]),
                stage(2..3, |s| vec![blend(s.state(1), g.of(s.gate(0)), s.state(2))]),
            ],
            Self::Lstm { is_coupled, has_peepholes } => vec![stage(0..4, |s| {
                let (old, new) = (s.state(1), g.of(s.gate(3)));
                let mut gate = |gate: usize, memory: &Expr| match has_peepholes {
                    true => f.of(s.gate(gate) + s.read(Term::Parameter(gate)) * memory),
                    false => f.of(s.gate(gate)),
                };
                let input = gate(0, &old);
                let forget = if is_coupled { e(1.0) - &input } else { gate(2, &old) };
                let memory = forget * old + input * new;
                vec![gate(1, &memory) * h.unclipped(&memory), memory]
            })],
        }
    }
}

/// Each function takes the next alpha and the next beta, if it has a use for them.
fn activations(attrs: &Attributes, names: &[&str]) -> Result<Vec<Activation>> {
    let clip = attrs.float("clip")?;
    ensure!(clip.is_none_or(|limit| limit > 0.0), "attribute `clip` must be positive");
    let mut lists = [attrs.floats("activation_alpha")?, attrs.floats("activation_beta")?]
        .map(|list| list.unwrap_or_default().into_iter());
    let has_nan = lists.iter().any(|list| list.as_slice().iter().any(|number| number.is_nan()));
    ensure!(!has_nan, "an activation's alpha or beta is NaN");
    let activation = |name: &&str| {
        let known = ACTIVATIONS.iter().find(|known| known.0.eq_ignore_ascii_case(name));
        let &(_, defaults, formula) = known.ok_or_else(|| {
            let all = Vec::from_iter(ACTIVATIONS.iter().map(|known| known.0)).join(", ");
            Error::Invalid(format!("attribute `activations` names `{name}`, which is not one of {all}"))
        })?;
        let take =
            |n: usize| defaults.get(n).map_or(0.0, |&default| lists[n].next().unwrap_or(default.into()));
        Ok(Activation { formula, alpha_and_beta: [0, 1].map(take), clip })
    };
    names.iter().map(activation).collect()
}

/// The stage whose new states are some formulas.
fn stage(gates: Range<usize>, formulas: impl FnOnce(&mut Terms) -> Vec<Expr>) -> Stage {
    let mut terms = Terms(Vec::new());
    let states = formulas(&mut terms).iter().map(|formula| terms.add_formula(formula)).collect();
    Stage { gates, terms: terms.0, states }
}

/// A stage's terms, each held once. In its formulas, a value's number is a position here, not a node of the graph.
struct Terms(Vec<Term>);

impl Terms {
    fn add(&mut self, term: Term) -> usize {
        self.0.iter().position(|known| *known == term).unwrap_or_else(|| {
            self.0.push(term);
            self.0.len() - 1
        })
    }

    fn add_formula(&mut self, formula: &Expr) -> usize {
        let term = match formula {
            Expr::Value(value) => return value.id,
            Expr::Number(number) => Term::Const(Scalar::Float(*number)),
            Expr::Apply(func, args) => {
                Term::Apply(*func, args.iter().map(|arg| self.add_formula(arg)).collect())
            }
            Expr::Length(_) => unreachable!("no cell mentions a length"),
        };
        self.add(term)
    }

    fn read(&mut self, term: Term) -> Expr {
        e(Value { id: self.add(term), dtype: DType::F64, shape: Vec::new() })
    }

    fn state(&mut self, state: usize) -> Expr {
        self.read(Term::State(state))
    }

    /// All that a gate is given, before its activation.
    fn gate(&mut self, gate: usize) -> Expr {
        self.read(Term::Input(gate)) + self.read(Term::Product(gate))
    }
}
