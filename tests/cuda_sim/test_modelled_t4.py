"""The counts behind the modelled T4 times, against values worked out by hand."""

from dataclasses import replace

import pytest
import torch

from benchmarks.loss.heads import Head
from benchmarks.modelled.loss import HEADS, described
from benchmarks.modelled.roofline import T4, Launch, Roofline, product
from benchmarks.modelled.work_counts import Counts, count_eager, count_fused, count_ideal

ROWS, HIDDEN, CLASSES = 256, 64, 4099
HEAD = Head(ROWS, HIDDEN, CLASSES, dtype=torch.float16)
LOGITS, WEIGHTS, INPUTS = ROWS * CLASSES, CLASSES * HIDDEN, ROWS * HIDDEN
AMPLE, TIGHT = 64 << 20, 1 << 20


def total(counts, field, name):
    return sum(getattr(launch, field) for launch in counts.launches if launch.name == name)


def test_row_chunks_with_master_weights():
    counts = count_fused(replace(HEAD, has_fp32_weights=True), AMPLE)
    assert (counts.plan, counts.syncs) == ("row_chunks", 1)
    assert total(counts, "flops", "gemm") == 3 * 2 * LOGITS * HIDDEN
    assert total(counts, "bytes", "fold_rows") == (2 + 2) * LOGITS
    assert total(counts, "reread", "fold_rows") == 0
    assert total(counts, "bytes", "convert") == (4 + 2 + 4 + 4) * (WEIGHTS + INPUTS)
    # Two casts, three products with a tail each, three loss kernels and two scalings.
    assert len(counts.launches) == 2 + 6 + 3 + 2
    # The last three classes are added to the input's fp32 gradient, which is read and written.
    assert (
        Launch("gemm", 2 * 3 * (ROWS + HIDDEN) + 8 * INPUTS, 0, (ROWS, HIDDEN, 3), 6 * INPUTS)
        in counts.launches
    )
    buffers = 2 * ROWS * 4104 + (2 + 4) * (WEIGHTS + INPUTS)
    assert 0 < counts.peak_bytes - buffers < 40 * ROWS  # the rest is the ledger


def test_a_long_row_is_read_again_past_what_shared_memory_keeps():
    counts = count_fused(replace(HEAD, classes=10000), AMPLE)
    assert total(counts, "reread", "fold_rows") == 2 * ROWS * (10000 - 8192)


def test_stored_rows_are_not_multiplied_again():
    counts = count_fused(replace(HEAD, classes=4096, hidden=96, has_fp32_weights=True), TIGHT)
    logits, weights, inputs = ROWS * 4096, 4096 * 96, ROWS * 96
    assert counts.plan == "stored"
    assert total(counts, "flops", "gemm") == (3 + 1 / 4) * 2 * logits * 96  # 192 of 256 are stored
    assert total(counts, "bytes", "fold_rows") == 2 * logits
    assert total(counts, "bytes", "gradient_rows") == 4 * logits
    # The operands are cast each way. Only the input's gradient needs a pass to undo the gain.
    assert total(counts, "bytes", "convert") == 2 * 6 * (weights + inputs) + 8 * inputs
    assert counts.peak_bytes <= 4 * weights + TIGHT + 8 * inputs


@pytest.mark.parametrize("name", ["Qwen2-0.5B", "Llama-3.2-1B", "Gemma-2-2B"])
def test_large_heads_are_modelled_near_an_ideal_compiled_loss(name):
    head = replace(HEADS[name], dtype=torch.float16, has_fp32_weights=True)
    ours, ideal = count_fused(head, 128 << 20), count_ideal(head)
    assert T4.seconds(ours.launches, ours.syncs) < 1.1 * T4.seconds(ideal.launches)
    assert ours.peak_bytes < 4 * head.classes * head.hidden + (96 << 20)


def test_an_earlier_gradient_is_added_to_within_the_scratch():
    head = replace(HEADS["Qwen2-0.5B"], dtype=torch.float16, has_fp32_weights=True)
    ours, eager = count_fused(head, 128 << 20, accumulates=True), count_eager(head, True)
    assert ours.peak_bytes < (128 << 20) + 8 * head.rows * head.hidden
    assert T4.seconds(ours.launches, ours.syncs) < T4.seconds(eager.launches)


@pytest.mark.parametrize("has_fp32_weights", [True, False])
@pytest.mark.parametrize("hidden", [256, 1536, 4096])
def test_no_width_is_modelled_slower_than_eager(hidden, has_fp32_weights):
    head = Head(2048, hidden, 128256, dtype=torch.float16, has_fp32_weights=has_fp32_weights)
    ours, eager = count_fused(head, 128 << 20), count_eager(head)
    assert T4.seconds(ours.launches, ours.syncs) < T4.seconds(eager.launches)


def test_recompute_counts_the_kept_rows_alone():
    counts = count_fused(replace(HEAD, kept=0.25, hidden=HIDDEN - 8), TIGHT)
    assert (counts.plan, counts.syncs) == ("recompute", 1)
    assert total(counts, "flops", "gemm") == 4 * 2 * LOGITS // 4 * (HIDDEN - 8)
    assert total(counts, "bytes", "fold_rows") == 2 * LOGITS // 4
    assert total(counts, "reread", "fold_rows") == 0
    assert total(counts, "bytes", "gradient_rows") == 4 * LOGITS // 4
    inputs = ROWS * (HIDDEN - 8)
    gathers, input_gradient = 2 * 4 * inputs // 4, 4 * inputs // 4 + 2 * inputs
    assert total(counts, "bytes", "convert") == gathers + input_gradient


def test_a_two_label_head():
    counts = count_fused(replace(HEAD, classes=2), AMPLE)
    read = 2 * INPUTS + 2 * 2 * HIDDEN + 4 * ROWS * 2
    assert counts.launches == [
        Launch("memset", 0),
        Launch("head_forward", read),
        Launch("head_backward", read + 2 * INPUTS + 2 * 2 * HIDDEN),
    ]


def test_eager_pytorch():
    counts = count_eager(HEAD)
    assert total(counts, "flops", "gemm") == 3 * 2 * LOGITS * HIDDEN
    # Widening, log-softmax, the loss's gradient, log-softmax's gradient and narrowing.
    passes = (6 + 8 + 4 + 12 + 6) * LOGITS
    moved = sum(launch.bytes for launch in counts.launches if launch.name != "gemm")
    assert 0 < moved - passes < 20 * ROWS
    assert 0 <= counts.peak_bytes - 3 * 4 * LOGITS < 100


def test_each_launch_takes_the_longer_of_its_arithmetic_and_its_traffic():
    card = Roofline(4e6, 2e6, 0.5, 0.25, launch_seconds=1e-3, sync_seconds=7e-3)
    launches = [product(100, 100, 100), product(100, 100, 1), Launch("fold_rows", 1000, 500)]
    summary = described(Counts("sweep", launches, 1, 0), card)
    assert summary["modelled_ms"] == pytest.approx(1000 + 40.8 + 3 + 3 * 1 + 7)
    assert summary["gemm_shapes"] == {"100x100x100": 1, "100x100x1": 1}
