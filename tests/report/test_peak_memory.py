import ast
import logging
import mmap
import os
import resource
import warnings

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, task
from gpus import room
from leantrainer.report.peak_memory import LOG_KEY
from scarcity import PATCHES, after, fail

MIB, GIB = 2**20, 2**30
UNIT = 16 * MIB


def trainer_of(folder, cls=leantrainer.Trainer, **options):
    model, data = task("single")
    return cls(model, arguments(folder, **options), train_dataset=data, eval_dataset=data)


def logged(trainer):
    return [log.get(LOG_KEY) for log in trainer.state.log_history]


class Holding(torch.autograd.Function):
    """Holds some units from forward to backward, and then others for a moment."""

    @staticmethod
    def forward(ctx, values, forward_units, backward_units):
        ctx.held = values.new_empty(forward_units * UNIT, dtype=torch.uint8)
        ctx.backward_units = backward_units
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        del ctx.held
        gradient.new_empty(ctx.backward_units * UNIT, dtype=torch.uint8)
        return gradient, None, None


class Hungry(torch.nn.Module):
    """Each step is a pair of sizes for `Holding`. An evaluation takes more than any."""

    def __init__(self, steps):
        super().__init__()
        self.steps = iter(steps)

    def forward(self, values):
        return Holding.apply(values, *(next(self.steps) if self.training else (9, 0)))


def follow(trainer, steps):
    """The training's metrics, and each step's peak in units above what was in use before."""
    trainer.evaluate()  # a first-use check, and cuBLAS, take their memory here
    trainer.model.bert.pooler.activation = Hungry(steps)
    with room(256), pytest.MonkeyPatch.context() as patch:
        torch.cuda.reset_peak_memory_stats()
        base = torch.cuda.memory_allocated()
        for name in ("reset_peak_memory_stats", "synchronize"):
            patch.setattr(torch.cuda, name, lambda *_: pytest.fail("the GPU was disturbed"))
        limit = torch.cuda.memory_reserved() + 256 * MIB
        metrics = trainer.train().metrics
    memory = trainer.lean_report().memory
    assert memory.limit == pytest.approx(limit, abs=MIB)
    return metrics, [(round((peak.size - base) / UNIT), peak.is_exact) for peak in memory.peaks]


@pytest.mark.gpu
def test_a_step_is_exact_if_it_moves_the_mark_and_sampled_if_not(tmp_path):
    options = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
    trainer = trainer_of(tmp_path, **options)
    metrics, peaks = follow(trainer, [(2, 3), (6, 7), (4, 5), (2, 3)])
    assert peaks == [(3, True), (7, True), (4, False), (2, False)]
    _, second, third, _ = (round(peak.size / GIB, 6) for peak in trainer.lean_report().memory.peaks)
    assert [size for size in logged(trainer) if size] == [second, third, second]
    assert metrics[LOG_KEY] == second


@pytest.mark.gpu
def test_a_users_own_reset_makes_every_step_exact(tmp_path):
    trainer, reset = trainer_of(tmp_path), torch.cuda.reset_peak_memory_stats

    class Reset(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            reset()

    trainer.add_callback(Reset)
    _, peaks = follow(trainer, [(6, 7), (2, 3), (2, 3)])
    assert peaks == [(7, True), (3, True), (3, True)]


@pytest.mark.gpu
def test_an_allocator_without_statistics_gives_no_figure(tmp_path, monkeypatch):
    trainer = trainer_of(tmp_path, logging_steps=1)
    # As under a pluggable allocator, which cannot be swapped in once CUDA is in use.
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda *_, **__: {})
    trainer.train()
    assert logged(trainer) == [None] * 4
    assert "fused" in str(trainer.lean_report()) and "Peak" not in str(trainer.lean_report())


def test_real_memory_shows_in_its_step_and_the_devices_own_peak_is_kept(tmp_path):
    trainer = trainer_of(tmp_path)
    place = trainer.args.device

    def take(size):
        if place.type == "cuda":
            return torch.empty(size, dtype=torch.uint8, device=place)
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)

    def own_reading():
        if place.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def hook(module, inputs, output):
        if trainer.state.global_step == 1:
            held = [take(64 * MIB)]
            output.register_hook(lambda _: held.clear())

    trainer.model.bert.pooler.register_forward_hook(hook)
    take(128 * MIB)
    before = own_reading()
    trainer.train()
    _, second, third = (peak.size for peak in trainer.lean_report().memory.peaks)
    assert second - third == pytest.approx(64 * MIB, abs=16 * MIB)
    assert own_reading() >= before


def test_evaluation_metrics_stay_stocks(tmp_path):
    stock, lean = (trainer_of(tmp_path, cls) for cls in (transformers.Trainer, leantrainer.Trainer))
    assert lean.train().metrics.keys() - {LOG_KEY} == stock.train().metrics.keys()
    assert lean.evaluate().keys() == stock.evaluate().keys()


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_subclass_with_its_own_log(tmp_path, is_wrapped):
    class Tagged(transformers.Trainer if is_wrapped else leantrainer.Trainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"tag": 1}, start_time)

    trainer = trainer_of(tmp_path, leantrainer.make_lean(Tagged), logging_steps=1)
    trainer.train()
    assert [log["tag"] for log in trainer.state.log_history] == [1] * 4
    assert all(size > 0 for size in logged(trainer))


def test_each_train_has_its_own_chart_and_stock_resumes_from_ours(tmp_path):
    options = {"max_steps": 5, "logging_steps": 1, "save_strategy": "steps", "save_steps": 2}
    trainer = trainer_of(tmp_path, **options)
    checkpoint = str(tmp_path / "checkpoint-2")
    for resume, first_step in ((None, 1), (checkpoint, 3), (None, 1)):
        trainer.train(resume_from_checkpoint=resume)
        memory = trainer.lean_report().memory
        assert (memory.first_step, memory.last_step) == (first_step, 5)

    stock = trainer_of(tmp_path, transformers.Trainer, **options)
    assert stock.train(resume_from_checkpoint=checkpoint).global_step == 5
    assert logged(stock) == [*logged(trainer)[:2], None, None, None, None]


def test_recoveries_are_marked_at_their_steps(tmp_path):
    trainer = trainer_of(tmp_path, max_steps=4, eval_strategy="steps", eval_steps=3)

    pooler = trainer.model.bert.pooler

    def fail_on_whole_batches(output):
        if len(output) > 2 and trainer.state.global_step == (1 if pooler.training else 3):
            fail()

    after(pooler.dense, fail_on_whole_batches)
    trainer.train()
    report = trainer.lean_report()
    assert [item.when for item in report.memory.recoveries] == ["step 2", "evaluation at step 3"]

    PATCHES.close()
    trainer.train()
    assert not report.memory.recoveries and len(report.recoveries) == 2


def test_a_run_that_raises_keeps_its_chart_and_no_open_file(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    trainer = trainer_of(tmp_path)
    trainer.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert trainer.lean_report().memory.last_step == 2
    targets = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
    assert not any(target.endswith("/statm") for target in targets)


@pytest.mark.parametrize("name", ["single", "causal"])
def test_a_healthy_run_says_nothing_that_stock_does_not(tmp_path, capfd, caplog, name):
    caplog.set_level(logging.INFO, "leantrainer")
    said = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task(name)
        capfd.readouterr()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = cls(model, arguments(tmp_path, logging_steps=1), train_dataset=data)
            trainer.train()
            trainer.evaluate(data)
            trainer.predict(data)
        out, err = capfd.readouterr()
        keys = [ast.literal_eval(line).keys() - {LOG_KEY} for line in out.splitlines()]
        said.append((keys, set(err.splitlines()), {str(item.message) for item in caught}))
    stock, lean = said
    assert len(lean[0]) == 5 and lean[0] == stock[0]
    assert lean[1] <= stock[1] and lean[2] <= stock[2]
    assert not [record for record in caplog.records if record.name.startswith("leantrainer")]
