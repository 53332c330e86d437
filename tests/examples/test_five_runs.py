"""The five runs of five_runs.py at their real sizes, in a T4's memory."""

import contextlib

import pytest
import torch
import transformers

import five_runs
import leantrainer
from gpus import MIB, T4_MIB, full_size, never_used
from process_memory import peak_growth

pytestmark = pytest.mark.virtual_gpu("some uncapped runs need more than a real GPU has")
STOCK, LEAN = transformers.Trainer, leantrainer.Trainer
ENDLESS_MIB = 2**20
# Enough for stock to fail. The benchmark's 200 would put 28 GiB on the disk.
PREDICTED_ROWS = 52


class PeakOfLastStep(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        torch.cuda.reset_peak_memory_stats()


def finish(cls, run):
    return five_runs.train_and_predict(cls, run, contextlib.nullcontext)


def estimate_of(run):
    rows, length = run.arguments.get("per_device_train_batch_size", 8), run.rows[0]["input_ids"]
    precision = "fp16" if run.arguments.get("fp16") else None
    return leantrainer.estimate(
        run.model, rows, len(length), "t4", task="sequence-classification", precision=precision
    )


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("long_post", "the whole batch with checkpointing"),
        ("padded_bert_large", "micro-batches of 8"),
        ("oversized_batch", "micro-batches of 24"),
    ],
)
def test_stock_runs_out_and_ours_recovers_as_estimated(name, plan):
    with full_size(T4_MIB), pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        finish(STOCK, five_runs.build(name))
    with full_size(T4_MIB), never_used():
        before, run = torch.cuda.memory_allocated(), five_runs.build(name)
        needs = estimate_of(run)
        # Trimming compares results first, which takes values.
        untrimmed = leantrainer.LeanConfig(trim_padding=False)
        run.options |= {"callbacks": [PeakOfLastStep], "lean": untrimmed}
        trainer = finish(LEAN, run)
        peak = torch.cuda.max_memory_allocated() - before
    print(f"the peak is {peak // MIB} MiB, and was estimated at {needs.lean.recovery_bytes // MIB}")
    report = trainer.lean_report()
    assert trainer.state.global_step == 3 and report.fused and not report.fallbacks
    assert [item.plan for item in report.recoveries] == [plan] == [needs.lean.recovery]
    assert not needs.stock.fits
    assert needs.lean.recovery_bytes == pytest.approx(peak, rel=0.05)


def test_both_mistakes_of_a_script_are_named():
    with full_size(T4_MIB):
        with pytest.raises(ValueError, match="input_ids"):
            finish(STOCK, five_runs.build("busy_card"))
        with pytest.raises(ValueError, match=r"(?s)compute_metrics is not callable.*not tokenized"):
            finish(LEAN, five_runs.build("busy_card"))


def test_attentions_leave_the_gpu_and_are_named(caplog):
    def run():
        built = five_runs.build("attention_outputs")
        del built.rows[PREDICTED_ROWS:]
        return built

    with full_size(T4_MIB), pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        finish(STOCK, run())
    with full_size(T4_MIB):
        evaluation = finish(LEAN, run()).lean_report().last_evaluation
    assert evaluation.batches == PREDICTED_ROWS // 4
    assert "ignore_keys=['attentions']" in caplog.text


@pytest.mark.parametrize("name", five_runs.RUNS)
def test_the_estimate_is_within_a_twentieth_of_an_uncapped_steps_peak(name):
    def training_alone():
        run = five_runs.build(name)
        run.predicts, run.options = False, {}
        if name == "busy_card":
            run.rows = five_runs.random_rows(24, 32)
        for row in run.rows:
            row["attention_mask"] = torch.ones_like(row["attention_mask"])
        return run

    def peak(cls):
        with full_size(ENDLESS_MIB):
            return peak_growth(lambda: finish(cls, training_alone()), torch.device("cuda")) // MIB

    peaks = [peak(STOCK), peak(LEAN)]
    with full_size(ENDLESS_MIB):
        needs = estimate_of(training_alone())
    estimated = [needs.stock_bytes // MIB, needs.lean_bytes // MIB]
    print(f"stock's and our peaks are {peaks} MiB, and were estimated at {estimated}")
    assert estimated == pytest.approx(peaks, rel=0.05)
