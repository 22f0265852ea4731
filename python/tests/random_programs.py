"""Seeded small PyTorch programs that alias, write in place and stop gradients, and their comparison with eager code.

`python random_programs.py FIRST COUNT` tries that many seeds, and prints the programs that differ.
"""

import random
import sys
import textwrap
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch.utils.checkpoint import checkpoint

# In each, {a} and {b} are tensors. A statement that eager code refuses is drawn again. Where eager code would not
# notice that a write overlaps its source, and the result would be undefined, the source is a new tensor.
FACTORIES = """
    torch.zeros_like({a}); torch.ones_like({a}); {a}.new_zeros({a}.shape); torch.full({a}.shape, 0.5, dtype=F64)
    torch.zeros(3, 4, dtype=F64); torch.empty_like({a}).copy_({b}); torch.arange(4.0, dtype=F64)
    torch.tensor([1.0, -2.0, 3.0, 0.5], dtype=F64); torch.eye(4, dtype=F64)
"""
VIEWS = """
    {a}[0]; {a}[-1]; {a}[1:]; {a}[..., ::2]; {a}[..., 1]; {a}[None]; {a}[:]; {a}.t(); {a}.mT; {a}.view(-1)
    {a}.reshape(-1); {a}.reshape(2, -1); {a}.squeeze(); {a}.diagonal(); {a}.unbind()[1]; {a}.chunk(2, -1)[1]
    {a}.expand(2, *{a}.shape); {a}.unfold(-1, 2, 2); {a}.contiguous(); {a}.to(F64); {a}.narrow(-1, 1, 2)
    F.dropout({a}, 0.5, False); F.dropout({a}, 0.0); {a}.detach(); {a}.detach(); {a}.data; {a}.flatten()
    {a}.as_strided([2], [1])
"""
RESULTS = """
    {a}.clone(); {a} * 2; {a} + {b}; {a} * {b}; {a} - {b}.mean(); {a}.sin(); {a}.tanh(); {a}.softmax(-1); {a}.sum(0)
    {a} @ {b}.mT; ({a} @ {b}.mT).softmax(-1) @ {b}; torch.cat([{a}, {b}]); torch.where({a} > 0.1, {a}, {b})
    ({a} - {a}.detach()).square().sqrt(); {a}.cummax(-1).values; {a}.flip(-1); {a}.mT.contiguous()
    checkpoint(lambda x, y: (x * y).sin() + x, {a}, {b}, use_reentrant=False); F.layer_norm({a} + {b}, [4])
    checkpoint(lambda x: (x * 2).add_(1).cos(), {a}, use_reentrant=False); F.linear({a}[None], {b})
"""
WRITES = """
    {a} += {b}; {a} += {b}; {a} *= 0.5; {a}.mul_({b}); {a}.sub_({b}.mean()); {a}.copy_({b}); {a}.zero_(); {a}.fill_(2)
    {a}[0] = {b}[-1]; {a}[..., 1:3] = {b}.sum(); {a}[1:] += 1; {a}.tanh_(); {a}.clamp_(-0.7, 0.6); {a}.neg_()
    {a}.masked_fill_({b} > 0.1, 3.0); {a}.index_add_(0, torch.tensor([1, 1]), -{b}[:2]); {a}[torch.tensor([2, 0])] = 1.5
    torch.mul({b}, 3, out={a}); {a}.data.mul_(0.5); {a}.data.add_({b}); {a}.detach().add_(1); {a}.erfc_()
    {a}.addcmul_({b} * 2, {b} + 1); F.relu({a} + 0.25, inplace=True).mul({b})
"""
RESHAPES_IN_PLACE = "{a}.t_(); {a}.unsqueeze_(0)"
INPUTS = ["x", "y", "z"]


def choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


@dataclass
class Program:
    statements: list[str]
    outputs: list[str]
    # For each input: whether it is a `constant`, a `leaf` or `computed`, and its shape.
    inputs: list[tuple[str, tuple[int, ...]]]
    seed: int
    # Eager code says that a view made under `no_grad`, and whatever reads it, needs a gradient that leads nowhere.
    has_inert_view: bool = False

    def __str__(self):
        body = "\n".join([*self.statements, f"return [{', '.join(self.outputs)}]"])
        return f"def program({', '.join(INPUTS)}):\n{textwrap.indent(body, '    ')}\n"

    def function(self):
        names = {"torch": torch, "F": torch.nn.functional, "F64": torch.float64, "checkpoint": checkpoint}
        exec(compile(str(self), f"<program {self.seed}>", "exec"), names)
        return names["program"]

    def arguments(self):
        """The leaves, and the inputs that are made from them."""
        generator = torch.Generator().manual_seed(self.seed)
        leaves = [
            torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_(kind != "constant")
            for kind, shape in self.inputs
        ]
        return leaves, [x * 1 if kind == "computed" else x for x, (kind, _) in zip(leaves, self.inputs, strict=True)]

    def runs(self):
        try:
            with warnings.catch_warnings(action="error"):
                return all(y.numel() for y in self.function()(*self.arguments()[1]))
        except (RuntimeError, IndexError, ValueError, Warning):
            return False


def draw(seed):
    rng = random.Random(seed)
    kinds = ["leaf", rng.choice(["leaf", "computed", "constant"]), rng.choice(["constant", "computed"])]
    program = Program([], [], [(kind, rng.choice([(3, 4), (3, 4), (4, 4), (4,)])) for kind in kinds], seed)
    names, made, length = list(INPUTS), set(), rng.randint(3, 10)
    while len(program.statements) < length:
        table = rng.choices([FACTORIES, VIEWS, RESULTS, WRITES, RESHAPES_IN_PLACE], [2, 5, 6, 7, 0.4])[0]
        # Recent tensors are likelier, so that chains form.
        a, b = rng.choices(names, range(1, len(names) + 1), k=2)
        statement, name = rng.choice(choices(table)).format(a=a, b=b), f"t{len(names)}"
        defines = table not in (WRITES, RESHAPES_IN_PLACE)
        statement = f"{name} = {statement}" if defines else statement
        longer = replace(program, outputs=[name] if defines else [a])
        if rng.random() < 0.08:
            statement = f"with torch.no_grad():\n    {statement}"
            longer.has_inert_view |= table is VIEWS
        longer.statements = [*program.statements, statement]
        # Dynamo cannot follow a change to the shape of an input.
        if (table is not RESHAPES_IN_PLACE or a in made) and longer.runs():
            program, names = longer, [*names, name] if defines else names
            made |= {name} if table in (FACTORIES, RESULTS) else set()
    program.outputs = list(
        dict.fromkeys([names[-1], *rng.choices(names, range(1, len(names) + 1), k=rng.randint(0, 3))])
    )
    return program


def layout(tensors):
    """For each tensor: the first one that shares its memory, its offset from that, and the strides that matter."""
    owners = [x.untyped_storage().data_ptr() for x in tensors]
    firsts = [owners.index(owner) for owner in owners]
    return [
        (
            first,
            x.storage_offset() - tensors[first].storage_offset(),
            [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1],
        )
        for x, first in zip(tensors, firsts, strict=True)
    ]


def observe(program, function):
    """All that a caller can see, up to the point where PyTorch refuses what it does."""
    rng, (leaves, inputs) = random.Random(program.seed), program.arguments()
    outputs = function(*inputs)
    tensors = [*inputs, *outputs]
    seen = {"values": [x.detach().clone() for x in tensors], "layout": layout(tensors)}
    # One gradient at a time is left out, and writes follow the call.
    ends = [y for y in outputs if rng.random() < 0.7] or outputs[:1]
    changed = rng.sample(tensors, rng.choice([0, 0, 1, 2]))
    try:
        for x in changed:
            with torch.set_grad_enabled(rng.random() < 0.5 and not x.is_leaf):
                x.mul_(1.5)
        seen["values after the writes"] = [x.detach().clone() for x in tensors]
        # This sum needs a gradient whether or not the outputs do, and saves none of the caller's tensors.
        terms = [(y * torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape)).sum() for y in ends]
        loss = sum(terms, torch.zeros((), requires_grad=True))
        variables = [x for x in [*leaves, *tensors] if x.requires_grad and (x.grad_fn or not x._is_view())]
        gradients = iter(torch.autograd.grad(loss, variables, allow_unused=True))
        found = {id(x): next(gradients) for x in variables}
        seen["gradients"] = [found.get(id(x)) for x in leaves]
        # Which paths pass through a view of a tensor that has since been written to is autograd's own affair.
        seen["unwatched"] = [
            n for n, x in enumerate(tensors) if program.has_inert_view or (x._is_view() and x._version)
        ]
        seen["gradients of inputs and outputs"] = [found.get(id(x)) for x in tensors]
    except RuntimeError as error:
        seen["error"] = error
    return seen


def compare(program, backend):
    # Dynamo takes all the programs for one function, and would soon refuse to compile it again.
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):
        expected = observe(program, program.function())
        actual = observe(program, torch.compile(program.function(), backend=backend, dynamic=program.seed % 8 == 0))
    if "error" in actual and "error" not in expected:
        raise actual["error"]
    assert actual["layout"] == expected["layout"], f"laid out as {actual['layout']}, not {expected['layout']}"
    for key in expected.keys() - {"layout", "error", "unwatched"}:
        ours, theirs = actual[key], expected[key]
        if key == "gradients of inputs and outputs":
            ours, theirs = (
                [x for n, x in enumerate(side) if n not in expected["unwatched"]] for side in (ours, theirs)
            )
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text, key=key: f"{key}: {text}")


def check(seed):
    """Gives False for the rare program that Dynamo itself gets wrong, whatever the back end."""
    program = draw(seed)
    try:
        compare(program, "einfuse")
    except BaseException as error:
        error.add_note(f"seed {seed}, with inputs {program.inputs}:\n{program}")
        try:
            compare(program, "eager")
        except Exception:
            return False
        raise
    return True


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    tally = Counter()
    for seed in range(first, first + count):
        try:
            tally["passed" if check(seed) else "wrong in Dynamo itself"] += 1
        except BaseException as error:
            tally["failed"] += 1
            print(*traceback.format_exception_only(error), flush=True)
    print(", ".join(f"{tally[kind]} {kind}" for kind in ["passed", "wrong in Dynamo itself", "failed"]))
    sys.exit(tally["failed"] > 0)
