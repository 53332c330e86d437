"""What the out-of-memory error says is so."""

import re
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers

import leantrainer
from child_process import run_in_child
from experiments import arguments, task
from gpus import PLACE, room
from leantrainer import LeanConfig
from leantrainer.base import oom
from leantrainer.base.oom import Failure, OutOfMemoryError
from leantrainer.base.sizes import parse_size
from leantrainer.estimation.memory_tracker import Counts, Usage
from leantrainer.recovery import diagnosis
from leantrainer.recovery.diagnosis import FailureContext, MemoryBreakdown, explain
from leantrainer.schedule.independence import CUSTOM_LOSS
from process_memory import memory_cap
from scarcity import after, fail, fail_times, first_layer

MIB, GIB = 2**20, 2**30


def message_of(trainer):
    with pytest.raises(OutOfMemoryError) as caught:
        trainer.train()
    return " ".join(str(caught.value).split())


def size_after(words, message):
    found = re.search(rf"{words} ([\d.]+ \w+)", message)
    return parse_size(found[1], words) if found else 0


def check_under_a_real_cap(folder):
    def wasteful(outputs, labels, num_items_in_batch=None):
        return outputs.logits.sum() * float(np.ones((2**14, 2**14), np.float32)[0, 0])

    model, data = task("single")
    leantrainer.Trainer(model, arguments(folder, max_steps=1), train_dataset=data).train()
    trainer = leantrainer.Trainer(
        model, arguments(folder), train_dataset=data, compute_loss_func=wasteful
    )
    with memory_cap(200 * MIB):
        message = message_of(trainer)
    assert size_after("failed was of", message) == 2**30, message
    assert size_after("needs about", message) >= 2**30 > size_after("or more, and", message)


@pytest.mark.large
@pytest.mark.cpu_only("it is about the host's memory")
def test_numpys_request_is_named(tmp_path):
    run_in_child(check_under_a_real_cap, str(tmp_path))


def failing(folder, monkeypatch, free, **lean):
    monkeypatch.setattr(diagnosis, "_capacity_and_others", lambda _, held: (held + free, 0))
    monkeypatch.setattr(oom, "_REQUEST", re.compile("$^"))
    monkeypatch.setattr(diagnosis, "memory_held", lambda _: 2**40)
    monkeypatch.setattr(diagnosis, "_MOST_FOR_LIBRARIES", {})
    model, data = task("single")
    fail_times(model, 99)
    args = arguments(folder, optim="adamw_torch")
    return leantrainer.Trainer(model, args, train_dataset=data, lean=LeanConfig(**lean))


def test_a_count_that_fits_is_not_given_as_the_need(tmp_path, monkeypatch):
    message = message_of(failing(tmp_path, monkeypatch, 2**30))
    assert "needs" not in message and "more than the parts below was asked for" in message
    assert "Look for a large allocation in the loss" in message


def test_paging_is_advised_only_to_a_run_that_does_not_page(tmp_path, monkeypatch):
    message = message_of(failing(tmp_path, monkeypatch, 2**10, offload_state=False))
    assert "offload_state=True" in message and "adafactor" not in message
    message = message_of(failing(tmp_path, monkeypatch, 2**10, offload_state=True))
    assert "are paged" in message and "gradients 0 B" in message
    assert "offload_state" not in message and "adafactor" not in message


@pytest.mark.gpu
def test_a_limit_is_not_blamed_on_other_processes(tmp_path):
    failure = Failure("CUDA out of memory", PLACE, 0, 2**30)
    with room(16):
        error = explain(
            arguments(tmp_path), task("single")[0], None, failure, FailureContext("x", True)
        )
    assert "Raise this process's limit" in str(error) and "memory_limit" not in str(error)
    assert "Stop the other" not in str(error) and "Delete" not in str(error)


@pytest.mark.gpu
def test_the_hosts_shortage_is_not_blamed_on_the_gpu(tmp_path):
    failure = Failure("Unable to allocate 1.00 GiB for an array", PLACE, 0, 0)
    error = explain(
        arguments(tmp_path), task("single")[0], None, failure, FailureContext("x", True)
    )
    assert "the host's RAM ran out" in str(error) and "is free" not in str(error)


def test_paging_that_was_asked_for_and_did_not_start_is_not_advised(tmp_path, monkeypatch):
    trainer = failing(tmp_path, monkeypatch, 2**10, offload_state=True)
    monkeypatch.setattr("leantrainer.paging.paging.Pager", lambda *_: fail())
    message = message_of(trainer)
    assert "offload_state" not in message and "LoRA" in message


@pytest.mark.gpu
def test_a_failure_between_steps_counts_only_what_the_limit_leaves(tmp_path):
    class Greedy(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            torch.empty(2**30, dtype=torch.uint8, device=PLACE)

    model, data = task("single")
    limit = torch.cuda.memory_reserved() + 200 * MIB
    trainer = leantrainer.Trainer(
        model,
        arguments(tmp_path),
        train_dataset=data,
        callbacks=[Greedy()],
        lean=LeanConfig(memory_limit=limit),
    )
    message = message_of(trainer)
    assert 0 < size_after("or more, and", message) <= limit
    assert "Raise this process's limit, which LeanConfig(memory_limit" in message
    assert "fraction" not in message.partition("Tried to allocate")[0]


@pytest.mark.parametrize(("before", "later"), [(3 * GIB, 0), (0, 3 * GIB)])
def test_only_what_was_held_before_the_run_is_older(tmp_path, monkeypatch, before, later):
    held = [before]
    monkeypatch.setattr(diagnosis, "memory_held", lambda _: held[0])

    def keep_and_fail(_):
        held[0] = before + later
        fail()

    model, data = task("single")
    after(first_layer(model), keep_and_fail)
    message = message_of(leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data))
    assert size_after("older objects in this process", message) == before
    assert ("Delete any earlier" in message) == bool(before)


def test_a_failed_backward_pass_leaves_none_of_its_graph(tmp_path):
    saved = []

    def two_branches(outputs, labels, num_items_in_batch=None):
        waiting = outputs.logits.exp()
        saved.append(weakref.ref(waiting.untyped_storage()))
        failing = outputs.logits.sin()
        failing.register_hook(lambda _: fail())
        return (waiting + failing).sum()

    model, data = task("single")
    options = {"train_dataset": data, "compute_loss_func": two_branches}
    message_of(leantrainer.Trainer(model, arguments(tmp_path), **options))
    assert [storage() for storage in saved] == [None]


@pytest.mark.parametrize(
    ("lean", "advice"),
    [({"fuse_head": False}, "fuse_head=True"), ({}, "scratch="), ({"scratch": "1MiB"}, None)],
)
def test_a_setting_is_advised_where_the_logits_weigh(tmp_path, monkeypatch, lean, advice):
    monkeypatch.setattr(diagnosis, "_capacity_and_others", lambda _, held: (held + MIB, 0))
    monkeypatch.setattr(oom, "_REQUEST", re.compile("$^"))
    model = task("causal", vocab_size=32000, max_position_embeddings=512)[0]
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 200, (4, 400))]
    fail_times(model, 99)
    message = message_of(
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data, lean=LeanConfig(**lean))
    )
    assert re.findall("fuse_head=True|scratch=", message) == ([advice] if advice else [])


def advice_for(folder, model=None, optimizer=None, words="", options=None, sizes=None, **context):
    """Of 100 MiB, by default the step's activations ask for too much."""
    breakdown = MemoryBreakdown(100 * MIB, 0, 0, 0, 0, MIB, MIB, MIB, 200 * MIB, None)._replace(
        **sizes or {}
    )
    given = {"training": True, "tried": ("x",), "batch": {"input_ids": torch.ones(4, 9)}} | context
    model, args = model or task("causal")[0], arguments(folder, **options or {})
    optimizer, failure = (
        optimizer or torch.optim.AdamW(model.parameters()),
        Failure(words, PLACE, 0, 0),
    )
    return " ".join(
        diagnosis._advice(breakdown, FailureContext("x", **given), failure, args, model, optimizer)
    )


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["q_proj"]))


def quantized(model):
    model.config.quantization_config = {"quant_method": "gptq"}
    return model


@pytest.mark.parametrize(
    ("change", "training", "advice"),
    [
        (lambda model: model, True, ", or LoRA on 16-bit or 4-bit weights"),
        (lambda model: model, False, ", or 16-bit or 4-bit weights"),
        (lambda model: model.half(), True, ", or LoRA on 4-bit weights"),
        (with_lora, True, ", or 16-bit or 4-bit weights"),
        (lambda model: with_lora(model.half()), True, ", or 4-bit weights"),
        (lambda model: with_lora(quantized(model)), True, ""),
        (lambda _: torch.nn.Linear(2, 2), False, ", or 16-bit weights"),
    ],
)
def test_weights_are_advised_only_a_form_that_they_lack(tmp_path, change, training, advice):
    model, sizes = change(task("causal")[0]), {"weights": 200 * MIB}
    found = advice_for(tmp_path, model, sizes=sizes, training=training)
    assert found == f"Use a smaller model{advice}."


def test_lora_is_not_advised_to_lora(tmp_path):
    sizes = {"gradients": 200 * MIB}
    assert "LoRA" in advice_for(tmp_path, sizes=sizes)
    advice = advice_for(tmp_path, with_lora(task("causal")[0]), sizes=sizes)
    assert "LoRA" not in advice and "Smaller adapters" in advice


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, transformers.Adafactor])
def test_adafactor_is_advised_only_in_place_of_a_heavier_optimizer(tmp_path, kind):
    optimizer = kind([torch.nn.Parameter(torch.ones(1))])
    advice = advice_for(tmp_path, optimizer=optimizer, sizes={"optimizer": 200 * MIB})
    assert ("adafactor" in advice) == (kind is torch.optim.AdamW)


def test_paging_is_not_advised_once_recovery_has_tried_it(tmp_path):
    sizes = {"optimizer": 200 * MIB}
    assert "offload_state" not in advice_for(tmp_path, sizes=sizes)
    assert "offload_state" in advice_for(tmp_path, sizes=sizes, why_once="there is no retry")


@pytest.mark.parametrize(("examples", "advice"), [(4, "size to 3."), (2, "size to 1."), (1, None)])
def test_the_advised_batch_size_is_below_the_users(tmp_path, examples, advice):
    """The batch has four rows, of which three fit."""
    counts = Counts(Usage(*[0] * 6, 200 * MIB), rows_that_fit=3)
    options = {"per_device_train_batch_size": examples}
    found = advice_for(tmp_path, options=options, sizes={"counts": counts}, why_whole="x")
    assert advice in found if advice else "batch_size" not in found


@pytest.mark.parametrize("is_set", [False, True])
def test_a_setting_that_has_the_value_is_not_advised(tmp_path, monkeypatch, is_set):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"expandable_segments:{is_set}")
    advice = advice_for(
        tmp_path,
        words="40.00 MiB is reserved by PyTorch but unallocated",
        sizes={"counts": Counts(Usage(0, 0, 0, 0, 40 * MIB, 0, 200 * MIB))},
        why_whole=CUSTOM_LOSS,
        config=LeanConfig(split_custom_loss=is_set, scratch="16MiB" if is_set else "128MiB"),
    )
    named = [name in advice for name in ("expandable_segments", "split_custom_loss", "scratch")]
    assert named == [not is_set] * 3


def test_images_are_not_to_be_shortened(tmp_path):
    assert "Shorten" in advice_for(tmp_path)
    advice = advice_for(tmp_path, batch={"pixel_values": torch.ones(4, 3, 8, 8)})
    assert "horten" not in advice and "smaller inputs" in advice


def test_a_model_that_cannot_be_moved_is_not_advised_paging(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "_REQUEST", re.compile("$^"))
    monkeypatch.setattr(transformers.Trainer, "_move_model_to_device", lambda *_: fail())
    lean = LeanConfig(offload_state=True)
    with pytest.raises(OutOfMemoryError) as caught:
        leantrainer.Trainer(task("single")[0], arguments(tmp_path), lean=lean)
    assert "offload_state" not in str(caught.value)
