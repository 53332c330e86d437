"""Random runs under real caps, against stock with plenty.

A seed picks the family, the adapter, the loss, the padding, shared prompts,
the arguments and the cap.
"""

import contextlib
import gc
import logging
import random
import tempfile

import pytest
import torch
import torch.nn.functional as F
import transformers

import gpus
import leantrainer
from child_process import run_in_child
from experiments import arguments, averaging
from process_memory import memory_cap
from scarcity import plans_of

peft = pytest.importorskip("peft")

SEEDS = range(16)
VOCAB, CLASSES, WIDTH, LENGTH = 1500, 3, 1024, 96  # a row's widest activation takes 384 KiB
SIZES = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 0, "initializer_range": 0.1, "max_position_embeddings": 2 * LENGTH}
DECODER = SIZES | {"intermediate_size": WIDTH, "num_key_value_heads": 1, "head_dim": 8}
ENCODER = SIZES | {"intermediate_size": WIDTH, "hidden_dropout_prob": 0.0}
ENCODER |= {"attention_probs_dropout_prob": 0.0}
GPT2 = SIZES | {"n_inner": WIDTH, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
T5 = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": WIDTH, "num_layers": 2, "num_heads": 2}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
CAUSAL = ("CausalLM", "SequenceClassification")
MASKED = ("MaskedLM", "SequenceClassification", "TokenClassification")
FAMILIES = {
    "llama": (DECODER, CAUSAL),
    "qwen2": (DECODER | {"tie_word_embeddings": True}, CAUSAL),
    "gemma2": (DECODER | {"final_logit_softcapping": 3.0}, CAUSAL),
    "mistral": (DECODER | {"sliding_window": 24}, CAUSAL),
    "gpt2": (GPT2, CAUSAL),
    "bert": (ENCODER, MASKED),
    "roberta": (ENCODER, MASKED),
    "t5": (T5, ("Seq2SeqLM",)),
}


def with_lora(model, **settings):
    config = peft.LoraConfig(r=4, target_modules="all-linear", **settings)
    return peft.get_peft_model(model, config)


def with_spectral_norm(model):
    layers = (
        part for part in model.modules() if hasattr(part, "weight") and WIDTH in part.weight.shape
    )
    torch.nn.utils.parametrizations.spectral_norm(next(layers))
    return model


def with_frozen_embeddings(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


ADAPTERS = {
    "none": lambda model: model,
    "lora from zero": with_lora,
    "dora": lambda model: with_lora(model, use_dora=True, init_lora_weights=False),
    "spectral norm": with_spectral_norm,
    "frozen embeddings": with_frozen_embeddings,
}


def scored(outputs, labels, is_causal):
    """The logits and the label of each position or row that has one."""
    logits = outputs.logits[:, :-1] if is_causal else outputs.logits
    labels = labels[:, 1:] if is_causal else labels
    return logits[labels != -100], labels[labels != -100]


def weighted(trainer, outputs, logits, labels):
    weights = torch.linspace(0.5, 2, logits.shape[-1], device=logits.device)
    return F.cross_entropy(logits, labels, weights)


def focal(trainer, outputs, logits, labels):
    likelihoods = logits.log_softmax(-1).gather(-1, labels[:, None])
    return -((1 - likelihoods.exp()) ** 2 * likelihoods).mean()


def coupled(trainer, outputs, logits, labels):
    return F.cross_entropy(logits, labels, reduction="none").square().mean().sqrt()


def stateful(trainer, outputs, logits, labels):
    trainer.calls += 1
    return F.cross_entropy(logits, labels) * (1 + trainer.calls / 10)


LOSSES = {"the model's": None} | {f.__name__: f for f in (weighted, focal, coupled, stateful)}


def examples(rng, task, padding):
    rows, prompts = [], torch.randint(3, VOCAB, (3, LENGTH))
    prompt = rng.choice((0, 0, LENGTH // 2))  # that several rows share
    for _ in range(32):
        length = LENGTH if padding == "none" else rng.randint(6, LENGTH // rng.choice((1, 2, 4)))
        ids = torch.randint(3, VOCAB, (length,))
        shared = min(length - 2, prompt)
        ids[:shared] = rng.choice(prompts)[:shared]
        row = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        labels = (ids % CLASSES if task == "TokenClassification" else ids.roll(1)).clone()
        labels[2:][torch.rand(length - 2) < 0.3] = -100
        before = {"left": LENGTH - length, "both": (LENGTH - length) // 3}.get(padding, 0)
        gap = before, LENGTH - length - before
        row = {name: F.pad(value, gap) for name, value in row.items()}
        if task == "SequenceClassification":
            rows.append(row | {"labels": rng.randrange(CLASSES)})
        else:
            rows.append(row | {"labels": F.pad(labels, gap, value=-100)})
    return rows


class Run:
    def __init__(self, seed):
        self.seed, rng = seed, random.Random(seed)
        self.family = rng.choice(list(FAMILIES))
        self.task = rng.choice(FAMILIES[self.family][1])
        self.adapter = rng.choice(list(ADAPTERS))
        self.loss = rng.choice(["the model's", *LOSSES])
        self.padding = rng.choice(("none", "right", "both", "left"))
        self.settings = {
            "per_device_train_batch_size": rng.choice((7, 12, 16)),
            "gradient_accumulation_steps": rng.choice((1, 2)),
            "max_grad_norm": rng.choice((0.0, 1.0)),
            "weight_decay": rng.choice((0.0, 0.1)),
            "label_smoothing_factor": rng.choice((0.0, 0.0, 0.1)) * (self.task != "Seq2SeqLM"),
            "gradient_checkpointing": rng.random() < 0.2 and self.adapter != "spectral norm",
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
        }
        self.mib = rng.choice((32, 40, 56, 96))

    def trainer(self, base, folder):
        transformers.set_seed(self.seed)
        config = transformers.AutoConfig.for_model(self.family, **FAMILIES[self.family][0])
        config.num_labels, config.use_cache = CLASSES, False
        model = getattr(transformers, f"AutoModelFor{self.task}").from_config(config)
        loss, is_causal = LOSSES[self.loss], self.task == "CausalLM"

        class OwnLoss(base):
            calls = 0

            def compute_loss(self, model, inputs, **_):
                outputs = model(**inputs)
                return loss(self, outputs, *scored(outputs, inputs["labels"], is_causal))

        args = arguments(folder, max_steps=3, remove_unused_columns=False, **self.settings)
        data = examples(random.Random(self.seed), self.task, self.padding)
        cls = OwnLoss if loss else base
        return averaging(cls(ADAPTERS[self.adapter](model), args, train_dataset=data))


def outcome(trainer, cap):
    def state():
        tensors = trainer.model.state_dict().values()
        return torch.cat([tensor.flatten().cpu().double() for tensor in tensors])

    before = state()
    gc.collect()
    with cap:
        loss = trainer.train().training_loss
    return state() - before, loss


def check(seed, folder):
    """Returns whether memory ran out."""
    run = Run(seed)
    expected = outcome(run.trainer(transformers.Trainer, folder), contextlib.nullcontext())
    trainer = run.trainer(leantrainer.Trainer, folder)
    cap = gpus.room(run.mib) if torch.cuda.is_available() else memory_cap(run.mib * 2**20)
    try:
        found = outcome(trainer, cap)
        error = float((found[0] - expected[0]).norm() / expected[0].norm())
        assert error < 1e-3 and found[1] == pytest.approx(expected[1], rel=1e-4), (error, found[1])
    except Exception as error:
        raise AssertionError(f"{vars(run)} with {plans_of(trainer)}") from error
    print(
        f"seed {seed}: off by {error:.1e} with {plans_of(trainer)[-1:]}",
        trainer.lean_report().skipped,
    )
    return bool(plans_of(trainer))


def check_all(first, last):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        shortages = [check(seed, folder) for seed in range(first, last)]
    assert 3 * sum(shortages) >= len(shortages), "the caps are too generous to show anything"


@pytest.mark.large
@pytest.mark.cpu_only("it caps the host's memory")
def test_under_caps_on_the_host():
    run_in_child(check_all, SEEDS.start, SEEDS.stop)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS[:4])
def test_under_caps_on_a_gpu(tmp_path, seed):
    check(seed, tmp_path)
