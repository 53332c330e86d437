"""Code that goes around the stand-in, and forked children, get right values or a clear error."""

import copy
import gc
import io
import os
import weakref

import psutil
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.utils.dlpack import to_dlpack

from experiments import arguments, task
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.paging import Paging
from leantrainer.report import LeanReport
from paging.paged_runs import paged, trainer_for

pytestmark = [
    pytest.mark.usefixtures("small_buckets"),
    pytest.mark.filterwarnings("ignore:TypedStorage"),
]


def as_data(tensor):
    other = torch.zeros(tensor.shape, device=tensor.device)
    other.data = tensor
    return other


def as_weights(tensor):
    weight = nn.Parameter(torch.zeros(tensor.shape, device=tensor.device))
    nn.utils.vector_to_parameters(tensor.view(-1), [weight])
    return weight


def saved_as_data(tensor):
    torch.save(as_data(tensor), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def over_its_storage(tensor):
    return torch.empty(0, device=tensor.device).set_(tensor.untyped_storage()).view(tensor.shape)


WAYS_AROUND = [
    as_data,
    as_weights,
    saved_as_data,
    lambda tensor: as_data(tensor.t()[2:]).t(),
    lambda tensor: copy.deepcopy(as_data(tensor)),
    lambda tensor: torch.from_dlpack(to_dlpack(tensor)),
    lambda tensor: tensor.share_memory_(),
    lambda tensor: (tensor.is_shared(), tensor)[1],
    lambda tensor: safetensors.torch.load(safetensors.torch.save({"": tensor}))[""],
    over_its_storage,
    lambda tensor: torch.tensor([list(row) for row in tensor]),
]


def count_right_values(tensor):
    expected, count = tensor.clone().cpu(), 0
    assert type(tensor) is PagedTensor and expected.any()
    for way in WAYS_AROUND:
        try:
            found = way(tensor).detach().clone().cpu()
        except RuntimeError as error:
            assert "is paged" in str(error) or "Cannot access data pointer" in str(error)
        else:
            assert torch.equal(found, expected[:, -found.shape[1] :])
            count += 1
    return count


def test_ways_around_a_moment_during_and_after_a_run(tmp_path):
    class Reaches(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            counts.append(count_right_values(optimizer.state[model.lm_head.weight]["exp_avg"]))

    counts = []
    trainer = trainer_for(tmp_path, paged(), callbacks=[Reaches()], max_steps=2)
    trainer.train()
    moment = trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"]
    counts.append(count_right_values(moment))
    if moment.is_cpu:  # there it is the pages themselves
        assert min(counts) >= len(WAYS_AROUND) - 2
        as_data(moment).fill_(3)
        assert (moment == 3).all()


@pytest.mark.parametrize("in_run", [True, False], ids=["during a run", "after it"])
def test_ways_around_a_gradient_that_was_clipped(tmp_path, in_run):
    class Reaches(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            assert model.lm_head.weight.grad.stored.factors.item() < 1
            if in_run:
                count_right_values(model.lm_head.weight.grad)
            raise KeyboardInterrupt

    trainer = trainer_for(tmp_path, paged(), callbacks=[Reaches()], max_grad_norm=0.01)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    gradient = trainer.model.lm_head.weight.grad
    assert gradient.clone().norm() <= 0.01
    count_right_values(gradient)


@pytest.mark.cpu_only("torch refuses a GPU to a forked child")
def test_a_forked_child_cannot_read_or_change_its_parents_state(tmp_path):
    trainer = trainer_for(tmp_path, paged(), max_steps=1)
    trainer.train()
    moment = trainer.optimizer.state[trainer.model.lm_head.weight]["exp_avg"]
    before = moment.clone()
    if not (child := os.fork()):
        refusals = 0
        try:
            for use in (torch.sum, torch.zero_, copy.copy):
                with pytest.raises(RuntimeError, match="a forked child cannot use it"):
                    use(moment)
                refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    assert torch.equal(moment, before)


@pytest.mark.gpu
def test_a_data_loaders_worker_keeps_no_copy_of_the_paged_ram(tmp_path):
    class Looks(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            pages = optimizer.state[model.lm_head.weight]["exp_avg"].stored.pages
            assert not pages.on_disk
            for worker in psutil.Process().children() if state.global_step == 4 else ():
                for region in worker.memory_maps(grouped=False):
                    start, end = (int(edge, 16) for edge in region.addr.split("-"))
                    if start <= pages.array().ctypes.data < end:
                        copied.append(region.private_dirty)

    copied, options = [], {"per_device_train_batch_size": 8, "dataloader_num_workers": 1}
    trainer_for(tmp_path, paged(), callbacks=[Looks()], max_steps=4, **options).train()
    assert copied == [0]


class Unknown(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, Unknown])
def test_paging_leaves_no_cycle_that_holds_weights_or_pages(tmp_path, cls):
    def run():
        args, (model, data) = arguments(tmp_path), task("tied")
        optimizer, paging = cls(model.to(args.device).parameters()), Paging(paged(), LeanReport())
        paging.begin(args, model, optimizer)
        for _ in range(2):
            tokens = data[0]["input_ids"][None].to(args.device)
            with paging.untying():
                model(tokens, labels=tokens).loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
            with paging.readers(args) as readers:
                optimizer.load_state_dict(readers["torch.load"](tmp_path / "optimizer.pt"))
        moment = optimizer.state[model.lm_head.weight]["exp_avg"]
        model.lm_head.weight.detach().add_(moment)
        paging.end()
        return paging, [*map(weakref.ref, (*model.parameters(), optimizer, moment.stored.pages))]

    run()  # a first import keeps its frames
    gc.disable()
    try:
        _, held = run()
        assert not [item for item in held if item() is not None]
    finally:
        gc.enable()


def test_a_paged_trainer_frees_its_weights_without_a_collection(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    trainer_for(tmp_path, paged(), **options).train()
    gc.disable()
    try:
        trainer = trainer_for(tmp_path, paged(), **options)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
        held = [*map(weakref.ref, trainer.model.parameters())]
        del trainer
        assert not [item for item in held if item() is not None]
    finally:
        gc.enable()
