"""Without one of its private names, a feature says so and the run gives stock's result."""

import importlib
import sys

import pytest
import torch
import transformers
from torch.utils import _pytree

from experiments import (
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_prediction,
    task,
    weight_update,
)
from leantrainer.compat.features import Feature
from renaming import imported_afresh, rename

pytestmark = pytest.mark.cpu_only("a second copy of leantrainer does not know the virtual GPU")

STOCK = transformers.Trainer
# feature -> (the owner of a name, that name, the parts of a run that then fall back)
CASES = {
    Feature.FUSION: (torch._C, "_SetExcludeDispatchKeyGuard", {"the head", "padding"}),
    Feature.REPLICAS: (torch.nn.Module, "_replicate_for_data_parallel", {"the head"}),
    Feature.LAYERS: (torch._C._autograd, "_top_saved_tensors_default_hooks", set()),
    Feature.RECOVERY: (STOCK, "_get_num_items_in_batch", {"recovery"}),
    Feature.PADDING: (torch._C, "_current_graph_task_id", {"padding", "the head", "recovery"}),
    Feature.PAGING: (STOCK, "_get_output_dir", set()),  # it is refused only where it is needed
    Feature.STREAMING: (torch._C, "_swap_tensor_impl", set()),  # likewise
    Feature.COUNTING: (transformers.PreTrainedModel, "_from_config", set()),
    Feature.PRECISION: (STOCK, "_load_from_checkpoint", {"the fp16 model"}),
    Feature.DIVERGENCE: (STOCK, "_maybe_log_save_evaluate", {Feature.DIVERGENCE.value}),
    Feature.DATASET_ORDER: (STOCK, "_get_eval_sampler", {Feature.DATASET_ORDER.value}),
    Feature.GENERATION: (transformers.GenerationMixin, "_beam_search", set()),  # none generates
    # Its only name is one of the fusion's too.
    Feature.ACCUMULATION: (
        _pytree,
        "tree_map_only",
        {Feature.ACCUMULATION.value, "the head", "padding"},
    ),
}


def test_each_feature_has_a_case():
    assert {*CASES, Feature.HUB_KERNELS} == set(Feature)  # that one is in test_hub_kernels.py


def run(cls, folder, feature, **options):
    model, data = task("causal", examples=16)
    args = arguments(folder, max_steps=2, gradient_accumulation_steps=2)
    if feature is Feature.REPLICAS:
        args._n_gpu = 2
    model = model.half() if feature is Feature.PRECISION else model
    trainer = cls(model, args, train_dataset=data, **options)
    return trainer, weight_update(trainer), trainer.predict(data)


@pytest.mark.parametrize("feature", CASES, ids=lambda feature: feature.name)
def test_only_that_feature_falls_back(tmp_path, monkeypatch, caplog, feature):
    owner, name, parts = CASES[feature]
    _, expected_update, expected = run(STOCK, tmp_path, feature)
    rename(monkeypatch, owner, name)
    assert not hasattr(owner, name)
    with imported_afresh() as leantrainer:
        # In fp16 a fused loss rounds differently, which would hide whether the weights widened.
        fuses = feature is not Feature.PRECISION
        config = leantrainer.LeanConfig(fuse_head=fuses)
        if feature is Feature.LAYERS:
            fusion = importlib.import_module("leantrainer.layers.fusion")
            monkeypatch.setattr(fusion, "least_numbers", lambda *_: 1)
        trainer, update, found = run(leantrainer.Trainer, tmp_path, feature, lean=config)
        if feature is Feature.PAGING:
            with pytest.raises(ValueError, match=f"cannot be met: .* has no .*{name}"):
                forced = leantrainer.LeanConfig(offload_state=True)
                run(leantrainer.Trainer, tmp_path, feature, lean=forced)
        if feature is Feature.COUNTING:
            with pytest.raises(ValueError, match=f"memory cannot be counted: .* has no .*{name}"):
                leantrainer.estimate(trainer.model, 4, 16)
    assert_near(update, expected_update)
    assert_same_prediction(found, expected, 1e-4)
    report = trainer.lean_report()
    assert {fallback.part for fallback in report.fallbacks} == parts
    for fallback in report.fallbacks:
        assert " has no " in fallback.reason and name in fallback.reason
        assert f"{fallback.part} runs the stock way: {fallback.reason}" in caplog.text
    assert (name in "".join(report.stock_layers)) == (feature is Feature.LAYERS)
    assert bool(report.fused) == (fuses and "the head" not in parts)
    assert report.last_evaluation.batches > 0


def test_a_new_major_version_without_old_aliases_turns_nothing_off(tmp_path, monkeypatch):
    _, expected_update, expected = run(STOCK, tmp_path, None)
    library = sys.modules["transformers"]
    monkeypatch.setattr(library, "__version__", "99.0.0")
    if hasattr(library, "PreTrainedConfig"):
        monkeypatch.delattr(library, "PretrainedConfig")
        monkeypatch.delitem(library._class_to_module, "PretrainedConfig")
        monkeypatch.delattr(library.configuration_utils, "PretrainedConfig")
        assert not hasattr(library, "PretrainedConfig")
    with imported_afresh() as leantrainer:
        trainer, update, found = run(leantrainer.Trainer, tmp_path, None)
        assert leantrainer.estimate(trainer.model.config, 4, 16, task="causal-lm").lean.fits
        features = sys.modules["leantrainer.compat.features"]
        used = [feature for feature in features.Feature if feature.name != "HUB_KERNELS"]
        assert not any(map(features.unsupported_reason, used))
    assert_near(update, expected_update)
    assert_same_prediction(found, expected, 1e-4)
    assert_all_fused(trainer)
    assert trainer.lean_report().last_evaluation.batches > 0
