"""Small models whose layers are worth fusing, and one step of them with or without that."""

import contextlib
import copy
from unittest import mock

import torch
import transformers

from experiments import VOCAB, assert_near
from gpus import PLACE
from leantrainer.base.overrides import ForwardOverride
from leantrainer.layers import fusion
from leantrainer.report import LeanReport
from leantrainer.schedule.layers import find_layers

SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}


def at_any_size():
    return mock.patch.object(fusion, "least_numbers", lambda *_: 1)


def perturbed(model, size=0.2):
    """A norm's weight starts at 1 or 0, and half of an adapter at 0, which would hide a fault."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.is_floating_point() and (weight.dim() == 1 or "lora_B" in name):
                weight.add_(size * torch.randn(weight.shape).to(weight))
    return model


def build(family="Llama", kind="CausalLM", **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SHAPE | options)
    auto = getattr(transformers, f"AutoModelFor{kind}")
    return perturbed(auto.from_config(config)).to(PLACE).train()


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    return perturbed(peft.get_peft_model(model, config)).train()


def batch_of(rows=3, length=11):
    tokens = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens.to(PLACE), "labels": tokens.to(PLACE)}


@contextlib.contextmanager
def fused(model, has_user_code=False):
    """Gives the names of the parts that were fused, once it has ended."""
    report, parts = LeanReport(), set()
    layers = [layer.module for layer in find_layers([model])]
    layer_fusion = fusion.LayerFusion([model], layers, None, has_user_code)
    with at_any_size(), layer_fusion.around(0, report, is_short=True):
        yield parts
    parts.update(name for names in report.fused_layers for name in names.split(", "))


def own_loss(model, batch):
    return model(**batch).loss


def gradients(model, loss_of=own_loss, autocast=None):
    torch.manual_seed(2)
    with torch.autocast(PLACE.type, autocast, enabled=bool(autocast)):
        loss = loss_of(model, batch_of())
    loss.backward()
    found = {n: w.grad.cpu().double() for n, w in model.named_parameters() if w.grad is not None}
    return found | {"loss": loss.detach().cpu().double(), "next draw": torch.rand(4, device=PLACE)}


def assert_as_stock(model, loss_of=own_loss, has_user_code=False):
    """In fp32. Returns the parts that were fused."""
    expected = gradients(copy.deepcopy(model), loss_of)
    with fused(model, has_user_code) as parts:
        found = gradients(model, loss_of)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        if value.norm() > 1e-6:  # a key's bias has none but rounding
            assert_near(found[name], value, 2e-5)
    return parts


def saved_bytes(model, autocast=None):
    """What the last layer keeps for backward, other than the weights themselves."""
    layer, storages = find_layers([model])[-1].module, {}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    def counted(_, forward, *args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return forward(*args, **kwargs)

    with (
        ForwardOverride(layer, counted),  # a hook would keep the layer from being fused
        torch.autocast(PLACE.type, autocast, enabled=bool(autocast)),
    ):
        model(**batch_of(8, 32))
    return sum(storage.nbytes() for start, storage in storages.items() if start not in weights)
