"""Gives a config the tokenizer's pad id, without which a decoder cannot classify a batch."""

from typing import Any

from transformers import Trainer

from leantrainer.report import LeanReport


def fill_pad_id(trainer: Trainer, report: LeanReport) -> None:
    config: Any = getattr(trainer.model, "config", None)
    if not hasattr(config, "get_text_config"):
        return
    sources = (
        trainer.processing_class,
        getattr(trainer.processing_class, "tokenizer", None),
        getattr(trainer.data_collator, "tokenizer", None),
    )
    ids = (getattr(source, "pad_token_id", None) for source in sources)
    pad_id = next((found for found in ids if found is not None), None)
    if pad_id is None:
        return
    config = config.get_text_config()
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = pad_id
        note = f"The model's config has no pad_token_id. Using the tokenizer's, {pad_id}."
        report.add_note(note, "pad id", warns=False)
