"""Tries a body on a row or two, to see whether a way of cutting its input changes its result.

It is the second check, after `coupling.py`. Only library code is probed, on a copy of its modules'
state, and the random streams do not move.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.snapshot import Autocast, ModuleStates, RandomState
from leantrainer.techniques.bodies import Body
from leantrainer.techniques.body_calls import (
    BodyCall,
    Part,
    as_it_is_now,
    flattened,
    is_array,
    join,
)

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FP32_TOLERANCE = 1e-4


class DiffersError(Exception):
    """The body's result depends on what would be cut."""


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
    """Runs one call's body on parts of its arguments."""

    def __init__(
        self, body: Body, module: nn.Module, forward: Callable[..., Any], call: BodyCall
    ) -> None:
        self._body, self._forward, self._call = module, forward, call
        self._states, self._random = ModuleStates(module), RandomState(body.devices(module, call))
        names = {type(part).__name__.lower() for part in module.modules()}
        self._has_experts = any("expert" in name or "moe" in name for name in names)
        dtypes = {weight.dtype for weight in body.module.parameters()}
        self._dtypes = dtypes | {item.dtype for _, item in call.tensors if item.is_floating_point()}
        # An fp32 model is probed without autocast, whose rounding would hide a small difference.
        self._autocast = Autocast(is_off=self._dtypes <= {torch.float32})
        if call.main.is_cuda and torch.cuda.get_device_capability(call.main.device) >= (8, 0):
            self._dtypes.add(torch.float16)  # TF32 rounds as it does, and cuDNN uses it by default

    def _run(self, arguments: dict[str, Any], in_training: bool = True) -> Any:
        try:
            return self._run_once(arguments, in_training)
        except Exception as error:
            if is_out_of_memory(error) or self._autocast.dtypes == Autocast().dtypes:
                raise
        self._autocast = Autocast()  # flash attention, for one, takes only 16 bits
        return self._run_once(arguments, in_training)

    def _run_once(self, arguments: dict[str, Any], in_training: bool) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._states.applied())
            for module in () if in_training else self._body.modules():
                module.training = False
            layout = list(self._body.modules())
            for context in (self._random.replayed(), self._autocast.replayed(), torch.no_grad()):
                stack.enter_context(context)
            with _NoDropout():
                output = self._forward(**as_it_is_now(arguments))
            if layout != list(self._body.modules()):  # as BigBird swaps its attention
                raise DiffersError
            return output

    def _compare(self, expected: Any, found: Any) -> None:
        if not is_array(expected):
            if not (
                torch.equal(expected, found) if isinstance(found, Tensor) else expected == found
            ):
                raise DiffersError
        elif expected.shape != found.shape:
            raise DiffersError
        else:
            dtypes = (*self._dtypes, *self._autocast.dtypes.values())
            tolerance = max(_TOLERANCE.get(dtype, _FP32_TOLERANCE) for dtype in dtypes)
            # In 16 bits, honest rounding can put a single token of a pretrained model far off.
            axis = -1 if tolerance == _FP32_TOLERANCE else None
            error = (expected.float() - found.float()).norm(dim=axis)
            if not (error <= tolerance * expected.float().norm(dim=axis)).all():
                raise DiffersError

    def _compare_unread(self, expected: Any, found: Any) -> None:
        """For runs of one shape that differ only in values that should not be read.

        Those give the same bits, however coarse the dtype, unless experts regroup the tokens.
        """
        if self._has_experts or not is_array(expected):
            self._compare(expected, found)
        elif not torch.equal(expected, found):
            raise DiffersError

    def _compare_all(self, expected: Any, found: Any) -> None:
        for pair in zip(flattened(expected), flattened(found), strict=True):
            self._compare(*pair)

    def check_rows(self) -> None:
        """Two rows must give together what they give apart. Noise of any kind is off for this."""
        both, *parts = Part([0, self._call.rows - 1]), Part([0]), Part([self._call.rows - 1])
        expected, *apart = (self._run(self._call.cut(part), False) for part in (both, *parts))
        self._compare_all(expected, join(apart, parts, (), 0))

    def check_padding(self, row: int, length: int) -> list[int | None]:
        """Compares a row with and without its padding. Returns each output's axis of tokens."""
        mask = self._call.arguments["attention_mask"]
        padded, refilled, cut = (self._call.cut(Part([row], end)) for end in (None, None, length))
        tokens = mask[row, :length].nonzero()[:, 0]
        main = next(refilled[name] for name, item in self._call.tensors if item is self._call.main)
        main.detach()[:, length:] = main.detach()[:, torch.arange(length, mask.shape[1]) % length]
        outputs = (flattened(self._run(arguments)) for arguments in (padded, refilled, cut))
        axes: list[int | None] = []
        for expected, other, found in zip(*outputs, strict=True):
            sizes = zip(expected.shape, found.shape, strict=True) if is_array(found) else ()
            changed = {axis: pair for axis, pair in enumerate(sizes) if pair[0] != pair[1]}
            axes.append(axis := next(iter(changed), None))
            if axis is not None and changed == {axis: (mask.shape[1], length)}:
                expected, other, found = (
                    side.index_select(axis, tokens.to(side.device))
                    for side in (expected, other, found)
                )
            if is_array(found) and len(found) != 1:
                raise DiffersError
            self._compare(expected, found)
            self._compare_unread(expected, other)
        return axes

    def check_masked_states(self, states: str, mask: str) -> None:
        """A decoder must ignore the encoder's states where their mask says so."""
        row = int(self._call.arguments[mask].sum(1).argmin())
        arguments, noisy = (self._call.cut(Part([row])) for _ in range(2))
        hidden = arguments[mask][..., None] == 0
        noisy[states] = torch.where(hidden, 1 - noisy[states].flip(-1), noisy[states])
        self._compare_unread(*(flattened(self._run(side))[0] for side in (arguments, noisy)))
