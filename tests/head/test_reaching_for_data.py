"""Code that takes lazy logits, or their weights, for plain memory."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from experiments import VOCAB, assert_near, task
from scarcity import train_both


def train_with(folder, loss, name="causal"):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs["input_ids"])

    return train_both(folder, lambda: task(name), id, Custom)


def next_token_loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def through_data(logits):
    buffer = logits.new_zeros(1)
    buffer.data = logits.detach()
    return buffer


@pytest.mark.parametrize(
    "take",
    [
        through_data,
        lambda logits: logits.data,
        lambda logits: nn.Parameter(logits.detach()),
        lambda logits: torch.from_dlpack(logits.detach()),
        lambda logits: torch.empty(0, device=logits.device).set_(logits.detach()),
        lambda logits: logits.detach().as_subclass(torch.Tensor),
    ],
    ids=["data=", "data", "Parameter", "dlpack", "set_", "as_subclass"],
)
def test_logits_taken_as_memory_have_their_values(tmp_path, take):
    def loss(model, ids):
        logits = model(ids).logits
        return next_token_loss(logits, ids) * take(logits).detach().std()

    train_with(tmp_path, loss)


def test_a_capsule_of_lazy_logits_is_refused(tmp_path):
    def loss(model, ids):
        logits = model(ids).logits
        torch.utils.dlpack.to_dlpack(logits.detach())
        return next_token_loss(logits, ids)

    with pytest.raises(RuntimeError, match="logits that were not computed, as `to_dlpack` does"):
        train_with(tmp_path, loss)


def test_kept_logits_are_a_plain_tensor_after_the_step(tmp_path):
    kept = []

    def loss(model, ids):
        logits = model(ids).logits
        kept.append(logits.detach())
        return next_token_loss(logits, ids)

    train_with(tmp_path, loss)
    assert {type(logits) for logits in kept} == {torch.Tensor}
    assert_near(through_data(nn.Parameter(kept[-1])), kept[2])
    assert "data" not in vars(torch.Tensor)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
def test_a_heads_weight_edited_between_forward_and_loss(tmp_path, in_place, comes_first):
    def loss(model, ids):
        weight = model.lm_head.weight
        data = weight.data if comes_first else None
        logits = model(ids).logits
        if in_place:
            (weight.data if data is None else data).mul_(0.9)
        else:
            weight.data = weight.data * 0.9
        return next_token_loss(logits, ids)

    assert ".data" in str(train_with(tmp_path, loss).lean_report())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "first", [nn.Tanh(), nn.Flatten(1, 1), nn.LayerNorm(8, elementwise_affine=False)]
)
def test_a_linear_that_feeds_a_checkpointed_block(tmp_path, first, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.project = nn.Embedding(VOCAB, 8), nn.Linear(8, 8)
            self.block, self.head = (
                nn.Sequential(first, nn.Linear(8, 8), nn.Tanh()),
                nn.Linear(8, 3),
            )

        def forward(self, input_ids, labels):
            states = self.project(self.embed(input_ids))
            states = checkpoint(self.block, states, use_reentrant=reentrant)
            return (F.cross_entropy(self.head(states.mean(1)), labels),)

    assert train_both(tmp_path, lambda: (task("single")[1], Model())[::-1], id).lean_report().fused
