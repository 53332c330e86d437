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


def check_repeated_examples(folder):
    """Every output is that of the real examples, whatever its rows are."""
    plain = arguments(folder, use_cpu=True)
    args = arguments(folder, use_cpu=True, include_for_metrics=["inputs"])
    seen = []

    def predict(script, count, **more):
        def counted(index):
            seen.append(len(index))
            return script(index)

        model = Scripted(counted)
        model.main_input_name = "index"
        trainer = leantrainer.Trainer(model, args, **more)
        seen.clear()
        return trainer.predict(indices(count)).predictions, trainer.lean_report()

    def ragged(index):
        return index.repeat_interleave(index % 3)

    def four_for_two(index):  # a whole batch seems to have two rows for each example
        return index.repeat_interleave(index % 2 * 2 + 1)

    def check_inputs(found):
        assert_same_outputs(found.inputs, np.arange(len(found.predictions)))
        return {}

    for count in (3, 9, 12, 14):
        order = torch.arange(count)
        found, report = predict(lambda index: (ragged(index), four_for_two(index)), count)
        assert len(seen) == -(-count // 8)
        is_named = any("repeats" in item.part for item in report.fallbacks)
        assert is_named == (count == 3)  # its only batch had run before anything was known
        if not is_named:
            assert_same_outputs(found, (ragged(order).numpy(), four_for_two(order).numpy()))

        hook = {"preprocess_logits_for_metrics": lambda index, _: ragged(index)}
        found, report = predict(lambda index: (index,), count, **hook)
        assert seen == [4] * -(-count // 8)
        if not is_named:
            assert_same_outputs(found, ragged(order).numpy())
        hook = {"preprocess_logits_for_metrics": lambda column, _: column.squeeze()}
        found, _ = predict(lambda index: (index[:, None],), count, **hook)
        assert_same_outputs(found, order.numpy())
        found, _ = predict(lambda index: (index,), count, compute_metrics=check_inputs)
        assert_same_outputs(found, order.numpy())

    class Detector(Scripted):
        def forward(self, index, labels):
            return {"loss": self.unused.sum(), "logits": index}

    def with_boxes(examples):
        index = torch.tensor([example["index"] for example in examples])
        return {"index": index, "labels": [{"boxes": torch.full((4, 2), i)} for i in index]}

    hook = {
        "preprocess_logits_for_metrics": lambda index, labels: index * len(labels) // len(index)
    }
    for count in (1, 14):
        found = leantrainer.Trainer(Detector(None), plain, with_boxes, **hook).predict(
            indices(count)
        )
        assert_same_outputs(found.predictions, np.arange(count))
        assert_same_outputs(found.label_ids, [{"boxes": np.full((4, 2), i)} for i in range(count)])

    def flattened(examples):
        return {"index": torch.tensor([[example["index"] for example in examples]])}

    _, report = predict(lambda index: (index,), 11, data_collator=flattened)
    assert any("a row for each example" in item.reason for item in report.fallbacks)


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
    check_repeated_examples(sys.argv[1])
    check_paged_ddp(sys.argv[1])
    check_saves_in_two_processes(sys.argv[1])
    print("all checked")
