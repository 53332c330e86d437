"""A missing pad id, and mistakes that are named before the first step."""

import random

import pytest
import tokenizers
import torch
import transformers

import leantrainer
from experiments import BERT, arguments, assert_near, task, weight_update

TEXTS = [{"text": "a b " * (index % 3 + 1), "label": index % 3} for index in range(12)]


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2, "_": 3}, unk_token="?")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="_", model_input_names=["input_ids", "attention_mask"]
    )


def classifier_without_pad_id():
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**BERT, num_key_value_heads=1, num_labels=3)
    return transformers.Qwen2ForSequenceClassification(config)


def tokenized(tokenizer):
    return [{**tokenizer(row["text"]), "label": row["label"]} for row in TEXTS]


def test_a_classifier_without_a_pad_id_trains_as_one_with_the_tokenizers(tmp_path, tokenizer):
    shared = {"train_dataset": tokenized(tokenizer), "processing_class": tokenizer}
    ours = leantrainer.Trainer(classifier_without_pad_id(), arguments(tmp_path), **shared)
    model = classifier_without_pad_id()
    model.config.pad_token_id = 3
    stock = transformers.Trainer(model, arguments(tmp_path), **shared)
    assert_near(weight_update(ours), weight_update(stock))


def test_the_pad_id_comes_from_the_collator_for_each_new_model(tmp_path, tokenizer):
    trainer = leantrainer.Trainer(
        model_init=classifier_without_pad_id,
        args=arguments(tmp_path),
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=tokenized(tokenizer),
    )
    assert trainer.predict(tokenized(tokenizer)).predictions.shape == (12, 3)
    trainer.train()
    assert trainer.model.config.pad_token_id == 3
    assert "pad id" in trainer.lean_report().notes


def test_a_pad_id_in_the_config_is_kept(tmp_path, tokenizer):
    trainer = leantrainer.Trainer(
        task("single")[0], arguments(tmp_path), processing_class=tokenizer
    )
    assert trainer.model.config.pad_token_id == 0


def table(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", [list, table, Stream])
@pytest.mark.parametrize("metrics", [None, {"accuracy": 0.5}])
def test_mistakes_are_named_together(tmp_path, tokenizer, kind, metrics):
    trainer = leantrainer.Trainer(
        task("single")[0],
        arguments(tmp_path),
        train_dataset=kind(TEXTS),
        processing_class=tokenizer,
        compute_metrics=metrics,
    )
    with pytest.raises(ValueError, match=r"train_dataset is not tokenized.*'text'") as raised:
        trainer.train()
    assert ("compute_metrics is not callable" in str(raised.value)) == bool(metrics)
    assert trainer.state.global_step == 0


def test_untokenized_eval_data_is_named_before_training(tmp_path):
    model, data = task("single")
    args = arguments(tmp_path, eval_strategy="epoch")
    trainer = leantrainer.Trainer(model, args, train_dataset=data, eval_dataset={"dev": TEXTS})
    with pytest.raises(ValueError, match=r"eval_dataset\['dev'\] is not tokenized"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("where", ["collator", "transform", "stream"])
def test_late_tokenizing_trains_as_stock(tmp_path, tokenizer, where):
    def run(cls):
        draws = random.Random(0)

        def encode(texts, labels):
            longer = [text + "a " * draws.randrange(4) for text in texts]
            return {**tokenizer(longer, padding="max_length", max_length=10), "labels": labels}

        def collate(rows):
            batch = encode([row["text"] for row in rows], [row["label"] for row in rows])
            return {name: torch.tensor(values) for name, values in batch.items()}

        data = {
            "collator": lambda: TEXTS,
            "transform": lambda: table(TEXTS).with_transform(
                lambda rows: encode(rows["text"], rows["label"])
            ),
            "stream": lambda: Stream(iter(task("single")[1])),
        }[where]()
        args = arguments(tmp_path, remove_unused_columns=False)
        collator = collate if where == "collator" else None
        return weight_update(cls(task("single")[0], args, collator, data))

    assert_near(run(leantrainer.Trainer), run(transformers.Trainer))


@pytest.mark.cpu_only("it limits the host's share of the model")
def test_weights_that_device_map_has_offloaded_would_never_train(tmp_path):
    model, data = task("causal")
    model.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu"
    )
    places["model.layers"] = "disk"
    model = type(model).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    lean = leantrainer.LeanConfig(recover=False)  # or they would be streamed
    with pytest.raises(ValueError, match=r"device_map has offloaded .* model\.layers\.0\."):
        leantrainer.Trainer(model, arguments(tmp_path), train_dataset=data, lean=lean).train()
