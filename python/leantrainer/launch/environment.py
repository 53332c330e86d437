"""Hands the settings down to child processes, and has each of them patch itself as it starts."""

import dataclasses
import json
import os
from pathlib import Path

from leantrainer.config import LeanConfig

_SETTINGS = "LEANTRAINER_SETTINGS"
_STARTUP = str(Path(__file__).with_name("startup"))


def hand_down(config: LeanConfig) -> None:
    if config.spill_dir is not None:  # a child may work in another folder
        config = dataclasses.replace(
            config, spill_dir=os.path.abspath(os.path.expanduser(config.spill_dir))
        )
    os.environ[_SETTINGS] = json.dumps(dataclasses.asdict(config), default=int)  # NumPy's sizes
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(x for x in paths if x != _STARTUP)])


def inherited_settings() -> LeanConfig | None:
    text = os.environ.get(_SETTINGS)
    return LeanConfig(**json.loads(text)) if text else None
