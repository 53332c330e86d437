"""Each private name in compat/ exists, and still means what we take it to mean."""

import inspect
import re

import accelerate
import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.trainer_pt_utils import LengthGroupedSampler

from experiments import GROUPED_BY_LENGTH, LENGTH, arguments, task
from leantrainer.compat import evaluation_loop, hugging_face, paging, pytorch
from leantrainer.compat.features import NEEDS, Feature, find, unsupported_reason

COVERED = {"_use_kernels", "_kernel_funcs", "_kernel_repo"}  # by test_hub_kernels.py
COVERED |= {"_load_optimizer_and_scheduler", "_load_best_model", "_save_checkpoint"}  # tests/optim
COVERED |= {"_get_output_dir", "safe_save_file", "_disabled_torch_function_impl"}  # likewise
COVERED |= {"_make_subclass"}  # likewise
COVERED |= {"_has_unfinished_sequences", "_prepare_generation_config"}  # test_generation.py
COVERED |= {"_sample", "_beam_search"}  # likewise
COVERED |= {"_swap_tensor_impl"}  # tests/streaming


def covers(*names):
    COVERED.update(names)
    return lambda test: test


def test_each_name_has_a_test_of_its_meaning():
    paths = {path for paths in NEEDS.values() for path in paths}
    assert {
        path for path in paths if not COVERED.intersection(re.split("[.:]", path)[-2:])
    } == set()


@pytest.mark.parametrize("feature", Feature, ids=lambda feature: feature.name)
def test_each_name_exists(feature):
    if feature is Feature.HUB_KERNELS:
        pytest.importorskip("kernels", minversion="0.19")
    assert NEEDS[feature]
    assert unsupported_reason(feature) is None


@pytest.mark.parametrize(
    "path", ["torch._gone", "torch.nn.Module()._gone", "torch.nn.Module.compile:_gone", "gone.too"]
)
def test_a_missing_name_is_not_found(path):
    assert find(path) is None


@covers("tree_map_only", "tree_map", "tree_leaves", "tree_flatten", "tree_unflatten")
def test_trees():
    tree = {"a": [1, 2.0], "b": (3,)}
    leaves, shape = pytorch.tree_flatten(tree)
    assert leaves == pytorch.tree_leaves(tree) == [1, 2.0, 3]
    assert pytorch.tree_unflatten(leaves, shape) == tree
    assert pytorch.tree_map(str, tree) == {"a": ["1", "2.0"], "b": ("3",)}
    assert pytorch.tree_map_only(int, str, tree) == {"a": ["1", 2.0], "b": ("3",)}


@covers("_version", "_base")
def test_a_view_has_a_base_and_shares_its_version():
    tensor = torch.zeros(4)
    view, before = tensor[1:], pytorch.version_of(tensor)
    assert pytorch.base_of(view) is tensor and pytorch.base_of(tensor) is None
    view.add_(1)
    assert pytorch.version_of(tensor) == before + 1


@covers("_top_saved_tensors_default_hooks", "_get_current_function_mode_stack")
def test_the_hooks_and_modes_in_force_are_found():
    assert pytorch.saved_tensor_hooks() is None and not pytorch.function_modes()
    with torch.autograd.graph.saved_tensors_hooks(str, repr), torch.device("cpu"):
        assert pytorch.saved_tensor_hooks() == (str, repr)
        assert [mode.device.type for mode in pytorch.function_modes()] == ["cpu"]


@covers("_make_wrapper_subclass", "DisableTorchFunctionSubclass")
def test_a_wrapper_subclass_has_a_shape_and_can_be_bypassed():
    class Wrapper(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: "function")
        __torch_dispatch__ = classmethod(lambda *_: torch.tensor(7))

    wrapper = pytorch.make_wrapper_subclass(Wrapper, (2**20, 2**20), dtype=torch.float16)
    assert torch.neg(wrapper) == "function"
    with pytorch.subclasses_off():
        assert (wrapper.shape, wrapper.dtype) == ((2**20, 2**20), torch.float16)
        assert torch.neg(wrapper) == 7


@covers("_amp_foreach_non_finite_check_and_unscale_")
def test_unscaling_multiplies_in_place_and_flags_what_is_not_finite():
    gradients, found = [torch.tensor([4.0]), torch.tensor([torch.inf])], torch.zeros(())
    paging.UNSCALE(gradients, found, torch.tensor(0.25))
    assert (gradients[0].item(), found.item()) == (1.0, 1.0)


@covers("_are_functorch_transforms_active")
def test_func_transforms_are_seen():
    seen = [pytorch.in_func_transform()]
    torch.func.vmap(lambda row: seen.append(pytorch.in_func_transform()) or row)(torch.ones(2))
    assert seen == [False, True]


@covers("_SetExcludeDispatchKeyGuard", "AutogradFunctionality")
def test_autograd_can_be_excluded_and_let_in_again():
    weight = torch.ones(2, requires_grad=True)
    with pytorch.exclude_key(pytorch.AUTOGRAD_KEY, True):
        assert not (weight * 2).requires_grad
        with pytorch.exclude_key(pytorch.AUTOGRAD_KEY, False):
            assert (weight * 2).requires_grad


@covers("_DDPSink")
def test_the_sink_names_its_node_and_passes_tensors_on():
    model, tensor = nn.Module(), torch.ones(2, requires_grad=True)
    model._ddp_sink_clone = True
    (output,) = nn.parallel.distributed._DDPSink.apply(lambda: model, tensor)
    assert type(output.grad_fn).__name__ == pytorch.DDP_SINK
    assert torch.equal(output, tensor)


@covers("TorchDispatchMode", "_disable_current_modes", "_unsafe_view", "_to_copy")
def test_a_dispatch_mode_sees_operations_until_it_is_turned_off():
    class Watch(pytorch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, tensor = [], torch.ones(2, 3).T
    with Watch():
        tensor.reshape(6).double()
        with pytorch.dispatch_modes_off():
            tensor.neg()
    assert seen == [torch.ops.aten.clone.default, pytorch.UNSAFE_VIEW, pytorch.TO_COPY]


@covers("DisableTorchFunction")
def test_function_modes_can_be_turned_off():
    with torch.device("meta"):
        with pytorch.torch_functions_off():
            assert not torch.ones(1).is_meta
        assert torch.ones(1).is_meta


@covers("_schema")
def test_a_schema_tells_what_an_operation_writes():
    assert pytorch.schema_of(torch.ops.aten.add_.Tensor).is_mutable
    assert not pytorch.schema_of(torch.ops.aten.add.Tensor).is_mutable


@covers("_BatchNorm", "_NormBase")
def test_the_families_of_norms():
    norms = nn.BatchNorm2d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2), nn.LayerNorm(2)
    assert [isinstance(norm, pytorch.BatchNorm) for norm in norms] == [True, True, False, False]
    assert [isinstance(norm, pytorch.RunningNorm) for norm in norms] == [True, True, True, False]


@covers("_non_persistent_buffers_set")
def test_transient_buffers():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert pytorch.transient_buffers(module) == {"cache"}


@covers("_compiled_call_impl")
def test_where_compiled_code_is_kept():
    module = nn.Identity()
    assert getattr(torch.compile(module, backend="eager"), pytorch.COMPILED_MODEL) is module
    vars(module)[pytorch.COMPILED_CALL] = lambda _: "compiled"
    assert module(0) == "compiled"


@covers("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
def test_where_hooks_are_kept():
    module = nn.Identity()
    module.register_forward_hook(min)
    module.register_forward_pre_hook(max)
    module.register_full_backward_hook(any)
    module.register_full_backward_pre_hook(all)
    found = [list(vars(module)[name].values()) for name in pytorch.HOOKS]
    assert found == [[min], [max], [any], [all]]


@covers("_replicate_for_data_parallel")
def test_a_replica_shares_attributes_and_is_marked():
    module = nn.Identity()
    module.mark = object()
    replica = getattr(module, pytorch.REPLICATE)()
    assert replica is not module and replica.mark is module.mark
    assert getattr(replica, pytorch.IS_REPLICA) and not hasattr(module, pytorch.IS_REPLICA)
    assert find(f"torch.nn.parallel.replicate:{pytorch.REPLICATE}")


@covers("scatter_gather", "Gather")
def test_data_parallel_gathers_through_our_wrapper():
    parts = torch.ones(1), torch.zeros(1)
    with pytorch.gather_wrapped(lambda _, *given: given):
        gathered = nn.parallel.gather([{"logits": part} for part in parts], 5, dim=0)
    assert gathered == {"logits": (5, 0, *parts)}


@covers("_load_from_checkpoint", "_maybe_log_save_evaluate")
def test_when_the_trainer_loads_and_when_it_has_stepped(tmp_path):
    model, data = task("single")
    args, events = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1), []
    transformers.Trainer(model, args, train_dataset=data).train()
    trainer = transformers.Trainer(task("single")[0], args, train_dataset=data)

    def watch(name):
        def watched(*args, **kwargs):
            events.append((name, trainer.state.global_step, trainer.control.should_save))
            return method(*args, **kwargs)

        method = getattr(trainer, name)
        setattr(trainer, name, watched)

    for name in (hugging_face.LOAD_CHECKPOINT, hugging_face.AFTER_STEP, "get_train_dataloader"):
        watch(name)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert [event[0] for event in events[:2]] == [
        hugging_face.LOAD_CHECKPOINT,
        "get_train_dataloader",
    ]
    assert events[2] == (hugging_face.AFTER_STEP, 2, True)
    for name, position in ((hugging_face.AFTER_STEP, 3), ("_save_checkpoint", 1)):
        method = getattr(transformers.Trainer, name)
        assert list(inspect.signature(method).parameters)[1 + position] == "trial"


@covers("_get_eval_sampler", "_get_num_items_in_batch", "_prepare_inputs")
def test_the_trainers_sampler_count_and_inputs(tmp_path):
    model, data = task("causal")
    args = arguments(tmp_path, **GROUPED_BY_LENGTH)
    trainer = transformers.Trainer(model, args)
    assert isinstance(getattr(trainer, hugging_face.EVAL_SAMPLER)(data), LengthGroupedSampler)
    setattr(trainer, hugging_face.EVAL_SAMPLER, lambda _: None)
    batch = next(iter(trainer.get_test_dataloader(data)))
    assert batch["input_ids"].tolist() == [item["input_ids"].tolist() for item in data[:4]]
    labels = torch.arange(LENGTH).masked_fill(torch.arange(LENGTH) < 4, -100)[None]
    count = getattr(trainer, hugging_face.COUNT_ITEMS)([{"labels": labels}] * 2, args.device)
    assert count == 2 * (LENGTH - 4)
    prepared = getattr(trainer, hugging_face.PREPARE_INPUTS)({"labels": labels})["labels"]
    assert prepared.device.type == args.device.type and prepared.tolist() == labels.tolist()
    assert all(callable(getattr(trainer, name)) for name in hugging_face.LOADER_PARTS)


@covers("_from_config")
def test_a_model_is_built_from_its_config():
    model = task("causal")[0]
    built = getattr(type(model), hugging_face.FROM_CONFIG)(model.config, dtype=torch.float16)
    assert type(built) is type(model) and built.dtype == torch.float16


@covers("_optimizers", "_original_forward")
def test_what_an_accelerator_keeps():
    accelerator, model = accelerate.Accelerator(), nn.Linear(2, 2)
    optimizer = accelerator.prepare_optimizer(torch.optim.SGD(model.parameters()))
    assert getattr(accelerator, hugging_face.OPTIMIZERS) == [optimizer]
    vars(model)[hugging_face.UNWRAPPED_FORWARD] = model.forward
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert hugging_face.UNWRAPPED_FORWARD not in vars(model)


@covers("_hf_hook", "_old_forward")
def test_a_device_hook_calls_the_forward_in_its_slot():
    module, hook = nn.Identity(), ModelHook()
    assert hugging_face.forward_slot(module) == "forward"
    add_hook_to_module(module, hook)
    assert getattr(module, hugging_face.DEVICE_HOOK) is hook
    assert hugging_face.forward_slot(module) == hugging_face.HOOKED_FORWARD
    vars(module)[hugging_face.HOOKED_FORWARD] = lambda _: "ours"
    assert module(0) == "ours"


def test_the_evaluation_loop_and_the_attention_chooser_are_recognised():
    assert evaluation_loop.unrecognised_loop(transformers.Trainer.evaluation_loop) is None
    assert callable(getattr(*hugging_face.GQA_CHOOSER))


@covers("_buffers", "_parameters", "_modules")
def test_a_modules_members():
    module = nn.Sequential(nn.BatchNorm1d(2))
    names = pytorch.BUFFERS, *pytorch.MEMBERS
    buffers, weights, children = (vars(module[0])[name] for name in names)
    assert (buffers, weights) == (
        dict(module[0].named_buffers()),
        dict(module[0].named_parameters()),
    )
    assert not children and vars(module)[names[2]] == {"0": module[0]}


@covers("_current_autograd_node", "_sequence_nr")
def test_the_running_node_and_the_order_of_nodes():
    first = torch.ones(2, requires_grad=True).sin()
    second, seen = first.cos(), []
    second.grad_fn.register_prehook(lambda _: seen.append(pytorch.running_node()))
    second.sum().backward()
    assert seen == [second.grad_fn] and pytorch.running_node() is None
    assert pytorch.sequence_number_of(first.grad_fn) < pytorch.sequence_number_of(second.grad_fn)


@covers("_set_sequence_nr")
def test_a_node_can_be_made_to_run_as_soon_as_it_is_ready():
    class Early(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda _, upstream: order.append("early") or upstream)

    leaf, order = torch.ones(2, requires_grad=True), []
    early, late = Early.apply(leaf), leaf.sin()
    late.register_hook(lambda _: order.append("late"))
    paging.run_when_ready(early.grad_fn)
    (early + late).sum().backward()
    assert order == ["early", "late"]


@covers(*(f"_global{name}" for name in pytorch.HOOKS), "_post_accumulate_grad_hooks")
def test_global_hooks_and_gradient_hooks_are_found():
    with nn.modules.module.register_module_forward_hook(print):
        assert list(pytorch.global_hooks()) == [print]
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    assert pytorch.gradient_hooks([weight]) == [print, repr]


@covers("_current_graph_task_id")
def test_backward_has_a_task():
    tasks, leaf = [pytorch.graph_task()], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: tasks.append(pytorch.graph_task()))
    leaf.sum().backward()
    assert tasks[0] == -1 < tasks[1]


@covers("_get_current_graph_task_keep_graph")
def test_backward_tells_whether_it_keeps_the_graph():
    answers, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: answers.append(pytorch.keeps_graph()))
    total = leaf.sum()
    total.backward(retain_graph=True)
    total.backward()
    assert answers == [True, False]


@covers("_storage_Use_Count", "_cdata")
@pytest.mark.parametrize("take", [lambda w: w.data, lambda w: w.detach().numpy()])
def test_an_alias_is_counted(take):
    weight = torch.nn.Parameter(torch.ones(2))
    alias = take(weight)
    assert pytorch.has_alias(weight)
    del alias
    assert not pytorch.has_alias(weight)


@covers("_loss_function")
def test_where_a_model_keeps_a_loss_that_it_is_given():
    model = task("causal")[0]
    model.loss_function = print
    assert vars(model)[hugging_face.LOSS_FUNCTION] is print


@covers("_will_engine_execute_node")
def test_backward_tells_which_leaves_it_will_add_to():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    product, answers = first * second, []
    node = product.grad_fn.next_functions[0][0]
    product.register_hook(lambda _: answers.append(pytorch.will_accumulate(node)))
    product.backward(retain_graph=True)
    product.backward(inputs=[second], retain_graph=True)
    torch.autograd.grad(product, first)
    assert answers == [True, False, False]


@covers("_set_throw_on_mutable_data_ptr")
def test_a_tensor_can_refuse_its_memory():
    pytorch.refuse_memory(tensor := torch.ones(1))
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(tensor)


@covers("_attn_implementation")
def test_a_registered_attention_is_found():
    model = task("causal", attn_implementation="sdpa")[0]
    assert hugging_face.attention_function(model).__name__ == "sdpa_attention_forward"


@covers("_prepare_input")
def test_each_input_is_prepared(tmp_path):
    trainer = transformers.Trainer(task("single")[0], arguments(tmp_path))
    setattr(trainer, hugging_face.INPUT_STEPS[1], lambda value: {"prepared": value})
    assert "prepared" in getattr(trainer, hugging_face.INPUT_STEPS[0])({"labels": 0})


@covers("_get_current_dispatch_mode")
def test_the_innermost_dispatch_mode():
    with FlopCounterMode(display=False):
        assert isinstance(pytorch.innermost_dispatch_mode(), pytorch.DispatchMode)
    assert pytorch.innermost_dispatch_mode() is None
