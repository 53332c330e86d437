"""What finishes on one GPU finishes on two, replicated or spread, with stock's numbers."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import DROPOUT, arguments, assert_near, task, weight_update
from gpus import room
from leantrainer.paging.paged_tensor import PagedTensor
from paging.paged_runs import ADAMW, assert_as_stock, paged

pytestmark = pytest.mark.two_gpus
HEAVY = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}  # 50 MiB
SHORT = ADAMW | {"per_device_train_batch_size": 1, "max_steps": 2, "adam_epsilon": 1e-4}


@pytest.mark.usefixtures("small_buckets")
@pytest.mark.parametrize(
    "options",
    [{"gradient_accumulation_steps": 2}, {"fp16": True, "optim": "adamw_torch_fused"}],
    ids=["accumulation", "fp16"],
)
def test_replicas_add_to_paged_gradients(tmp_path, options):
    _, ours = assert_as_stock(tmp_path, max_steps=2, **options)
    assert "replicate" not in vars(ours.model_wrapped)


class OwnLoss(transformers.Trainer):
    """Takes the gathered logits, and asks autograd for a gradient on the way."""

    def compute_loss(self, model, inputs, **_):
        loss = F.cross_entropy(model(input_ids=inputs["input_ids"]).logits, inputs["labels"])
        head = self.model.classifier.weight
        (slope,) = torch.autograd.grad(loss, head, retain_graph=True)
        return loss + (slope * head).sum()


def test_hooks_see_whole_gradients_and_unused_weights_decay(tmp_path):
    results = []
    for cls, more in ((OwnLoss, {}), (leantrainer.make_lean(OwnLoss), {"lean": paged()})):
        model, data = task("single", **DROPOUT["single"])
        model.unused, seen = torch.nn.Linear(16, 16), []
        model.bert.pooler.dense.weight.register_hook(lambda g, seen=seen: seen.append(g.clone()))
        args = arguments(tmp_path, **ADAMW | {"max_grad_norm": 0.0, "max_steps": 2})
        update = weight_update(cls(model, args, train_dataset=data, **more))
        results.append((update, torch.stack(seen)))
    assert results[0][0][-17].item() != 0
    assert all(map(torch.equal, *results))


def spread(folder, layers, **sizes):
    model, data = task("causal", **sizes | {"num_hidden_layers": layers})
    model.save_pretrained(folder / "model")
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    places |= {f"model.layers.{index}": 2 * index // layers for index in range(layers)}
    return type(model).from_pretrained(folder / "model", device_map=places), data


@pytest.mark.usefixtures("small_buckets")
def test_a_spread_model_is_paged_on_each_gpu_and_resumes(tmp_path):
    def trainer(cls, **more):
        model, data = spread(tmp_path, 2)
        options = ADAMW | {"fp16": True, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        return cls(model, arguments(tmp_path, **options), train_dataset=data, **more)

    expected = weight_update(trainer(transformers.Trainer))
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        ours = trainer(leantrainer.Trainer, lean=paged(host_memory=0))
        assert_near(weight_update(ours, resume_from_checkpoint=checkpoint), expected, 1e-3)
        moments = (entries["exp_avg"] for entries in ours.optimizer.state.values())
        assert {item.device.index for item in moments if type(item) is PagedTensor} == {0, 1}


@pytest.mark.large
@pytest.mark.parametrize(
    ("is_spread", "options", "mib"),
    [(True, {}, 64), (False, {}, 100), (False, {"optim": "sgd", "weight_decay": 0.0}, 100)],
    ids=["spread", "replicated", "replicated without paging"],
)
def test_under_a_cap_that_stock_dies_of(tmp_path, is_spread, options, mib):
    def trainer(cls):
        model, data = spread(tmp_path, 8, **HEAVY) if is_spread else task("tied", **HEAVY)
        return cls(model, arguments(tmp_path, **SHORT | options), train_dataset=data)

    expected, stock = weight_update(trainer(transformers.Trainer)), trainer(transformers.Trainer)
    with room(mib), pytest.raises(torch.OutOfMemoryError):
        stock.train()
    del stock
    ours = trainer(leantrainer.Trainer)
    with room(mib):
        assert_near(weight_update(ours), expected, 1e-3)
    assert ("they are paged" in str(ours.lean_report())) == (not options)
