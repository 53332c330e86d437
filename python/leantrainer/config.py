"""The settings of a lean trainer."""

import os
from dataclasses import dataclass
from typing import Literal

from leantrainer.base.sizes import parse_size

SMALL_SCRATCH = "16MiB"  # what advice suggests


@dataclass(frozen=True, kw_only=True)
class LeanConfig:
    """Sizes are bytes, or strings such as "128MiB".

    fuse_head: compute the loss without the whole logits.
    scratch: the most a fused operation takes beyond its inputs and gradients.
    predictions: keep the "logits", their "argmax", or their "topk" as (values, indices). "lazy"
        keeps the head's input in place of the logits, as "logits" does if they fit nowhere.
    top_k: how many classes "topk" keeps.
    host_memory: the RAM for paging, offloading and predictions together. None goes by what is free.
    spill_dir: where the rest goes. None is up to 48 GiB of a temporary folder on a real disk.
    trim_padding: skip padding, repeated prefixes and unread positions, where that is exact.
    recover: when memory runs out, split the batch, then checkpoint, then offload, and go on.
    split_custom_loss: vouch that a custom loss is a mean over independent examples.
    offload_state: page gradients and optimizer state to the host. "auto" is when they do not fit.
    memory_limit: use no more of the device than this, as on a GPU that others use too.
    fuse_layers: run the layers' norms, activations and LoRA in fewer passes, and keep less of them.
    """

    fuse_head: bool = True
    scratch: int | str = "128MiB"
    predictions: Literal["logits", "argmax", "topk", "lazy"] = "logits"
    top_k: int = 5
    host_memory: int | str | None = None
    spill_dir: str | os.PathLike[str] | None = None
    trim_padding: bool = True
    recover: bool = True
    split_custom_loss: bool = False
    offload_state: bool | Literal["auto"] = "auto"
    memory_limit: int | str | None = None
    fuse_layers: bool = True

    def __post_init__(self) -> None:
        for name in ("fuse_head", "fuse_layers", "trim_padding", "recover", "split_custom_loss"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.scratch_bytes == 0:
            raise ValueError(f"scratch={self.scratch!r} leaves no room to work in")
        if self.predictions not in ("logits", "argmax", "topk", "lazy"):
            raise ValueError(
                "predictions must be 'logits', 'argmax', 'topk' or 'lazy', "
                f"not {self.predictions!r}"
            )
        if type(self.top_k) is not int or self.top_k < 1:
            raise ValueError(f"top_k must be a positive integer, not {self.top_k!r}")
        if self.host_memory is not None:
            parse_size(self.host_memory, "host_memory")
        if not isinstance(self.spill_dir, str | os.PathLike | None):
            raise TypeError(f"spill_dir must be a path, not {self.spill_dir!r}")
        if not isinstance(self.offload_state, bool) and self.offload_state != "auto":
            raise ValueError(
                f"offload_state must be 'auto', True or False, not {self.offload_state!r}"
            )
        if self.memory_limit_bytes == 0:
            raise ValueError(f"memory_limit={self.memory_limit!r} leaves no room to work in")

    @property
    def memory_limit_bytes(self) -> int | None:
        return None if self.memory_limit is None else parse_size(self.memory_limit, "memory_limit")

    @property
    def scratch_bytes(self) -> int:
        return parse_size(self.scratch, "scratch")


def config_or_default(lean: LeanConfig | None) -> LeanConfig:
    if not isinstance(lean, LeanConfig | None):
        raise TypeError(f"lean must be a LeanConfig, not {lean!r}")
    return lean or LeanConfig()
