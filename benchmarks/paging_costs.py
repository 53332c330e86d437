"""What paging costs a step, beside torchao's CPU offload and bitsandbytes' paged AdamW.

python benchmarks/paging_costs.py          # modelled, for a T4
python benchmarks/paging_costs.py --run    # each contender that can run here, on a small Llama
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from leantrainer.base.host import default_spill_dir
from leantrainer.ops.pages import HostSpace
from leantrainer.paging.pager import Pager
from leantrainer.paging.placement import Needs, place, ram_for_paging
from roofline import T4

GIB = 2**30
T4_BYTES = int(14.5 * GIB)
# name -> (parameters, those of the embedding)
MODELS = {
    "Qwen2.5-1.5B": (1_543_714_304, 151_936 * 1536),
    "Qwen2.5-3B": (3_085_938_688, 151_936 * 2048),
}
CASES = [("Qwen2.5-1.5B", 9), ("Qwen2.5-1.5B", 29), ("Qwen2.5-3B", 29)]  # with GiB of RAM


class Rates(NamedTuple):
    """Assumed, in bytes a second."""

    pcie: float  # each way, and both at once
    host_copy: float
    disk: float


class Cost(NamedTuple):
    moved: int
    ram: int
    disk: int
    seconds: float  # that the step waits


def ours(parameters: int, largest: int, ram: int, backward: float, rates: Rates) -> Cost:
    needs = Needs(
        gradients=4 * parameters,
        state=8 * parameters,
        largest=4 * largest,
        activations=2 * (parameters - largest),
    )
    placed = place(needs, T4_BYTES - 4 * parameters, ram_for_paging(ram))
    gradients, state = placed.gradients.paged, placed.state.paged
    leaving = gradients / min(rates.pcie, rates.host_copy)
    # One thread of the host feeds both rings, and waits for the disk.
    in_step = max((gradients + state) / rates.pcie, (gradients + 2 * state) / rates.host_copy)
    seconds = max(leaving - backward, 0) + in_step + placed.moved_on_disk / rates.disk
    return Cost(placed.moved, placed.ram, placed.disk, seconds)


def torchao(parameters: int, backward: float, rates: Rates) -> Cost:
    """Gradients go down and weights come up. The CPU's AdamW reads 16 bytes and writes 12."""
    leaving, updating = 4 * parameters / rates.pcie, 28 * parameters / (2 * rates.host_copy)
    seconds = max(leaving - backward, 0) + max(updating, leaving)
    return Cost(8 * parameters, 16 * parameters, 0, seconds)


def bitsandbytes(parameters: int, rates: Rates) -> Cost | None:
    """Gradients stay on the GPU. At best, only the state that does not fit beside them moves."""
    room = T4_BYTES - 8 * parameters
    paged = 8 * parameters - room
    return Cost(2 * paged, paged, 0, paged / rates.pcie) if room > 0 else None


def modelled(name: str, ram: int, tokens: int, rates: Rates) -> Iterator[str]:
    parameters, largest = MODELS[name]
    # Products alone, with each layer computed twice, since these activations fit no other way.
    unpaged = 8 * parameters * tokens / (T4.peak_flops * T4.flops_share)
    backward = unpaged * 3 / 4
    yield f"{name} with {ram / GIB:.0f} GiB of RAM: an unpaged step is {unpaged:.1f} s"
    for contender, cost in {
        "leantrainer": ours(parameters, largest, ram, backward, rates),
        "torchao": torchao(parameters, backward, rates),
        "bitsandbytes": bitsandbytes(parameters, rates),
    }.items():
        if cost is None:
            yield f"  {contender:<13} its gradients do not fit the GPU"
            continue
        sizes = "moves {:.1f} GiB, RAM {:.1f} GiB, disk {:.1f} GiB".format(
            *(size / GIB for size in cost[:3])
        )
        outcome = "does not fit" if cost.ram > ram else f"{1 + cost.seconds / unpaged:.2f} times"
        yield f"  {contender:<13} {sizes}: {outcome}"


class Crossings(TorchDispatchMode):
    """Counts the bytes that PyTorch copies between devices."""

    moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[0].device != args[1].device:
            self.moved += args[0].nbytes
        return func(*args, **kwargs or {})


Contender = tuple[Any, Callable[[], int]]  # an optimizer, and the bytes that it has moved unseen


def _unpaged(weights: list[torch.Tensor], _: contextlib.ExitStack) -> Contender:
    return torch.optim.AdamW(weights, fused=True), lambda: 0


def _leantrainer(weights: list[torch.Tensor], stack: contextlib.ExitStack) -> Contender:
    optimizer, device = torch.optim.AdamW(weights, fused=True), weights[0].device
    size = sum(weight.nbytes for weight in weights)
    ram = 0 if device.type == "cpu" else 3 * size
    placed = place(Needs(gradients=size, state=2 * size, largest=0), 4 * size, ram, offload=True)
    pager = Pager(optimizer, device, placed, HostSpace(ram, default_spill_dir(None)))
    stack.callback(pager.close)
    return optimizer, lambda: pager.queue.sent + pager.queue.fetched


def _torchao(weights: list[torch.Tensor], _: contextlib.ExitStack) -> Contender:
    from torchao.optim import CPUOffloadOptimizer

    return CPUOffloadOptimizer(weights, torch.optim.AdamW, offload_gradients=True), lambda: 0


def _bitsandbytes(weights: list[torch.Tensor], _: contextlib.ExitStack) -> Contender:
    from bitsandbytes.optim import PagedAdamW32bit

    if not weights[0].is_cuda or _is_virtual():
        raise RuntimeError("it pages through CUDA's managed memory, which needs a real GPU")
    return PagedAdamW32bit(weights), lambda: 0  # the driver moves its pages, uncounted


def _is_virtual() -> bool:
    return "cuda_sim.virtual_gpu" in sys.modules


CONTENDERS = {
    "unpaged": _unpaged,
    "leantrainer": _leantrainer,
    "torchao": _torchao,
    "bitsandbytes": _bitsandbytes,
}


def measured(name: str, hidden: int, tokens: int, steps: int = 3) -> tuple[int, float]:
    """Bytes moved in a step, and its median seconds."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = transformers.LlamaConfig(
        vocab_size=4 * hidden,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=2,
        num_attention_heads=hidden // 64,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    length = min(tokens, 256)
    ids = torch.randint(config.vocab_size, (tokens // length, length), device=device)

    def step() -> float:
        start = time.perf_counter()
        with torch.autocast(device.type, enabled=device.type == "cuda"):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    with contextlib.ExitStack() as stack:
        optimizer, moved = CONTENDERS[name](list(model.parameters()), stack)
        step()
        before = moved()
        with Crossings() as crossings:
            step()
        return crossings.moved + moved() - before, statistics.median(step() for _ in range(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true", help="run a small Llama, and model nothing")
    parser.add_argument("--hidden", type=int, default=256, help="that Llama's width")
    parser.add_argument("--tokens", type=int, default=16_384, help="in a step")
    for rate, default in (("pcie", 12.0), ("host-copy", 10.0), ("disk", 0.2)):
        parser.add_argument(f"--{rate}", type=float, default=default, help="assumed GB/s")
    options = parser.parse_args()
    if not options.run:
        rates = Rates(options.pcie * 1e9, options.host_copy * 1e9, options.disk * 1e9)
        print(f"Modelled, not measured: a T4 at {options.tokens:,} tokens a step")
        for name, ram in CASES:
            print("\n".join(modelled(name, ram * GIB, options.tokens, rates)))
        return
    for name in CONTENDERS:
        try:
            moved, seconds = measured(name, options.hidden, options.tokens)
        except (AssertionError, ImportError, RuntimeError) as error:
            print(f"{name:<13} did not run: {str(error).splitlines()[0]}")
            continue
        timing = "simulated, so not timed" if _is_virtual() else f"{seconds:.3f} s"
        print(f"{name:<13} moves {moved / 2**20:.1f} MiB, {timing}")


if __name__ == "__main__":
    main()
