"""The private names that paging and its checkpoints rest on."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from leantrainer.compat.features import Feature, find, private, private_name
from leantrainer.compat.rebinding import swapped

_PAGING, _TRAINER = Feature.PAGING, "transformers.Trainer"

make_subclass = private("torch.Tensor._make_subclass", _PAGING)
no_torch_function = private("torch._C._disabled_torch_function_impl", _PAGING)
UNSCALE = private("torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default", _PAGING)
_set_order = private("torch._C._FunctionBase._set_sequence_nr", _PAGING)

LOAD_OPTIMIZER = private_name(f"{_TRAINER}._load_optimizer_and_scheduler", _PAGING)
LOAD_BEST_MODEL = private_name(f"{_TRAINER}._load_best_model", _PAGING)
SAVE_CHECKPOINT = private_name(f"{_TRAINER}._save_checkpoint", _PAGING)
OUTPUT_DIR = private_name(f"{_TRAINER}._get_output_dir", _PAGING)

# Functions that take a whole file into memory at once, by the names that stock calls them by.
READ_OPTIMIZER = "torch.load"
READ_WEIGHTS = "safetensors.torch.load_file"
WRITE_WEIGHTS = "transformers.modeling_utils.safe_save_file"
private(WRITE_WEIGHTS, _PAGING)
REMOVE_FOLDER = "shutil.rmtree"  # how stock and its subclasses rotate checkpoints


def refuse_access(tensor: torch.Tensor, message: str) -> None:
    """Any use of the storage's address raises `message`. Only torch's CUDA builds can do that."""
    storage = torch.Tensor.untyped_storage(tensor)
    torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def run_when_ready(node: Any) -> None:
    """Of the nodes that are ready, autograd runs the one that it takes to be the latest."""
    _set_order(node, 2**62)


def updates_lists(func: Any) -> bool:
    """Whether it is one of the in-place operations that optimizers apply to lists of tensors."""
    name = func.overloadpacket.__name__
    return name.startswith(("_foreach_", "_fused_")) and name.endswith("_")


def holds_hooks(attribute: str) -> bool:
    """Whether an optimizer's attribute is one of PyTorch's dictionaries of hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def checkpoint_offset(tensor: torch.Tensor) -> int | None:
    """Where the storage of a tensor loaded to "meta" lies in its file. Older torch does not say."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None)


def wrapped(path: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Calls of the function at a dotted path go to `wrapper(that function, *its arguments)`."""
    owner, _, name = path.rpartition(".")
    return swapped(find(owner), name, functools.partial(wrapper, find(path)))
