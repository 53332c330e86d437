"""The report's first lines, and which findings are worth a warning."""

import copy
import dataclasses
import gc
import pickle

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments
from leantrainer import LeanConfig, estimate
from leantrainer.estimation import comparison, search
from leantrainer.head.head_call import Head
from leantrainer.report import Fallback, LeanReport, Saving
from scarcity import limit_rows
from small_configs import llama


def trained(folder, lengths=(24, 24), before=lambda model: None, **options):
    model = transformers.LlamaForCausalLM(llama(vocab_size=2000, use_cache=False))
    before(model)
    rows = map(torch.arange, lengths)
    data = [{"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x} for x in rows]
    args = arguments(folder, per_device_train_batch_size=2, max_steps=2, optim="adamw_torch_fused")
    trainer = leantrainer.Trainer(model, args, train_dataset=data, **options)
    trainer.train()
    return trainer


def test_the_report_leads_with_the_estimates_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MOST", 2)
    lean = LeanConfig(scratch="1MiB")
    trainer = trained(tmp_path, (256, 256), lean=lean)
    needs = estimate(trainer.model, 2, 256, trainer.args.device, lean=lean)
    report = trainer.lean_report()
    assert report.saving[1:3] == pytest.approx((needs.stock_bytes, needs.lean_bytes), rel=0.02)
    text = " ".join(str(report).split())
    assert text.startswith("Saved ") and "a batch of 2 x 256" in text
    assert text.index("counted, not measured") < text.index("Peak memory")
    assert report._repr_html_().index("Saved ") < report._repr_html_().index("Peak memory")


def test_nothing_is_counted_until_it_is_asked_for_and_then_once(tmp_path, monkeypatch):
    made, original = [], comparison.CountedSteps
    monkeypatch.setattr(comparison, "CountedSteps", lambda *args: made.append(1) or original(*args))
    trainer = trained(tmp_path)
    assert not made
    state = torch.get_rng_state()
    assert str(trainer.lean_report()) == str(trainer.lean_report()) and len(made) == 2
    assert torch.equal(torch.get_rng_state(), state)


def test_micro_batches_are_part_of_the_saving(tmp_path):
    def squeeze(model):
        limit_rows(model, 1)

    whole, split = (trained(tmp_path, (256, 256), step) for step in (lambda _: None, squeeze))
    assert split.lean_report().recoveries
    whole, split = whole.lean_report().saving, split.lean_report().saving
    assert split.stock_bytes == whole.stock_bytes and split.lean_bytes < whole.lean_bytes


def test_nothing_is_claimed_for_a_head_that_was_not_fused(tmp_path):
    trainer = trained(tmp_path, (256, 256), lean=LeanConfig(fuse_head=False))
    assert str(trainer.lean_report()).startswith("About the same memory as stock")


def test_a_custom_loss_is_not_counted_as_the_models_own(tmp_path):
    def loss(outputs, labels, num_items_in_batch=None):
        return outputs.logits.square().mean()

    report = trained(tmp_path, compute_loss_func=loss).lean_report()
    assert report.saving is None and "The step's peak is not compared, because" in str(report)


def test_a_report_outlives_its_model_and_can_be_pickled(tmp_path):
    report = trained(tmp_path).lean_report()
    gc.collect()
    assert "the model has changed" in str(report)
    assert pickle.loads(pickle.dumps(report)).fused == copy.deepcopy(report).fused == report.fused


def test_taking_more_than_stock_is_said_too():
    assert str(Saving("a batch", 100, 150)).startswith("Took 50 B more than stock")


def test_only_what_a_user_can_change_is_a_warning(caplog):
    report = LeanReport()
    head = Head("head", 1, report, report.add_fallback, print, True, True, is_wide=True)
    for folder in ("site-packages", "dist-packages"):
        head.fall_back("in a library", "sum", f"/usr/lib/python3/{folder}/any/module.py:1")
    dataclasses.replace(head, is_wide=False).fall_back("small", "sum", "/content/train.py:2")
    report.add_fallback(Fallback("padding", "in the model", has_cure=False))
    report.add_note("Of interest.", warns=False)
    head.fall_back("in a script", "sum", "/content/train.py:1")
    assert caplog.messages == ["head runs the stock way: in a script at /content/train.py:1."]
    assert all(text in str(report) for text in ("in a library", "in the model", "Of interest."))
