"""A generation that does not fit runs a few rows at a time, and gives stock's output."""

import copy
import functools
import inspect
import io
import sys
import threading
from unittest import mock

import peft
import pytest
import torch
import transformers

import leantrainer
import small_configs
from experiments import (
    VOCAB,
    arguments,
    assert_near,
    assert_same_prediction,
    task,
    weight_update,
    word_tokenizer,
)
from gpus import PLACE, room
from leantrainer.generation import sampling
from scarcity import PATCHES, after, cache_of, fail, plans_of

ROWS, WIDTH, NEW = 7, 5, 6
ENDS = list(range(3, VOCAB, 3))  # so many that rows end at all steps
RECORDS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
INNER = {"return_dict_in_generate": True, "output_attentions": True, "output_hidden_states": True}
SAMPLE = {"do_sample": True}


def model_of(name="causal", **options):
    return task(name, **options)[0].to(PLACE).eval()


def prompts(rows=ROWS, width=WIDTH):
    """They are padded on the left."""
    ids = torch.randint(3, 200, (rows, width), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(width) >= torch.arange(rows)[:, None] % 3
    return {"input_ids": (ids * mask).to(PLACE), "attention_mask": mask.long().to(PLACE)}


def in_a_callback(folder, model, action, **more):
    """What `action` gives while a trainer trains, and that trainer."""
    results = []

    class Acting(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            results.append(action())
            raise StopIteration

    data = task("causal")[1]
    trainer = leantrainer.Trainer(
        model, arguments(folder), train_dataset=data, callbacks=[Acting()], **more
    )
    with pytest.raises(StopIteration):
        trainer.train()
    return results[0], trainer


def seeded(model, **options):
    """The output, and the random numbers that follow it."""
    torch.manual_seed(3)
    return model.generate(**options), torch.rand(3, device=PLACE)


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected.keys() - {"cache", "past_key_values"}:
            assert_same(found[name], expected[name])
    elif isinstance(expected, tuple):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    elif expected is not None:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def check_split(folder, model, options, rows=2, length=0):
    expected = seeded(model, **options)
    with cache_of(rows, length) as failed:
        found, trainer = in_a_callback(folder, model, lambda: seeded(model, **options))
    assert failed
    assert_same(found, expected)
    return found[0], trainer


# name -> (the model, the options, the sequences that fit)
CASES = {
    "greedy": ("causal", {}, 2),
    "sampled": ("causal", SAMPLE | {"top_p": 0.9, "repetition_penalty": 1.3}, 3),
    "records": ("causal", SAMPLE | RECORDS | INNER, 1),
    "max_length": ("causal", {"max_new_tokens": None, "max_length": 9, "eos_token_id": None}, 4),
    "no pad id": ("causal", SAMPLE | {"pad_token_id": None}, 1),
    "samples": ("causal", SAMPLE | RECORDS | {"num_return_sequences": 3}, 2),
    "beams": ("causal", RECORDS | {"num_beams": 3, "num_return_sequences": 2}, 3),
    "early beams": ("causal", RECORDS | {"num_beams": 2, "early_stopping": True}, 4),
    "sampled beams": ("causal", SAMPLE | {"num_beams": 2, "pad_token_id": 1}, 2),
    "encoder": ("seq2seq", SAMPLE | RECORDS | INNER | {"num_return_sequences": 2}, 3),
    "encoder, beams": ("seq2seq", {"num_beams": 2, "encoder_no_repeat_ngram_size": 1}, 4),
    "sliding window": ("capped", SAMPLE, 2),
    "static cache": (
        "causal",
        RECORDS | {"cache_implementation": "static", "disable_compile": True},
        2,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_split_generation_is_stocks(tmp_path, case):
    name, options, rows = CASES[case]
    model = model_of(name, **{"attn_implementation": "eager"} if case == "records" else {})
    model.generation_config.cache_implementation = None
    options = prompts() | {"max_new_tokens": NEW, "eos_token_id": ENDS} | options
    _, trainer = check_split(tmp_path, model, options, rows)
    (recovery,) = trainer.lean_report().recoveries
    assert recovery.batch == f"a generation from {ROWS} x {WIDTH}"
    assert recovery.plan.startswith("micro-batches of")


def test_a_failure_as_the_cache_grows_is_remembered(tmp_path):
    model, options = model_of(), prompts(12) | SAMPLE | {"max_new_tokens": NEW}
    shorter = options | {"max_new_tokens": 2}

    def three_calls():
        return seeded(model, **options), seeded(model, **options), seeded(model, **shorter)

    expected = three_calls()
    with cache_of(4, length=WIDTH + NEW - 2) as failed:
        found, trainer = in_a_callback(tmp_path, model, three_calls)
    assert_same(found, expected)
    assert failed == [12, 6]
    assert plans_of(trainer) == ["micro-batches of 4"]


def test_other_forms_of_input(tmp_path):
    model, ends = model_of(), {"max_new_tokens": NEW, "eos_token_id": ENDS}
    ids, mask = prompts().values()
    embedded = model.get_input_embeddings()(ids).detach()
    check_split(tmp_path, model, {"inputs_embeds": embedded, "attention_mask": mask} | ends)
    config = transformers.GenerationConfig(**ends, **SAMPLE, pad_token_id=0)
    warpers = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(5)])
    options = {"inputs": ids, "generation_config": config, "logits_processor": warpers}
    check_split(tmp_path, model, options)
    one_prompt = {"inputs": ids[:1], "num_return_sequences": 5} | SAMPLE | ends
    check_split(tmp_path, model, one_prompt)


def test_an_encoders_given_outputs_are_expanded_once(tmp_path):
    model, inputs = model_of("seq2seq"), prompts()

    def generate():
        with torch.no_grad():
            given = {"encoder_outputs": model.get_encoder()(**inputs)}
        return model.generate(
            **given, attention_mask=inputs["attention_mask"], num_beams=2, max_new_tokens=3
        )

    expected = generate()
    with cache_of(4):
        assert_same(in_a_callback(tmp_path, model, generate)[0], expected)


def test_images_go_with_their_prompts(tmp_path):
    torch.manual_seed(0)
    config = small_configs.qwen2_vl()
    start, image = config.vision_start_token_id, config.image_token_id = 298, 299
    model = transformers.Qwen2VLForConditionalGeneration(config).to(PLACE).eval()
    small, large = [start, image, 9], [start, image, image, image, image, 9]
    ids = torch.tensor([large, small + small, [7, 8, 9, *small]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4], *[[1, 2, 2]] * 3])
    inputs["pixel_values"] = torch.randn(28, 1176)
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["mm_token_type_ids"] = (ids == image).int()
    inputs = {name: value.to(PLACE) for name, value in inputs.items()}
    check_split(tmp_path, model, inputs | RECORDS | {"max_new_tokens": 2}, rows=1)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_adapters(tmp_path, kind):
    config = (
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        if kind == "lora"
        else peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    )
    model = peft.get_peft_model(model_of(), config).eval()
    check_split(tmp_path, model, prompts() | SAMPLE | {"max_new_tokens": 3})


def test_dropout_differs_between_parts_and_calls_and_repeats_under_a_seed(tmp_path):
    model = model_of(attention_dropout=0.5).train()
    options = {"input_ids": prompts(1)["input_ids"].repeat(4, 1), "max_new_tokens": 2} | RECORDS

    def two_calls():
        torch.manual_seed(0)
        return torch.cat([model.generate(**options).logits[0] for _ in range(2)])

    with cache_of(2):
        first, second = (in_a_callback(tmp_path, model, two_calls)[0] for _ in range(2))
    assert len(first.unique(dim=0)) == 8
    assert torch.equal(first, second)


def test_without_room_for_the_whole_noise_the_distribution_stays(tmp_path):
    model, rows = model_of(), 600
    options = {"input_ids": prompts(1)["input_ids"], "num_return_sequences": rows, "top_k": 3}
    options |= SAMPLE | RECORDS | {"max_new_tokens": 2}
    with cache_of(rows // 2), mock.patch.object(sampling, "free_bytes", lambda _: 0):
        (output, _), trainer = in_a_callback(tmp_path, model, lambda: seeded(model, **options))
    tokens = output.sequences[:, WIDTH]
    shares = tokens.bincount(minlength=VOCAB) / rows
    assert (shares - output.scores[0][0].softmax(0)).abs().max() < 0.08  # four standard errors
    assert not torch.equal(*tokens.chunk(2))
    assert "stock's distribution" in repr(trainer.lean_report())


def test_the_cache_of_a_split_call_refuses_to_be_used(tmp_path):
    model = model_of()
    output, _ = check_split(tmp_path, model, prompts() | RECORDS | {"max_new_tokens": 2})
    name = "cache" if "cache" in output else "past_key_values"
    with pytest.raises(torch.OutOfMemoryError, match="the cache of its whole batch"):
        copy.deepcopy(output)[name].get_seq_length()


class Watcher:
    """Serves as any kind of the user's code, and notes the shapes that it is given."""

    def __init__(self):
        self.seen = []

    def put(self, ids):
        self.seen.append(tuple(ids.shape))

    def end(self):
        self.seen.append("end")

    def process(self, ids, scores):
        self.put(ids)
        return scores + torch.arange(len(ids), device=ids.device)[:, None] * scores.sin()

    def stop(self, ids, scores, **_):
        self.put(ids)
        return torch.arange(len(ids), device=ids.device) + WIDTH < ids.shape[1]

    def allow(self, row, ids):
        self.seen.append((row, len(ids)))
        return [10 + row, 30 + row]

    def options(self, kind):
        given = {
            "logits_processor": transformers.LogitsProcessorList([self.process]),
            "stopping_criteria": transformers.StoppingCriteriaList([self.stop]),
            "prefix_allowed_tokens_fn": self.allow,
            "streamer": self,
        }
        return {kind: given[kind], "max_new_tokens": 4}


USER_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")


def limit_prompt_rows(model, rows):
    def check(output):
        if len(output) > rows and output.shape[1] > 1:
            fail()

    after(model.model.layers[0].mlp.up_proj, check)


@pytest.mark.parametrize("kind", [*USER_CODE, None])
def test_prompts_that_do_not_fit_are_cut_in_the_layers_and_decoded_together(tmp_path, kind):
    model, watchers = model_of(), (Watcher(), Watcher())
    stocks, ours = (
        prompts() | SAMPLE | RECORDS | (w.options(kind) if kind else {}) for w in watchers
    )
    expected = seeded(model, **stocks)
    limit_prompt_rows(model, 2)
    found, trainer = in_a_callback(tmp_path, model, lambda: seeded(model, **ours))
    assert_same(found, expected)
    assert watchers[0].seen == watchers[1].seen
    assert plans_of(trainer) == ["micro-batches of 2 inside the layers"]
    caches = (list(output.values())[-1] for output, _ in (found, expected))
    assert_same(*(cache.layers[0].keys for cache in caches))


@pytest.mark.parametrize("kind", USER_CODE)
def test_the_users_code_is_neither_split_nor_repeated(tmp_path, kind):
    model, stock, ours = model_of(), Watcher(), Watcher()
    model.generate(**prompts(), **stock.options(kind))
    with (
        cache_of(0, length=WIDTH + 1),
        pytest.raises(torch.OutOfMemoryError, match=f"(?s)generation.*not split: its {kind}"),
    ):
        in_a_callback(tmp_path, model, lambda: model.generate(**prompts(), **ours.options(kind)))
    assert ours.seen and ours.seen == stock.seen[: len(ours.seen)]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("causal", {"max_time": 100.0}, "max_time"),
        ("causal", {"synced_gpus": True}, "other processes"),
        ("seq2seq", {"decoder_input_ids": torch.arange(ROWS)[:, None]}, "start the decoder alike"),
        ("seq2seq", {"num_beams": 2, "encoder_repetition_penalty": 2.0}, "mixes the rows"),
    ],
)
def test_what_needs_the_whole_batch_is_not_split(tmp_path, name, options, reason):
    model = model_of(name)
    options = {k: v.to(PLACE) if torch.is_tensor(v) else v for k, v in options.items()}
    with (
        cache_of(2) as failed,
        mock.patch.object(torch.distributed, "all_reduce") as collective,
        pytest.raises(torch.OutOfMemoryError, match=f"not split: .*{reason}"),
    ):
        in_a_callback(tmp_path, model, lambda: model.generate(**prompts(), **options))
    assert failed[0] >= ROWS
    if "synced_gpus" in options:
        counting = mock.patch.object(torch.distributed, "all_reduce")
        with cache_of(2), counting as stocks, pytest.raises(torch.OutOfMemoryError):
            model.generate(**prompts(), **options)
        assert (len(failed), collective.call_count) == (1, stocks.call_count)


def test_one_row_that_does_not_fit_names_the_cache_and_loses_nothing(tmp_path):
    model = model_of()

    def generate():
        model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
        with cache_of(0), pytest.raises(torch.OutOfMemoryError) as caught:
            model.generate(**prompts(), max_new_tokens=NEW)
        assert model.lm_head.weight.grad.all()
        return str(caught.value), model.generate(**prompts(), max_new_tokens=NEW, **RECORDS)

    (message, later), _ = in_a_callback(tmp_path, model, generate)
    assert f"generation from {ROWS} x {WIDTH}, with up to {NEW} new tokens" in message
    assert f"cache takes up to about {2 * 8 * (WIDTH + NEW) * 4} B" in message
    assert "CUDA out of memory" in message
    assert list(later.values())[-1].get_seq_length() == WIDTH + NEW - 1


def test_it_leaves_no_trace(tmp_path):
    model, options = model_of(), prompts() | SAMPLE | {"max_new_tokens": 2}
    functions = (*vars(transformers.GenerationMixin).values(), torch.multinomial)
    expected, copies, errors = seeded(model, **options), [], []

    def copy_the_model(ids, scores):
        torch.save(model, file := io.BytesIO())
        copies[:] = (
            copy.deepcopy(model),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        )
        return scores

    def in_another_thread():
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory") as caught:
            model.generate(**options)
        errors.append(caught.value)

    def generate():
        model.generate(**options, logits_processor=[copy_the_model])
        with cache_of(2):
            model.generate(**options)
            (thread := threading.Thread(target=in_another_thread)).start()
            thread.join()

    in_a_callback(tmp_path, model, generate)
    assert errors
    assert functions == (*vars(transformers.GenerationMixin).values(), torch.multinomial)
    assert not any({"forward", "generate"} & vars(part).keys() for part in model.modules())
    for other in copies:
        assert_same(seeded(other, **options), expected)


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum("/leantrainer/" in code.co_filename for code in calls)


def test_a_generation_that_fits_runs_two_calls_of_ours_for_each_token(tmp_path):
    model = model_of(num_hidden_layers=3)

    def count():
        lengths = ({"min_new_tokens": new, "max_new_tokens": new} for new in (2, 2, 5))
        calls = (functools.partial(model.generate, **prompts(), **SAMPLE, **n) for n in lengths)
        return list(map(python_calls, calls))

    (_, short, long), trainer = in_a_callback(tmp_path, model, count)
    assert long - short == 2 * 3
    assert not plans_of(trainer)


@pytest.mark.cpu_only
def test_compiled_layers_get_no_scheduler(tmp_path):
    model, stock, ours = model_of(), Watcher(), Watcher()
    expected = model.generate(**prompts(), **stock.options("streamer"), use_cache=False)
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    options = prompts() | ours.options("streamer") | {"use_cache": False}
    assert_same(in_a_callback(tmp_path, model, lambda: model.generate(**options))[0], expected)


def test_recover_false_lets_the_error_through(tmp_path):
    model, lean = model_of(), leantrainer.LeanConfig(recover=False)
    with cache_of(2), pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
        in_a_callback(tmp_path, model, lambda: model.generate(**prompts()), lean=lean)


class Distilling(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = model_of(num_hidden_layers=2)

    def compute_loss(self, model, inputs, **_):
        ids = self.teacher.generate(inputs["input_ids"], do_sample=True, max_new_tokens=3)
        ids = self.model.generate(ids, do_sample=True, max_new_tokens=3, use_cache=True)
        return model(input_ids=ids, labels=ids).loss


def test_a_loss_that_samples_from_two_models_gives_stocks_update(tmp_path):
    def build(cls):
        model, data = task("causal")
        return cls(model, arguments(tmp_path, max_steps=2), train_dataset=data)

    expected, lean = weight_update(build(Distilling)), build(leantrainer.make_lean(Distilling))
    with cache_of(2) as failed:
        assert_near(weight_update(lean), expected)
    assert failed == [4, 4]
    assert [item.when for item in lean.lean_report().recoveries] == ["step 1"] * 2


@pytest.mark.cpu_only("TRL's own kernels need a real GPU")
@pytest.mark.parametrize("has_lora", [False, True])
def test_grpo_has_stocks_samples(tmp_path, has_lora):
    """TRL's own patch of the model's forward is not taken for the user's."""
    pytest.importorskip("trl")
    from trl_experiments import assert_same_run, run

    settings = {"num_generations": 2, "max_completion_length": 4}
    stock = run(tmp_path, "GRPO", False, has_lora=has_lora, **settings)
    with cache_of(2) as failed:
        ours = run(tmp_path, "GRPO", True, has_lora=has_lora, **settings)
    assert failed
    assert_same_run(ours, stock)


def test_a_step_that_the_user_vouches_for_is_split_around_its_generation(tmp_path):
    class Constrained(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            options = {"prefix_allowed_tokens_fn": lambda *_: [5, 6], "use_cache": True}
            ids = self.model.generate(inputs["input_ids"], max_new_tokens=2, **options)
            return model(input_ids=ids, labels=ids).loss

    def build(cls, **more):
        model, data = task("causal")
        return cls(model, arguments(tmp_path, max_steps=1), train_dataset=data, **more)

    expected, vouching = weight_update(build(Constrained)), {"split_custom_loss": True}
    lean = build(leantrainer.make_lean(Constrained), lean=leantrainer.LeanConfig(**vouching))
    with cache_of(2):
        assert_near(weight_update(lean), expected)
    assert plans_of(lean) == ["micro-batches of 2"]


def test_a_model_with_a_hook_is_not_split(tmp_path):
    model, rows = model_of(), []
    model.model.norm.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    with cache_of(2), pytest.raises(torch.OutOfMemoryError, match="holds code of yours"):
        in_a_callback(tmp_path, model, lambda: model.generate(**prompts(), max_new_tokens=2))
    assert rows == [ROWS]


def predict(cls, folder, model, data, **options):
    args = arguments(
        folder, transformers.Seq2SeqTrainingArguments, predict_with_generate=True, seed=0
    )
    collate = transformers.default_data_collator
    trainer = cls(model, args, processing_class=word_tokenizer(), data_collator=collate)
    return trainer.predict(data, **options), trainer


@pytest.mark.parametrize("short_in", ["generation", "loss"])
def test_seq2seq_predictions_are_stocks(tmp_path, short_in):
    model, data = task("seq2seq", examples=8)
    stock, ours = Watcher(), Watcher()

    def options(watcher):
        code = watcher.options("prefix_allowed_tokens_fn") if short_in == "loss" else {}
        return SAMPLE | {"max_new_tokens": 4, "eos_token_id": ENDS} | code

    expected, _ = predict(transformers.Seq2SeqTrainer, tmp_path, model, data, **options(stock))
    if short_in == "loss":
        layer = model.decoder.block[0].layer[-1].DenseReluDense.wi
        after(layer, lambda output: len(output) > 2 and output.shape[1] > 1 and fail())
    else:
        PATCHES.enter_context(cache_of(2))
    found, trainer = predict(leantrainer.Seq2SeqTrainer, tmp_path, model, data, **options(ours))
    assert_same_prediction(found, expected)
    assert ours.seen == stock.seen
    assert plans_of(trainer) == ["micro-batches of 2"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("options", [{}, {"logprob_threshold": -99.0, "temperature": (0.0,)}])
def test_whisper_which_has_a_generate_of_its_own(tmp_path, options):
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(small_configs.whisper())
    shape = model.config.num_mel_bins, 2 * model.config.max_source_positions
    data = [{"input_features": torch.randn(shape), "labels": torch.arange(3, 6)} for _ in range(4)]
    options = options | {"max_new_tokens": 3}
    expected, _ = predict(transformers.Seq2SeqTrainer, tmp_path, model, data, **options)
    with cache_of(2) as failed:
        found, trainer = predict(leantrainer.Seq2SeqTrainer, tmp_path, model, data, **options)
    assert failed and plans_of(trainer)
    assert_same_prediction(found, expected)


@pytest.mark.gpu
def test_a_cache_that_outgrows_a_real_cap(tmp_path):
    """Each row's cache takes 4 MiB."""
    sizes = {"num_hidden_layers": 8, "num_key_value_heads": 2, "head_dim": 512}
    model = model_of(**sizes, max_position_embeddings=128)
    options = prompts(24, 62) | SAMPLE | {"max_new_tokens": 2}
    expected = seeded(model, **options)
    with room(70):
        with pytest.raises(torch.OutOfMemoryError):
            model.generate(**options)
        found, trainer = in_a_callback(tmp_path, model, lambda: seeded(model, **options))
    assert_same(found, expected)
    (recovery,) = trainer.lean_report().recoveries
    assert 6 <= recovery.schedule.rows < 24
