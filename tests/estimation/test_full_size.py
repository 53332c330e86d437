"""Real models at their real sizes, for their memory alone."""

import functools

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments
from gpus import MIB, T4_MIB, full_size, never_used
from process_memory import peak_growth

pytestmark = pytest.mark.gpu
LENGTH = 512
CONFIGS = {
    "bert-large": transformers.BertConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16
    ),
    "distilbert": transformers.DistilBertConfig(),
    "distilgpt2": transformers.GPT2Config(n_layer=6),
}


def model_on(place, name):
    kind = "CausalLM" if name == "distilgpt2" else "SequenceClassification"
    with torch.device(place):
        return getattr(transformers, f"AutoModelFor{kind}").from_config(CONFIGS[name])


def train(cls, folder, name, rows, **options):
    """Two steps, so that the second has Adam's state beside it."""
    tokens = torch.randint(1, 1000, (rows, LENGTH))
    data = [{"input_ids": row, "labels": row if name == "distilgpt2" else 1} for row in tokens]
    options |= {"optim": "adamw_torch_fused", "learning_rate": 1e-5, "max_steps": 2}
    args = arguments(folder, per_device_train_batch_size=rows, **options)
    trainer = cls(model_on("cuda", name), args, train_dataset=data)
    assert trainer.train().global_step == 2
    return trainer


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("name", "rows"), [("bert-large", 8), ("distilbert", 48), ("distilgpt2", 8)]
)
def test_the_estimate_is_within_a_twentieth_of_the_peak(tmp_path, name, rows, precision):
    def peak(cls):
        with full_size(T4_MIB):
            fp16, place = precision == "fp16", torch.device("cuda")
            return peak_growth(lambda: train(cls, tmp_path, name, rows, fp16=fp16), place) // MIB

    # The estimate counts every token, and a classifier's last layer would skip most of them.
    unpacked = leantrainer.LeanConfig(trim_padding=False)
    lean = functools.partial(leantrainer.Trainer, lean=unpacked)
    peaks = [peak(transformers.Trainer), peak(lean)]
    needs = leantrainer.estimate(model_on("meta", name), rows, LENGTH, "cuda", precision=precision)
    estimated = [needs.stock_bytes // MIB, needs.lean_bytes // MIB]
    print(f"stock's and our peaks are {peaks} MiB, and were estimated at {estimated}")
    assert estimated == pytest.approx(peaks, rel=0.05)


@pytest.mark.parametrize(
    ("name", "rows"),
    [("bert-large", 16), ("bert-large", 32), ("distilgpt2", 160)],  # at 16 the first step fits
)
def test_a_batch_too_large_for_a_t4_is_split(tmp_path, name, rows):
    with full_size(T4_MIB), pytest.raises(torch.OutOfMemoryError):
        train(transformers.Trainer, tmp_path, name, rows)
    with full_size(T4_MIB), never_used():
        recoveries = train(leantrainer.Trainer, tmp_path, name, rows).lean_report().recoveries
    planned = leantrainer.estimate(model_on("meta", name), rows, LENGTH, T4_MIB * MIB).lean.schedule
    assert recoveries[-1].schedule == planned
    assert all(
        "micro-batches" in item.plan and "checkpoint" not in item.plan for item in recoveries
    )
