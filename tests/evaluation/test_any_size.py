"""Scores of logits that fit neither the RAM nor the disk that they are given."""

import resource
import tempfile

import pytest
import torch
import transformers

import leantrainer
from benchmarks.evaluation.predictions import accuracy_and_perplexity, reduce_by_hand, score_reduced
from child_process import run_in_child
from experiments import arguments, task
from process_memory import memory_cap, peak_growth

VOCABULARY, WIDTH, LENGTH, MIB = 50257, 16, 128, 2**20


def score_under_limits():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=WIDTH, n_layer=1, n_head=4, use_cache=False)
    model, room = transformers.GPT2LMHeadModel(config), 48 * MIB
    # An untrained model often repeats its input, so doubled tokens give it an accuracy to check.
    tokens = torch.randint(VOCABULARY, (4, LENGTH // 2)).repeat_interleave(2, 1)
    data = [{"input_ids": row, "labels": row} for row in tokens]
    assert 4 * tokens.numel() * VOCABULARY > 2 * room

    def peak_of(rows):
        def score():
            found = trainer.evaluate(rows)
            assert found["eval_accuracy"] == expected["eval_accuracy"] > 0
            assert found["eval_perplexity"] == pytest.approx(expected["eval_perplexity"], rel=1e-5)

        with memory_cap(room):
            return peak_growth(score, torch.device("cpu"))

    with tempfile.TemporaryDirectory() as folder:
        args = arguments(folder, per_device_eval_batch_size=4)
        expected = transformers.Trainer(
            model, args, compute_metrics=score_reduced, preprocess_logits_for_metrics=reduce_by_hand
        ).evaluate(data)
        lean = leantrainer.LeanConfig(scratch="8MiB")
        trainer = leantrainer.Trainer(
            model, args, compute_metrics=accuracy_and_perplexity, lean=lean
        )
        trainer.evaluate(data[:1])  # threads and imports take memory too
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        short, long = peak_of(data), peak_of(10 * data)
    assert long - short < 4 * 10 * tokens.numel() * WIDTH + 4 * MIB


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_accuracy_and_perplexity_are_stocks_and_only_the_hidden_states_grow():
    run_in_child(score_under_limits)


@pytest.mark.cpu_only("there the head's products are torch's, which the profiler counts")
def test_a_lazy_argmax_costs_the_products_of_the_argmax_setting_at_any_length(tmp_path):
    def products(setting, rows):
        def metric(result):
            best = result.predictions if setting == "argmax" else result.predictions.argmax(-1)
            return {"best": best.sum()}

        model, data = task("causal", rows, vocab_size=VOCABULARY)
        lean = leantrainer.LeanConfig(predictions=setting)
        trainer = leantrainer.Trainer(model, arguments(tmp_path), compute_metrics=metric, lean=lean)
        with torch.profiler.profile(with_flops=True) as profile:
            trainer.evaluate(data)
        return sum(event.flops for event in profile.events() if event.name.endswith("mm"))

    products("argmax", 4)  # the first use checks the kernels
    one_pass = 2 * 40 * 9 * 16 * VOCABULARY
    assert one_pass <= products("lazy", 40) <= products("argmax", 40) < 1.2 * one_pass
