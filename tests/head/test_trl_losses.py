"""TRL's trainers build no logits, with stock's update and logs, whether or not TRL chunks."""

import functools
import logging
import sys

import pytest
import torch

from child_process import run_in_child
from experiments import assert_all_fused, assert_near
from gpus import PLACE
from process_memory import peak_growth
from quantized import in_four_bits
from trl_experiments import SETTINGS, assert_same_run, lora, model_for, run, trl_runs

CHUNKS = hasattr(trl_runs.trl, "DistillationTrainer")
NAMES = ["SFT", "DPO", "KTO", "GRPO", "GKD", *["Distillation"] * CHUNKS]
ON_A_CPU = pytest.mark.cpu_only("on a GPU, stock TRL launches Triton kernels")


def compare(*args, **options):
    stock, ours = (run(*args[:2], is_lean, *args[2:], **options) for is_lean in (False, True))
    assert_same_run(ours, stock)
    return ours[0]


@ON_A_CPU
@pytest.mark.parametrize("name", NAMES)
def test_each_trainer(tmp_path, name):
    assert_all_fused(compare(tmp_path, name, gradient_accumulation_steps=2))


@ON_A_CPU
@pytest.mark.skipif(not CHUNKS, reason="this TRL has no chunked loss")
@pytest.mark.parametrize("name", ["GRPO", "RLOO", "Distillation"])
def test_a_temperature(tmp_path, name):
    assert_all_fused(compare(tmp_path, name, has_lora=True, temperature=0.7))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_a_gpu_gives_what_stock_gives_on_a_cpu(tmp_path, name):
    stock, ours = run(tmp_path, name, False), run(tmp_path, name, True, use_cpu=False)
    assert ours[0].model.device == PLACE
    assert_same_run(ours, stock)
    assert_all_fused(ours[0])


@ON_A_CPU
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
def test_qlora(tmp_path, name):
    def quantized(role):
        return in_four_bits(
            model_for(role, hidden_size=64, head_dim=32, intermediate_size=64), tmp_path / role
        )

    assert_all_fused(compare(tmp_path, name, quantized, has_lora=True))


@ON_A_CPU
@pytest.mark.parametrize("family", ["capped", "tied"])
def test_a_soft_cap_and_tied_weights(tmp_path, family):
    assert_all_fused(compare(tmp_path, "DPO", functools.partial(model_for, name=family)))


@ON_A_CPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_trls_default_settings_warn_of_nothing(tmp_path, caplog, name, dtype):
    """They include bf16 and gradient checkpointing."""
    settings = {"output_dir": str(tmp_path), "max_steps": 2, "use_cpu": True, "bf16": None}
    trainer = trl_runs.build(name, lambda role: model_for(role).to(dtype), settings, is_lean=True)
    trainer.train()
    assert trainer.args.bf16
    assert trainer.lean_report().fused or (name, dtype) == ("Distillation", torch.bfloat16)
    warned = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert [record.message for record in warned if record.name.startswith("leantrainer")] == []


@ON_A_CPU
@pytest.mark.skipif(not CHUNKS, reason="this TRL has no chunked loss")
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_head_that_is_padded_beyond_the_vocabulary(tmp_path, name):
    def padded(role):
        model = model_for(role)
        model.config.unpadded_vocab_size = 100
        return model

    assert_all_fused(compare(tmp_path, name, padded))


@ON_A_CPU
@pytest.mark.skipif(not CHUNKS, reason="this TRL has no chunked loss")
def test_a_chunked_loss_that_was_patched_is_left_to_trl_and_says_so(tmp_path, monkeypatch):
    trl_runs.home_of("SFT").SFTTrainer  # noqa: B018
    chunked = sys.modules["trl.trainer.utils"]._ChunkedLogProbFunction
    forward = chunked.forward

    def doubled(*args):
        first, *others = forward(*args)
        return first * 2, *others

    monkeypatch.setattr(chunked, "forward", staticmethod(doubled))
    report = compare(tmp_path, "SFT").lean_report()
    (fallback,) = report.fallbacks
    assert fallback.reason == "its forward has been patched" and fallback.has_cure
    assert not report.fused and "apply" not in vars(chunked)


def shrink_in_place(weight):
    weight.data.mul_(0.5)


def shrink_anew(weight):
    weight.data = weight.data * 0.5


@ON_A_CPU
@pytest.mark.parametrize("edit", [shrink_in_place, shrink_anew])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_head_that_is_edited_before_backward_gets_trls_gradient(tmp_path, name, edit):
    def first_gradient(is_lean):
        settings = SETTINGS | {"output_dir": str(tmp_path), "use_cpu": True, "max_steps": 1}
        trainer = trl_runs.build(name, model_for, settings, is_lean)
        compute_loss, weight = trainer.compute_loss, trainer.model.lm_head.weight
        weight.data *= 20  # so that the probabilities depend on it

        def edited(*args, **kwargs):
            loss = compute_loss(*args, **kwargs)
            edit(weight)
            return loss

        trainer.compute_loss = edited
        embedding = trainer.model.get_input_embeddings().weight
        before = embedding.detach().clone()
        trainer.train()
        return embedding.detach() - before

    assert_near(first_gradient(True), first_gradient(False))


def compare_peaks(folder):
    make_model = functools.partial(model_for, vocab_size=32000, max_position_embeddings=256)
    settings = SETTINGS | {"output_dir": folder, "max_steps": 1}
    for name in ("SFT", "DPO"):
        peaks = []
        for is_lean in (False, True):
            trl_runs.build(name, make_model, settings, is_lean, peft_config=lora()).train()
            trainer = trl_runs.build(
                name, make_model, settings, is_lean, 4, 200, peft_config=lora()
            )
            peaks.append(peak_growth(trainer.train, PLACE))
        assert peaks[1] < 0.4 * peaks[0], (name, peaks)


@ON_A_CPU
@pytest.mark.large
def test_a_step_takes_under_40_percent_of_stocks_memory(tmp_path):
    run_in_child(compare_peaks, str(tmp_path))
