"""DeepSpeed's stages 1 and 2, in two CPU processes. This file is also the script that they run."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch
from accelerate import DistributedType, PartialState

import leantrainer
from experiments import assert_near, assert_same_prediction
from process_memory import EXACT_MALLOC, peak_growth
from sharded.sharded_runs import (
    RANK,
    assert_passed,
    both,
    make_trainer,
    run_cases,
    trained,
)
from sharded.test_fsdp2 import (
    assert_fused,
    assert_recovered,
    large_vocabulary,
    model_of,
    outside_loss,
    with_lora,
)
from two_processes import run_in_two_processes

pytestmark = [
    pytest.mark.large,
    pytest.mark.cpu_only("its processes see no GPU"),
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="it needs DeepSpeed"),
]


def zero(stage):
    """The arguments that turn it on. accelerate wants `use_cpu` for gloo, and not for DeepSpeed."""
    import deepspeed

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    # Only inference uses this operation, which would take a minute to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    settings = dict.fromkeys((*sizes, "gradient_clipping"), "auto")
    settings["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 4000}  # several a step
    return {"deepspeed": settings, "use_cpu": False}


def under_zero(stage, folder, is_lean, build, **options):
    return make_trainer(folder, is_lean, build, **zero(stage) | options)


def heads_and_layers(stage, folder):
    for build, options in [
        (model_of("causal", family="Phi"), {"extra": {"compute_loss_func": outside_loss}}),
        (model_of("tied"), {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5}),
        (lambda: with_lora("q_proj", "lm_head"), {}),
    ]:
        make = functools.partial(under_zero, stage, folder, build=build, **options)
        report = both(contextlib.nullcontext, make, is_short=True)
        assert_fused(report)
        assert_recovered(report)


def one_process_makes_its_logits_real(stage, folder):
    """Stage 2 fills its buckets in the order in which the head's weight and bias come."""

    def loss(outputs, labels, num_items_in_batch=None):
        if RANK == 0:
            outputs.logits.sort()
        return outside_loss(outputs, labels, num_items_in_batch)

    build, extra = model_of("causal", family="Phi"), {"compute_loss_func": loss}
    make = functools.partial(under_zero, stage, folder, build=build, extra=extra)
    assert bool(both(contextlib.nullcontext, make).fused) == (RANK == 1)


def under_trl(stage, folder):
    import trl_experiments as trl

    def make(is_lean):
        settings = trl.SETTINGS | {"output_dir": str(folder)} | zero(stage)
        return trl.trl_runs.build("SFT", trl.model_for, settings, is_lean)

    assert both(contextlib.nullcontext, make, is_short=True).fused


def saving_resuming_and_evaluation(stage, folder):
    make = functools.partial(under_zero, stage, build=model_of("tied"), optim="adamw_torch")
    make = functools.partial(make, learning_rate=0.01, adam_epsilon=1e-3, save_steps=1)
    runs, predictions = [], []
    for is_lean in (False, True):
        runs.append(trained(make(folder / str(is_lean), is_lean, save_strategy="steps")))
        predictions.append(runs[-1].trainer.predict(runs[-1].trainer.train_dataset[:11]))
    assert_same_prediction(predictions[1], predictions[0], 1e-4)
    for is_lean in (False, True):
        checkpoint = str(folder / str(not is_lean) / "checkpoint-1")
        resumed = trained(make(folder, is_lean), resume_from_checkpoint=checkpoint)
        assert_near(resumed.update, runs[0].update)


def peak_with_a_large_vocabulary(stage, folder):
    peaks, extra = [], {"lean": leantrainer.LeanConfig(scratch="16MiB")}
    for is_lean in (False, True):
        trainer = under_zero(stage, folder, is_lean, large_vocabulary, extra=extra, max_steps=1)
        peaks.append(peak_growth(trainer.train, torch.device("cpu")))
    print(f"peaks in MiB: {[peak >> 20 for peak in peaks]}")
    assert peaks[1] <= peaks[0] / 3


def in_bf16(stage, folder):
    options = zero(stage)
    options["deepspeed"]["bf16"] = {"enabled": True}
    make = functools.partial(make_trainer, folder, build=model_of("tied"), bf16=True, **options)
    with mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True):
        assert both(contextlib.nullcontext, make, is_short=True, tolerance=5e-2).fused


def stage_3_falls_back(folder):
    losses = []
    for is_lean in (False, True):
        trainer = under_zero(3, folder, is_lean, model_of("tied"))
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
    report = trainer.lean_report()
    assert not report.fused
    assert any("stage 3" in item.reason for item in report.fallbacks)


CASES = {
    f"{case.__name__}_{stage}": functools.partial(case, stage)
    for stage in (1, 2)
    for case in (
        *(heads_and_layers, one_process_makes_its_logits_real, under_trl),
        *(saving_resuming_and_evaluation, peak_with_a_large_vocabulary, in_bf16),
    )
} | {"stage_3": stage_3_falls_back}


def test_deepspeed(tmp_path):
    with mock.patch.dict(os.environ, EXACT_MALLOC, DS_ACCELERATOR="cpu"):
        assert_passed(CASES, tmp_path, run_in_two_processes(__file__, tmp_path))


if __name__ == "__main__":
    run_cases(CASES)
