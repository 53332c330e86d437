"""What a fused operation is given, checked and laid out for the extension."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from leantrainer import _C

FLOAT_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}
LABEL_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def _check_tensor(tensor: Any, name: str, device: torch.device | None, floating: bool) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a dense tensor, not {found}")
    if floating and tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}; use float32, float16 or bfloat16")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on device {tensor.device}, but input is on {device}")


def _check_per_class(tensor: Tensor | None, name: str, projection: "Projection") -> None:
    if tensor is None:
        return
    _check_tensor(tensor, name, projection.input.device, floating=True)
    if tensor.shape != (projection.classes,):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but there are {projection.classes} classes"
        )


def is_misaligned(tensor: Tensor) -> bool:
    """A weight mapped straight from a safetensors file can start at any byte."""
    return tensor.data_ptr() % tensor.element_size() != 0


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if is_misaligned(tensor) else tensor


def _as_rows(tensor: Tensor, width: int) -> Tensor:
    """A matrix whose rows are contiguous and do not overlap. It copies only if it must."""
    rows = tensor if tensor.dim() == 2 and tensor.shape[1] == width else tensor.reshape(-1, width)
    is_row_major = rows.stride(1) == 1 and rows.stride(0) >= width
    return _aligned(rows if is_row_major else rows.contiguous())


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _aligned(tensor.contiguous())


@dataclass(frozen=True, eq=False)
class Projection:
    """The logits `softcap * tanh(scale * linear(input, weight, bias) / softcap)`, uncomputed.

    Operands and logits are rounded to `compute_dtype`, by default autocast's or the input's.
    An `adapter` equals the last columns of a constant weight, and takes their gradient.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    compute_dtype: torch.dtype | None = None
    scale: float = 1.0
    softcap: float | None = None
    adapter: Tensor | None = None

    @property
    def classes(self) -> int:
        return self.weight.shape[0]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.input, self.weight, self.bias

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        return self.input, self.weight, self.bias, self.adapter

    @property
    def requires_grad(self) -> bool:
        return any(tensor is not None and tensor.requires_grad for tensor in self.operands)

    @property
    def trains_adapter(self) -> bool:
        return self.adapter is not None and self.adapter.requires_grad and torch.is_grad_enabled()

    def with_input(self, input: Tensor) -> "Projection":
        return replace(self, input=input)

    def without_input(self) -> "Projection":
        """For a later `with_input`. It does not keep this input alive."""
        return self.with_input(self.input.new_empty(0))

    def merged(self) -> "Projection":
        """The same, with the adapter's gradient coming through the weight."""
        if self.adapter is None or not self.trains_adapter:
            return self
        constant = self.weight[:, : -self.adapter.shape[1]].to(self.adapter.dtype)
        return replace(self, weight=torch.cat([constant, self.adapter], 1), adapter=None)

    def check(self) -> None:
        _check_tensor(self.input, "input", None, floating=True)
        _check_tensor(self.weight, "linear_weight", self.input.device, floating=True)
        if self.weight.dim() != 2 or 0 in self.weight.shape:
            raise ValueError(
                f"linear_weight has shape {tuple(self.weight.shape)}; it must be "
                "(classes, hidden) and not empty"
            )
        hidden = self.weight.shape[1]
        if self.input.shape[-1:] != (hidden,):
            raise ValueError(
                f"input has shape {tuple(self.input.shape)}, but linear_weight of shape "
                f"{tuple(self.weight.shape)} needs a last dimension of {hidden}"
            )
        _check_per_class(self.bias, "linear_bias", self)
        if self.softcap is not None and not self.softcap > 0:
            raise ValueError(f"softcap must be positive or None, not {self.softcap!r}")

    def for_extension(self) -> "_C._Projection":
        self.check()
        hidden = self.weight.shape[1]
        return (
            _as_rows(self.input, hidden),
            _as_rows(self.weight, hidden),
            _contiguous(self.bias),
            FLOAT_DTYPES[self.dtype],
            self.scale,
            self.softcap or 0.0,
        )

    @property
    def dtype(self) -> torch.dtype:
        dtype = self.compute_dtype or autocast_dtype(self.input.device)
        if dtype is not None:
            return dtype
        for name, tensor in (("linear_weight", self.weight), ("linear_bias", self.bias)):
            if tensor is not None and tensor.dtype != self.input.dtype:
                raise TypeError(
                    f"{name} has dtype {tensor.dtype}, but input has {self.input.dtype}; "
                    "cast one of them or use autocast"
                )
        return self.input.dtype


@dataclass(frozen=True, eq=False)
class Objective:
    """A loss on logits. `kind` is "cross_entropy", "binary" (BCE with logits) or "squared"."""

    kind: str
    target: Tensor
    reduction: str = "mean"
    class_weight: Tensor | None = None
    pos_weight: Tensor | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def to(self, device: torch.device) -> "Objective":
        if self.target.device == device:
            return self
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def check_labels(self, classes: int) -> None:
        """For PyTorch's loss, where a bad label is a device assert. The kernels check their own."""
        labels = self.target.long()
        outside = labels[((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)]
        if len(outside):
            raise ValueError(
                f"label {outside[0].item()} is outside the classes 0 to {classes - 1}, "
                f"and is not the ignore_index {self.ignore_index}"
            )

    def for_extension(self, projection: Projection) -> "_C._Loss":
        has_labels = self.kind == "cross_entropy"
        target = self.target
        _check_tensor(target, "target", projection.input.device, floating=not has_labels)
        if has_labels and target.dtype not in LABEL_DTYPES:
            raise TypeError(f"target has dtype {target.dtype}; it must hold integer class indices")
        shape = (*projection.input.shape[:-1], *(() if has_labels else (projection.classes,)))
        if target.shape != shape:
            raise ValueError(
                f"target has shape {tuple(target.shape)}, but input of shape "
                f"{tuple(projection.input.shape)} needs {shape}"
            )
        _check_per_class(self.class_weight, "weight", projection)
        _check_per_class(self.pos_weight, "pos_weight", projection)
        constants = {"target": target, "weight": self.class_weight, "pos_weight": self.pos_weight}
        for name, tensor in constants.items():
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} requires a gradient, which the fused loss does not give")
        return (
            self.kind,
            target.flatten().long().contiguous() if has_labels else _as_rows(target, shape[-1]),
            self.reduction,
            _contiguous(self.class_weight),
            _contiguous(self.pos_weight),
            self.ignore_index,
            self.label_smoothing,
            self.z_loss,
        )
