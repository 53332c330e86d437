"""What paging costs a step on a T4, beside torchao's CPU offload and bitsandbytes' paged AdamW."""

import argparse
from typing import NamedTuple

from benchmarks.harness.tables import Row, publish
from benchmarks.modelled.roofline import T4
from benchmarks.training.architectures import T4_BYTES
from leantrainer.paging.placement import Needs, place, ram_for_paging

GIB = 2**30
# name -> (parameters, those of the embedding, the tokens that were counted to pass a layer whole)
MODELS = {
    "Qwen2.5-1.5B": (1_543_714_304, 151_936 * 1536, 8192),
    "Qwen2.5-3B": (3_085_938_688, 151_936 * 2048, 0),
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


def ours(
    parameters: int, largest: int, ram: int, backward: float, rates: Rates, is_whole: bool
) -> Cost:
    """Gradients are narrow only if the layers take the batch whole."""
    needs = Needs(
        gradients=4 * parameters,
        state=8 * parameters,
        largest=4 * largest,
        activations=2 * (parameters - largest),
        narrow=4 * (parameters - largest),
        is_sliced=True,
    )
    placed = place(needs, T4_BYTES - 4 * parameters, ram_for_paging(ram), spares_disk=True)
    if not is_whole:
        placed = placed.widened()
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


def modelled(name: str, ram: int, tokens: int, rates: Rates) -> Row:
    parameters, largest, most_whole = MODELS[name]
    # Products alone, with each layer computed twice, since these activations fit no other way.
    unpaged = 8 * parameters * tokens / (T4.peak_flops * T4.flops_share)
    backward = unpaged * 3 / 4
    row = {"Model and RAM": f"{name}, {ram / GIB:.0f} GiB"}
    for contender, cost in {
        "leantrainer": ours(parameters, largest, ram, backward, rates, tokens <= most_whole),
        "torchao's CPU offload": torchao(parameters, backward, rates),
        "bitsandbytes' 32-bit paged AdamW": bitsandbytes(parameters, rates),
    }.items():
        if cost is None:
            row[contender] = "Its gradients do not fit the GPU"
        elif cost.ram > ram:
            row[contender] = f"Needs {cost.ram / GIB:.0f} GiB of RAM"
        else:
            row[contender] = f"{cost.moved / GIB:.1f} GiB, {1 + cost.seconds / unpaged:.2f} times"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384, help="in a step")
    for rate, default in (("pcie", 12.0), ("host-copy", 10.0), ("disk", 0.2)):
        parser.add_argument(f"--{rate}", type=float, default=default, help="assumed GB/s")
    options = parser.parse_args()
    rates = Rates(options.pcie * 1e9, options.host_copy * 1e9, options.disk * 1e9)
    print(f"Modelled, not measured: a T4 at {options.tokens:,} tokens a step")
    rows = [modelled(name, ram * GIB, options.tokens, rates) for name, ram in CASES]
    publish("modelled-paging", rows)


if __name__ == "__main__":
    main()
