"""What the report says was gained under a loss of the user's or of TRL's, against real runs."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import leantrainer
from experiments import arguments
from leantrainer import LeanConfig
from leantrainer.layers import fusion
from leantrainer.recovery.headroom import Headroom
from scarcity import fail_at, first_layer
from small_configs import llama

ROWS, LENGTH, VOCAB, LAYERS = 4, 128, 2000, 4
LOGITS = ROWS * LENGTH * VOCAB * 4
PLAIN = {"scratch": "1MiB", "fuse_layers": False}


def with_own_loss(base):
    class OwnLoss(base):
        calls = 0

        def compute_loss(self, model, inputs, **_):
            self.calls += 1
            labels = inputs.pop("labels")
            return F.cross_entropy(
                self.edit(model(**inputs).logits).flatten(0, 1), labels.flatten()
            )

        def edit(self, logits):
            return logits

    return OwnLoss


def trainer_of(folder, lengths=(LENGTH,) * ROWS, settings=PLAIN, **options):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(llama(vocab_size=VOCAB, num_hidden_layers=LAYERS))
    model.config.use_cache, data = False, []
    for length in lengths:
        ids, is_real = torch.randint(VOCAB, (LENGTH,)), torch.arange(LENGTH) < length
        labels = ids.masked_fill(~is_real, -100)
        data.append({"input_ids": ids, "attention_mask": is_real.long(), "labels": labels})
    args = arguments(folder, **{"per_device_train_batch_size": ROWS, "max_steps": 2} | options)
    cls = with_own_loss(leantrainer.Trainer)
    return cls(model, args, train_dataset=data, lean=LeanConfig(**settings))


def gains_of(trainer):
    trainer.train()
    return {gain.part: gain for gain in trainer.lean_report().gains}


def saved_by_stock(trainer):
    """The bytes that the model's layers really keep for backward, without us."""
    batch = next(iter(trainer.get_train_dataloader()))
    weights = {weight.untyped_storage().data_ptr() for weight in trainer.model.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.model.model(batch["input_ids"], batch["attention_mask"])
    return sum(storage.nbytes() for place, storage in saved.items() if place not in weights)


def test_unbuilt_logits_are_counted_and_the_loss_does_not_run_again(tmp_path):
    trainer = trainer_of(tmp_path)
    (logits,) = gains_of(trainer).values()
    assert logits[:3] == ("Logits", 3 * LOGITS, 2**20)
    report = trainer.lean_report()
    assert str(report).startswith("Saved about 10.7 MiB against stock in these parts")
    assert "Saved about 10.7 MiB" in report._repr_html_() and "Work" not in str(report)
    assert trainer.calls == 2


def test_nothing_is_claimed_for_logits_that_were_built_after_all(tmp_path):
    trainer = trainer_of(tmp_path)
    trainer.edit = lambda logits: (logits.logsumexp(-1), logits.cumsum(-1))[1]
    assert not gains_of(trainer) and str(trainer.lean_report()).startswith("No saving of memory")


@pytest.mark.usefixtures("packed_at_any_size")
@pytest.mark.parametrize("is_measured_packed", [False, True])
def test_skipped_padding_is_in_the_memory_and_the_work(tmp_path, monkeypatch, is_measured_packed):
    if is_measured_packed:
        monkeypatch.setattr(Headroom, "is_tight", lambda *_: True)
    trainer = trainer_of(tmp_path, (LENGTH, 64, 32, 32))
    activations, report = gains_of(trainer)["Activations"], trainer.lean_report()
    assert activations.stock_bytes == pytest.approx(saved_by_stock(trainer), rel=0.1)
    share = activations.lean_bytes / activations.stock_bytes
    assert 0.5 < share < 0.7 if is_measured_packed else share == pytest.approx(0.5)
    assert ("may be too low" in activations.source) != is_measured_packed
    assert "left out 25% of the token positions" in str(report)  # the first step is only watched
    assert "256 of 1,024" in report._repr_html_()


def test_fused_layers_are_counted_beside_the_measured_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(fusion, "least_numbers", lambda *_: 1)
    trainer = trainer_of(tmp_path, settings={})
    activations = gains_of(trainer)["Activations"]
    assert activations.stock_bytes == pytest.approx(saved_by_stock(trainer), rel=0.1)
    assert activations.lean_bytes < 0.8 * activations.stock_bytes and trainer.calls == 2


def test_recomputing_is_memory_saved_and_work_added(tmp_path):
    trainer = trainer_of(tmp_path, max_steps=1)
    fail_at(first_layer(trainer.model.model.layers[1]), 1)
    activations = gains_of(trainer)["Activations"]
    assert activations.stock_bytes == pytest.approx(saved_by_stock(trainer), rel=0.1)
    assert activations.lean_bytes == pytest.approx(activations.stock_bytes / 2, rel=0.1)
    assert "added to fit: 50% of the layers were recomputed" in str(trainer.lean_report())


def test_checkpointing_that_was_not_needed_is_memory_taken_and_work_skipped(tmp_path):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": False}}
    trainer = trainer_of(tmp_path, gradient_checkpointing=True, **options)
    activations = gains_of(trainer)["Activations"]
    assert activations.lean_bytes > 2 * activations.stock_bytes
    text = str(trainer.lean_report())
    assert "Work skipped: none of the layers" in text and "Stock would recompute all" in text


def test_paging_is_a_gain(tmp_path):
    trainer = trainer_of(tmp_path, settings={"offload_state": True}, optim="adamw_torch")
    paged = gains_of(trainer)["Gradients and optimizer state"]
    weights = sum(weight.nbytes for weight in trainer.model.parameters())
    assert paged.stock_bytes == pytest.approx(3 * weights, rel=0.01)


@pytest.mark.usefixtures("packed_at_any_size")
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_under_trl(tmp_path, monkeypatch, name):
    pytest.importorskip("trl")
    from trl_experiments import run

    monkeypatch.setattr(fusion, "least_numbers", lambda *_: 1)
    trainer, _ = run(tmp_path, name, True, use_cpu=False, bf16=False, gradient_checkpointing=False)
    report = trainer.lean_report()
    print(report)
    assert str(report).startswith("Saved about") and "Work skipped" in str(report)
    assert "Activations" in [gain.part for gain in report.gains]
    assert "comes on top" not in str(report)
