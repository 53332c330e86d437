"""Tiny models and data, and ways to run them on stock's Trainer and on ours."""

import contextlib
import copy
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from leantrainer.layers.grouped_attention import grouped_attention
from leantrainer.report import LeanReport

VOCAB = 211
LENGTH = 9
PADDED = 32
DROPOUT = {
    "causal": {"attention_dropout": 0.1},
    "single": {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1},
}
GROUPED_BY_LENGTH = (
    {"group_by_length": True}
    if "group_by_length" in transformers.TrainingArguments.__dataclass_fields__
    else {"train_sampling_strategy": "group_by_length"}
)
BERT = {
    "vocab_size": VOCAB,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "initializer_range": 0.2,
}


def _tokens(vocab=VOCAB, length=LENGTH):
    return torch.randint(3, vocab, (length,))


def _masked(labels):
    return labels.masked_fill(
        (torch.rand(labels.shape) < 0.5) & (torch.arange(len(labels)) > 1), -100
    )


def _bert(kind, **options):
    return getattr(transformers, f"BertFor{kind}")(transformers.BertConfig(**BERT | options))


def _llama(family="Llama", **options):
    shape = {key: BERT[key] for key in list(BERT)[:6]} | {"num_key_value_heads": 1, "head_dim": 8}
    config = getattr(transformers, f"{family}Config")(
        **shape | options, pad_token_id=0, initializer_range=0.2
    )
    return getattr(transformers, f"{family}ForCausalLM")(config)


def _t5(vocab_size=VOCAB):
    config = transformers.T5Config(
        vocab_size=vocab_size,
        d_model=16,
        d_kv=8,
        d_ff=24,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return transformers.T5ForConditionalGeneration(config)


def _vit():
    config = transformers.ViTConfig(**BERT, image_size=8, patch_size=4, num_labels=21)
    return transformers.ViTForImageClassification(config)


def _text(labels):
    return lambda: {"input_ids": _tokens(), "labels": labels()}


_words = _text(lambda: _masked(_tokens()))

# name -> (a model, an example)
TASKS = {
    "causal": (_llama, _words),
    "tied": (lambda **options: _llama(tie_word_embeddings=True, **options), _words),
    "capped": (lambda: _llama("Gemma2", final_logit_softcapping=2.0), _words),
    "scaled": (lambda: _llama("Granite", logits_scaling=4.0), _words),
    "masked": (lambda **options: _bert("MaskedLM", **options), _words),
    "seq2seq": (_t5, _words),
    "single": (
        lambda **options: _bert("SequenceClassification", num_labels=3, **options),
        _text(lambda: torch.randint(3, ())),
    ),
    "multi": (
        lambda: _bert("SequenceClassification", num_labels=5),
        _text(lambda: torch.rand(5).round()),
    ),
    "wide": (
        lambda: _bert("SequenceClassification", num_labels=301),
        _text(lambda: torch.rand(301).round()),
    ),
    "regression": (
        lambda: _bert("SequenceClassification", num_labels=1),
        _text(lambda: torch.randn(())),
    ),
    "tokens": (
        lambda: _bert("TokenClassification", num_labels=7),
        _text(lambda: _masked(_tokens(7))),
    ),
    "image": (
        _vit,
        lambda: {"pixel_values": torch.randn(3, 8, 8), "labels": torch.randint(21, ())},
    ),
    "spans": (
        lambda: _bert("QuestionAnswering"),
        lambda: {"input_ids": _tokens(), "start_positions": 1, "end_positions": 4},
    ),
}


def task(name, examples=14, **options):
    torch.manual_seed(0)
    build, example = TASKS[name]
    return build(**options), [example() for _ in range(examples)]


def long_task(name, rows, length, layers=2, width=2048, **options):
    """Its feed-forward activations, of rows x length x width floats, dwarf its weights."""
    shape = {
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "max_position_embeddings": length,
    }
    model, examples = task(name, examples=rows, **shape | options)
    for index, example in enumerate(examples):
        example["input_ids"] = torch.randint(3, 200, (length,))
        if example["labels"].dim():
            example["labels"] = example["input_ids"].clone()
            example["labels"][2 + 7 * index : -1] = -100  # the last, or the rest would be skipped
    return model, examples


def padded_task(name, side="right", label=-100, **options):
    model, data = task(name, **options)
    for index, example in enumerate(data):
        length = 4 + index % 5
        gap = (0, PADDED - length) if side == "right" else (PADDED - length, 0)
        example["attention_mask"] = F.pad(torch.ones(length, dtype=torch.long), gap)
        if (
            name != "seq2seq"
            and example.get("labels", torch.tensor(0)).shape == example["input_ids"].shape
        ):
            example["labels"] = F.pad(example["labels"][:length], gap, value=label)
        example["input_ids"] = F.pad(example["input_ids"][:length], gap)
    return model, data


def word_tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCAB)}, "w1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w2"
    )


def arguments(folder, cls=transformers.TrainingArguments, **options):
    defaults = {
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "max_steps": 3,
        "optim": "sgd",  # Adam would hide a gradient of the wrong size, and magnify noise
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return cls(str(folder), **defaults | options)


def averaging(stock):
    """The reference trainer, told to average where its model's own loss ignores the item count."""
    args = stock.args
    is_own = (
        stock.compute_loss_func or type(stock).compute_loss is not transformers.Trainer.compute_loss
    )
    is_shared = args.gradient_accumulation_steps * max(args.n_gpu, args.world_size) > 1
    is_librarys = type(stock.model).__module__.startswith(("transformers.", "peft."))
    if is_shared and is_librarys and not is_own and not hasattr(stock, "lean"):
        batch = stock._prepare_inputs(stock.data_collator([stock.train_dataset[0]]))
        model = copy.deepcopy(stock.model).eval()
        with torch.no_grad():
            counts = (torch.tensor(count, device=args.device) for count in (1, 2))
            losses = [stock.compute_loss(model, dict(batch), num_items_in_batch=n) for n in counts]
        stock.model_accepts_loss_kwargs &= not torch.equal(*losses)
    return stock


def flat_weights(model):
    return torch.cat([weight.detach().flatten().cpu().double() for weight in model.parameters()])


def weight_update(trainer, **options):
    """Stock gets our attention kernel, since another would round and drop out differently."""
    before = flat_weights(trainer.model)
    same_kernel = grouped_attention(trainer.args.device, LeanReport())
    with contextlib.nullcontext() if hasattr(trainer, "lean_report") else same_kernel:
        trainer.train(**options)
    return flat_weights(trainer.model) - before


def assert_near(found, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_all_fused(trainer):
    report = trainer.lean_report()
    assert report.fused
    assert not report.fallbacks, report


def assert_same_outputs(found, expected, tolerance=1e-5):
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray):
        assert found.flags.writeable and found.flags.c_contiguous
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_outputs(list(found.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_outputs(ours, theirs, tolerance)
    else:
        assert found == expected


def assert_same_prediction(found, expected, tolerance=1e-5):
    assert_same_outputs(found[:2], expected[:2], tolerance)
    losses = (result.metrics["test_loss"] for result in (found, expected))
    np.testing.assert_allclose(*losses, rtol=tolerance, equal_nan=False)


def _attachments(model):
    """(module, slot, value) for each class, each hook, and each attribute that runs or is ours."""
    for module in model.modules():
        yield module, "class", type(module)
        for name, value in vars(module).items():
            if name.endswith("_hooks") and isinstance(value, dict):
                yield from ((module, name, hook) for hook in value.values())
            elif callable(value) or type(value).__module__.startswith("leantrainer"):
                yield module, name, value
        for weight in module.parameters(recurse=False):
            for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                yield from ((module, name, hook) for hook in (getattr(weight, name) or {}).values())


def _source_file(value):
    while inner := getattr(value, "func", None) or getattr(value, "__func__", None):
        value = inner
    home = sys.modules[(value if isinstance(value, type) else type(value)).__module__]
    code = getattr(value, "__code__", None)
    return Path(code.co_filename if code else getattr(home, "__file__", ""))


def carries_no_hooks(model):
    """It has only what a clean model of its config has, or the test, accelerate or PEFT added."""
    clean = nn.ModuleList()
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            with torch.random.fork_rng([]):
                clean.append(type(part)(copy.deepcopy(part.config)))
            if any(vars(layer).get("gradient_checkpointing") for layer in part.modules()):
                clean[-1].gradient_checkpointing_enable()
    known = {(type(owner), slot, _source_file(item)) for owner, slot, item in _attachments(clean)}

    def is_expected(module, slot, value):
        file = _source_file(value)
        if slot == "class" and "torch" in file.parts:
            return True
        if slot.startswith("base_model_"):
            return True  # where PEFT keeps the methods that it replaces
        if slot in ("_old_forward", "_original_forward") and file == _source_file(
            type(module).forward
        ):
            return True  # where accelerate keeps the module's own
        is_added = Path(__file__).parent in file.parents or {"accelerate", "peft"} & {*file.parts}
        return is_added or (type(module), slot, file) in known

    return all(is_expected(*item) for item in _attachments(model))


class Scripted(nn.Module):
    """Returns `script(indices of the batch's examples)`."""

    def __init__(self, script):
        super().__init__()
        self.script = script
        self.unused = nn.Parameter(torch.zeros(1))

    def forward(self, index):
        return self.script(index)


def indices(count):
    return [{"index": index} for index in range(count)]
