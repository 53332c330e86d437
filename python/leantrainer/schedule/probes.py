"""Tries a module on a row or two, to see whether a way of cutting its input changes its result.

It is the second check, after `coupling.py`. Only library code is probed, on a copy of its modules'
state, and the random streams do not move.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leantrainer.base import decisions
from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.snapshot import Autocast, ModuleIndex, ModuleStates, RandomState
from leantrainer.base.trees import NotJoinableError, flattened, is_array
from leantrainer.schedule.layer_calls import LayerCall

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP32_TOLERANCE = 1e-4
_SAMPLED_TOKENS = 7


class DiffersError(Exception):
    """The module's result depends on what would be cut."""


class _NoDropout(TorchFunctionMode):
    """The rest of training mode stays, since a model may take other branches in it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "dropout" in getattr(func, "__name__", "") and func is not torch.native_dropout:
            return args[0]
        if func is F.scaled_dot_product_attention:
            args, kwargs = (*args[:4], 0.0, *args[5:])[: len(args)], dict(kwargs)
            kwargs.pop("dropout_p", None)
        return func(*args, **kwargs)


class Probe:
    """Runs one module's call on small inputs, and compares the results up to their rounding."""

    def __init__(self, module: nn.Module, inputs: list[Tensor]) -> None:
        self._index = ModuleIndex(module)
        # A replica holds its weights as plain attributes.
        values = (value for own in self._index.attributes for value in own.values())
        held: list[Any] = self._index.weights or [x for x in values if isinstance(x, Tensor)]
        weights = [*held, *inputs]
        self._states = ModuleStates(self._index)
        self._random = RandomState({tensor.device for tensor in weights})
        names = {type(part).__name__.lower() for part in module.modules()}
        self._has_experts = any("expert" in name or "moe" in name for name in names)
        self._dtypes = {item.dtype for item in weights if item.is_floating_point()}
        if any(not item.is_floating_point() for item in held):
            self._dtypes.add(torch.bfloat16)  # a quantized layer may compute in it
        # An fp32 model is probed without autocast, whose rounding would hide a small difference.
        self._autocast = Autocast(is_off=self._dtypes <= {torch.float32})
        if inputs[0].is_cuda and torch.cuda.get_device_capability(inputs[0].device) >= (8, 0):
            self._dtypes.add(torch.float16)  # TF32 rounds as it does, and cuDNN uses it by default

    def run(self, call: Callable[[], Any], in_training: bool = True) -> Any:
        try:
            return self._run_once(call, in_training)
        except Exception as error:
            if is_out_of_memory(error) or self._autocast.dtypes == Autocast().dtypes:
                raise
        self._autocast = Autocast()  # flash attention, for one, takes only 16 bits
        return self._run_once(call, in_training)

    def _run_once(self, call: Callable[[], Any], in_training: bool) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._states.applied())
            for module in () if in_training else self._index.modules:
                # In evaluation, bitsandbytes would pack its weight anew for a CPU.
                module.training &= type(module).__module__.startswith("bitsandbytes.")
            layout = list(self._index.modules[0].modules())
            for context in (self._random.replayed(), self._autocast.replayed(), torch.no_grad()):
                stack.enter_context(context)
            with _NoDropout():
                output = call()
            if layout != list(self._index.modules[0].modules()):  # as BigBird swaps its attention
                raise DiffersError
            return output

    def compare(self, expected: Any, found: Any) -> None:
        if not is_array(expected):
            if not (
                torch.equal(expected, found) if isinstance(found, Tensor) else expected == found
            ):
                raise DiffersError
        elif expected.shape != found.shape:
            raise DiffersError
        else:
            dtypes = (torch.float32, *self._dtypes, *self._autocast.dtypes.values())
            tolerance = max(_TOLERANCE.get(dtype, _FP32_TOLERANCE) for dtype in dtypes)
            # In 16 bits, honest rounding can put a single token of a pretrained model far off.
            axis = -1 if tolerance == _FP32_TOLERANCE else None
            error = (expected.float() - found.float()).norm(dim=axis)
            if not (error <= tolerance * expected.float().norm(dim=axis)).all():
                raise DiffersError

    def compare_unread(self, expected: Any, found: Any) -> None:
        """For runs of one shape that differ only in values that should not be read.

        Those give the same bits, however coarse the dtype, unless experts regroup the tokens.
        """
        if self._has_experts or not is_array(expected):
            self.compare(expected, found)
        elif not torch.equal(expected, found):
            raise DiffersError


def why_rows_differ(module: nn.Module, call: LayerCall) -> str | None:
    """Two rows must give together what they give apart. Noise of any kind is off for this."""
    probe = Probe(module, call.plain_tensors())

    def run(rows: int) -> Any:
        pair = call.copy_of_rows([0, call.rows - 1])
        output = pair.run_in_parts(rows, lambda parts: map(LayerCall.run, parts))
        if not pair.is_unchanged():
            raise DiffersError  # it edits its input, of which a part is only a view
        pair.rewind()
        return flattened(output)

    try:
        together, apart = (probe.run(functools.partial(run, rows), False) for rows in (2, 1))
        for expected, found in zip(together, apart, strict=True):
            # What is the same for all rows comes once from two rows, and twice from each alone.
            probe.compare(expected.expand_as(found) if is_array(found) else expected, found)
    except (DiffersError, NotJoinableError):
        return "a layer's result for a row depends on the others"
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"trying a layer on fewer rows raised {error!r}"
    return None


def treats_tokens_separately(module: nn.Module, forward: Any, states: Tensor) -> bool:
    """A few tokens must give together what they give in two pieces, as one tensor of their own."""
    sample = states.detach()[:1, :_SAMPLED_TOKENS]
    probe = Probe(module, [sample])

    def run(length: int) -> Tensor:
        return torch.cat([forward(piece.clone()) for piece in sample.split(length, 1)], 1)

    try:
        with decisions.Decisions().kept():
            lengths = (_SAMPLED_TOKENS, _SAMPLED_TOKENS // 2)
            together, apart = (probe.run(functools.partial(run, n), False) for n in lengths)
        probe.compare(together, apart)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    return together.shape[:-1] == sample.shape[:-1]
