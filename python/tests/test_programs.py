"""Models whose lengths or control flow depend on data, beside onnxruntime. They run again on the simulator."""

import json
import os
import subprocess
import sys

import einfuse
import numpy as np
import onnxruntime
import pytest
from onnx import parser

DEVICE = os.environ.get("DEVICE_UNDER_TEST", "cpu")
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def encoded(text):
    return parser.parse_model('<ir_version: 9, opset_import: ["": 18, "own": 1]>' + text).SerializeToString()


def agrees(text, runs):
    """Gives the session, and how many plans it had made after each run."""
    model, made = encoded(text), []
    ours, theirs = einfuse.Session(model, DEVICE), onnxruntime.InferenceSession(model)
    for inputs in runs:
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        for got, expected in zip(ours.run(inputs).values(), theirs.run(None, inputs), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4, strict=True)
        made.append(ours.counters()["plans_made"])
    return ours, made


SELECTION = """g (float[n] x) => (float[m] y, float[n] z) {
    zero = Constant<value_float = 0.0>()
    shape = Shape(x)
    keep = Greater(x, zero)
    at = NonZero(keep)
    rows = Transpose(at)
    kept = GatherND(x, rows)
    again = NonZero(keep)
    same = Transpose(again)
    other = GatherND(x, same)
    square = Mul(kept, other)
    y = Tanh(square)
    blank = ConstantOfShape(shape)
    z = ScatterND(blank, rows, y)
}"""


def test_a_selection_has_one_plan_for_all_its_lengths():
    runs = [{"x": x} for x in [floats(40), floats(70), floats(5000), -np.ones(9, "f4"), floats(33), np.ones(1, "f4")]]
    session, made = agrees(SELECTION, runs)
    assert made[0] == made[2] == 2 and made[3] == made[4]
    plan = session.plan(runs[0])
    assert len(plan["stages"]) == 2 and "NonZero" in plan["stages"][0]["reason"]
    assert plan["outputs"][0]["shape"] == [(runs[0]["x"] > 0).sum()]
    assert any({"square", "y"} <= set(step["sources"]) for step in plan["steps"])
    assert len(session.profile(runs[0])["steps"]) == len(plan["steps"])
    assert session.explain(dims={"n": 20}).startswith("stage 0, up to node `at` (NonZero)")


DETECTOR = """g (float[anchors, 7] x) => (float[m, 4] found, int64[k] labels, int64[k] counts)
    <int64[2] widths = {4, 3}, int64[1] flat = {-1}, int64[1] most = {60}, int64 three = {3}, int64 two = {2},
    int64[1] front = {0}, int64[2] fronts = {0, 1}, int64[1] all = {9223372036854775807}, float least = {0.93},
    float[1] overlap = {0.2}> {
    places, logits = Split<axis = 1>(x, widths)
    chances = Sigmoid(logits)
    row = Reshape(chances, flat)
    best, at = TopK(row, most)
    likely = Greater(best, least)
    pairs = Compress(at, likely)
    scores = Compress(best, likely)
    anchor = Div(pairs, three)
    label = Mod(pairs, three)
    boxes = Gather(places, anchor)
    image = Unsqueeze(boxes, front)
    classes = Unsqueeze(scores, fronts)
    triples = NonMaxSuppression(image, classes, all, overlap)
    kept = Gather<axis = 1>(triples, two)
    found = Gather(boxes, kept)
    named = Gather(label, kept)
    labels, first, inverse, counts = Unique<sorted = 0>(named)
}"""


def test_a_detector_makes_no_plans_for_new_numbers_of_boxes():
    _, made = agrees(DETECTOR, [{"x": x} for x in [floats(1500, 7), floats(1700, 7), floats(1900, 7)]])
    assert made[0] == made[2]


def test_a_shape_that_is_computed_from_data_is_a_dimension():
    text = """g (float[n] x) => (float[m, n] y) {
        zero = Constant<value_int = 0>()
        one = Constant<value_int = 1>()
        axes = Constant<value_ints = [1]>()
        size = Abs(x)
        whole = Ceil(size)
        total = ReduceSum<keepdims = 0>(whole)
        count = Cast<to = 7>(total)
        steps = Range(zero, count, one)
        real = Cast<to = 1>(steps)
        column = Unsqueeze(real, axes)
        y = Mul(column, x)
    }"""
    assert agrees(text, [{"x": floats(n)} for n in (6, 7, 20, 6)])[1] == [2] * 4


def test_a_branch_follows_its_data():
    text = """g (float[n] x) => (float[m] y) {
        total = ReduceSum<keepdims = 0>(x)
        zero = Constant<value_float = 0.0>()
        positive = Greater(total, zero)
        z = If(positive) <
            then_branch = yes () => (float[k] a) { a = Concat<axis = 0>(x, x) },
            else_branch = no () => (float[k] b) { small = Less(x, zero) b = Compress(x, small) }>
        y = Exp(z)
    }"""
    _, made = agrees(text, [{"x": floats(n) + sign} for n in (9, 12, 30) for sign in (1, -1)])
    assert made[1] == made[-1]


LOOP = """g (float[b, 4] x, int64 rounds) => (float[b, 4] y, float[r, b] sums)
    <float[4, 4] w = {0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0}> {
    yes = Constant<value = bool {1}>()
    y, sums = Loop(rounds, yes, x) <body = body (int64 i, bool go, float[b, 4] h)
        => (bool on, float[b, 4] next, float[b] sum) {
        on = Identity(go)
        turned = MatMul(h, w)
        two = Constant<value_int = 2>()
        parity = Mod(i, two)
        odd = Cast<to = 9>(parity)
        next = If(odd) <
            then_branch = yes () => (float[b, 4] a) { a = Add(turned, x) },
            else_branch = no () => (float[b, 4] c) { c = Tanh(turned) }>
        axes = Constant<value_ints = [1]>()
        sum = ReduceSum<keepdims = 0>(next, axes)
    }>
}"""


def test_planning_does_not_grow_with_a_loops_rounds():
    runs = [{"x": floats(b, 4), "rounds": rounds} for b, rounds in [(2, 5), (3, 150), (2, 64), (2, 1), (2, 0)]]
    session, made = agrees(LOOP, runs)
    assert made[0] == made[-1]
    few, many = (session.plan(run) for run in runs[:2])
    assert len(few["steps"]) == len(many["steps"]) and max(stage["runs"] for stage in many["stages"]) >= 75


def test_a_loop_ends_on_its_data_and_may_grow_what_it_carries():
    text = """g (float[n] x, float limit) => (float[m] y) {
        yes = Constant<value = bool {1}>()
        y = Loop("", yes, x) <body = body (int64 i, bool go, float[k] past) => (bool on, float[l] present) {
            total = ReduceSum(past)
            present = Concat<axis = 0>(past, total)
            single = Squeeze(total)
            on = Less(single, limit)
        }>
    }"""
    _, made = agrees(
        text, [{"x": np.ones(n, "f4"), "limit": np.float32(top)} for n, top in [(2, 99), (3, 1e9), (1, 0)]]
    )
    assert made[0] == made[1] <= 2


def test_a_scan_takes_any_length_axis_and_direction():
    text = """g (float[3] start, float[t, 3] a, float[3, t] b) => (float[3] last, float[3, t] y, float[t, 3] z) {
        last, y, z = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = body (float[3] h, float[3] p, float[3] q) => (float[3] next, float[3] u, float[3] v) {
                mixed = Mul(h, p)
                sum = Add(mixed, q)
                next = Tanh(sum)
                u = Identity(next)
                v = Sub(p, q)
            }>
    }"""
    assert agrees(text, [{"start": floats(3), "a": floats(t, 3), "b": floats(3, t)} for t in (5, 40, 1)])[1] == [1] * 3


def test_a_loop_fills_a_sequence():
    text = """g (float[n, 2] x) => (float[m, 2] y, float[k, 2] third) {
        none = SequenceEmpty()
        shape = Shape<end = 1>(x)
        rounds = Squeeze(shape)
        all = Loop(rounds, "", none) <body = body (int64 i, bool go, seq(float[k, 2]) some)
            => (bool on, seq(float[k, 2]) more) {
            on = Identity(go)
            zero = Constant<value_ints = [0]>()
            end = Unsqueeze(i, zero)
            head = Slice(x, zero, end)
            piece = Neg(head)
            more = SequenceInsert(some, piece)
        }>
        y = ConcatFromSequence<axis = 0>(all)
        two = Constant<value_int = 2>()
        third = SequenceAt(all, two)
    }"""
    session, made = agrees(text, [{"x": floats(n, 2)} for n in (4, 25)])
    assert made[0] == made[1]
    with pytest.raises(IndexError, match="SequenceAt"):
        session.run({"x": floats(2, 2)})


def test_a_body_may_break_a_loop_that_is_given_no_condition():
    text = """g (float[n] x, int64 rounds) => (float[r, n] y) <int64 two = {2}> {
        y = Loop(rounds, "") <body = body (int64 i, bool go) => (bool on, float[n] row) {
            on = Less(i, two)
            row = Neg(x)
        }>
    }"""
    agrees(text, [{"x": floats(3), "rounds": rounds} for rounds in (9, 2)])
    agrees(
        text.replace(", int64 rounds", "").replace("<int64 two", "<int64 rounds = {9}, int64 two"), [{"x": floats(3)}]
    )


def test_a_loop_over_pieces_has_no_plan_for_their_number():
    text = """g (float[2, n] x, int64[k] lengths)
        => (float[n, 2] columns, float[2, m] last, float[2, l] rest, bool is_there)
        <int64 one = {1}, int64 three = {3}, int64 back = {-1}> {
        pieces = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        rounds = SequenceLength(pieces)
        columns = Loop(rounds, "") <body = body (int64 i, bool go) => (bool on, float[2] column) {
            on = Identity(go)
            piece = SequenceAt(pieces, i)
            column = Neg(piece)
        }>
        listed = SplitToSequence<axis = -1>(x, lengths)
        last = SequenceAt(listed, back)
        threes = SplitToSequence<axis = 1>(x, three)
        rest = SequenceAt(threes, back)
        maybe = Optional(pieces)
        is_there = OptionalHasElement(maybe)
    }"""
    runs = [{"x": floats(2, sum(lengths)), "lengths": lengths} for lengths in ([9, 11], [3, 0, 5], [30], [4, 0], [2])]
    session, made = agrees(text, runs)
    assert made[0] == made[-1]
    with pytest.raises(ValueError, match=r"SplitToSequence.*axis of 5"):
        session.run({"x": floats(2, 5), "lengths": np.array([6, -1])})
    agrees(text.replace("[2, n] x", "[2, 4] x"), [{"x": floats(2, 4), "lengths": [1, 3]}])


def test_a_range_of_floats_may_come_from_data():
    text = """g (float[n] x, float step) => (float[m] y) {
        low = ReduceMin<keepdims = 0>(x)
        high = ReduceMax<keepdims = 0>(x)
        y = Range(low, high, step)
    }"""
    session, made = agrees(text, [{"x": floats(9), "step": np.float32(step)} for step in (0.25, 0.1, 0.3, -1)])
    assert made[0] == made[2] == 2
    with pytest.raises(ValueError, match="no length"):
        session.run({"x": floats(9), "step": np.zeros((), "f4")})


def test_a_loop_keeps_the_plans_for_all_that_a_run_meets():
    text = """g (float[8] x, int64[r, 2, 1] spans) => (float[r] y) <int64 zero = {0}, int64 one = {1}> {
        y = Scan(spans) <num_scan_inputs = 1, body = body (int64[2, 1] span) => (float total) {
            start = Gather(span, zero)
            end = Gather(span, one)
            part = Slice(x, start, end)
            total = ReduceSum<keepdims = 0>(part)
        }>
    }"""
    ends = (-20, -3, 0, 2, 20)
    inputs = {"x": floats(8), "spans": [[[start], [end]] for start in ends for end in ends]}
    _, made = agrees(text, [inputs] * 2)
    assert made[0] == made[1] > 8


def test_an_input_that_decides_a_branch_is_refused_a_gradient(tmp_path):
    text = """g (float[1] x) => (float[1] y) {
        some = Cast<to = 9>(x)
        y = If(some) <
            then_branch = yes () => (float[1] a) { a = Exp(x) },
            else_branch = no () => (float[1] b) { b = Neg(x) }>
    }"""
    (tmp_path / "model.onnx").write_bytes(encoded(text))
    np.savez(tmp_path / "inputs.npz", x=floats(1))
    words = [sys.executable, "-m", "einfuse", "plan", "model.onnx", "--grad", "x", "--input", "inputs.npz"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "a branch depends on its values" in result.stderr


def test_a_function_may_select():
    text = """g (float[n] x) => (float[m] y) <float least = {0.25}> { z = own.Above(x, least) y = own.Above(z, least) }
        <domain: "own", opset_import: ["": 18]>
        Above (x, least) => (y) { keep = Greater(x, least) kept = Compress(x, keep) y = Sub(kept, least) }"""
    _, made = agrees(text, [{"x": floats(n)} for n in (30, 50)])
    assert made[0] == made[1]


def test_each_round_draws_its_own_numbers_and_a_seed_repeats_them():
    text = """g (int64 rounds) => (float[r, 4] y) {
        y = Loop(rounds, "") <body = body (int64 i, bool go) => (bool on, float[4] draw) {
            on = Identity(go)
            draw = RandomUniform<shape = [4]>()
        }>
    }"""
    session, inputs = einfuse.Session(encoded(text), DEVICE), {"rounds": np.array(6)}
    seeded = [session.run(inputs | {"einfuse.seed": np.array(7, np.uint64)})["y"] for _ in range(2)]
    assert np.array_equal(*seeded) and len(np.unique([seeded[0], session.run(inputs)["y"]])) == 48


def test_outputs_share_no_memory_with_inputs_or_each_other():
    text = """g (float[n] x) => (float[n] a, int64[1, m] b, int64[1, m] c) {
        b = NonZero(x)
        c = Identity(b)
        a = Identity(x)
    }"""
    x = floats(5000)
    a, b, c = einfuse.Session(encoded(text), DEVICE).run({"x": x}).values()
    assert np.array_equal(a, x) and not np.shares_memory(a, x) and not np.shares_memory(b, c)


def test_a_state_carries_a_programs_outputs():
    text = """g (float[p] past, float[n] x) => (float[q] present, float total) {
        zero = Constant<value_float = 0.0>()
        keep = Greater(x, zero)
        kept = Compress(x, keep)
        present = Concat<axis = 0>(past, kept)
        total = ReduceSum<keepdims = 0>(present)
    }"""
    session = einfuse.Session(encoded(text), DEVICE)
    state = session.state({"past": "present"})
    totals = [session.run({"x": np.float32(x)}, state=state)["total"] for x in ([1, -1, 2], [-3], [4, 5])]
    assert totals == [3, 3, 12] and state.read()["past"].tolist() == [1, 2, 4, 5]


def test_a_bad_index_in_a_round_is_that_runs_error():
    text = """g (float[n] x, int64 rounds) => (float[r] y) {
        y = Loop(rounds, "") <body = body (int64 i, bool go) => (bool on, float at) {
            on = Identity(go)
            at = Gather(x, i)
        }>
    }"""
    session, x = einfuse.Session(encoded(text), DEVICE), floats(3)
    with pytest.raises(IndexError):
        session.run({"x": x, "rounds": np.array(5)})
    assert np.array_equal(session.run({"x": x, "rounds": np.array(3)})["y"], x)


def test_a_dimensions_name_is_a_hint():
    joined = "g (float[n] a, float[n] b) => (float[m] y) { y = Concat<axis = 0>(a, b) }"
    agrees(joined, [{"a": floats(a), "b": floats(b)} for a, b in [(3, 1), (2, 2), (0, 4)]])
    added = einfuse.Session(encoded("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"), DEVICE)
    with pytest.raises(ValueError, match=r"dimension `n` is 3 .* but 2"):
        added.run({"a": floats(3), "b": floats(2)})
    with pytest.raises(ValueError, match="dimension `n` is 3 as given"):
        einfuse.Session(encoded(joined), DEVICE, dims={"n": 3}).run({"a": floats(3), "b": floats(2)})


def test_the_command_line_shows_and_checks_a_program(tmp_path):
    (tmp_path / "model.onnx").write_bytes(encoded(SELECTION))

    def command(name, *arguments):
        words = [sys.executable, "-m", "einfuse", name, tmp_path / "model.onnx", "--dim", "n=50", *arguments]
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout

    assert {step["stage"] for step in json.loads(command("plan", "--format", "json"))["steps"]} == {0, 1}
    assert "<svg" in command("plan", "--format", "svg", "--stage", "1")
    assert json.loads(command("check", "--device", DEVICE, "--format", "json"))["passed"]
    assert json.loads(command("bench", "--device", DEVICE, "--runs", "2", "--format", "json"))["steps"]


PYRAMID = """g (float[1, 8, h, w] x, float[8, 8, 3, 3] f) => (float[1, 8, a, b] y) {
    fine = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, f)
    coarse = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(fine)
    sizes = Shape(fine)
    up = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(coarse, , , sizes)
    y = Add(fine, up)
}"""


def test_one_plan_serves_every_image_size():
    sizes = [(16, 16), (9, 14), (1, 1), (3, 22), (19, 5)]
    _, made = agrees(PYRAMID, [{"x": floats(1, 8, *size), "f": floats(8, 8, 3, 3)} for size in sizes])
    assert made[-1] == 1


def test_a_recurrent_layer_of_one_unit():
    text = """g (float[t, 2, 3] x, float[1, 3, 3] w, float[1, 3, 1] r) => (float[t, 1, 2, 1] y) {
        y = GRU<hidden_size = 1, linear_before_reset = 1>(x, w, r)
    }"""
    agrees(text, [{"x": floats(3, 2, 3), "w": floats(1, 3, 3), "r": floats(1, 3, 1)}])
