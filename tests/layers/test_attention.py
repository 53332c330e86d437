"""Grouped-query attention on GPUs without flash."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Trainer as StockTrainer
from transformers.integrations import sdpa_attention

import leantrainer
from experiments import arguments, assert_near, assert_same_outputs, task
from leantrainer.compat import pytorch
from leantrainer.layers import grouped_attention
from quantized import trained_update

ASK_TORCH = grouped_attention._efficient_kernel_groups


@pytest.fixture(autouse=True)
def _before_torch_2_14(monkeypatch):
    monkeypatch.setattr(grouped_attention, "_efficient_kernel_groups", lambda _: False)


@pytest.fixture
def grouped_calls(monkeypatch):
    """Whether each call of the attention kernel left the grouping to it."""
    calls = []
    kernel = torch.nn.functional.scaled_dot_product_attention

    def spy(*args, **kwargs):
        calls.append(kwargs.get("enable_gqa", False))
        return kernel(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    return calls


def unpadded_task():
    model, data = task("causal", use_cache=False)
    return model, [row | {"attention_mask": torch.ones_like(row["input_ids"])} for row in data]


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_fp32_repeats_keys_and_gets_stocks_numbers(tmp_path, grouped_calls, reentrant):
    chooser = sdpa_attention.use_gqa_in_sdpa

    def run(cls):
        model, data = unpadded_task()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        trainer = cls(model, arguments(tmp_path), train_dataset=data)
        grouped_calls.clear()
        update, logits = trained_update(trainer), trainer.predict(data).predictions
        return update, logits, set(grouped_calls), model.config.to_dict()

    ours, stock = run(leantrainer.Trainer), run(StockTrainer)
    assert_near(ours[0], stock[0])
    assert_same_outputs(ours[1], stock[1])
    assert (ours[2], stock[2]) == ({False}, {True})
    assert ours[3] == stock[3]
    assert sdpa_attention.use_gqa_in_sdpa is chooser


def grouping_in(folder, calls, dtype):
    model, data = unpadded_task()
    leantrainer.Trainer(model.to(dtype), arguments(folder), train_dataset=data).train()
    return set(calls)


@pytest.mark.cpu_only("it is about the CPU's own kernel")
def test_grouping_is_kept_on_a_cpu(tmp_path, grouped_calls):
    assert grouping_in(tmp_path, grouped_calls, torch.float32) == {True}


@pytest.mark.gpu
def test_fp16_repeats_keys_only_where_there_is_no_flash(tmp_path, grouped_calls):
    has_flash = torch.cuda.get_device_capability() >= (8, 0)
    assert grouping_in(tmp_path, grouped_calls, torch.float16) == {has_flash}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_grouping_is_kept_for_flash(tmp_path, monkeypatch, grouped_calls, dtype):
    # The virtual GPU can only be a T4.
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    assert grouping_in(tmp_path, grouped_calls, dtype) == {dtype != torch.float32}


@pytest.mark.gpu
def test_keys_are_repeated_only_if_the_efficient_kernel_refuses_groups(
    tmp_path, monkeypatch, grouped_calls
):
    query, key = (torch.ones(1, heads, 8, 8, device="cuda") for heads in (4, 2))
    try:
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.nn.functional.scaled_dot_product_attention(query, key, key, enable_gqa=True)
        takes_groups = True
    except RuntimeError:
        takes_groups = False
    assert takes_groups == pytorch.EFFICIENT_ATTENTION_GROUPS  # as estimates assume

    grouped_calls.clear()
    monkeypatch.setattr(pytorch, "EFFICIENT_ATTENTION_GROUPS", not takes_groups)
    monkeypatch.setattr(grouped_attention, "_efficient_kernel_groups", ASK_TORCH)
    assert grouping_in(tmp_path, grouped_calls, torch.float32) == {takes_groups}


@pytest.mark.gpu
def test_an_error_leaves_no_patch(tmp_path):
    chooser = sdpa_attention.use_gqa_in_sdpa
    model, data = unpadded_task()
    model.model.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data).train()
    assert sdpa_attention.use_gqa_in_sdpa is chooser


@pytest.mark.gpu
def test_another_librarys_choice_is_kept_and_reported(tmp_path, monkeypatch, grouped_calls):
    monkeypatch.setattr(sdpa_attention, "use_gqa_in_sdpa", lambda *_: True)
    model, data = unpadded_task()
    trainer = leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data)
    trainer.train()
    assert set(grouped_calls) == {True}
    assert "grouped-query attention" in repr(trainer.lean_report())
