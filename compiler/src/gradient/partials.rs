//! The derivative of each scalar function, for both the graph and score modifiers.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LN_10};

use einfuse_plan::{DType, Func};

/// A builder of elementwise expressions. The derivatives are written against it, so each is written once.
pub trait Algebra {
    fn apply(&mut self, func: Func, args: &[usize]) -> usize;
    /// A number with the type and length of `like`.
    fn number(&mut self, like: usize, value: f64) -> usize;
    fn dtype(&self, value: usize) -> DType;
}

/// `gradient · ∂y/∂args[position]` for `y = func(args)`; `None` where that is zero everywhere.
///
/// At a tie, `Max` and `Min` share the gradient if `is_shared`, and else give the operand none, as ReLU does.
pub fn partial(
    algebra: &mut impl Algebra,
    func: Func,
    args: &[usize],
    y: usize,
    position: usize,
    is_shared: bool,
    gradient: usize,
) -> Option<usize> {
    let (x, other) = (args[position], args[args.len() - 1 - position]);
    macro_rules! build {
        (($func:ident $($arg:tt)+)) => {{
            let operands = [$(build!($arg)),+];
            algebra.apply(Func::$func, &operands)
        }};
        ({$number:expr}) => { algebra.number(y, $number) };
        ($value:ident) => { $value };
    }
    let g = gradient;
    Some(match (func, position) {
        (Func::Cast(_), _) => algebra.apply(Func::Cast(algebra.dtype(x)), &[g]),
        (Func::Add, _) | (Func::Sub | Func::Rem, 0) => g,
        (Func::Neg | Func::Sub, _) => build!((Neg g)),
        (Func::Mul, _) => build!((Mul g other)),
        (Func::Div, 0) => build!((Div g other)),
        (Func::Div, _) => build!((Neg (Div (Mul g y) x))),
        (Func::Rem, _) => build!((Mul g (Div (Sub y other) x))),
        (Func::Pow, 0) => {
            build!((Select (Eq other {0.0}) {0.0} (Mul g (Mul other (Pow x (Sub other {1.0}))))))
        }
        (Func::Pow, _) => build!((Select (Eq other {0.0}) {0.0} (Mul g (Mul y (Log other))))),
        (Func::Abs, _) => build!((Select (Lt x {0.0}) (Neg g) (Select (Eq x {0.0}) {0.0} g))),
        (Func::Sqrt, _) => build!((Div (Mul g {0.5}) y)),
        (Func::Exp, _) => build!((Mul g y)),
        (Func::Expm1, _) => build!((Mul g (Add y {1.0}))),
        (Func::Log, _) => build!((Div g x)),
        (Func::Log1p, _) => build!((Div g (Add x {1.0}))),
        (Func::Log2, _) => build!((Div g (Mul x {LN_2}))),
        (Func::Log10, _) => build!((Div g (Mul x {LN_10}))),
        (Func::Erf, _) => build!((Mul g (Mul (Exp (Neg (Mul x x))) {FRAC_2_SQRT_PI}))),
        (Func::Gelu, _) => {
            let cumulative = build!((Mul (Add (Erf (Mul x {FRAC_1_SQRT_2})) {1.0}) {0.5}));
            let density = build!((Mul (Exp (Mul (Mul x x) {-0.5})) {FRAC_1_SQRT_2 * FRAC_2_SQRT_PI / 2.0}));
            build!((Mul g (Add cumulative (Mul x density))))
        }
        (Func::GeluTanh, _) => {
            let [linear, cubic] = Func::GELU_CUBIC;
            let t = build!((Tanh (Mul x (Add (Mul (Mul x x) {cubic}) {linear}))));
            // Far out, 1 − t² is exactly 0. The cap keeps an infinite x² from making that NaN.
            let slope_of_cubic = build!((Add (Min (Mul (Mul x {3.0 * cubic}) x) {100.0}) {linear}));
            let through_tanh = build!((Mul (Mul x (Sub {1.0} (Mul t t))) slope_of_cubic));
            build!((Mul g (Mul (Add (Add t {1.0}) through_tanh) {0.5})))
        }
        (Func::Sigmoid, _) => build!((Mul g (Mul y (Sub {1.0} y)))),
        (Func::Sin, _) => build!((Mul g (Cos x))),
        (Func::Cos, _) => build!((Neg (Mul g (Sin x)))),
        (Func::Tan, _) => build!((Mul g (Add (Mul y y) {1.0}))),
        (Func::Asin, _) => build!((Div g (Sqrt (Sub {1.0} (Mul x x))))),
        (Func::Acos, _) => build!((Neg (Div g (Sqrt (Sub {1.0} (Mul x x)))))),
        (Func::Atan, _) => build!((Div g (Add (Mul x x) {1.0}))),
        (Func::Sinh, _) => build!((Mul g (Cosh x))),
        (Func::Cosh, _) => build!((Mul g (Sinh x))),
        (Func::Tanh, _) => build!((Mul g (Sub {1.0} (Mul y y)))),
        (Func::Asinh, _) => build!((Div g (Sqrt (Add (Mul x x) {1.0})))),
        (Func::Acosh, _) => build!((Div g (Sqrt (Sub (Mul x x) {1.0})))),
        (Func::Atanh, _) => build!((Div g (Sub {1.0} (Mul x x)))),
        (Func::Max | Func::Min, _) => {
            // A NaN does not lose, so it keeps its gradient. The result shows who lost, so a ReLU saves only that.
            let loses = if func == Func::Max { build!((Le y other)) } else { build!((Le other y)) };
            let otherwise =
                if is_shared { build!((Select (Eq x other) (Mul g {0.5}) {0.0})) } else { build!({ 0.0 }) };
            build!((Select loses otherwise g))
        }
        (Func::Select, 1 | 2) => {
            let condition = args[0];
            if position == 1 {
                build!((Select condition g {0.0}))
            } else {
                build!((Select condition {0.0} g))
            }
        }
        // A rounded value has the slope 0, which is a gradient all the same. It reads `g`, to be pruned with it.
        (Func::Floor | Func::Ceil | Func::Round, _) => build!((Select (Lt {0.0} {0.0}) g {0.0})),
        _ => return None,
    })
}
