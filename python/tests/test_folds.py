"""Layers from papers, as their authors would write them. None may store its scores, in either direction."""

import math

import einfuse.torch
import pytest
import torch
from comparing import check, compiled, count, variable
from torch.nn import functional as F

HEADS, TOKENS, WIDTH = 2, 384, 4
# A quarter of one head's scores.
MOST_BYTES = TOKENS * TOKENS * 8 // 4


def distance():
    return torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)


def causal(scores):
    return scores.masked_fill(distance() < 0, -math.inf)


def forgetting_attention(q, k, v, gate):
    kept = F.logsigmoid(gate).cumsum(-1)
    return causal(q @ k.mT + kept[..., None] - kept[..., None, :]).softmax(-1) @ v


def state_space_duality(c, b, x, step):
    decay = (-F.softplus(step) / 20).cumsum(-1)
    return (c @ b.mT * causal(decay[..., None] - decay[..., None, :]).exp()) @ x


def softpick(q, k, v):
    scores = q @ k.mT / 2
    shift = causal(scores).amax(-1, keepdim=True).detach()
    weights = ((scores - shift).exp() - (-shift).exp()).tril()
    return weights.relu() / (weights.abs().sum(-1, keepdim=True) + 1e-6) @ v


def taylor_attention(q, k, v):
    scores = q @ k.mT / 2
    weights = (1 + scores + scores.square() / 2).tril()
    return weights @ v / weights.sum(-1, keepdim=True)


def latent_attention(q, k, v, rotated_q, rotated_k):
    scores = torch.einsum("hid,hjd->hij", q, k) + torch.einsum("hid,jd->hij", rotated_q, rotated_k)
    return causal(scores / 3).softmax(-1) @ v


def scalable_softmax(q, k, v, factor):
    seen = torch.arange(1, TOKENS + 1, dtype=q.dtype)[:, None]
    return causal(factor[:, None, None] * seen.log() * (q @ k.mT) / 8).softmax(-1) @ v


def sigmoid_loss(images, texts, scale, bias):
    logits = F.normalize(images) @ F.normalize(texts).T * scale.exp() + bias
    return -F.logsigmoid((2 * torch.eye(TOKENS) - 1) * logits).sum() / TOKENS


def contrastive_loss(views):
    logits = F.cosine_similarity(views[:, None], views, -1) / 0.2
    return F.cross_entropy(logits.fill_diagonal_(-math.inf), torch.arange(TOKENS).roll(TOKENS // 2))


def policy_loss(x, words, labels):
    logits = x @ words.T / 0.7
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    return F.cross_entropy(logits, labels, label_smoothing=0.1) - 0.01 * entropy.mean()


def chamfer_distance(points, targets):
    distances = torch.cdist(points, targets)
    return distances.min(1).values.mean() + distances.min(0).values.mean()


def quiet_attention(q, k, v):
    return F.pad(causal(q @ k.mT), (0, 1)).softmax(-1)[..., :-1] @ v


def momentum_contrast(queries, queue):
    positives = (queries * queries.flip(0)).sum(-1, keepdim=True)
    logits = torch.cat([positives, queries @ queue.T], 1) / 0.2
    return F.cross_entropy(logits, torch.zeros(TOKENS, dtype=torch.int64))


def two_view_loss(first, second):
    logits = torch.cat([first @ second.T / 0.5, first @ first.T / 0.5 - 1e9 * torch.eye(TOKENS)], 1)
    return F.cross_entropy(logits, torch.arange(TOKENS))


def hardest_negative_loss(images, captions):
    scores = images @ captions.T
    costs = (0.2 + scores - scores.diag()[:, None]).clamp(min=0)
    return costs.masked_fill(torch.eye(TOKENS, dtype=torch.bool), 0).max(1).values


def quantiser(x, codes):
    nearest = (codes.square().sum(1) - 2 * x @ codes.T).argmin(1, keepdim=True)
    encodings = x.new_zeros(TOKENS, TOKENS).scatter_(1, nearest, 1)
    return encodings @ codes, encodings.mean(0)


def heads():
    return [variable(HEADS, TOKENS, WIDTH) for _ in range(3)]


def rows():
    return [variable(TOKENS, WIDTH) for _ in range(2)]


LAYERS = {
    forgetting_attention: lambda: [*heads(), variable(HEADS, TOKENS)],
    state_space_duality: lambda: [*heads(), variable(HEADS, TOKENS)],
    softpick: heads,
    taylor_attention: heads,
    latent_attention: lambda: [*heads(), variable(HEADS, TOKENS, 2), variable(TOKENS, 2)],
    scalable_softmax: lambda: [*heads(), variable(HEADS)],
    sigmoid_loss: lambda: [*rows(), variable(), variable()],
    contrastive_loss: lambda: rows()[:1],
    policy_loss: lambda: [*rows(), torch.arange(TOKENS).masked_fill(torch.rand(TOKENS) < 0.2, -100)],
    chamfer_distance: rows,
    quiet_attention: heads,
    momentum_contrast: rows,
    two_view_loss: rows,
    hardest_negative_loss: rows,
    quantiser: rows,
}


def explained(run):
    """What a call returns, and what it adds to the explanation."""
    before = len(einfuse.torch.explain())
    return run(), einfuse.torch.explain()[before:]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)
def test_a_layer_streams_its_scores(layer):
    (plans, text), saved = explained(lambda: check(layer, *LAYERS[layer]())), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        compiled(layer)(*LAYERS[layer]())
    assert max(*saved, *(plan["arena_bytes"] for plan in plans)) < MOST_BYTES, text
    assert "\nfused " in text and ", 0 not fused" in text


JOINS = {
    "both ends": lambda q, k: F.pad(q @ k.T + k[:, 0], (2, 3), value=-0.5),
    "cropped": lambda q, k: F.pad(q @ k.T, (-2, 3), value=1.0),
    "rows": lambda q, k: F.pad(q @ k.T, (1, 0, 1, 1)),
    "other queries": lambda q, k: torch.cat([q @ k.T, (k @ k.T).tanh()], 1),
    "no slope outside": lambda q, k: torch.cat([(q @ k.T).abs().sqrt(), q[:, :1], causal(q @ q.T)], 1),
}


@pytest.mark.parametrize("join", JOINS)
def test_joined_scores_keep_their_meaning(join):
    check(lambda q, k: JOINS[join](q, k).logsumexp(1), *rows())


def test_the_keys_of_a_hidden_row_share_the_gradient_of_its_maximum():
    bias = torch.zeros(TOKENS, 1, dtype=torch.float64)
    bias[::5] = -math.inf
    assert count(check(lambda q, k, bias: (q @ k.T + bias).amax(1), *rows(), bias), "fold") == 1


@pytest.mark.parametrize("position", [-1, 3])
def test_a_number_is_not_scattered_out_of_range(position):
    with pytest.raises(IndexError, match="out of range"):
        compiled(lambda x, positions: x.scatter(1, positions, 1.0))(torch.zeros(2, 3), torch.tensor([[0], [position]]))


def test_attention_with_no_weight_function_is_regrouped():
    def linear(q, k, v):
        scores = q.exp() @ k.exp().mT
        return scores @ v / scores.sum(-1, keepdim=True)

    plans, text = explained(lambda: check(linear, *heads()))
    assert count(plans, "fold") == 0 and max(plan["arena_bytes"] for plan in plans) < MOST_BYTES, text
    assert "regrouped product" in text


def test_scores_that_must_be_stored_are_explained():
    def stick_breaking(q, k, v):
        scores = q @ k.mT
        return (scores - F.softplus(scores).cumsum(-1)).exp() @ v

    _, text = explained(lambda: check(stick_breaking, *heads()))
    assert "a running total goes along it" in text and "stores   2.2 MiB" in text
