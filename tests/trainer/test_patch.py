"""`leantrainer.patch()` in this process. test_run_command.py has the processes below it."""

import abc
import copy
import gc
import inspect
import os
import pickle
import weakref

import pytest
import torch
import transformers
from accelerate.state import GradientState
from transformers import Trainer

import leantrainer
from experiments import (
    arguments,
    assert_all_fused,
    assert_near,
    assert_same_prediction,
    task,
    weight_update,
)
from leantrainer import LeanConfig
from leantrainer.launch import patching
from scarcity import fail_at, limit_rows, plans_of


@pytest.fixture(autouse=True)
def _stock_again(monkeypatch):
    """CPython cannot take a `__new__` back, so one that does nothing stays for the other tests."""
    monkeypatch.setattr(patching, "_in_force", None)
    yield

    def allocate(cls, /, *args, **kwargs):
        return object.__new__(cls)

    allocate.__signature__ = inspect.signature(Trainer.__init__)
    Trainer.__new__ = staticmethod(allocate)


@pytest.fixture
def before_any_training(monkeypatch):
    """After it, accelerate's shared state holds weak references, and no trainer can be pickled."""
    monkeypatch.setattr(GradientState, "_shared_state", {})


def build(folder, cls=Trainer, **more):
    model, data = task("causal")
    return cls(model, arguments(folder), train_dataset=data, **more)


class OwnConstructor(Trainer):
    def __init__(self, net, settings, train_dataset, *, weight=0.5):
        self.weight = weight
        super().__init__(net, settings, train_dataset=train_dataset)

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        loss = self.weight * outputs.loss
        return (loss, outputs) if return_outputs else loss


class NamesItsBase(Trainer):
    def __init__(self, *args, **kwargs):
        Trainer.__init__(self, *args, **kwargs)

    def train(self):
        return Trainer.train(self)

    def training_step(self, *args, **kwargs):
        return Trainer.training_step(self, *args, **kwargs)


class AsksForItsClass(Trainer):
    def __init__(self, *args, **kwargs):
        super(self.__class__, self).__init__(*args, **kwargs)


class Abstract(Trainer, abc.ABC):
    @abc.abstractmethod
    def purpose(self): ...


class Concrete(Abstract):
    purpose = None


@pytest.mark.parametrize("cls", [Trainer, OwnConstructor, NamesItsBase, AsksForItsClass, Concrete])
def test_an_earlier_class_recovers_with_stocks_result(tmp_path, cls):
    stock = build(tmp_path, cls)
    leantrainer.patch()
    lean = build(tmp_path, cls)
    expected = weight_update(stock)
    limit_rows(lean.model, 2)
    assert_near(weight_update(lean), expected)
    assert plans_of(lean) and lean.lean_report().fused
    assert_same_prediction(*(x.predict(x.train_dataset) for x in (lean, stock)), 1e-4)
    assert type(stock) is cls and not hasattr(stock, "lean_report")


def test_a_later_class_is_lean_and_still_looks_its_own(tmp_path):
    signatures = [inspect.signature(cls) for cls in (Trainer, transformers.Seq2SeqTrainer)]
    leantrainer.patch()
    registered = []

    class Base(Trainer):
        def __init_subclass__(cls, *, key):
            registered.append(key)

    class Later(Base, key="later"):
        pass

    first, second = build(tmp_path, Later), build(tmp_path, Later)
    first.train()
    assert_all_fused(first)
    assert registered == ["later"]
    assert isinstance(first, Later) and first.__class__ is Later and type(first) is type(second)
    assert repr(type(first)) == repr(Later)
    assert signatures == [inspect.signature(cls) for cls in (Trainer, transformers.Seq2SeqTrainer)]
    with pytest.raises(TypeError, match="abstract class Abstract"):
        build(tmp_path, Abstract)


def test_a_trainer_that_changes_its_class_stays_lean(tmp_path):
    stock = build(tmp_path, OwnConstructor)
    leantrainer.patch()
    lean = build(tmp_path)
    lean.__class__, lean.weight = OwnConstructor, 0.5
    assert_near(weight_update(lean), weight_update(stock))
    assert_all_fused(lean)


def test_a_train_with_two_stages_gives_stocks_result(tmp_path):
    class TwoStages(Trainer):
        def train(self):
            super().train()
            self.optimizer = self.lr_scheduler = None
            self.model.lm_head = copy.deepcopy(self.model.lm_head)
            super().train()

    stock = build(tmp_path, TwoStages)
    leantrainer.patch()
    assert_near(weight_update(build(tmp_path, TwoStages)), weight_update(stock))


def test_explicit_use_is_not_wrapped_again(tmp_path):
    expected = weight_update(build(tmp_path))
    leantrainer.patch(LeanConfig(top_k=3))
    for cls in (leantrainer.Trainer, leantrainer.make_lean(NamesItsBase)):
        trainer = build(tmp_path, cls)
        assert type(trainer) is cls and trainer.lean.top_k == 3
        assert_near(weight_update(trainer), expected)
        assert trainer.lean_report().fused.total() == 3
        assert build(tmp_path, cls, lean=LeanConfig(top_k=7)).lean.top_k == 7


def test_the_callbacks_still_work(tmp_path):
    stock = build(tmp_path)
    leantrainer.patch()
    lean = build(tmp_path, callbacks=[leantrainer.FusedHeadCallback()])
    lean.add_callback(leantrainer.EvalAccumulatorCallback(lean, LeanConfig(predictions="argmax")))
    assert_near(weight_update(lean), weight_update(stock))
    found, expected = (x.predict(x.train_dataset).predictions for x in (lean, stock))
    assert (found == expected.argmax(-1)).all()


def test_the_later_settings_hold_for_later_trainers(tmp_path):
    leantrainer.patch(LeanConfig(recover=False))
    first, variables = build(tmp_path), os.environ["PYTHONPATH"]
    leantrainer.patch()
    second = build(tmp_path)
    assert os.environ["PYTHONPATH"] == variables
    for trainer in (first, second):
        fail_at(trainer.model.model.layers[0].mlp.down_proj, 1)
    with pytest.raises(torch.OutOfMemoryError):
        first.train()
    second.train()
    assert second.lean_report().fused and plans_of(second)


def test_bad_settings_patch_nothing(tmp_path):
    with pytest.raises(TypeError, match="must be a LeanConfig"):
        leantrainer.patch({"top_k": 3})
    assert type(build(tmp_path)) is Trainer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_on_its_own(tmp_path, before_any_training, duplicate):
    stock = build(tmp_path, OwnConstructor)
    leantrainer.patch()
    original = build(tmp_path, OwnConstructor, lean=LeanConfig(top_k=3))
    twins = duplicate(stock), duplicate(original)
    expected = weight_update(stock)
    for twin in twins:
        assert_near(weight_update(twin), expected)
        assert_all_fused(twin)
        assert len(twin.callback_handler.callbacks) == len(original.callback_handler.callbacks)
    assert [twin.lean.top_k for twin in twins] == [5, 3]
    assert not original.lean_report().fused


def test_a_pickled_trainer_is_stocks(tmp_path, before_any_training):
    leantrainer.patch()
    trainer = build(tmp_path, OwnConstructor)
    pickled = pickle.dumps(trainer)
    assert b"leantrainer" not in pickled
    assert pickle.loads(pickled).weight == 0.5


def test_the_saved_files_are_stocks(tmp_path):
    def saved():
        model, data = task("causal")
        args = arguments(tmp_path, eval_strategy="steps", logging_steps=1, learning_rate=0.0)
        trainer = Trainer(model, args, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.save_model()
        trainer.create_model_card()
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    expected = saved()
    leantrainer.patch()
    found = saved()
    assert b"leantrainer" not in found.pop("training_args.bin")
    assert b"Validation Loss" in found["README.md"]
    assert found.items() < expected.items()


def test_a_class_keeps_its_own_meaning_of_lean(tmp_path):
    class Prover(Trainer):
        def __init__(self, *args, lean, **kwargs):
            super().__init__(*args, **kwargs)
            self.server = lean

        def lean(self):
            return self.server

    leantrainer.patch()
    trainer = build(tmp_path, Prover, lean="a server")
    trainer.train()
    assert_all_fused(trainer)
    assert trainer.lean() == "a server"


def test_what_cannot_be_lean_runs_and_says_so(tmp_path, caplog):
    class Bare(Trainer):
        def __init__(self):
            pass

        def train(self):
            return "trained"

    class Eager(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.train()

    class Final(Trainer):
        def log(self, *args):
            super(type(self), self).log(*args)

    leantrainer.patch()
    assert build(tmp_path, Final).train().global_step == 3
    assert "Final runs the stock way: it calls super(type(self), self)" in caplog.text
    assert Bare().train() == "trained"
    assert "Bare does not call Trainer's constructor" in caplog.text
    assert build(tmp_path, Eager).state.global_step == 3
    assert "inside the constructor runs the stock way" in caplog.text


def test_running_out_before_stocks_constructor_keeps_the_error(tmp_path):
    class Greedy(Trainer):
        def __init__(self, *args, **kwargs):
            raise torch.OutOfMemoryError("CUDA out of memory, for the teacher")

    leantrainer.patch()
    with pytest.raises(torch.OutOfMemoryError, match="for the teacher"):
        build(tmp_path, Greedy)


def test_a_class_that_is_dropped_frees_what_it_held(tmp_path):
    leantrainer.patch()
    cls = type("Cell", (Trainer,), {"teacher": torch.zeros(1)})
    teacher = weakref.ref(cls.teacher)
    build(tmp_path, cls)
    del cls
    gc.collect()  # our subclass
    gc.collect()  # and then the class
    assert teacher() is None


@pytest.mark.parametrize("bases", [(Trainer,), (Trainer, abc.ABC)], ids=["plain", "abstract"])
def test_writes_to_the_class_reach_the_scripts_own(tmp_path, bases):
    class Counted(*bases):
        weight, runs = 1.0, 0

        @classmethod
        def set_weight(cls, weight):
            cls.weight = weight

    leantrainer.patch()
    trainer = Counted(task("single")[0], arguments(tmp_path))
    trainer.set_weight(0.1)
    type(trainer).runs += 1
    assert (Counted.weight, Counted.runs, trainer.weight) == (0.1, 1, 0.1)
    assert trainer.lean_report() is not None
