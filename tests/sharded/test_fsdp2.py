"""FSDP2 through accelerate, in two CPU processes. This file is also the script that they run."""

import contextlib
import functools
import os
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import leantrainer
import scarcity
from experiments import assert_near, assert_same_prediction, long_task, task
from layers.fused_steps import at_any_size
from leantrainer.compat.sharding import frees_after_forward, local_bytes
from process_memory import EXACT_MALLOC, memory_cap, peak_growth
from sharded.sharded_runs import (
    RANK,
    Collectives,
    assert_passed,
    assert_same_run,
    both,
    fsdp2,
    make_trainer,
    run_cases,
    trained,
    whole_weights,
)
from two_processes import run_in_two_processes

MIB = 2**20
pytestmark = [pytest.mark.large, pytest.mark.cpu_only("its processes see no GPU")]


def model_of(name, **options):
    return lambda: task(name, examples=32, num_hidden_layers=2, **options)


def maker(folder, build, **options):
    return functools.partial(make_trainer, folder, build=build, **options)


def assert_fused(report):
    assert report.fused
    assert not [item for item in report.fallbacks if "NaN" not in item.part], report


def assert_recovered(report):
    if RANK == 1:
        assert "inside the layers with checkpointing" in report.recoveries[0].plan, report


def outside_loss(outputs, labels, num_items_in_batch=None):
    logits, labels = outputs.logits.flatten(0, 1), labels.flatten()
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def resharding_everything():
    """As older releases of accelerate do: the head's weight is freed as its unit returns."""
    model, data = model_of("causal")()
    for module in (*model.model.layers, model.lm_head, model):
        fully_shard(module, reshard_after_forward=True)
    return model, data


def large_vocabulary():
    return long_task("tied", 8, 128, width=32, vocab_size=32_000)


def with_lora(*targets):
    import peft

    model, data = model_of("causal")()
    config = peft.LoraConfig(r=4, target_modules=list(targets), init_lora_weights=False)
    return peft.get_peft_model(model, config), data


def heads_tied_or_not(folder):
    for build, options in [
        (model_of("causal"), {"max_grad_norm": 0.5}),
        (model_of("tied"), {"gradient_accumulation_steps": 2, "max_steps": 1}),
        (
            model_of("causal", family="Phi"),
            {"extra": {"compute_loss_func": outside_loss}, "max_steps": 1},
        ),
        (lambda: with_lora("q_proj", "lm_head"), {"max_steps": 1}),
    ]:
        report = both(fsdp2, maker(folder, build, **options), is_short=True)
        assert_fused(report)
        assert_recovered(report)


def private_names(folder):
    """Without them, each head's weight would be copied, and each shard counted as a whole."""
    with fsdp2():
        make_trainer(folder, False, model_of("causal"))  # which starts the process group
    for frees in (False, True):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        fully_shard(model[0], reshard_after_forward=frees)
        assert 2 * local_bytes(model[0].weight) == model[0].weight.nbytes
        fully_shard(model)(torch.ones(4))
        assert frees_after_forward(model[0]) == isinstance(model[0].weight, DTensor) == frees


def a_head_that_is_freed_at_once(folder):
    for extra in ({}, {"compute_loss_func": outside_loss}):
        make = maker(folder, resharding_everything, extra=extra, max_steps=1)
        assert_fused(both(fsdp2, make, is_short=True))


def one_process_makes_its_logits_real(folder):
    def loss(outputs, labels, num_items_in_batch=None):
        if RANK == 0:
            outputs.logits.sort()
        return outside_loss(outputs, labels, num_items_in_batch)

    report = both(fsdp2, maker(folder, resharding_everything, extra={"compute_loss_func": loss}))
    assert bool(report.fused) == (RANK == 1)


def a_process_without_labels(folder):
    def collate(examples):
        batch = transformers.default_data_collator(examples)
        return batch | {"labels": batch["labels"].masked_fill(torch.tensor(RANK == 1), -100)}

    assert_fused(both(fsdp2, maker(folder, model_of("tied"), extra={"data_collator": collate})))


def logits_that_outlive_backward(folder):
    kept = []

    class Keeping(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss, outputs = super().compute_loss(*args, **kwargs, return_outputs=True)
            kept.append(outputs.logits.detach())
            return loss

    assert both(fsdp2, maker(folder, model_of("causal"), cls=Keeping)).fused
    assert_near(torch.stack(kept[2:]), torch.stack(kept[:2]))


def two_passes_and_one_backward(folder):
    """The second pass gathers into the memory that the first one's recomputation relies on."""

    class Twice(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            flipped = {key: value.flip(1) for key, value in inputs.items()}
            return model(**inputs, **kwargs).loss + model(**flipped, **kwargs).loss

    make = maker(folder, model_of("causal"), cls=Twice, max_steps=1)
    assert_recovered(both(fsdp2, make, is_short=True))


def fused_layers(folder):
    for build, layer in [
        (model_of("single"), "BertLayer"),
        (lambda: with_lora("q_proj", "down_proj"), "LlamaDecoderLayer"),
    ]:
        scheme = functools.partial(fsdp2, transformer_cls_names_to_wrap=[layer])
        with at_any_size() if RANK == 1 else contextlib.nullcontext():
            make = maker(folder, build, average_tokens_across_devices=False)
            report = both(scheme, make, is_short=True)
        assert bool(report.fused_layers) == (RANK == 1), report


def mixed_precision(folder):
    make = maker(folder, model_of("tied"), bf16=True, max_steps=1)
    assert_fused(both(lambda: fsdp2("bf16"), make, is_short=True, tolerance=2e-2))


def checkpointing(folder):
    scheme = functools.partial(fsdp2, activation_checkpointing=True)
    build = model_of("causal", use_cache=False)
    assert_fused(both(scheme, maker(folder, build, max_steps=1), is_short=True))
    make = maker(folder, build, gradient_checkpointing=True, max_steps=1)
    assert bool(both(fsdp2, make, is_short=True).recoveries) == (RANK == 1)


def units_inside_a_layer(folder):
    names = ["LlamaMLP", "LlamaDecoderLayer"]
    scheme = functools.partial(fsdp2, transformer_cls_names_to_wrap=names)
    report = both(scheme, maker(folder, model_of("causal"), max_steps=1), is_short=True)
    assert report.fused
    assert any("would gather again" in item.reason for item in report.fallbacks)


def trl_trainers(folder):
    import trl_experiments as trl

    def make(name, has_lora, is_lean):
        settings = trl.SETTINGS | {"output_dir": str(folder), "use_cpu": True, "max_steps": 1}
        more = {"peft_config": trl.lora()} if has_lora else {}
        return trl.trl_runs.build(name, trl.model_for, settings, is_lean, **more)

    # TRL 0.24 would put a reference model under FSDP1, which needs a GPU.
    for name, has_lora in [("SFT", True), ("DPO", trl.trl_runs.trl.__version__ < "1")]:
        report = both(fsdp2, functools.partial(make, name, has_lora), is_short=True)
        assert report.fused, report
        assert bool(report.recoveries) == (RANK == 1)


def saving_and_resuming(folder):
    """Each trainer resumes from the other's checkpoint, and ends as if it had never stopped."""
    make = functools.partial(make_trainer, build=model_of("tied"), optim="adamw_torch")
    make = functools.partial(make, learning_rate=0.01, adam_epsilon=1e-3, save_steps=1)
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        places, runs = [folder / kind / name for name in ("stock", "ours")], []
        for is_lean, place in enumerate(places):
            with fsdp2(state_dict_type=kind):
                runs.append(trained(make(place, is_lean, save_strategy="steps")))
                runs[-1].trainer.save_model()
                runs[-1].trainer.accelerator.wait_for_everyone()
        stock_files, files = ({path.relative_to(x) for path in x.rglob("*")} for x in places)
        assert files == stock_files
        is_lean = kind == "FULL_STATE_DICT"
        with fsdp2(state_dict_type=kind):
            checkpoint = str(places[not is_lean] / "checkpoint-1")
            resumed = trained(make(folder, is_lean), resume_from_checkpoint=checkpoint)
        assert_near(resumed.update, runs[0].update)
    saved = transformers.AutoModelForCausalLM.from_pretrained(places[1])
    assert torch.equal(whole_weights(saved), whole_weights(runs[1].trainer.model))


def evaluation(folder):
    """Between the steps, after them, and with the head's weight gathered or freed."""
    for build, kind in [(model_of("tied"), "logits"), (resharding_everything, "lazy")]:
        data, results = build()[1][:11], []
        extra = {"eval_dataset": data, "lean": leantrainer.LeanConfig(predictions=kind)}
        for is_lean in (False, True):
            with fsdp2():
                options = {"eval_strategy": "steps", "eval_steps": 1}
                run = trained(make_trainer(folder, is_lean, build, extra=extra, **options))
                history = run.trainer.state.log_history
                losses = torch.tensor(
                    [item["eval_loss"] for item in history if "eval_loss" in item]
                )
                results.append((run, losses, run.trainer.predict(data)))
        (stock, stock_losses, expected), (ours, losses, found) = results
        assert_same_run(ours, stock)
        assert_near(losses, stock_losses)
        assert (type(found.predictions) is type(expected.predictions)) == (kind == "logits")
        found = found._replace(predictions=np.array(found.predictions))
        assert_same_prediction(found, expected, 1e-4)


def evaluation_alone_with_one_process_short(folder):
    linear, results = F.linear, []

    def one_row_at_most(input, *weights):
        return scarcity.fail() if RANK == 1 and len(input) > 1 else linear(input, *weights)

    for is_lean in (False, True):
        with fsdp2(), mock.patch.object(F, "linear", one_row_at_most if is_lean else linear):
            trainer = make_trainer(folder, is_lean, model_of("causal"))
            trainer.create_optimizer()
            trainer.accelerator.prepare(trainer.model, trainer.optimizer)
            with Collectives() as counter:
                loss = trainer.evaluate(trainer.train_dataset[:11])["eval_loss"]
        results.append((loss, [call for call in counter.calls if "base" in call[0]]))
    (expected, stock_gathers), (found, gathers) = results
    assert found == pytest.approx(expected, rel=1e-5)
    assert gathers == stock_gathers != []
    assert_fused(trainer.lean_report())
    assert bool(trainer.lean_report().recoveries) == (RANK == 1)


def peak_with_a_large_vocabulary(folder):
    peaks, extra = [], {"lean": leantrainer.LeanConfig(scratch="16MiB")}
    for is_lean in (False, True):
        with fsdp2():
            trainer = make_trainer(folder, is_lean, large_vocabulary, extra=extra, max_steps=1)
            peaks.append(peak_growth(trainer.train, torch.device("cpu")))
    print(f"peaks in MiB: {[peak // MIB for peak in peaks]}")
    assert peaks[1] <= peaks[0] / 3


def a_real_cap_on_one_process(folder):
    """The layers save 8 MiB for each of 4 rows and 4 layers, and the second process has 48 MiB."""
    make = maker(folder, lambda: long_task("causal", 8, 256, layers=4), max_steps=1)
    with fsdp2():
        stock = trained(make(False))
    with fsdp2():
        cap = (lambda: memory_cap(48 * MIB)) if RANK == 1 else contextlib.nullcontext
        ours = trained(make(True), cap)
    assert_same_run(ours, stock)
    assert bool(ours.trainer.lean_report().recoveries) == (RANK == 1)


def no_room_for_gathered_weights(folder):
    """FSDP2 allocates those outside any operation."""
    resize, failures = torch.UntypedStorage.resize_, []

    def fails_once_in_backward(storage, size):
        if RANK == 1 and size and not failures and torch._C._current_graph_task_id() != -1:
            failures.append(size)
            raise MemoryError
        return resize(storage, size)

    make = maker(folder, model_of("causal"), max_steps=1)
    with fsdp2():
        stock = trained(make(False))
    with fsdp2(), mock.patch.object(torch.UntypedStorage, "resize_", fails_once_in_backward):
        ours = trained(make(True))
    assert_same_run(ours, stock)
    assert len(failures) == len(ours.trainer.lean_report().recoveries) == RANK


CASES = {
    case.__name__: case
    for case in (
        private_names,
        *(heads_tied_or_not, a_head_that_is_freed_at_once, one_process_makes_its_logits_real),
        *(a_process_without_labels, logits_that_outlive_backward, two_passes_and_one_backward),
        *(fused_layers, mixed_precision, checkpointing, units_inside_a_layer, trl_trainers),
        *(saving_and_resuming, evaluation, evaluation_alone_with_one_process_short),
        *(peak_with_a_large_vocabulary, a_real_cap_on_one_process, no_room_for_gathered_weights),
    )
}


def test_fsdp2(tmp_path):
    pytest.importorskip("trl_experiments")
    with mock.patch.dict(os.environ, EXACT_MALLOC):
        assert_passed(CASES, tmp_path, run_in_two_processes(__file__, tmp_path))


if __name__ == "__main__":
    run_cases(CASES)
