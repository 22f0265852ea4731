"""Under `torch.compile`, a write to a part of an input touches only that part."""

import threading

import pytest
import torch
from comparing import check, compiled, new_plans, variable

ROWS = 64


def by_tensor(x, at, new):
    x[:, at] = new[:, None]


def by_index_copy(x, at, new):
    return x.index_copy_(1, at, new[:, None] * 2).sum(1)


def by_slices(x, at, new):
    x[:, 3] = new
    x[1:, 5:11:3, 2:] = new[0, 2:]
    x[0, 7].add_(new[1])


def through_views(x, at, new):
    x[1][at] = new[:1]
    x.transpose(0, 1)[2:].index_add_(0, at, new[None])


def by_scatter(x, at, new):
    x.scatter_(1, at.expand(2, 1, 8), new[:, None])
    x.index_fill_(1, at + 1, 7)


def after_a_read(x, at, new):
    old = x[:, at]
    x[:, at] += new[:, None]
    x[:, :2] = x[:, 4:6].flip(1)
    x[1][at] += 1
    return old * 2


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("write", [by_tensor, by_index_copy, by_slices, through_views, by_scatter, after_a_read])
def test_only_the_part_is_written(write, order):
    x = torch.randn(2, ROWS, 8).permute(order).contiguous().permute([order.index(axis) for axis in range(3)])
    [plan] = check(write, x, torch.tensor([9]), torch.randn(2, 8))
    large = [step for step in plan["steps"] if step["bytes"] >= x.nbytes]
    assert len(large) == (write is by_index_copy)


def test_a_symbolic_position_plans_nothing_again():
    def store(x, at, new):
        # Dynamo itself specialises on the integer in `x[:, at] = new`.
        x.select(1, at).copy_(new)
        x[0, at + 1 : at + 3] = 1
        return x[1, at - 1 : at + 1] * x[0].narrow(0, at, 2) + x.select(1, at)

    run, actual, expected = compiled(store, dynamic=True), torch.zeros(2, ROWS, 8), torch.zeros(2, ROWS, 8)
    with new_plans() as plans:
        for at in (5, 9, 30, ROWS - 4):
            new = torch.randn(2, 8)
            assert torch.equal(run(actual, at, new), store(expected, at, new))
    assert torch.equal(actual, expected) and len(plans) == 1


def test_autograd_sees_the_write_unless_it_goes_through_data():
    def unseen(x, at, new):
        by_tensor(x.data, at, new)

    x, weight, arguments = torch.ones(2, ROWS, 8), variable(8), (torch.tensor([1]), torch.zeros(2, 8))
    loss = (x * weight).sum()
    compiled(unseen)(x, *arguments)
    loss.backward(retain_graph=True)
    compiled(by_tensor)(x, *arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_read_the_buffer_as_it_was_and_as_it_became():
    def step(queue, at, weight):
        before = (queue.clone() * weight).sum(0)
        queue[at] = weight.detach() * 3
        return (before * (queue * weight).sum(0)).sum()

    check(step, torch.randn(ROWS, 8, dtype=torch.float64), torch.tensor([2]), variable(8))


def under_a_mask(x, mask):
    x[mask] = 3


@pytest.mark.parametrize(
    "write",
    [
        under_a_mask,
        lambda x, mask: x[1].masked_fill_(mask[1], 3),
        lambda x, mask: x.index_put_([mask], torch.ones(()), accumulate=True),
        lambda x, mask: x.scatter_(1, mask[:, :1].long(), 3),
        lambda x, mask: x.triu_(),
        lambda x, mask: x.fill_diagonal_(3),
    ],
)
def test_a_masked_write_stores_nothing_else(write):
    def then_read(x, mask):
        write(x, ~mask)
        return x.sum(1) * 2

    x, mask = torch.randn(8, ROWS), torch.rand(8, ROWS) < 0.5
    plans = check(then_read, x, mask)
    assert all(port["dtype"] != "f32" or len(port["shape"]) < 2 for plan in plans for port in plan["outputs"])


def test_a_bad_index_writes_nothing():
    x = torch.zeros(2, ROWS, 8)
    with pytest.raises(IndexError):
        compiled(by_tensor)(x, torch.tensor([ROWS]), torch.ones(2, 8))
    assert not x.any()


@pytest.mark.parametrize("has_gaps", [False, True])
def test_threads_keep_their_writes_to_other_rows(has_gaps):
    def add(table, row):
        table[row] += 1

    # PyTorch's flag for `fullgraph` is the whole process's. Threads that race on it leave it set for later tests.
    add, table = compiled(add, fullgraph=False), torch.zeros(3, 40_000)[:, :: 1 + has_gaps]
    with new_plans() as plans:
        add(table, torch.tensor([2]))
    assert len(plans) == 1

    def work(row):
        for _ in range(100):
            add(table, torch.tensor([row]))

    threads = [threading.Thread(target=work, args=[row]) for row in range(2)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert table.amin(1).tolist() == table.amax(1).tolist() == [100, 100, 1]
