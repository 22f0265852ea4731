//! The pieces that generated models are made of.
//!
//! Each takes `$x` to `$y`. `{a|b}` is a choice, any other small letter is a temporary, and the generator fills in the
//! other words. `$[1,2]` is a vector of integers, and `$<3>` and `$<0.5>` are an integer and a number of the type of `$x`.
//!
//! `$of2Hx3` is an operand of that type and the shape `[2·H, 3]`, and `$atA` has positions. In a shape, `A` to `D` are the
//! lengths of `$x`, `N` is the dimension `n`, `H` is from 1 to 5, and `K` is 1 or 2.
//!
//! A subgraph starts with `graph INPUTS`, and ends with `ATTRIBUTE: OUTPUTS`, for the next node that has subgraphs. `Any`
//! stands for another template, on a tensor that is like `$x`.

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Whole numbers stay whole, so every back end must give the very same ones.
    Exact,
    /// Also exact, but a rounding error in an operand would change the result by much.
    Sharp,
    /// Rounds.
    Smooth,
    /// Has no reference, since it is random or may never end. It is the last step of a model with absurd numbers.
    Unchecked,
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
    (
        Sharp,
        "$t = Flatten($x) axis={0|1}; $u = Shape($t) start=1; {$y, $v|$v, $y} = TopK($t, $u) largest={0|1}",
    ),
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
    (Smooth, "$t = Mul($ofKxHxH, $<0.5>); $u = Det($t); $v = ReduceSum($u) keepdims=0; $y = Mul($x, $v)"),
    (Exact, "$t = Conv($x, $filter) group=$groups strides=$moves; $u = Shape($x); $y = Resize($t, , , $u)"),
    // Lengths from data.
    (Sharp, "$t = {Less|Equal}($x, $part); $y = NonZero({$t|$x})"),
    (Sharp, "$t = Less($x, $part); $u = NonZero($t); $v = Transpose($u); $y = GatherND({$x|$same}, $v)"),
    (Sharp, "$t = Less({$ofA|$ofH}, $scalar); $y = Compress($x, $t) {|axis=0|axis=$axis}"),
    (Sharp, "{$y|$t, $y|$t, $u, $y|$t, $u, $v, $y} = Unique($x) sorted={0|1} {|axis=$axis}"),
    (
        Sharp,
        "$t = Reshape($x, $[1,-1,1]); $u = Mul($t, $of4); $b = Add($u, $of4); $v = Reshape($x, $[1,1,-1]); \
         $s = Mul($v, $ofKx1); $y = NonMaxSuppression($b, $s, $end, $<0.3701>, {|$<0.5>}) center_point_box={0|1}",
    ),
    (
        Sharp,
        "$t = Flatten($x) axis=0; $u = ArgMax($t) axis=1 keepdims=0; \
         {$y = Slice($x, $[0], $u, $axis1, $step)|$y, $v = TopK($t, $u)|$v = Min($u, $[2]); $y = Tile($x, $v)}",
    ),
    // Control flow.
    (
        Sharp,
        "{$t = ReduceSum($x) keepdims=0; $u = Less($t, $scalar)|$t = Size($x); $u = Less($t, $<20>)}; \
         graph; $a = Any($x); then_branch: $a; graph; $b = Any($x); else_branch: $b; $y = If($u)",
    ),
    (
        Exact,
        "$t = Shape($x); $n = Gather($t, $axis0); graph $i, $g, $c; $r = Any($c); $h = Identity($g); \
         body: $h, {$r, $c|$c, $r|$r, $i}; {$y, $u|$u, $y} = Loop({$n|$n|$<{0|2|17}>}, , $x)",
    ),
    // The reference cannot unroll a loop that ends by data, unless a branch decides that.
    (
        Sharp,
        "$t = Less($<0>, $<1>); graph $i, $g, $c; $r = Any($c); $s = ReduceSum($r) keepdims=0; $u = Less($s, $scalar); \
         graph; $a = Identity($t); then_branch: $a; graph; $b = Not($t); else_branch: $b; $h = If($u); \
         body: $h, $r, $s; {$y, $v|$v, $y} = Loop($<{3|20}>, $t, $x)",
    ),
    (
        Exact,
        "$t = Unsqueeze($x, $[-1]); $u = Mul($t, {$ofN|$of3|$of17}); graph $c, $e; $s = {Add|Max}($c, $e); $r = Any($s); \
         body: $s, $r; {$y, $v|$v, $y} = Scan($x, $u) num_scan_inputs=1 scan_input_axes=[-1] \
         scan_input_directions=[{0|1}] scan_output_axes=[{0|-1}] scan_output_directions=[{0|1}]",
    ),
    (
        Exact,
        "$t = SequenceEmpty(); graph $i, $g, $c; $r = Any($x); $s = SequenceInsert($c, $r); $h = Identity($g); \
         body: $h, $s; $n = Gather($[17,1,2], $at1); $u = Loop($n, , $t); $y = ConcatFromSequence($u) axis=0 new_axis=1",
    ),
    (
        Exact,
        "$t = SequenceConstruct($x, $same); graph $c; $r = Any($c); body: $r; $u = SequenceMap($t); \
         $y = ConcatFromSequence($u) axis=0 new_axis={0|1}",
    ),
    (
        Unchecked,
        "$t = Less($<0>, $<1>); graph $i, $g, $c; $r = {Add|Sub|Max}($c, $part); $s = ReduceSum($r) keepdims=0; \
         $h = {Less($s, $scalar)|Identity($g)}; body: $h, $r, $i; {$y, $v|$v, $y} = Loop({|$integer}, $t, $x)",
    ),
    // Recurrent layers. Small recurrent weights keep rounding errors from growing.
    (
        Smooth,
        "$r = Mul($ofKx4HxH, $<0.0625>); $t = Abs($atB); $n = Cast($t) to=6; {$y|, $y|, , $y} = LSTM($x, $ofKx4HxC, $r, \
         {|$ofKx8H}, {||$n}, {|$ofKxBxH}, {|$ofKxBxH}) hidden_size=$H direction=$direction {||clip=1.5|input_forget=1}",
    ),
    (
        Smooth,
        "$r = Mul($ofKx3HxH, $<0.0625>); {$y|, $y} = GRU($x, $ofKx3HxC, $r, {|$ofKx6H}, , {|$ofKxBxH}) hidden_size=$H \
         direction=$direction linear_before_reset={0|1}",
    ),
    (
        Smooth,
        "$r = Mul($ofKxHxH, $<0.0625>); {$y|, $y} = RNN($x, $ofKxHxC, $r, {|$ofKx2H}) hidden_size=$H \
         direction=$direction layout={0|1}",
    ),
    (
        Smooth,
        "$t = Abs($ofAxBx1); $d = Neg($t); $k = Mul($same, $<0.0625>); $b = Sigmoid($t); {$y|$u, $y} = \
         LinearAttention($x, $k, $same{) update_rule=linear|, , $d) update_rule=gated|, , $d, $b) update_rule=gated_delta} \
         q_num_heads=1 kv_num_heads=1",
    ),
    // Signals, samples and bits.
    (
        Smooth,
        "$t = Unsqueeze($x, $[-1]); $y = DFT({$t|$x}, {||$<{5|96|521|600}>}, {|$axis0}) inverse={0|1} onesided={0|1}",
    ),
    (Smooth, "$t = Flatten($x) axis=1; $y = STFT($t, $<{1|2|3}>, {$ofH|, $<4>|, $integer}) onesided={0|1}"),
    (
        Smooth,
        "$t = Abs($atH); $y = RoiAlign($x, $ofHx4, $t) output_height=$count output_width=$count mode={avg|max} \
         sampling_ratio={0|$count} coordinate_transformation_mode={half_pixel|output_half_pixel}",
    ),
    (Exact, "$t = Pad($ofHx4, $[0,1,0,0]); $y = MaxRoiPool($x, $t) pooled_shape=$moves"),
    (
        Smooth,
        "$t = Mul($ofAx8xCxD, $<0.25>); $y = DeformConv($x, $ofHxBx2x2, $t, {|$ofH}, {|$ofAx4xCxD}) pads=[1,1,0,0]",
    ),
    (Sharp, "$t = BitCast($x) to={6|7|12}; $y = BitCast($t) to={1|6|11}"),
    (
        Sharp,
        "$t = Abs($x); $u = Cast($t) to=2; $y = Pack($u) axis=$axis output_type={2|12} {bits=$H|radix=3 group_size=$count}",
    ),
    (
        Sharp,
        "$t = Abs($x); $u = Cast($t) to=2; $v = Pack($u) axis=$axis bits=$H output_type={2|12}; $s = Shape($x); \
         $n = Gather($s, $axis0); $y = Unpack($v, $n) axis=$axis bits=$H",
    ),
    (
        Unchecked,
        "$y = {RandomUniformLike($x)|RandomNormalLike($x)|Bernoulli($x)|Multinomial($x) sample_size=$H}",
    ),
    // onnxruntime's operators.
    (
        Smooth,
        "$t = Mul($ofCx6H, $<0.125>); $m = Cast({$atAxB|$atA|$atAxBxB}) to=6; $y = com.microsoft.Attention($x, $t, $of6H, \
         {|$m}, {|$of2xAx2xNxH}) num_heads=2 unidirectional={0|1} scale=0.125 mask_filter_value=-99.0",
    ),
    (
        Smooth,
        "$y = com.microsoft.MultiHeadAttention($x, {$same, $same|$ofAxNxC, $ofAxNxH}) num_heads=$count \
         unidirectional={0|1} scale=0.125",
    ),
    (
        Smooth,
        "$t = Abs($atNxK); $u = Cast($t) to=6; {$y|$v, $s, $y} = com.microsoft.EmbedLayerNormalization($u, $u, $of2xH, \
         $of2xH, $of2xH, $ofH, $ofH) epsilon=0.5",
    ),
    (Smooth, "$y = com.microsoft.{SkipLayerNormalization($x, $same, $part) epsilon=0.5|BiasGelu($x, $part)}"),
    (Smooth, "$y = com.microsoft.BiasSoftmax($x, $same) axis=$axis is_inner_broadcast={0|1}"),
    (
        Exact,
        "$y = com.microsoft.FusedMatMul($x, {$same|$matrix}) alpha=2.0 transA={0|1} transB={0|1} transBatchA={0|0|1}",
    ),
    (
        Exact,
        "$y = com.microsoft.FusedConv($x, $filter) group=$groups pads=$margins strides=$moves activation=Relu",
    ),
    (
        Exact,
        "$t = com.microsoft.nchwc.ReorderInput($x); $u = com.microsoft.nchwc.MaxPool($t) kernel_shape=$moves strides=$moves; \
         $y = com.microsoft.nchwc.ReorderOutput($u) channels=$count channels_last={0|1}",
    ),
];
