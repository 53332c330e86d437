"""Two real processes under torchrun. This file is also the script that they run."""

import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import (
    Scripted,
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_outputs,
    averaging,
    indices,
    task,
    weight_update,
)
from layers.fused_steps import at_any_size
from paging.paged_runs import check_paged_ddp
from paging.test_killed_saves import check_saves_in_two_processes
from two_processes import run_in_two_processes


def outside_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten())


def check_training(folder):
    for name, options, loss in [
        ("tied", {"gradient_accumulation_steps": 2}, None),
        ("single", {"ddp_find_unused_parameters": False}, None),
        ("causal", {"label_smoothing_factor": 0.1}, None),
        ("masked", {}, outside_loss),
    ]:
        updates = []
        for cls in (transformers.Trainer, leantrainer.Trainer):
            model, data = task(name, examples=24)
            args = arguments(folder, use_cpu=True, **options)
            trainer = averaging(cls(model, args, train_dataset=data, compute_loss_func=loss))
            updates.append(weight_update(trainer))
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert_near(updates[1], updates[0])
        assert_all_fused(trainer)


def check_fused_layers(folder):
    updates = []
    for cls in (transformers.Trainer, leantrainer.Trainer):
        model, data = task("causal", examples=24)
        trainer = cls(model, arguments(folder, use_cpu=True), train_dataset=data)
        with at_any_size():
            updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0])
    assert trainer.lean_report().fused_layers


def check_predictions(folder):
    args = arguments(folder, use_cpu=True)
    model, data = task("causal", examples=11)
    expected = transformers.Trainer(model, args).predict(data)
    found = leantrainer.Trainer(model, args).predict(data)
    assert_same_outputs(found[:2], expected[:2])
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
    reducing = leantrainer.Trainer(model, args, lean=leantrainer.LeanConfig(predictions="argmax"))
    assert_same_outputs(reducing.predict(data).predictions, expected.predictions.argmax(-1))
    assert_all_fused(reducing)

    model, data = task("single", examples=16)  # its loss ignores num_items_in_batch
    found = leantrainer.Trainer(model, args).evaluate(data)["eval_loss"]
    whole = model(**transformers.default_data_collator(data)).loss
    assert found == pytest.approx(whole.item(), rel=1e-5)

    def script(index):
        size = int(index[0]) // 4 + 1
        records = [{"id": item} for item in index]
        return index, index.repeat_interleave(3), torch.ones(len(index), size, size), records, None

    for count in (11, 14):  # the second process has no real example, or some
        trainer = leantrainer.Trainer(Scripted(script), args)
        order, tokens, squares, records, nothing = trainer.predict(indices(count)).predictions
        assert_same_outputs((order, tokens), (np.arange(count), np.arange(count).repeat(3)))
        assert_same_outputs((squares == 1).sum((1, 2)), (np.arange(count) // 4 + 1) ** 2)
        assert [record["id"] for record in records] == list(range(count))
        assert nothing is None


@pytest.mark.large
@pytest.mark.cpu_only("its processes see no GPU")
def test_two_processes(tmp_path):
    run = run_in_two_processes(__file__, tmp_path)
    assert run.returncode == 0, run.stderr[-5000:]
    assert run.stdout.count("all checked") == 2


if __name__ == "__main__":
    check_training(sys.argv[1])
    check_fused_layers(sys.argv[1])
    check_predictions(sys.argv[1])
    check_paged_ddp(sys.argv[1])
    check_saves_in_two_processes(sys.argv[1])
    print("all checked")
