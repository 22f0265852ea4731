"""States, on each spelling of a cache, and positions that come from inputs."""

import copy
import pickle

import einfuse
import numpy as np
import pytest
from einfuse import _native

PAIRS = {"past.*": "present.*"}
FLOAT, INT32, INT64, HALF = 1, 6, 7, 10
HEADS, SHARED, WIDTH, SLOTS = 4, 2, 16, 12
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def session_of(inputs, nodes, outputs, **constants):
    """A node is `outputs = Operator(inputs)`, with its attributes."""
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    stored = [(name, FLOAT if x.dtype == np.float32 else INT64, x.shape, x.tobytes()) for name, x in arrays.items()]
    encoded = []
    for text, attributes in nodes:
        results, call = text.split(" = ")
        operator, operands = call.rstrip(")").split("(")
        encoded.append((results, operator, operands.split(", "), results.split(", "), list(attributes.items())))
    return einfuse.Session(_native.encode(inputs, stored, encoded, outputs), "cpu")


def declared(past):
    new = [(x, FLOAT, ["batch", "new", count * WIDTH]) for x, count in zip("qkv", [HEADS, SHARED, SHARED], strict=True)]
    return new + [(f"past.{x}", FLOAT, ["batch", SHARED, past, WIDTH]) for x in "kv"]


def attention_with_past():
    attributes = {"q_num_heads": HEADS, "kv_num_heads": SHARED, "is_causal": 1}
    nodes = [("y, present.k, present.v = Attention(q, k, v, , past.k, past.v)", attributes)]
    return session_of(declared("past"), nodes, ["y", "present.k", "present.v"]), lambda held, new: {}


def group_query_attention():
    """Its total length is an input's value, and its second sequence is a token shorter than its first."""
    inputs = [*declared("past"), ("last", INT32, ["batch"]), ("total", INT32, [])]
    node = "y, present.k, present.v = com.microsoft.GroupQueryAttention(q, k, v, past.k, past.v, last, total, cos, sin)"
    attributes = {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    tables = {"cos": normal(SLOTS, WIDTH // 2), "sin": normal(SLOTS, WIDTH // 2)}
    session = session_of(inputs, [(node, attributes)], ["y", "present.k", "present.v"], **tables)
    return session, lambda held, new: {
        "last": np.int32([held + new - 1, held + new - 2]),
        "total": np.int32(held + new),
    }


def converted():
    """It computes in 16 bits, and takes and gives its cache in 32."""
    nodes = [(f"half.{x} = Cast({x})", {"to": HALF}) for x in ["q", "k", "v", "past.k", "past.v"]]
    attributes = {"q_num_heads": HEADS, "kv_num_heads": SHARED, "is_causal": 1}
    nodes += [("y, all.k, all.v = Attention(half.q, half.k, half.v, , half.past.k, half.past.v)", attributes)]
    nodes += [(f"present.{x} = Cast(all.{x})", {"to": FLOAT}) for x in "kv"]
    return session_of(declared("past"), nodes, ["y", "present.k", "present.v"]), lambda held, new: {}


def tensor_scatter():
    nodes = [
        each
        for x in "kv"
        for each in [
            (f"split_{x} = Reshape({x}, heads)", {}),
            (f"new_{x} = Transpose(split_{x})", {"perm": [0, 2, 1, 3]}),
            (f"present.{x} = TensorScatter(past.{x}, new_{x}, start)", {}),
        ]
    ]
    nodes += [
        ("split_q = Reshape(q, heads)", {}),
        ("new_q = Transpose(split_q)", {"perm": [0, 2, 1, 3]}),
        ("y = Attention(new_q, present.k, present.v, , , , count)", {"is_causal": 1}),
    ]
    inputs = [*declared(SLOTS), ("start", INT64, ["batch"]), ("count", INT64, ["batch"])]
    session = session_of(inputs, nodes, ["y", "present.k", "present.v"], heads=[0, 0, -1, WIDTH])
    return session, lambda held, new: {"start": np.full(2, held), "count": np.full(2, held + new)}


def stacked():
    """Keys and values share a tensor, and are joined to the past before their heads are moved."""
    nodes = [
        each
        for n, x in enumerate("kv")
        for each in [
            (f"old_{x} = Gather(past.both, at{n})", {}),
            (f"moved_{x} = Transpose(old_{x})", {"perm": [0, 2, 1, 3]}),
            (f"split_{x} = Reshape({x}, heads)", {}),
            (f"joined_{x} = Concat(moved_{x}, split_{x})", {"axis": 1}),
            (f"all_{x} = Transpose(joined_{x})", {"perm": [0, 2, 1, 3]}),
            (f"one_{x} = Unsqueeze(all_{x}, front)", {}),
        ]
    ]
    nodes += [
        ("present.both = Concat(one_k, one_v)", {"axis": 0}),
        ("split_q = Reshape(q, heads)", {}),
        ("new_q = Transpose(split_q)", {"perm": [0, 2, 1, 3]}),
        ("y = Attention(new_q, all_k, all_v)", {}),
    ]
    inputs = [*declared("past")[:3], ("past.both", FLOAT, [2, "batch", SHARED, "past", WIDTH])]
    session = session_of(inputs, nodes, ["y", "present.both"], heads=[0, 0, -1, WIDTH], at0=0, at1=1, front=[0])
    return session, lambda held, new: {}


def tokens(count):
    return {x: normal(2, count, heads * WIDTH) for x, heads in zip("qkv", [HEADS, SHARED, SHARED], strict=True)}


@pytest.mark.parametrize("make", [attention_with_past, group_query_attention, converted, tensor_scatter, stacked])
def test_a_cache_is_appended_to_in_place(make):
    session, lengths = make()
    state, held, guards, tolerance = session.state(PAIRS), 0, [], 4e-3 if make is converted else 1e-5
    empty = np.zeros((2, SHARED, SLOTS if make is tensor_scatter else 0, WIDTH), np.float32)
    cache = {"past.both": np.stack([empty, empty])} if make is stacked else {"past.k": empty, "past.v": empty}
    for count in [5, 1, 1, 1]:
        inputs, held = tokens(count) | lengths(held, count), held + count
        expected = session.run(inputs | cache)
        cache = {name: expected[name.replace("past", "present")] for name in cache}
        outputs = session.run(inputs, state=state)
        assert list(outputs) == ["y"]
        np.testing.assert_allclose(outputs["y"], expected["y"], atol=tolerance)
        guards.append(session.plan()["guards"])
    for name, array in state.read().items():
        np.testing.assert_allclose(array, cache.pop(name), atol=tolerance)
    assert not cache
    # One plan has served every token, and only its attention moves as many bytes as the cache holds.
    assert guards[1] == guards[2] == guards[3]
    steps = session.plan()["steps"]
    large = [step["kind"] for step in steps if step["bytes"] >= 2 * SHARED * held * WIDTH * 4 * 2]
    assert large == ["attention"]


def test_what_is_cut_from_a_ragged_batch_is_gone():
    session, lengths = group_query_attention()
    state = session.state(PAIRS)
    session.run(tokens(5) | lengths(0, 5), state=state)
    fork, poison = copy.deepcopy(state), {name: x * np.nan for name, x in tokens(1).items()}
    for held in (5, 6):
        session.run(poison | lengths(held, 1), state=state)
    state.truncate(5)
    inputs = tokens(1) | lengths(5, 1)
    np.testing.assert_array_equal(session.run(inputs, state=state)["y"], session.run(inputs, state=fork)["y"])


def grouped(before=(), operands="q, k, v", gains="", constants=None, **attributes):
    inputs = [*declared("past"), ("last", INT32, ["batch"]), ("total", INT32, [])]
    call = f"GroupQueryAttention({operands}, past.k, past.v, last, total, cos, sin{gains})"
    attributes |= {"num_heads": HEADS, "kv_num_heads": SHARED, "do_rotary": 1}
    angles = np.arange(20 * WIDTH // 2, dtype=np.float32).reshape(20, -1)
    nodes = [*before, (f"y, present.k, present.v = com.microsoft.{call}", attributes)]
    constants = {"cos": np.cos(angles), "sin": np.sin(angles)} | (constants or {})
    return session_of(inputs, nodes, ["y", "present.k", "present.v"], **constants)


@pytest.mark.parametrize(
    ("room", "counts", "evicted"), [(0, [2, 1, 3, 1, 1], 4), (0, [7, 1], 4), (6, [5, 1, 1, 6, 1], 9)]
)
def test_a_sliding_cache_gives_what_a_whole_one_does(room, counts, evicted):
    """With room for 6 and a window of 4, tokens leave three at a time."""
    whole, sliding = (grouped(local_window_size=4, sliding_window_cache=n) for n in (0, 1))
    initial = {f"past.{x}": np.zeros((2, SHARED, room, WIDTH), np.float32) for x in "kv"}
    kept, latest, total = whole.state(PAIRS), sliding.state(PAIRS, initial if room else None), 0
    for count in counts:
        total += count
        inputs = tokens(count) | {"last": np.int32([total - 1, total - 2]), "total": np.int32(total)}
        expected = whole.run(inputs, state=kept)["y"]
        np.testing.assert_allclose(sliding.run(inputs, state=latest)["y"], expected, atol=1e-5)
    for name, array in latest.read().items():
        assert array.shape[2] == max(room, 4)
        np.testing.assert_allclose(array[0, :, : total - evicted], kept.read()[name][0, :, evicted:], atol=1e-6)


def test_heads_are_normed_before_they_are_rotated():
    norms = [
        each
        for x, epsilon in [("q", 0.5), ("k", 0.25)]
        for each in [
            (f"split_{x} = Reshape({x}, heads)", {}),
            (f"normed_{x} = RMSNormalization(split_{x}, gain_{x})", {"epsilon": epsilon}),
            (f"joined_{x} = Reshape(normed_{x}, joined)", {}),
        ]
    ]
    gains = {"gain_q": normal(WIDTH), "gain_k": normal(WIDTH)}
    apart = grouped(
        norms, "joined_q, joined_k, v", constants=gains | {"heads": [0, 0, -1, WIDTH], "joined": [0, 0, -1]}
    )
    fused = grouped(gains=", " * 6 + "gain_q, gain_k", constants=gains, qk_norm_epsilon=0.5, k_norm_epsilon=0.25)
    inputs = tokens(3) | {"last": np.int32([2, 2]), "total": np.int32(3)}
    expected, found = (session.run(inputs, state=session.state(PAIRS))["y"] for session in (apart, fused))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_window_slides_beside_a_tensor_that_is_passed_through():
    nodes = [
        ("all = Concat(past.window, x)", {"axis": 0}),
        ("present.window = Slice(all, start, end)", {}),
        ("present.memory = Identity(past.memory)", {}),
        ("y = Add(present.window, past.memory)", {}),
    ]
    inputs = [("x", FLOAT, [1]), ("past.window", FLOAT, [3]), ("past.memory", FLOAT, [3])]
    session = session_of(inputs, nodes, ["y", "present.window", "present.memory"], start=[1], end=[4])
    memory = np.float32([10, 20, 30])
    state = session.state(PAIRS, {"past.memory": memory})
    memory[:] = 0
    for x in range(1, 5):
        y = session.run({"x": np.float32([x])}, state=state, wait=x % 2)["y"]
        state.read()["past.window"][:] = -1
    assert y.tolist() == [12, 23, 34] and state.length == 0
    with pytest.raises(ValueError, match=r"does not just append to `past\.window`"):
        state.truncate(0)


def test_misuse_is_named():
    session, _ = attention_with_past()
    state = session.state(PAIRS)
    session.run(tokens(2), state=state)
    for error, phrase, action in [
        (TypeError, "mapping", lambda: session.state(["past.*"])),
        (TypeError, "State", lambda: session.run(tokens(1), state=PAIRS)),
        (TypeError, "must be f32", lambda: session.state(PAIRS, {"past.k": np.zeros((1, SHARED, 0, WIDTH))})),
        (ValueError, "cut back to -1", lambda: state.truncate(-1)),
        (IndexError, "no entry -1", lambda: state.reorder([0, -1])),
        (TypeError, "state.read", lambda: pickle.dumps(state)),
    ]:
        with pytest.raises(error, match=phrase):
            action()
    state.reorder(np.array([1, 1, 0]))
    with pytest.raises(ValueError, match=r"dimension `batch` is 2 .* but 3"):
        session.run(tokens(1), state=state)
    assert state.length == 2


def test_a_position_from_an_input_plans_nothing_again():
    nodes = [("end = Add(start, two)", {}), ("y = Slice(x, start, end)", {})]
    session, guards = session_of([("x", FLOAT, [9]), ("start", INT64, [1])], nodes, ["y"], two=[2]), {}
    x = np.arange(9, dtype=np.float32)
    for start in [3, 1, 7, 8, 0, -3, 20, 2**62, 5]:
        assert session.run({"x": x, "start": np.array([start])})["y"].tolist() == x[start : start + 2].tolist()
        guards[start] = session.plan()["guards"]
    assert guards[3] == guards[1] == guards[7] == guards[5] != guards[8]
