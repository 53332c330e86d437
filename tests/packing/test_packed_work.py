"""What each saving leaves of stock's matrix work, with stock's numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import leantrainer
from experiments import arguments, assert_near, assert_same_outputs, weight_update
from scarcity import no_room, pack_any_size, schedules_of

VOCAB, LENGTH = 50, 192
LENGTHS = [192, 30, 75, 12, 140, 44, 20, 61]
SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 0, "max_position_embeddings": 256, "initializer_range": 0.1}
DECODER = SIZES | {"intermediate_size": 256, "num_key_value_heads": 1, "head_dim": 32}
QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ENCODER = SIZES | QUIET | {"intermediate_size": 256}
BART = {"vocab_size": VOCAB, "d_model": 64, "dropout": 0.0, "pad_token_id": 0}
for part in ("encoder", "decoder"):
    BART |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 256}
T5 = {"vocab_size": VOCAB, "d_model": 64, "d_kv": 32, "d_ff": 256, "num_layers": 3, "num_heads": 2}
FAMILIES = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 24},
    "gpt2": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": ENCODER,
    "deberta-v2": ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "bart": BART,
    "t5": T5 | {"dropout_rate": 0.0, "decoder_start_token_id": 0},
}
PACKS_EAGER_ATTENTION = hasattr(transformers.AttentionInterface, "get_interface")


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")
        logits = model(**inputs).logits
        losses = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return losses.sum(1).square().mean() / 1e4


class Work(TorchDispatchMode, transformers.TrainerCallback):
    """Of the latest step or batch."""

    linear = attention = 0

    def on_step_begin(self, *_, **__):
        self.linear = self.attention = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            kind = "attention" if "bmm" in func.__name__ else "linear"
            setattr(
                self, kind, getattr(self, kind) + formula(*args, **kwargs or {}, out_val=result)
            )
        return result


def model_of(family, task, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | options)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def texts(task, side, lengths=LENGTHS):
    torch.manual_seed(1)
    rows = []
    for length in lengths:
        ids = torch.randint(3, VOCAB, (length,))
        gap = (LENGTH - length, 0) if side == "left" else (0, LENGTH - length)
        labels = F.pad(ids, gap, value=-100)  # on the left, padding predicts the first
        if task == "Seq2SeqLM":
            labels = F.pad(ids, (0, LENGTH - length), value=-100)
        if task == "SequenceClassification":
            labels = length % 2
        mask = F.pad(torch.ones_like(ids), gap)
        rows.append({"input_ids": F.pad(ids, gap), "attention_mask": mask, "labels": labels})
    return rows


def train_both(folder, build, data, cls=transformers.Trainer, lean=None, **options):
    """Returns our trainer, and the shares of stock's work in the last step."""
    options = {"per_device_train_batch_size": len(data), "max_steps": 2} | options
    updates, works = [], []
    for made in (cls, functools.partial(leantrainer.make_lean(cls), lean=lean)):
        works.append(Work())
        trainer = made(build(), arguments(folder, **options), train_dataset=data)
        trainer.add_callback(works[-1])
        with works[-1], sdpa_kernel(SDPBackend.MATH):  # whose products are counted
            updates.append(weight_update(trainer))
    assert_near(updates[1], updates[0])
    stock, ours = works
    return trainer, ours.linear / stock.linear, ours.attention / stock.attention


REAL_SHARE = sum(LENGTHS) / (len(LENGTHS) * LENGTH)
REAL_PAIRS = sum(length**2 for length in LENGTHS) / (len(LENGTHS) * LENGTH**2)


def assert_skips_padding(linear, attention):
    assert linear <= 1.1 * REAL_SHARE
    assert attention <= 1.2 * REAL_PAIRS or torch.cuda.is_available()  # whose groups are larger


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("llama", "CausalLM"),
        ("mistral", "CausalLM"),
        ("gpt2", "SequenceClassification"),
        ("bert", "SequenceClassification"),
        ("bert", "MaskedLM"),
        ("bart", "Seq2SeqLM"),
    ],
)
def test_padding_costs_no_work(tmp_path, family, task, side):
    _, *work = train_both(tmp_path, lambda: model_of(family, task), texts(task, side))
    assert_skips_padding(*work)


@pytest.mark.parametrize(
    ("family", "task"), [("t5", "Seq2SeqLM"), ("deberta-v2", "SequenceClassification")]
)
def test_a_layer_that_cannot_be_packed_still_packs_its_linear_modules(tmp_path, family, task):
    trainer, linear, _ = train_both(tmp_path, lambda: model_of(family, task), texts(task, "right"))
    assert linear <= (1.1 if family == "t5" else 1.2) * REAL_SHARE  # DeBERTa projects distances too
    assert "only their linear modules" in str(trainer.lean_report())


def test_such_a_layer_is_cut_to_the_longest_row(tmp_path):
    task = "SequenceClassification"
    data = texts(task, "right", [LENGTH // 4] * 7 + [9])
    _, _, attention = train_both(tmp_path, lambda: model_of("deberta-v2", task), data)
    assert attention < 0.25


@pytest.mark.skipif(not PACKS_EAGER_ATTENTION, reason="an older transformers")
def test_eager_attention_does_no_work_on_padding(tmp_path):
    def build():
        return model_of("llama", "CausalLM", attn_implementation="eager")

    data = texts("CausalLM", "left")
    assert train_both(tmp_path, build, data)[2] == 1  # such padding attends to its whole row
    for row in data:
        row["labels"][row["attention_mask"].argmax()] = -100
    assert_skips_padding(*train_both(tmp_path, build, data)[1:])


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_costs_no_work_under_a_custom_loss(tmp_path, side):
    build = functools.partial(model_of, "llama", "CausalLM")
    _, linear, _ = train_both(tmp_path, build, texts("CausalLM", side), OwnLoss, max_steps=3)
    assert linear <= 1.1 * REAL_SHARE


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recovers", [False, True])
def test_checkpointing_repeats_the_packed_layer(tmp_path, reentrant, recovers):
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    options["lean"] = leantrainer.LeanConfig(recover=recovers)
    data = texts("CausalLM", "left")
    _, linear, _ = train_both(
        tmp_path,
        lambda: model_of("llama", "CausalLM"),
        data,
        gradient_checkpointing=True,
        max_steps=3,
        **options,
    )
    assert linear <= 1.1 * REAL_SHARE


def answers(count, prompt=96, answer=24, prompts=4):
    torch.manual_seed(1)
    rows = []
    for _ in range(prompts):
        start = torch.randint(3, VOCAB, (prompt,))
        for _ in range(count):
            ids = torch.cat([start, torch.randint(3, VOCAB, (answer,))])
            rows.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})
    return rows


@pytest.mark.parametrize("cls", [transformers.Trainer, OwnLoss])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_shared_prefix_is_computed_once(tmp_path, family, cls):
    data = answers(2, prompts=6)
    _, linear, attention = train_both(tmp_path, lambda: model_of(family, "CausalLM"), data, cls)
    assert linear <= 0.63
    assert attention <= 0.7 or torch.cuda.is_available()


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("llama", "CausalLM", {"attention_dropout": 0.1}),
        ("gpt2", "CausalLM", {"embd_pdrop": 0.1}),
        ("bert", "MaskedLM", {}),
    ],
    ids=["dropout", "dropout before the layers", "not causal"],
)
def test_a_prefix_that_differs_between_rows_is_not_shared(tmp_path, family, task, options):
    _, linear, _ = train_both(tmp_path, lambda: model_of(family, task, **options), answers(4))
    assert linear > 0.95


def test_a_prefix_at_other_positions_is_not_shared(tmp_path):
    data = answers(4)
    for index, row in enumerate(data):
        row["position_ids"] = torch.arange(120) + index
    assert train_both(tmp_path, lambda: model_of("gpt2", "CausalLM"), data)[1] > 0.95


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_classifiers_last_layer_skips_what_it_does_not_read(tmp_path, family):
    task = "SequenceClassification"
    options = {"num_hidden_layers": 6, "hidden_dropout_prob": 0.1}  # and keeps stock's draws
    data = texts(task, "right", [LENGTH] * 4)
    assert train_both(tmp_path, lambda: model_of(family, task, **options), data)[1] <= 0.9


def test_the_last_layer_skips_a_prompt_without_labels(tmp_path):
    data = answers(1, prompts=8)
    for row in data:
        row["labels"] = row["labels"].masked_fill(torch.arange(120) < 96, -100)
    assert train_both(tmp_path, lambda: model_of("llama", "CausalLM"), data)[1] <= 0.7


def test_a_classifier_that_pools_every_position_gets_them_all(tmp_path):
    task, sizes = "SequenceClassification", ENCODER | {"classifier_pooling": "mean"}

    def build():
        torch.manual_seed(0)
        tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
        config = transformers.ModernBertConfig(**sizes | tokens, reference_compile=False)
        return transformers.ModernBertForSequenceClassification(config)

    _, linear, _ = train_both(tmp_path, build, texts(task, "right"))
    assert 0.9 * REAL_SHARE <= linear <= 1.1 * REAL_SHARE


@pytest.mark.parametrize("cls", [transformers.Trainer, OwnLoss])
@pytest.mark.parametrize("shares", [False, True])
def test_packed_layers_are_split_and_recomputed(tmp_path, cls, shares):
    no_room(None)
    pack_any_size()
    data = answers(4, prompts=2) if shares else texts("CausalLM", "left")
    trainer, _, _ = train_both(tmp_path, lambda: model_of("llama", "CausalLM"), data, cls)
    assert schedules_of(trainer)[-1].recomputed
    assert trainer.lean_report().skipped or (shares and cls is transformers.Trainer)


def test_the_cache_of_a_packed_pass_is_stocks(tmp_path):
    class Continuing(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            ids, mask = inputs["input_ids"], inputs["attention_mask"]
            cache = model(ids, mask, use_cache=True).past_key_values
            longer = F.pad(mask, (0, 1), value=1)
            return model(ids[:, -1:], longer, past_key_values=cache).logits.square().mean()

    for data in (answers(4, prompts=2), texts("CausalLM", "left")):
        train_both(tmp_path, lambda: model_of("llama", "CausalLM"), data, Continuing, max_steps=3)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("family", "task"), [("bert", "MaskedLM"), ("bart", "Seq2SeqLM")])
def test_predictions_have_stocks_values_at_the_padding(tmp_path, family, task, side):
    model, data = model_of(family, task, num_hidden_layers=4), texts(task, side)
    args = arguments(tmp_path, per_device_eval_batch_size=8)
    stock, lean = (cls(model, args) for cls in (transformers.Trainer, leantrainer.Trainer))
    assert_same_outputs(lean.predict(data)[:2], stock.predict(data)[:2])
    works = Work(), Work()
    losses = []
    for trainer, work in zip((stock, lean), works, strict=True):
        with work, sdpa_kernel(SDPBackend.MATH):
            losses.append(trainer.evaluate(data * 8)["eval_loss"])
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert works[1].linear <= 1.15 * REAL_SHARE * works[0].linear  # with the probes


def test_a_step_that_is_too_small_to_gain_is_left_alone(tmp_path):
    data = texts("CausalLM", "right", [LENGTH, LENGTH - 20])
    trainer, *_ = train_both(tmp_path, lambda: model_of("llama", "CausalLM"), data)
    assert not trainer.lean_report().skipped


def test_a_pass_that_starts_again_has_moved_no_buffer(tmp_path):
    def build():
        model = model_of("llama", "CausalLM")
        torch.nn.utils.parametrizations.spectral_norm(model.model.layers[0].mlp.up_proj)
        model.model.layers[1].self_attn.attention_dropout = 1e-9  # ends the sharing in mid-pass
        vectors.append(model.model.layers[0].mlp.up_proj.parametrizations.weight[0])
        return model

    vectors = []
    trainer, *_ = train_both(tmp_path, build, answers(4), max_steps=1)
    assert "shared prefix" in {fallback.part for fallback in trainer.lean_report().fallbacks}
    assert torch.equal(vectors[1]._u, vectors[0]._u)
