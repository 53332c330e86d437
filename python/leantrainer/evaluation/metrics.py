"""What surrounds one call of compute_metrics on predictions that are too large to copy in RAM."""

import contextlib
from collections.abc import Iterator

from leantrainer.base import host
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.evaluation.storage import LIKELY_COPIES, Storage
from leantrainer.ops.temporaries import SpillingTensors, spilling_arrays
from leantrainer.report import Fallback


@contextlib.contextmanager
def room_for_metrics(storage: Storage) -> Iterator[None]:
    available = host.available_memory()
    is_large = storage.heads or storage.disk_bytes
    if not is_large and LIKELY_COPIES * storage.memory_bytes < available:
        yield
        return
    from leantrainer.evaluation.lazy.conversions import converting  # most runs need none

    budget, folder = storage.budget, storage.accumulator.spill_dir
    with contextlib.ExitStack() as stack:
        memory = min(
            max(budget.ram - storage.memory_bytes, 0), available // (2 * host.local_processes())
        )
        stack.enter_context(spilling_arrays(memory, folder, budget.disk - storage.disk_bytes))
        stack.enter_context(converting(has_lazy=bool(storage.heads)))
        if cause := unsupported_reason(Feature.COUNTING):
            storage.report.add_fallback(Fallback("torch's copies of the predictions", cause))
        else:
            stack.enter_context(SpillingTensors())
        for head in storage.heads:
            stack.enter_context(head.held())
        try:
            yield
            for head in storage.heads:
                head.raise_if_spoiled()
        except MemoryError:
            if not storage.heads:
                storage.report.add_note(
                    "compute_metrics made a copy of the predictions that fits neither RAM nor the "
                    "disk. LeanConfig(predictions='lazy') needs no such copy."
                )
            raise
