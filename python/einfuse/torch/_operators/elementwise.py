"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .._graph import HALVES, Number, Operand, Unsupported, Value, fits_halves
from .table import Call, Results, is_single, spells

# Above this, log(1 + exp(x)) is x in float64.
_SOFTPLUS_LIMIT = 40


def _unary(name: str, formula: Callable[[Value], Value]) -> None:
    spells(name)(lambda c, x: formula(c.value(x)))


def _direct(operator: str) -> Callable[[Value], Value]:
    return lambda x: x.op(operator)


def _rounding(formula: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: formula(x) if x.dtype.is_floating_point else x


def _truncate(x: Value) -> Value:
    return x.op("Ceil").where(x < 0, x.op("Floor"))


def _softplus(x: Value, threshold: Number = _SOFTPLUS_LIMIT) -> Value:
    is_linear = x > threshold
    return x.where(is_linear, x.unless(is_linear, 0).op("Exp").op("Log1p"))


def _hard_sigmoid(x: Value) -> Value:
    return (x + 3).op("Clip", x.coerce(0), x.coerce(6)) / 6


def _sign(x: Value) -> Value:
    if x.dtype.is_floating_point:
        # Rounding gives it the slope 0.
        return x.op("Sign").unless(x.is_nan(), 0).op("Floor")
    return x.op("Sign") if x.dtype.is_signed else (x > 0).to(x.dtype)


_DIRECT = """
    Abs Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Neg Reciprocal Relu Sigmoid Sin Sinh Sqrt
    Tan Tanh
"""
for _operator in _DIRECT.split():
    _unary(_operator.lower(), _direct(_operator))
_unary("floor", _rounding(_direct("Floor")))
_unary("ceil", _rounding(_direct("Ceil")))
_unary("round.default", _rounding(_direct("Round")))
_unary("trunc", _rounding(_truncate))
_unary("sign sgn", _sign)
_unary("rsqrt", lambda x: 1 / x.op("Sqrt"))
_unary("log2", _direct("einfuse.Log2"))
_unary("log10", _direct("einfuse.Log10"))
_unary("exp2", lambda x: 2**x)
_unary("silu", lambda x: x * x.op("Sigmoid"))
_unary("mish", lambda x: x * _softplus(x).op("Tanh"))
_unary("hardsigmoid", _hard_sigmoid)
_unary("hardswish", lambda x: x * _hard_sigmoid(x))
_unary("bitwise_not logical_not", _direct("Not"))


def _is_wider_scalar(operand: Operand, dtype: torch.dtype) -> bool:
    return (
        operand.dtype != dtype and is_single(operand.shape) if isinstance(operand, Value) else not fits_halves(operand)
    )


def _pair(c: Call, *operands: Operand) -> list[Value]:
    """The operands in the result's type, or in `float32` if that has 16 bits and would narrow a scalar."""
    are_wider = [c.dtype in HALVES and _is_wider_scalar(x, c.dtype) for x in operands]
    dtype = torch.float32 if any(are_wider) else c.dtype
    return [
        c.graph.value(x if is_wider else c.value(x), dtype) for x, is_wider in zip(operands, are_wider, strict=True)
    ]


def _is_one(factor: Number) -> bool:
    return isinstance(factor, int | float) and factor == 1


def scaled(x: Value, factor: Number) -> Value:
    return x if _is_one(factor) else x * factor


def _terms(c: Call, a: Operand, b: Operand, alpha: Number) -> tuple[Value, Value]:
    """`a` and `alpha * b`, which may be past the range of a 16-bit type though their sum is not."""
    x, y = _pair(c, a, b)
    return (x, y) if _is_one(alpha) else (x.widen(), y.widen() * c.checked(alpha))


@spells("add")
def _add(c: Call, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    x, y = _terms(c, a, b, alpha)
    return x + y


@spells("sub")
def _subtract(c: Call, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    x, y = _terms(c, a, b, alpha)
    return x - y


@spells("rsub")
def _subtract_from(c: Call, a: Operand, b: Operand, alpha: Number = 1) -> Value:
    return _subtract(c, b, a, alpha)


@spells("mul")
def _multiply(c: Call, a: Operand, b: Operand) -> Value:
    x, y = _pair(c, a, b)
    return x * y


@spells("div")
def _divide(c: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return _floor_divide(c, a, b)
    x, y = _pair(c, a, b)
    return _rounding(_truncate)(_level(x) / _level(y)) if rounding_mode else x / y


def _level(x: Value) -> Value:
    """Itself with the slope 0, even where what follows has no finite one."""
    return x.where(x < x, x.detach()) if x.sources else x


@spells("floor_divide")
def _floor_divide(c: Call, a: Operand, b: Operand) -> Value:
    x, y = (_level(each).widen() for each in _pair(c, a, b))
    # Taking the remainder first makes 1 // 0.1 equal 9, as in Python. With the dividend's sign, it cannot overflow.
    rest = x.op("Mod", y, fmod=1)
    truncated = (x - rest) / y
    quotient = truncated.where(rest.equals(0) | (rest < 0).equals(y < 0), truncated - 1)
    return quotient.unless(y.equals(0), x / y).op("Round") if c.dtype.is_floating_point else quotient


def _binary(names: str, operator: str, **attributes: Any) -> None:
    spells(names)(lambda c, a, b: c.value(a).op(operator, c.value(b), **attributes))


_binary("remainder", "Mod")
_binary("fmod", "Mod", fmod=1)
_binary("bitwise_and logical_and", "And")
_binary("bitwise_or logical_or", "Or")
_binary("bitwise_xor logical_xor", "Xor")
_binary("bitwise_left_shift __lshift__", "BitShift", direction="LEFT")
_binary("bitwise_right_shift __rshift__", "BitShift", direction="RIGHT")


@spells("pow")
def _power(c: Call, base: Operand, exponent: Operand) -> Value:
    x, y = _pair(c, base, c.checked(exponent))
    if isinstance(exponent, int | float):
        if exponent < 0 and not c.dtype.is_floating_point:
            raise Unsupported("it raises integers to a negative power")
        if exponent in (0.5, -0.5, -1):
            return 1 / x if exponent == -1 else x.op("Sqrt") if exponent > 0 else 1 / x.op("Sqrt")
    return x**y


@spells("xlogy")
def _weighted_logarithm(c: Call, a: Operand, b: Operand) -> Value:
    x, y = c.value(a).widen(), c.value(b).widen()
    return x * y.unless(x.equals(0) & ((y <= 0) | y.equals(math.inf)), 1).op("Log")


spells("special_entr")(lambda c, x: (-_weighted_logarithm(c, x, x)).unless(c.value(x) < 0, -math.inf))


@spells("logaddexp")
def _log_add_exp(c: Call, a: Value, b: Value) -> Value:
    x, y = c.value(a).widen(), c.value(b).widen()
    greater, less = x.where(x >= y, y), y.where(x >= y, x)
    return greater + (less - greater).unless(x.equals(y) & _is_infinite(x), 0).op("Exp").op("Log1p")


def _extreme(x: Value, operator: str, y: Value) -> Value:
    result = x.op(operator, y)
    # At a tie PyTorch gives half the gradient even if the other operand takes none.
    return result.unless(x.equals(y), x * 0.5 + y * 0.5) if bool(x.sources) != bool(y.sources) else result


spells("maximum")(lambda c, a, b: _extreme(c.value(a), "Max", c.value(b)))
spells("minimum")(lambda c, a, b: _extreme(c.value(a), "Min", c.value(b)))


@torch.inference_mode(False)
def _clamp_favours_its_input() -> bool:
    """Whether an element at a limit keeps its whole gradient, as in PyTorch 2.11. In later ones it has none against
    a number, and shares it with a tensor."""
    zero = torch.zeros((), device="cpu", requires_grad=True)
    slope: Any = zero.clamp(min=0).grad_fn
    return bool(slope(torch.ones_like(zero)))


_CLAMP_FAVOURS_ITS_INPUT = _clamp_favours_its_input()


@spells("clamp clamp_min")
def _clamp(c: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = c.value(x)
    for given, operator, is_beyond in [(min, "Max", Value.__lt__), (max, "Min", Value.__gt__)]:
        if given is None:
            continue
        limit = c.value(c.checked(given))
        if not _CLAMP_FAVOURS_ITS_INPUT:
            x = _extreme(x, operator, limit) if isinstance(given, Value) else x.op(operator, limit)
        elif x.sources | limit.sources:
            x = x.unless(is_beyond(x, limit) | limit.is_nan(), limit)
        else:
            x = x.op(operator, limit)
    return x


@spells("clamp_max")
def _clamp_above(c: Call, x: Value, max: Operand) -> Value:
    return _clamp(c, x, None, max)


def _comparison(name: str, compare: Callable[[Value, Operand], Value]) -> None:
    spells(name)(lambda c, a, b: compare(c.graph.value(a, torch.result_type(*c.arguments)), b))


_comparison("eq", Value.equals)
_comparison("ne", lambda a, b: ~a.equals(b))
_comparison("lt", Value.__lt__)
_comparison("le", Value.__le__)
_comparison("gt", Value.__gt__)
_comparison("ge", Value.__ge__)


def _is_infinite(x: Value) -> Value:
    return x.op("IsInf", dtype=torch.bool)


def _test(name: str, test: Callable[[Value], Value]) -> None:
    spells(name)(lambda c, x: test(x) if x.dtype.is_floating_point else c.full(False))


_test("isnan", Value.is_nan)
_test("isinf", _is_infinite)
_test("isposinf", lambda x: x.equals(math.inf))
_test("isneginf", lambda x: x.equals(-math.inf))


@spells("where.self")
def _where(c: Call, condition: Value, a: Value, b: Value) -> Value:
    return c.value(a).where(condition.to(torch.bool), b)


@spells("masked_fill")
def _masked_fill(c: Call, x: Value, mask: Value, fill: Operand) -> Value:
    return x.unless(mask, c.checked(fill))


@spells("nan_to_num")
def _nan_to_num(
    c: Call, x: Value, nan: Number | None = None, posinf: Number | None = None, neginf: Number | None = None
) -> Value:
    if not c.dtype.is_floating_point:
        return x
    limits = torch.finfo(c.dtype)
    finite = x.unless(x.is_nan(), 0 if nan is None else nan)
    finite = finite.unless(x.equals(math.inf), limits.max if posinf is None else posinf)
    return finite.unless(x.equals(-math.inf), limits.min if neginf is None else neginf)


@spells("gelu")
def _gelu(c: Call, x: Value, approximate: str = "none") -> Value:
    return x.op("Gelu", approximate=approximate)


@spells("leaky_relu _prelu_kernel")
def _leaky_relu(c: Call, x: Value, slope: Operand = 0.01) -> Value:
    return x.where(x > 0, x * slope)


@spells("elu")
def _elu(c: Call, x: Value, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Value:
    x = x.widen()
    return x.where(x > 0, (x.unless(x > 0, 0) * input_scale).op("Expm1") * alpha) * scale


@spells("celu")
def _celu(c: Call, x: Value, alpha: Number = 1) -> Value:
    return _elu(c, x, alpha, 1, 1 / alpha)


@spells("hardtanh")
def _hard_tanh(c: Call, x: Value, min_val: Number = -1, max_val: Number = 1) -> Value:
    return x.op("Clip", c.value(c.checked(min_val)), c.value(c.checked(max_val)))


@spells("threshold")
def _threshold(c: Call, x: Value, threshold: Number, value: Number) -> Value:
    return x.unless(x.widen() <= c.checked(threshold), c.checked(value))


@spells("softplus")
def _scaled_softplus(c: Call, x: Value, beta: Number = 1, threshold: Number = 20) -> Value:
    return _softplus(x.widen() * beta, threshold) / beta


@spells("log_sigmoid_forward")
def _log_sigmoid(c: Call, x: Value) -> Results:
    return -_softplus(-x.widen()), None


def dropout(x: Value, probability: Number) -> Value:
    if float(probability) == 0:
        return x
    operands = x.graph.value(float(probability), torch.float64), x.graph.value(True, torch.bool)
    return x.op("Dropout", *operands, **{"einfuse.stream": next(x.graph.streams)})


@spells("native_dropout")
def _dropout(c: Call, x: Value, probability: Number, train: bool | None) -> Results:
    return x if train is False else dropout(x, probability), None


@spells("bernoulli.p")
def _bernoulli(c: Call, x: Value, p: Number = 0.5, generator: object = None) -> Value:
    if generator is not None:
        raise Unsupported("it has a generator of its own")
    return dropout(c.graph.full(c.shape, 1, torch.float32), 1 - p) > 0
