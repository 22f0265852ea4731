//! The pieces that generated models are made of.
//!
//! Each takes `$x` to `$y`. `{a|b}` is a choice, `$t`, `$u` and `$v` are temporaries, and the generator fills in
//! the other words.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Whole numbers stay whole, so every back end must give the very same ones.
    Exact,
    /// Also exact, but a rounding error in an operand would change the result by much.
    Sharp,
    /// Rounds.
    Smooth,
}

use Kind::*;

pub const TEMPLATES: &[(Kind, &str)] = &[
    (Exact, "$y = {Add|Sub|Mul|Max|Min}($x, {$same|$part|$any})"),
    (Exact, "$y = {Add|Sub|Mul}($part, $x)"),
    (Exact, "$y = {Neg|Abs|Relu|Identity}($x)"),
    (Exact, "$y = Where($mask, {$x, $part|$same, $x})"),
    (Exact, "$y = Clip($x, $scalar, $scalar)"),
    (Sharp, "$y = Cast($x) to={1|1|1|1|2|3|4|5|6|7|9|10|11|12|13}"),
    (Sharp, "$t = {Less|Equal|GreaterOrEqual}($x, $part); $y = Where($t, $x, $same)"),
    (Sharp, "$t = Cast($x) to=6; $u = Cast($part) to=6; $y = {Div|Mod|Pow|BitwiseXor}($t, $u)"),
    (Sharp, "$y = {Sign|Floor|Round|Not|BitwiseNot}($x)"),
    (Smooth, "$y = {Tanh|Sigmoid|Erf|Gelu|Softplus|Softsign|Elu|HardSwish|Cos}($x)"),
    // Views.
    (Exact, "$y = Transpose($x) perm=$order"),
    (Exact, "$y = Transpose($x) perm=$order"),
    (Exact, "$y = Reshape($x, $shape)"),
    (Exact, "$t = Shape($x); $u = Gather($t, $shuffle); $y = Reshape($x, $u) allowzero=1"),
    (Exact, "$y = Flatten($x) axis=$axis"),
    (Exact, "$y = {Unsqueeze($x, $axis1)|Squeeze($x, $axis1)|Squeeze($x)}"),
    (Exact, "$y = Slice($x, $end, $end, $axis1, $step)"),
    (
        Exact,
        "$t = Shape($any); $u = Gather($t, $first); $v = {Add|Sub|Div|Min|Mul}($u, $end); \
             $y = Slice($x, {$v, $end|$end, $v}, $axis1, $step)",
    ),
    (Exact, "{$y, $t|$t, $y} = Split($x) axis=$axis"),
    (Exact, "$y = Concat($x, {$same|$any|$same, $same|$piece}) axis=$axis"),
    (Exact, "$y = Pad($x, $pads, $scalar) mode={constant|constant|reflect|edge|wrap}"),
    (Exact, "$y = {Tile|Expand}($x, $counts)"),
    (Exact, "$y = {DepthToSpace|SpaceToDepth}($x) blocksize=$count mode={DCR|CRD}"),
    (Exact, "$y = Trilu($x, $integer) upper={0|1}"),
    (Exact, "$t = SplitToSequence($x) axis=$axis; $y = ConcatFromSequence($t) axis=$other new_axis={0|1}"),
    // Positions.
    (Exact, "$y = Gather($x, {$positions|$integer|$end}) axis=$axis"),
    (
        Exact,
        "$t = Shape($x); $u = Gather($t, $axis0); $v = Range($integer, $u, $integer); \
             $y = Gather($x, $v) axis=$axis",
    ),
    (Exact, "$t = Shape($x); $u = Expand($spots, $t); $y = GatherElements($x, $u) axis=$axis"),
    (
        Exact,
        "$t = Shape($x); $u = Expand($spots, $t); \
             $y = ScatterElements($x, $u, $same) axis=$axis reduction={add|max|min}",
    ),
    (Exact, "$y = GatherND($x, $positions)"),
    (
        Exact,
        "$t = Size($x); $u = Range($integer, $t, $integer); $v = {Add|Mul|Mod|Less}($u, $integer); \
             $y = CastLike($v, $x)",
    ),
    (Exact, "$y = Resize($x, , $scales) nearest_mode={floor|ceil|round_prefer_floor}"),
    (Smooth, "$y = Resize($x, , $scales) mode={linear|cubic} antialias={0|1}"),
    // Rows.
    (Exact, "$y = Reduce{Sum|Max|Min|L1|SumSquare}($x, {$axes|$axis1}) keepdims={0|1}"),
    (Exact, "$y = CumSum($x, $axis0) exclusive={0|1} reverse={0|1}"),
    (Sharp, "$y = {ArgMax|ArgMin}($x) axis=$axis select_last_index={0|1}"),
    (Sharp, "{$y, $t|$t, $y} = TopK($x, $end) axis=$axis largest={0|1}"),
    (Smooth, "$y = Reduce{Mean|LogSumExp|L2}($x, $axes) keepdims={0|1}"),
    (Smooth, "$y = {Softmax|LogSoftmax|LogCumSumExp}($x) axis=$axis"),
    (Smooth, "$y = {Layer|RMS}Normalization($x, $part) axis=$axis epsilon=0.5"),
    // Products and windows.
    (Exact, "$y = MatMul($x, {$matrix|$matrix|$any})"),
    (Exact, "$y = Einsum($x, $same) equation={...ij,...kj->...ik|...ji,...jk->...ki|i...,i...->...}"),
    (Exact, "$t = Mul($x, {$part|$same}); $y = ReduceSum($t, $axes) keepdims={0|1}"),
    (Exact, "$y = Conv($x, $filter) group=$groups pads=$margins strides=$moves dilations=$moves"),
    (Exact, "$y = Conv($x, $filter) group=$groups strides=$moves auto_pad={SAME_UPPER|SAME_LOWER|VALID}"),
    (Exact, "$y = ConvTranspose($x, $spreader) pads=$margins strides=$moves dilations=$moves"),
    (Exact, "$y = MaxPool($x) kernel_shape=$moves pads=$margins strides=$moves ceil_mode={0|1}"),
    (Smooth, "$y = AveragePool($x) kernel_shape=$moves pads=$margins strides=$moves count_include_pad={0|1}"),
    (
        Smooth,
        "$y = Attention($x, $same, $same) is_causal={0|1} scale=0.125 {|left_window_size=$count|softcap=2.5}",
    ),
    (
        Smooth,
        "$t = Einsum($x, $same) equation=...id,...jd->...ij; $u = {Identity($t)|Trilu($t)|Mul($t, $scalar)}; \
              $v = Softmax($u); $y = MatMul($v, $same)",
    ),
];
