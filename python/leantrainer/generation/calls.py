"""One call of `generate`: whether it may run again or be split, and how to run some of its rows."""

import copy
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import GenerationMode
from transformers.utils import ModelOutput

from leantrainer.base.known_code import is_known, is_library, user_parts
from leantrainer.base.nested import leaves
from leantrainer.compat import generation
from leantrainer.generation.prompts import Prompts, UncuttableError
from leantrainer.schedule.coupling import fixed_rotary_length, why_rows_are_coupled

Options = dict[str, Any]  # the arguments of `generate`, by name

# Transformers' own that keep no state and treat all rows alike.
_ROW_WISE = {
    *(f"{name}LogitsWarper" for name in ("Temperature", "TopK", "TopP", "TopH", "MinP")),
    *(f"{name}LogitsWarper" for name in ("Typical", "Epsilon", "Eta")),
    *(f"{name}LogitsProcessor" for name in ("MinLength", "MinNewTokensLength", "NoRepeatNGram")),
    *(f"{name}LogitsProcessor" for name in ("RepetitionPenalty", "SequenceBias", "NoBadWords")),
    *(f"{name}LogitsProcessor" for name in ("ForcedBOSToken", "ForcedEOSToken", "InfNanRemove")),
    *(f"{name}LogitsProcessor" for name in ("SuppressTokens", "SuppressTokensAtBegin")),
    *("WhisperTimeStampLogitsProcessor", "ExponentialDecayLengthPenalty", "LogitNormalization"),
    *("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria"),
}
_SETTINGS = GenerationConfig | transformers.CompileConfig | PreTrainedTokenizerBase
_MODES = (
    *(GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE),
    *(GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE),
)
_PER_STEP = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_DEFAULT_NEW_TOKENS = 20


def _is_stateless(value: object) -> bool:
    cls = type(value)
    is_plain = value is None or isinstance(value, numbers.Number | str | Tensor | _SETTINGS)
    return is_plain or (cls.__name__ in _ROW_WISE and is_library(cls.__module__))


def _is_trls_patch(code: Any) -> bool:
    """TRL gives a model a `forward` and hooks that keep no state, maybe around the user's own."""
    inner = [getattr(code, "__wrapped__", None)]
    code = code.func if isinstance(code, functools.partial) else getattr(code, "__func__", code)
    home = getattr(code, "__globals__", {}).get("__name__", type(code).__module__)
    if home.startswith("trl.") and inspect.isfunction(code):
        cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
        inner += [cell.cell_contents for name, cell in cells if name.endswith("forward")]
    elif not is_library(home) or isinstance(code, nn.Module):
        return False
    return all(is_known(item) or _is_trls_patch(item) for item in inner if item is not None)


def why_options_run_once(options: Options) -> str | None:
    for name, value in options.items():
        if value is None:
            continue
        if name in generation.CACHE_NAMES or name == "custom_generate":
            return f"it was given its own {name}"
        parts = [part for _, part in leaves(value)]
        if isinstance(value, list) and not is_library(type(value).__module__):
            parts.append(value)
        if isinstance(value, GenerationConfig):
            parts.append(value.watermarking_config)
        for part in parts:
            if not _is_stateless(part):
                kind = getattr(part, "__name__", type(part).__name__)
                return f"its {name} ({kind}) may keep state, and must see the whole batch once"
    return None


def _with_own_outputs(options: Options) -> Options:
    """`generate` expands an encoder's outputs in place."""
    return {k: copy.copy(v) if isinstance(v, ModelOutput) else v for k, v in options.items()}


@functools.cache
def _positional_names() -> list[str]:
    return list(inspect.signature(transformers.GenerationMixin.generate).parameters)[1:-1]


class GenerateCall:
    """A *row* is what can be generated alone: one sample of a prompt, or all of a prompt's beams.

    Only `why_once` is found for every call. The rest waits until memory has been short.
    """

    def __init__(
        self,
        generate: Callable[..., Any],
        model: PreTrainedModel,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_sharded: bool,
    ) -> None:
        self.model = model
        self._generate = functools.partial(generate, model)
        self.run_as_given = functools.partial(self._generate, *args, **kwargs)
        by_place = dict(zip(_positional_names(), args, strict=False))
        self._options = _with_own_outputs({**by_place, **kwargs})
        self.has_collectives = is_sharded or bool(self._options.get("synced_gpus"))
        self.why_once = self._why_once(generate)

    def _why_once(self, generate: Callable[..., Any]) -> str | None:
        if self.has_collectives:
            return "other processes take each of its steps together with this one"
        if not is_known(generate) or not all(map(_is_trls_patch, user_parts(self.model))):
            return "the model holds code of yours, which must see the whole batch once"
        return why_options_run_once({"defaults": self.model.generation_config} | self._options)

    @functools.cached_property
    def _resolved(self) -> tuple[GenerationConfig, set[str]]:
        return generation.resolved_config(self.model, self._options)

    @property
    def config(self) -> Any:
        return self._resolved[0]

    @functools.cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.model, {name: self._options[name] for name in self._resolved[1]})

    @property
    def samples(self) -> int:
        """The rows of each prompt."""
        return self.config.num_return_sequences if self.config.num_beams == 1 else 1

    @property
    def rows(self) -> int:
        return self.prompts.count * self.samples

    @property
    def new_tokens(self) -> int:
        """The most that a row may get."""
        config = self.config
        if config.max_new_tokens is not None:
            return config.max_new_tokens
        if config.max_length == _DEFAULT_NEW_TOKENS:  # unless it was set, it counts new ones only
            return _DEFAULT_NEW_TOKENS
        given = 1 if self.model.config.is_encoder_decoder else self.prompts.length
        return max(config.max_length - given, 1)

    @property
    def row_size(self) -> int:
        """The most tokens in the cache for one row."""
        return self.config.num_beams * (self.prompts.length + self.new_tokens)

    @functools.cached_property
    def may_be_compiled(self) -> bool:
        """By the user, or by `generate` itself for a static cache."""
        options = self._options
        configs = (options.get("generation_config"), self.model.generation_config)
        kinds = [options.get("cache_implementation")]
        kinds += [config.cache_implementation for config in configs if config is not None]
        caches = (options.get(name) for name in generation.CACHE_NAMES)
        return (
            any(map(generation.is_compiled, self.model.modules()))
            or any("static" in str(kind) for kind in kinds)
            or any(getattr(cache, "is_compileable", False) for cache in caches)
        )

    @property
    def needs_equal_steps(self) -> bool:
        """Whether a row that has ended leaves more than padding while the others go on."""
        config = self.config
        records = config.return_dict_in_generate and any(getattr(config, n) for n in _PER_STEP)
        return bool(records) or config.eos_token_id is None

    @functools.cached_property
    def why_coupled(self) -> str | None:
        return self.why_once or why_rows_are_coupled(self.model)

    @functools.cached_property
    def why_whole(self) -> str | None:
        return self.why_coupled or self._why_settings_couple() or self._why_uncuttable()

    def _why_settings_couple(self) -> str | None:
        config, model = self.config, self.model
        if config.get_generation_mode() not in _MODES or not generation.has_stock_loops(model):
            return "only transformers' own greedy search, sampling and beam search can be split"
        if model.config.model_type in generation.MIX_ROWS_IN_DECODING:
            return "this model's decoding mixes the rows"
        if config.max_time is not None:
            return "max_time is for the whole batch"
        if config.token_healing:
            return "token_healing pads the prompts anew"
        is_expanded = max(config.num_beams, config.num_return_sequences) > 1
        if config.encoder_repetition_penalty not in (None, 1.0) and is_expanded:
            return "encoder_repetition_penalty mixes the rows of different prompts"
        if self.prompts.length + self.new_tokens > fixed_rotary_length(model):
            return "rotary positions adapt to the batch's longest row"
        if model.config.is_encoder_decoder:
            start = config.decoder_start_token_id
            if not self.prompts.start_alike(config.bos_token_id if start is None else start):
                return "its rows do not start the decoder alike"
        return None

    def _why_uncuttable(self) -> str | None:
        try:
            self.prompts.take([0])
        except UncuttableError as error:
            return f"its {error} cannot be cut into rows"
        return None

    def run_again(self) -> Any:
        return self._generate(**_with_own_outputs(self._options))

    def run_rows(self, rows: range) -> Any:
        options = self._options | self.prompts.take([row // self.samples for row in rows])
        if self.samples > 1:
            options["num_return_sequences"] = 1
        if self.may_be_compiled:  # each size would be compiled anew, and would stop a step late
            options["disable_compile"] = True
        return self._generate(**options)
