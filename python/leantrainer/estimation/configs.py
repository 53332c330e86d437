"""Reads a model's config from the Hub, a folder or a file."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import transformers

_ADAPTER_CONFIG = "adapter_config.json"


def _from_pretrained(name: str | Path) -> Any:
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def _from_file(file: Path) -> Any:
    # transformers reads plain UTF-8 alone. Given bytes, json also reads what Windows editors save.
    try:
        settings = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}") from error
    if isinstance(settings, dict) and "peft_type" in settings:
        base = settings.get("base_model_name_or_path")
        raise ValueError(
            f"it holds only PEFT's adapters. Give their base model{f', {base!r},' if base else ''} "
            f"with a LoRA rank of {settings.get('r', 'your own')}, or the loaded PEFT model"
        )
    if not (isinstance(settings, dict) and "model_type" in settings):
        raise ValueError('it has no "model_type"')
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, transformers.CONFIG_NAME).write_text(json.dumps(settings))
        return _from_pretrained(folder)


def _file_in(folder: Path) -> Path:
    for name in (transformers.CONFIG_NAME, _ADAPTER_CONFIG):
        if (folder / name).exists():
            return folder / name
    inner = min(folder.glob(f"*/{transformers.CONFIG_NAME}"), default=None)
    hint = f", but {str(inner.parent)!r} has one" if inner else ""
    raise ValueError(f"the folder has no {transformers.CONFIG_NAME}{hint}")


def load_config(name: str | os.PathLike[str]) -> Any:
    path = Path(os.path.expanduser(name))
    try:
        if path.exists():
            return _from_file(_file_in(path) if path.is_dir() else path)
        if path.is_absolute() or os.fspath(name).startswith(".") or len(path.parts) > 2:
            raise ValueError("there is no such file or folder, and it is not a name on the Hub")
        return _from_pretrained(os.fspath(name))
    except Exception as error:  # the Hub has error classes of its own
        raise ValueError(f"no config could be read from {os.fspath(name)!r}: {error}") from error
