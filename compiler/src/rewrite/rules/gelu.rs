//! The rule that finds a GELU.
//!
//! Each spelling has one curve t, such as erf, of a polynomial in x, and is itself a polynomial in x and t. Both
//! are multiplied out and compared with a table, so neither the order nor the grouping of operands matters.

use std::f64::consts::FRAC_1_SQRT_2;

use egg::Id;
use einfuse_ir::Op;
use einfuse_plan::{DType, Func};

use crate::rewrite::egraph::{EGraph, Member};
use crate::rewrite::matcher::{At, Found, Matcher};
use crate::rewrite::rule::{OrMiss, Outcome, Rule};

/// The size of the pattern: how many operations lie between the result and the curve, and between that and x.
const ABOVE_CURVE: usize = 4;
const BELOW_CURVE: usize = 9;

/// A coefficient, and the powers of x and of t.
type Term = (f64, [u8; 2]);

struct Spelling {
    gelu: Func,
    curve: Func,
    /// The curve's operand.
    argument: &'static [Term],
    result: &'static [Term],
}

const X: [u8; 2] = [1, 0];
const T: [u8; 2] = [0, 1];
const X3: [u8; 2] = [3, 0];
const XT: [u8; 2] = [1, 1];

const SPELLINGS: [Spelling; 4] = {
    use Func::{Erf, Gelu, GeluTanh, Sigmoid, Tanh};
    const A: f64 = Func::GELU_CUBIC[0];
    const B: f64 = Func::GELU_CUBIC[1];
    [
        Spelling { gelu: Gelu, curve: Erf, argument: &[(FRAC_1_SQRT_2, X)], result: &[(0.5, X), (0.5, XT)] },
        // x/2 · erfc(−x/√2)
        Spelling {
            gelu: Gelu,
            curve: Erf,
            argument: &[(-FRAC_1_SQRT_2, X)],
            result: &[(0.5, X), (-0.5, XT)],
        },
        Spelling {
            gelu: GeluTanh,
            curve: Tanh,
            argument: &[(A, X), (B, X3)],
            result: &[(0.5, X), (0.5, XT)],
        },
        Spelling {
            gelu: GeluTanh,
            curve: Sigmoid,
            argument: &[(2.0 * A, X), (2.0 * B, X3)],
            result: &[(1.0, XT)],
        },
    ]
};

pub static GELU: Rule = Rule::new("gelu", "x/2·(1 + erf(x/√2)) → gelu x; x/2·(1 + tanh u) or x·sigmoid 2u → gelu_tanh x, u = √(2/π)·(x + 0.044715·x³)", |op| matches!(op, Op::Map(Func::Mul | Func::Div | Func::Add | Func::Sub)), gelu).superseding();

/// The builder gives a chain of pointwise operations one layout, so x is one class throughout. Comparing classes
/// rather than elements keeps this rule cheap enough to try at every sum and product.
fn gelu(m: &mut Matcher, root: &Found) -> Outcome {
    let (egraph, dtype) = (&*m.egraph, root.member.operation.dtype);
    let found = subexpressions(egraph, root.member.id, ABOVE_CURVE).into_iter().find_map(|t| {
        let curve = form(egraph, t, |func| SPELLINGS.iter().any(|spelling| spelling.curve == func))?;
        subexpressions(egraph, curve.args[0], BELOW_CURVE).into_iter().find_map(|x| {
            let argument = expand(egraph, curve.args[0], [x, t], dtype, BELOW_CURVE)?;
            let spelling = SPELLINGS.iter().find(|spelling| {
                curve.operation.op == Op::Map(spelling.curve) && agree(&argument, spelling.argument, dtype)
            })?;
            let result = expand_form(egraph, &root.member, [x, t], dtype, ABOVE_CURVE)?;
            agree(&result, spelling.result, dtype).then_some((spelling.gelu, x))
        })
    });
    let (gelu, class) = found.or_miss()?;
    let x = m.convert(&At { class, index: root.index.clone() }, dtype);
    Ok(m.apply(gelu, &[x]))
}

/// The oldest e-node of a class that applies a wanted function.
fn form(egraph: &EGraph, class: Id, is_wanted: fn(Func) -> bool) -> Option<Member> {
    let mut members = egraph.class(class).members.iter();
    let found = members.find(|&&id| matches!(egraph.operation(id).op, Op::Map(func) if is_wanted(func)))?;
    Some(egraph.member(*found))
}

fn is_arithmetic(func: Func) -> bool {
    matches!(func, Func::Add | Func::Sub | Func::Mul | Func::Div | Func::Neg | Func::Pow | Func::Cast(_))
}

/// A class, and those that it is made from by arithmetic, outermost first.
fn subexpressions(egraph: &EGraph, class: Id, depth: usize) -> Vec<Id> {
    let (mut found, mut start) = (vec![egraph.find(class)], 0);
    for _ in 0..depth {
        for position in std::mem::replace(&mut start, found.len())..start {
            for arg in form(egraph, found[position], is_arithmetic).into_iter().flat_map(|form| form.args) {
                if !egraph.class(arg).is_fixed && !found.contains(&arg) {
                    found.push(arg);
                }
            }
        }
    }
    found
}

/// A class as a polynomial in x and t, if it has at most two terms. Like terms are never collected, because
/// `2x − x` differs from `x` at infinity.
fn expand(egraph: &EGraph, class: Id, variables: [Id; 2], dtype: DType, depth: usize) -> Option<Vec<Term>> {
    match variables.iter().position(|&variable| variable == class) {
        Some(position) => Some(vec![(1.0, [X, T][position])]),
        None if egraph.class(class).is_fixed => Some(vec![(egraph.as_number(class)?, [0, 0])]),
        None => {
            expand_form(egraph, &form(egraph, class, is_arithmetic)?, variables, dtype, depth.checked_sub(1)?)
        }
    }
}

fn expand_form(
    egraph: &EGraph,
    form: &Member,
    variables: [Id; 2],
    dtype: DType,
    depth: usize,
) -> Option<Vec<Term>> {
    let Op::Map(func) = form.operation.op else { return None };
    let from = Some(egraph.operation(form.args[0]).dtype).filter(|dtype| dtype.is_float())?;
    let operands = form.args.iter().map(|&arg| expand(egraph, arg, variables, dtype, depth));
    let operands: Vec<Vec<Term>> = operands.collect::<Option<_>>()?;
    let (a, b) = (&operands[0][..], &operands[operands.len() - 1][..]);
    let terms = match (func, b) {
        // A cast to less than the result's type drops bits on purpose.
        (Func::Cast(to), _) if to.is_float() && (to.size() > from.size() || to == dtype) => a.to_vec(),
        (Func::Neg, _) => scaled(a, -1.0),
        (Func::Add, _) => [a, b].concat(),
        (Func::Sub, _) => [a, &scaled(b, -1.0)].concat(),
        (Func::Mul, _) => product(a, b),
        (Func::Div, [(divisor, [0, 0])]) => scaled(a, divisor.recip()),
        (Func::Pow, [(2.0, [0, 0])]) => product(a, a),
        (Func::Pow, [(3.0, [0, 0])]) => product(a, &product(a, a)),
        _ => return None,
    };
    (terms.len() <= 2 && terms.iter().all(|(_, [x, t])| *x <= 3 && *t <= 1)).then_some(terms)
}

fn scaled(terms: &[Term], factor: f64) -> Vec<Term> {
    product(terms, &[(factor, [0, 0])])
}

fn product(a: &[Term], b: &[Term]) -> Vec<Term> {
    a.iter().flat_map(|(c, p)| b.iter().map(move |(d, q)| (c * d, [p[0] + q[0], p[1] + q[1]]))).collect()
}

/// Whether two polynomials differ only as constants do when they are rounded to `dtype`.
fn agree(found: &[Term], wanted: &[Term], dtype: DType) -> bool {
    let tolerance = match dtype {
        DType::Bf16 => 1.0 / 256.0,
        DType::F16 => 1.0 / 2048.0,
        // Models often give a constant to five or six digits.
        DType::F32 => 6e-6,
        _ => 1e-14,
    };
    let is_found =
        |(c, powers): &Term| found.iter().any(|(d, own)| own == powers && (d / c - 1.0).abs() < tolerance);
    found.len() == wanted.len() && wanted.iter().all(is_found)
}
