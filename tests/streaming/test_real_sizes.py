"""Models and rows that a T4 cannot hold, at their real sizes, by the trainer and by `estimate`."""

import pytest

import leantrainer
from benchmarks.training.architectures import LLAMA_8B, QWEN_14B

capacity = pytest.importorskip("benchmarks.modelled.capacity")
LORA = {"precision": "pure-fp16", "lora_rank": 16, "checkpointing": True}


def estimated(model, rows, length, **options):
    config = model.config(length)
    config.tie_word_embeddings = False
    return leantrainer.estimate(config, rows, length, task="causal-lm", **LORA | options)


@pytest.mark.large
@pytest.mark.virtual_gpu("it counts, and computes no values")
def test_lora_on_7b_finishes_as_estimated_and_its_copies_are_hidden():
    case = capacity.CASES["7b"]
    run, plan = capacity.second_step(case), estimated(case.model, case.rows, case.length).lean
    assert run.disk == plan.disk_bytes == 0
    assert run.moved <= 2 * run.ram
    assert run.seconds <= 1.15 * run.seconds_without_copies
    assert plan.streamed.ram == pytest.approx(run.ram, rel=0.05)
    assert plan.step_time.total == pytest.approx(run.seconds, rel=0.15)


@pytest.mark.large
@pytest.mark.cpu_only("it needs no device")
def test_the_estimate_offloads_and_cuts_a_long_row():
    plan = estimated(LLAMA_8B, 1, 49152, quantization="4bit", host_memory="29GiB").lean
    inputs = 32 * 49152 * 4096 * 2
    assert plan.fits and plan.schedule.cuts_length and plan.disk_bytes == 0
    assert plan.ram_bytes == plan.offloaded_bytes == pytest.approx(inputs, rel=0.05)


@pytest.mark.large
@pytest.mark.cpu_only("it needs no device")
def test_the_estimate_shows_a_plan_that_waits_for_the_disk():
    found = estimated(QWEN_14B, 2, 2048)
    assert found.lean.fits and found.lean.streamed.files > 10 * 2**30
    assert found.lean.step_time.waiting > 5 * found.lean.step_time.arithmetic
    assert "waiting for copies" in " ".join(str(found).split())
