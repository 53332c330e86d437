"""A part of the sweep, with one family for each way that transformers gets from head to loss."""

import os
import time

import pytest
import torch

import sweep
from comparison import DIFFERS, FUSED, UNBUILT, UNFUSED, compare, difference, stock_step
from tiny_models import Entry, all_entries

FUSED_FAMILIES = {
    "causal/llama": "shifted labels",
    "causal/gpt2": "a tied weight",
    "causal/phi": "a bias",
    "causal/gemma2": "a soft cap",
    "causal/recurrent_gemma": "a soft cap through F.tanh",
    "causal/cohere": "multiplied logits",
    "causal/granite": "divided logits",
    "causal/mixtral": "experts",
    "causal/opt": "logits made contiguous",
    "causal/git": "image rows sliced off",
    "causal/gemma3": "a text model inside another",
    "causal/prophetnet": "log_softmax, then nll_loss",
    "causal/xlnet": "a head called lm_loss",
    "masked/bert": "a transform before the head",
    "masked/roberta": "a bias shared with its parent",
    "masked/electra": "a head narrower than the backbone",
    "masked/xlm": "a head that computes its own loss",
    "masked/modernbert": "the shared loss function",
    "seq2seq/t5": "a scaled input",
    "seq2seq/bart": "a buffer added to the logits",
    "seq2seq/fsmt": "a head inside the decoder",
    "seq2seq/encoder-decoder": "a loss taken outside the model that has the head",
    "sequence/bert": "a pooler",
    "sequence/llama": "the last token's row",
    "sequence/bart": "the end token's row",
    "sequence/deberta-v2": "gathered rows",
    "sequence/xlm": "a summary module",
    "token/bert": "flattened rows",
    "token/llama": "the shared loss function",
}
EXCEPTIONS = {
    "masked/mobilebert": "the loss did not come from a call",
    "seq2seq/prophetnet": "is_contiguous needs the real logits",
    "sequence/eurobert": "mul needs the real logits",
}
LLAMA = Entry("causal", "llama")


@pytest.mark.parametrize("name", FUSED_FAMILIES)
def test_a_family_fuses_and_equals_stock(name):
    assert compare(Entry(*name.split("/"))) == (FUSED, ""), FUSED_FAMILIES[name]


@pytest.mark.parametrize("name", EXCEPTIONS)
def test_an_exception_equals_stock_and_says_why(name):
    entry = Entry(*name.split("/"))
    if entry not in all_entries():
        pytest.skip(f"this transformers has no {name}")
    verdict, detail = compare(entry)
    assert verdict == UNFUSED
    assert EXCEPTIONS[name] in detail


def test_the_comparison_sees_a_small_error_in_any_gradient():
    _, _, stock = stock_step(LLAMA, 2)
    assert difference(stock, stock) is None
    assert "the loss" in difference(stock, stock._replace(loss=stock.loss * 1.0001))
    for name, gradient in stock.gradients.items():
        for wrong in (gradient * 1.001, gradient * torch.nan):
            lean = stock._replace(gradients=stock.gradients | {name: wrong})
            assert name in difference(stock, lean)


@pytest.mark.cpu_only("the sweep forks, and so hides the GPUs")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(("is_built", "verdict"), [(False, UNBUILT), (True, DIFFERS)])
def test_the_sweep_blames_a_crash_on_the_side_that_was_running(monkeypatch, is_built, verdict):
    def crash(entry, on_built, judge):
        if is_built:
            on_built()
        os._exit(1)

    monkeypatch.setattr(sweep, "compare", crash)
    assert sweep.compare_in_child(LLAMA).verdict == verdict


@pytest.mark.cpu_only("the sweep forks, and so hides the GPUs")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_sweep_outlives_a_model_that_hangs(monkeypatch):
    monkeypatch.setattr(sweep, "compare", lambda *_: time.sleep(3600))
    assert sweep.compare_in_child(LLAMA, seconds=0.1).verdict == UNBUILT
