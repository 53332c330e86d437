"""The images and the audio of a made-up batch, in the shapes that a model's config implies."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leantrainer.compat.pytorch import tree_leaves, tree_map_only
from leantrainer.estimation.dataless import DatalessTensors
from leantrainer.estimation.dataless_copy import dataless_copy

_FRAMES_A_SECOND, _SAMPLES_A_FRAME = 50, 320  # of speech at 16 kHz
_MOST_TILES = 3
_SIDE_OF_ANY_SIZE = 448  # for a model that takes images of any size


class Media(NamedTuple):
    inputs: Callable[[int], dict[str, Tensor]]  # for so many rows
    description: str  # of one row's
    tokens: int = 0  # the placeholders that stand for it among a row's ids


def _floats(name: str, *shape: int) -> Callable[[int], dict[str, Tensor]]:
    return lambda rows: {name: torch.empty(rows, *shape, device="meta")}


def audio(model: Any, frames: int) -> Media | None:
    """A model with a window of its own takes that, whatever `frames` is."""
    config, name = model.config, getattr(model, "main_input_name", None)
    config = getattr(config, "encoder", config)
    bins = getattr(config, "num_mel_bins", None)
    shape: tuple[int, ...]
    if name == "input_features" and bins and hasattr(config, "max_source_positions"):
        frames = config.max_source_positions  # Whisper's first layers halve the spectrogram
        shape = (bins, 2 * frames)
    elif name == "input_features" and hasattr(config, "feature_projection_input_dim"):
        shape = (frames, config.feature_projection_input_dim)
    elif name == "input_values" and bins:  # a spectrogram with a column every 10 ms
        frames, shape = config.max_length // 2, (config.max_length, bins)
    elif name in ("input_values", "inputs"):
        name, shape = "input_values", (frames * _SAMPLES_A_FRAME,)
    else:
        return None
    return Media(_floats(name, *shape), f"{frames / _FRAMES_A_SECOND:.3g} s of audio")


def _sides(config: Any, default: int) -> tuple[int, int]:
    size = getattr(config, "image_size", None) or default
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def image(config: Any, default_side: int = 224) -> Media:
    height, width = _sides(config, default_side)
    pixels = _floats("pixel_values", getattr(config, "num_channels", 3), height, width)
    return Media(pixels, f"an image of {height} x {width}")


def _patches(config: Any) -> Media:
    """A row for each patch of each image, and the grid that they form."""
    size = config.patch_size
    side = _SIDE_OF_ANY_SIZE // size
    values = 3 * getattr(config, "temporal_patch_size", 1) * size * size

    def inputs(rows: int) -> dict[str, Tensor]:
        return {
            "pixel_values": torch.empty(rows * side * side, values, device="meta"),
            "image_grid_thw": torch.tensor([[1, side, side]] * rows),
        }

    return Media(inputs, f"an image of {side * size} x {side * size}")


def _image_layouts(model: nn.Module) -> Iterator[Media]:
    config = getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", None)
    takes = inspect.signature(model.forward).parameters
    if "image_grid_thw" in takes and hasattr(config, "patch_size"):
        yield _patches(config)
        return
    plain = image(config, _SIDE_OF_ANY_SIZE)

    def inputs(rows: int, tiles: int) -> dict[str, Tensor]:
        pixels = plain.inputs(rows)["pixel_values"]
        batch = {"pixel_values": torch.stack([pixels] * tiles, 1) if tiles else pixels}
        if "image_sizes" in takes:
            batch["image_sizes"] = torch.tensor([pixels.shape[-2:]] * rows)
        return batch

    yield plain
    for tiles in range(_MOST_TILES + 1):  # some models take each image as a stack of tiles
        yield plain._replace(inputs=functools.partial(inputs, tiles=tiles))


def _tokens_of(model: nn.Module, layout: Media) -> int:
    """Shows the vision tower one image, since each family has its own rule for the count."""
    tensors = DatalessTensors()
    replica = dataless_copy(model, tensors, torch.float32, ()).eval()
    owner = next(part for part in replica.modules() if hasattr(part, "get_image_features"))
    with torch.no_grad(), tensors:
        inputs = tree_map_only(Tensor, tensors.stand_in, layout.inputs(1))
        features = owner.get_image_features(**inputs)  # type: ignore[operator]
    first = tree_leaves(getattr(features, "pooler_output", features))[0]
    return first.numel() // first.shape[-1]


def image_for_text(model: nn.Module) -> Media | None:
    """An image for a model that writes text about it. None if its layout is not known."""
    if getattr(model.config, "image_token_id", None) is None:  # it attends to the image instead
        takes_pixels = "pixel_values" in inspect.signature(model.forward).parameters
        return next(_image_layouts(model)) if takes_pixels else None
    for layout in _image_layouts(model):
        with contextlib.suppress(Exception):  # a model refuses a layout in a way of its own
            tokens = _tokens_of(model, layout)
            return Media(layout.inputs, f"{layout.description} ({tokens} more tokens)", tokens)
    return None
