"""Packages import only from lower levels, and other libraries' private names stay in compat/."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import leantrainer
from leantrainer.compat.features import NEEDS

PACKAGE = Path(leantrainer.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path.read_text()
    for path in sorted(PACKAGE.rglob("*.py"))
}
LEVELS = [
    {"compat"},
    {"base"},
    {"config", "report"},
    {"ops"},
    {"head", "layers", "paging", "schedule"},
    {"generation", "packing", "safeguards", "streaming"},
    {"estimation"},
    {"recovery"},
    {"evaluation"},
    {"engine"},
    {"callbacks", "cli", "functional", "launch", "trainer", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
# Public in spite of their underscores: those of named tuples, sys, ctypes and os.
PYTHONS_OWN = {"_replace", "_fields", "_asdict", "_make", "_field_defaults", "_getframe", "_handle"}
PYTHONS_OWN |= {"_exit"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def imports(module, source):
    """The dotted name of everything that is imported, inside functions and by strings too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = ["leantrainer", *module.split(".")][: -node.level] if node.level else []
            home = ".".join(filter(None, [*parents, node.module]))
            yield from (f"{home}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(
            "import(_module|__)$", ast.unparse(node.func)
        ):
            yield re.sub(r"^f?'|'$", "", ast.unparse(node.args[0]))


def wrong_imports(module, source):
    own = module.partition(".")[0]
    for name in imports(module, source):
        library, part, *_ = [*name.split("."), "__init__"]
        if library != "leantrainer" or part == own:
            continue
        level = LEVEL.get(part, LEVEL["__init__"])  # any other name is one that the root exports
        if part == "_C":
            is_allowed = own == "ops"
        else:
            is_allowed = level < LEVEL[own] or level == LEVEL[own] == LEVEL["__init__"]
        if not is_allowed:
            yield name


def defined_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.keyword):
            yield node.arg
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) in ("self", "cls") else None


OURS = {name for source in SOURCES.values() for name in defined_names(source)}


def foreign_private_names(module, source):
    """A private name is ours if its own file defines it, or any of our files if it is on self."""
    known = {*defined_names(source), *PYTHONS_OWN}
    for name in imports(module, source):
        if not name.startswith("leantrainer"):
            yield from filter(PRIVATE.fullmatch, name.split("."))
    nodes = list(ast.walk(ast.parse(source)))
    suffixes = {
        part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]
    }
    for node in nodes:
        if isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            is_inherited = ast.unparse(node.value) in ("self", "cls") and node.attr in OURS
            if node.attr not in known and not is_inherited:
                yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(text := node.value, str):
            is_name = re.fullmatch(r"_[a-z]\w*", text) and not text.startswith("_lean")
            if is_name and text not in known and node not in suffixes:
                yield text


def test_every_package_has_a_level():
    assert {module.partition(".")[0] for module in SOURCES} <= set(LEVEL)
    assert {"engine", "ops.fused", "compat.features"} <= set(SOURCES)


def test_the_python_layer_does_not_grow():
    """Lower the figure whenever a change shrinks the layer. The aim is 15,500."""
    assert sum(source.count("\n") for source in SOURCES.values()) <= 31_950


def test_packages_import_one_way():
    assert [
        (name, wrong) for name, text in SOURCES.items() for wrong in wrong_imports(name, text)
    ] == []


@pytest.mark.parametrize(
    "code",
    [
        "from leantrainer.recovery import runner",
        "def late():\n    import leantrainer.engine",
        "from ..safeguards import precision",
        "from leantrainer import Trainer",
        "import leantrainer",
        "importlib.import_module('leantrainer.estimation.planner')",
        "from leantrainer import _C",
        "from leantrainer._C import Backend",
    ],
)
def test_a_planted_import_is_found(code):
    assert len(list(wrong_imports("packing.planted", code))) == 1


def test_private_names_stay_in_compat():
    outside = {name: text for name, text in SOURCES.items() if not name.startswith("compat.")}
    assert [
        (name, private)
        for name, text in outside.items()
        for private in foreign_private_names(name, text)
    ] == []


@pytest.mark.parametrize(
    "code",
    [
        "tensor._base",
        "trainer._trial = None",
        "self._prepare_inputs(batch)",
        "getattr(module, '_hf_hook')",
        "from torch.utils._pytree import tree_map",
        "from trl.trainer.utils import _helper",
        "import torch._dynamo",
    ],
)
def test_a_planted_private_name_is_found(code):
    assert len(list(foreign_private_names("packing.planted", code))) == 1


def test_each_private_method_that_we_override_is_registered():
    modules = [
        importlib.import_module(f"leantrainer.{name}") for name in SOURCES if "__" not in name
    ]
    registered = {re.split("[.:]", path)[-1] for paths in NEEDS.values() for path in paths}
    overridden = {
        name
        for module in modules
        for _, cls in inspect.getmembers(module, inspect.isclass)
        if cls.__module__ == module.__name__
        for base in cls.__mro__
        if base.__module__.startswith(("torch", "transformers", "accelerate", "peft", "trl"))
        for name in filter(PRIVATE.fullmatch, vars(cls))
        if inspect.isroutine(vars(base).get(name))
    }
    assert overridden
    assert overridden <= registered
