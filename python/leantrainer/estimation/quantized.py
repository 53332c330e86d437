"""Layers that store and allocate what bitsandbytes' do, so that it need not be installed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_BLOCK = 64  # the 4-bit weights that share a scale
_BLOCK_OF_SCALES = 256  # with double quantization, the 8-bit scales that share a scale


class Quantization(NamedTuple):
    bits: int
    is_double: bool = False
    compute_dtype: torch.dtype | None = None  # None is autocast's, or the input's
    skipped: tuple[str, ...] | None = None  # the layers that stay as they are. None is the head

    @classmethod
    def named(cls, value: Any) -> "Quantization":
        """From "4bit" or "8bit", or from a BitsAndBytesConfig or its dictionary."""
        settings = value.to_dict() if hasattr(value, "to_dict") else value
        if not isinstance(settings, Mapping):
            if value not in ("4bit", "8bit"):
                raise ValueError(
                    f"quantization must be '4bit', '8bit' or a BitsAndBytesConfig, not {value!r}"
                )
            return cls(int(value[0]))
        if not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
            method = settings.get("quant_method")
            method = getattr(method, "value", method)
            if method in (None, "bitsandbytes"):
                raise ValueError("the quantization sets neither load_in_4bit nor load_in_8bit")
            raise ValueError(
                f"only bitsandbytes' quantization can be counted, and this config has "
                f"{method}. For a rough figure, give the config of the original model "
                "and quantization='4bit'"
            )
        skipped = settings.get("llm_int8_skip_modules")
        named = settings.get("bnb_4bit_compute_dtype") or "float32"
        dtype = getattr(torch, str(named).removeprefix("torch."), None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"bnb_4bit_compute_dtype must be a dtype of torch's, not {named!r}")
        return cls(
            4 if settings.get("load_in_4bit") else 8,
            bool(settings.get("bnb_4bit_use_double_quant")),
            dtype,
            None if skipped is None else tuple(skipped),
        )

    @classmethod
    def of_layer(cls, layer: nn.Module) -> "Quantization | None":
        """That of one of bitsandbytes' own linear layers."""
        if not isinstance(layer, nn.Linear):
            return None
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        if type(weight).__name__ == "Params4bit":
            return cls(4, layer.weight.compress_statistics, layer.compute_dtype)  # type: ignore[attr-defined,arg-type]
        return cls(8) if type(weight).__name__ == "Int8Params" else None


def is_quantized(model: nn.Module) -> Quantization | None:
    """That of the first of bitsandbytes' layers in a loaded model."""
    return next(filter(None, map(Quantization.of_layer, model.modules())), None)


class _Product(torch.autograd.Function):
    """Unpacks the weight for each pass, and keeps no unpacked copy between them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, outputs: int, bits: int) -> Tensor:
        ctx.shape, ctx.dtype = (outputs, inputs.shape[-1]), inputs.dtype
        shape = (*inputs.shape[:-1], outputs)
        if bits == 4:
            temporaries = [inputs.new_empty(ctx.shape)]
        else:
            temporaries = [
                torch.empty_like(inputs, dtype=torch.int8),
                inputs.new_empty(shape, dtype=torch.int32),
            ]
            # bitsandbytes keeps it in an attribute too, where checkpointing cannot drop it.
            ctx.inputs = inputs if ctx.needs_input_grad[0] else None
        result = inputs.new_empty(shape)
        temporaries.clear()
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream.to(ctx.dtype) @ upstream.new_empty(ctx.shape, dtype=ctx.dtype), None, None


class QuantizedLinear(nn.Module):
    """Stands in for a frozen layer in a dry run. Its tensors have sizes and no data."""

    def __init__(self, inputs: int, outputs: int, bias: Any, quantization: Quantization) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.quantization = quantization
        blocks = -(-inputs * outputs // _BLOCK)
        if quantization.bits == 8:
            scale_bytes = 4 * outputs
        elif quantization.is_double:
            scale_bytes = blocks + 4 * -(-blocks // _BLOCK_OF_SCALES)
        else:
            scale_bytes = 4 * blocks
        size = -(-inputs * outputs * quantization.bits // 8) + scale_bytes
        # T5 casts a layer's input to the dtype of its weight, unless that is int8.
        packed = torch.empty(size, dtype=torch.int8, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = inputs.dtype
        if self.quantization.bits == 4:
            is_mixed = torch.is_autocast_enabled("cpu")
            usual = torch.get_autocast_dtype("cpu") if is_mixed else dtype
            inputs = inputs.to(self.quantization.compute_dtype or usual)
        return _Product.apply(inputs, self.out_features, self.quantization.bits).to(dtype)
