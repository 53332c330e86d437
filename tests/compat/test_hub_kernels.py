"""transformers 5.27 swaps kernels into a model's layers, and again at each train() and eval()."""

import json
import sys

import pytest
import torch
import transformers

import leantrainer
from experiments import (
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_outputs,
    task,
    weight_update,
)
from renaming import rename
from scarcity import fail_at, plans_of

kernels = pytest.importorskip("kernels", minversion="0.19")
pytest.importorskip("transformers", minversion="5.27")

# Its results are not the layers' own, so a pass that skipped it would show.
KERNEL = """
import sys
import torch

layers = sys.modules[__name__]
calls = []


class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        calls.append(hidden_states.device)
        return 1.25 * type(self).forward(self, hidden_states)


class Rotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        calls.append(q.device)
        return q * 0.5, k
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    for variant in ("cpu", "cuda"):
        build = folder / f"build/torch-{variant}"
        build.mkdir(parents=True)
        (build / "__init__.py").write_text(KERNEL)
        facts = {"name": "local", "id": "local_kernel", "version": 0, "license": "Apache-2.0"}
        needs = {"python-depends": [], "backend": {"type": variant}}
        (build / "metadata.json").write_text(json.dumps(facts | needs))
    return folder


@pytest.fixture
def kernelized(tmp_path, repository, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    device = arguments(tmp_path).device

    def build():
        model, data = task("causal")
        names = {"RMSNorm": "RMSNorm", "rotary_pos_emb": "Rotary"}
        mapping = {
            layer: {device.type: kernels.LocalLayerRepository(repository, layer_name=name)}
            for layer, name in names.items()
        }
        model.kernel_config = transformers.KernelConfig(mapping, inherit_mapping=False)
        model.to(device).eval().set_use_kernels(True)
        return model, data

    return build


@pytest.mark.parametrize("runs_out", [False, True])
def test_fusion_and_checkpointing_keep_the_kernels(tmp_path, kernelized, runs_out):
    results = []
    args = arguments(tmp_path, per_device_train_batch_size=1)
    plain, data = task("causal")
    without_kernels = weight_update(transformers.Trainer(plain, args, train_dataset=data))
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = kernelized()
        trainer = cls(model, args, train_dataset=data)
        if runs_out and cls is leantrainer.Trainer:
            fail_at(model.model.layers[0].mlp.down_proj, 1)
        results.append((weight_update(trainer), trainer.predict(data).predictions))
    assert (results[0][0] - without_kernels).norm() > 0.1 * without_kernels.norm()
    assert_near(results[1][0], results[0][0])
    assert_same_outputs(results[1][1], results[0][1], 1e-4)
    assert_all_fused(trainer)
    assert plans_of(trainer) == ["the whole batch with checkpointing"] * runs_out


def test_the_estimate_runs_no_kernel_on_its_copy_and_says_so(kernelized):
    model, data = kernelized()
    ids = data[0]["input_ids"][None].to(model.device)
    before = model(ids).logits
    calls = sys.modules["local_kernel"].calls
    calls.clear()
    found, expected = (leantrainer.estimate(item, 4, 16) for item in (model, task("causal")[0]))
    assert calls == []
    assert found.lean == expected.lean
    assert "Hub kernels are counted as the PyTorch layers" in str(found)
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize("name", ["_kernel_repo", "_kernel_funcs"])
def test_only_the_estimate_needs_the_private_names(tmp_path, monkeypatch, kernelized, name):
    args, (model, data) = arguments(tmp_path), kernelized()
    expected = weight_update(transformers.Trainer(kernelized()[0], args, train_dataset=data))
    rename(monkeypatch, sys.modules[kernels.get_kernelized_layers.__module__], name)
    with pytest.raises(ValueError, match=f"with Hub kernels: kernels .* has no .*{name}"):
        leantrainer.estimate(model, 4, 16)
    assert leantrainer.estimate(task("causal")[0], 4, 16).lean.fits
    trainer = leantrainer.Trainer(model, args, train_dataset=data)
    assert_near(weight_update(trainer), expected)
    assert_all_fused(trainer)
