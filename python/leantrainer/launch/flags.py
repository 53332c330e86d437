"""LeanConfig's settings as the flags of a command."""

import argparse
import dataclasses
import functools
import inspect
import re
import typing

from leantrainer.config import LeanConfig

_WORDS = {"true": True, "false": False, "none": None}


def _value(kinds: tuple[object, ...], text: str) -> object:
    """The text as one of the setting's types. LeanConfig judges the result."""
    if text.lower() in _WORDS and type(word := _WORDS[text.lower()]) in kinds:
        return word
    return int(text) if int in kinds and text.isdecimal() else text


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "A size is bytes, or such as 128MiB.")
    described = re.findall(r"^(\w+): (.*(?:\n .*)*)", inspect.getdoc(LeanConfig) or "", re.M)
    meanings, hints = dict(described), typing.get_type_hints(LeanConfig)
    for field in dataclasses.fields(LeanConfig):
        flag, hint = f"--{field.name.replace('_', '-')}", hints[field.name]
        meaning = f"{meanings.get(field.name, '')} Default: {field.default}".replace("%", "%%")
        add = functools.partial(group.add_argument, flag, default=argparse.SUPPRESS, help=meaning)
        if hint is bool:
            add(action=argparse.BooleanOptionalAction)
        else:
            add(type=functools.partial(_value, typing.get_args(hint) or (hint,)), metavar="VALUE")


def config_from(options: argparse.Namespace) -> LeanConfig:
    names = {field.name for field in dataclasses.fields(LeanConfig)}
    return LeanConfig(**{name: value for name, value in vars(options).items() if name in names})
