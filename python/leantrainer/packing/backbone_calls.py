"""The arguments of a transformers backbone: its tokens on the host, and a small call like it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from leantrainer.base.trees import flattened, is_array
from leantrainer.compat.hugging_face import is_cache
from leantrainer.packing.savings import Saving, Tokens

MASK, STATES, STATES_MASK = "attention_mask", "encoder_hidden_states", "encoder_attention_mask"
# A probe's sizes. Nothing else in a model is likely to have these, so they tell the axes apart.
SMALL_ROWS, SMALL_LENGTH, SMALL_ENCODER_LENGTH = 2, 11, 13
_POSITIONS = ("position_ids", "cache_position")
_SIZES = ("batch_size", "seq_len")  # which a backbone works out if they are not given
_LABEL_COUNT = "num_items_in_batch"
_IGNORED = -100


class BackboneCall:
    """The arguments of one call by name."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        # DataParallel gives the count of labels two axes, and only the loss reads it.
        self._inputs = {name: value for name, value in arguments.items() if name != _LABEL_COUNT}
        self._tensors = {name: value for name, value in self._inputs.items() if is_array(value)}
        self.main: Any = self._tensors.get("input_ids", self._tensors.get("inputs_embeds"))
        self.shape = () if self.main is None else tuple(self.main.shape[:2])

    @property
    def is_text(self) -> bool:
        """Whether it is a first pass over a batch of texts, and has no other tensors."""
        others = (
            value
            for name, value in self._inputs.items()
            if value is not None and name not in self._tensors
        )
        if len(self.shape) != 2 or "labels" in self._tensors:
            return False
        if any(is_cache(value) or any(map(is_array, flattened(value))) for value in others):
            return False
        return all(self._is_per_token(*item) for item in self._tensors.items())

    def _is_per_token(self, name: str, tensor: Tensor) -> bool:
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
        if name in _POSITIONS:
            return tensor.shape[-1] == self.shape[1]
        if name == STATES:
            return tensor.dim() == 3 and len(tensor) == self.shape[0]
        if name == STATES_MASK:
            return STATES in self._tensors and tensor.shape == self._tensors[STATES].shape[:2]
        return (tensor.shape if name == MASK else tensor.shape[:2]) == self.shape

    @property
    def kind(self) -> tuple[Any, ...]:
        """What decides which outputs there are."""
        given = ((name, value) for name, value in self.arguments.items() if value is not None)
        return tuple((name, value if isinstance(value, bool) else None) for name, value in given)

    @property
    def size(self) -> int:
        states = self._tensors.get(STATES)
        return int(np.prod(self.shape)) + (0 if states is None else states.shape[:2].numel())

    def tokens(self, labels: Tensor | None, wants_inputs: bool) -> Tokens:
        """All in one wait for the device. `labels` are the batch's, if they may be of use."""
        tensors, rows = self._tensors, self.shape[0]
        wanted = {name: tensors[name] for name in (MASK, STATES_MASK) if name in tensors}
        if wants_inputs and all(x.dim() <= 2 for x in tensors.values()) and rows > 1:
            wanted = {name: tensor.expand(rows, -1) for name, tensor in tensors.items()}
        inputs = list(wanted) if "input_ids" in wanted else []
        is_per_row = labels is not None and (labels.dim() == 1 or labels.is_floating_point())
        if labels is not None and labels.shape == self.shape and not is_per_row:
            wanted["labels"] = labels
        parts = [tensor.detach() for tensor in wanted.values()]
        if not all(part.is_cpu and part.dtype == torch.long for part in parts):
            joined = torch.cat([part.to(self.main.device).double() for part in parts], 1)
            parts = list(joined.cpu().split([part.shape[1] for part in parts], 1))
        found = dict(zip(wanted, map(Tensor.numpy, parts), strict=True))
        is_labelled = found["labels"] != _IGNORED if "labels" in found else None
        in_encoder = None
        if STATES in tensors:
            in_encoder = found.get(STATES_MASK, np.ones(tensors[STATES].shape[:2])) != 0
        return Tokens(
            self.shape,
            found[MASK] != 0 if MASK in found else None,
            [found[name] for name in inputs],
            np.zeros(self.shape, bool) if is_per_row else is_labelled,
            in_encoder,
        )

    def copied(self) -> dict[str, Any]:
        return self.arguments | {name: tensor.clone() for name, tensor in self._tensors.items()}

    def small(
        self, saving: Saving, words: list[int], is_causal: bool = True, seed: int = 0
    ) -> tuple["BackboneCall", Tensor]:
        """A call of made-up tokens that has a chance of each `saving`, and labels for it."""
        random = torch.Generator().manual_seed(seed)
        shape = (SMALL_ROWS, SMALL_LENGTH)
        mask = torch.ones(shape, dtype=torch.long, device="cpu")
        encoder_mask = mask.new_ones(SMALL_ROWS, SMALL_ENCODER_LENGTH)
        if Saving.TRAILING in saving:
            mask[0, -1:] = mask[1, -4:] = 0
        if Saving.INNER in saving:
            mask[1, 5] = 0
        if Saving.BESIDE in saving or (Saving.INNER in saving and is_causal):
            mask[:, :2] = 0
        if Saving.ENCODER in saving:
            encoder_mask[0, -1:] = encoder_mask[1, :3] = encoder_mask[1, -4:] = 0

        def made_up(name: str, tensor: Tensor) -> Tensor:
            if name in (MASK, STATES_MASK):
                return mask if name == MASK else encoder_mask
            if name in _POSITIONS:
                rows = [min(size, SMALL_ROWS) for size in tensor.shape[-2:-1]]
                return torch.arange(SMALL_LENGTH).expand(*tensor.shape[:-2], *rows, -1)
            if name == "input_ids":
                ids = torch.tensor(words)[torch.randint(len(words), shape, generator=random)]
                ids[1, :4] = ids[0 if Saving.PREFIX in saving else 1, :4]
                return ids
            size = (*(encoder_mask.shape if name == STATES else shape), *tensor.shape[2:])
            is_real = tensor.is_floating_point()
            return torch.randn(size, generator=random) if is_real else torch.zeros(size)

        with torch.device("cpu"):
            made = {name: made_up(name, tensor) for name, tensor in self._tensors.items()}
        arguments = {
            k: None if is_cache(v) or k in _SIZES else v for k, v in self.arguments.items()
        }
        arguments |= {k: v.to(self._tensors[k], copy=True).contiguous() for k, v in made.items()}
        labels = torch.full_like(mask, _IGNORED)
        labels[0, -1 - int(Saving.TRAILING in saving)] = labels[1, int(mask[1].nonzero()[-1])] = 0
        labels[:, 2] = 0 if Saving.BESIDE in saving else _IGNORED
        return BackboneCall(arguments), labels
