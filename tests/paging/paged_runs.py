"""Runs a tiny model on stock's Trainer, and on ours with everything paged."""

import torch
import transformers

import leantrainer
from experiments import arguments, assert_near, flat_weights, task, weight_update
from leantrainer.paging import placement

ADAMW = {"optim": "adamw_torch", "learning_rate": 1e-2, "weight_decay": 0.1, "max_grad_norm": 0.5}


def use_small_buckets(monkeypatch):
    """A tiny model's embedding then goes in several slices, and its layer in several buckets."""
    monkeypatch.setattr(placement, "_LARGEST_BUCKET", 2048)
    monkeypatch.setattr(placement, "_SMALLEST_BUCKET", 2048)


def paged(**settings):
    """Nothing else that we do is on, so any difference from stock is paging's."""
    alone = {"fuse_head": False, "trim_padding": False, "offload_state": True}
    return leantrainer.LeanConfig(**alone | settings)


def trainer_for(
    folder, lean=None, name="tied", optimizer=None, callbacks=(), cast=None, width=24, **options
):
    """Stock's if `lean` is None. `optimizer` makes one from the model."""
    model, data = task(name, examples=24, intermediate_size=width)
    args = arguments(folder, **ADAMW | {"logging_steps": 1} | options)
    model.to(args.device, cast)
    given = {
        "train_dataset": data,
        "eval_dataset": data[:4],
        "callbacks": list(callbacks),
        "optimizers": (optimizer and optimizer(model), None),
    }
    if lean is None:
        return transformers.Trainer(model, args, **given)
    return leantrainer.Trainer(model, args, **given, lean=lean)


def qwen_config(hidden, inner, layers, heads):
    return transformers.Qwen2Config(
        vocab_size=151936,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        architectures=["Qwen2ForCausalLM"],
    )


def logged(trainer, key):
    values = [entry.get(key) for entry in trainer.state.log_history]
    return torch.tensor([value for value in values if value is not None], dtype=torch.float64)


def assert_paged(trainer):
    assert "they are paged" in str(trainer.lean_report())


def assert_as_stock(folder, lean=None, tolerance=1e-4, **options):
    """Returns stock's trainer and ours."""
    trainers, updates = [], []
    for config in (None, lean or paged()):
        trainers.append(trainer_for(folder, config, **options))
        updates.append(weight_update(trainers[-1]))
    stock, ours = trainers
    assert_paged(ours)
    assert_near(updates[1], updates[0], tolerance)
    for key in ("loss", "grad_norm", "learning_rate"):
        found, expected = logged(ours, key), logged(stock, key)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True)
    return stock, ours


def check_paged_ddp(folder):
    """tests/trainer/test_distributed.py runs this in two processes."""
    options = {"use_cpu": True, "gradient_accumulation_steps": 2}
    stock, ours = assert_as_stock(folder, save_strategy="steps", save_steps=2, **options)
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert "DDP reduces them" in str(ours.lean_report())
    torch.distributed.barrier()
    resumed = trainer_for(folder, paged(), **options)
    start = flat_weights(resumed.model)
    update = weight_update(resumed, resume_from_checkpoint=f"{folder}/checkpoint-2")
    assert_paged(resumed)
    assert_near(update, flat_weights(stock.model) - start)
