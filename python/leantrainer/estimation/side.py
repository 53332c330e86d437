"""One column of an estimate: what stock's Trainer, or ours, would do with an experiment."""

import functools
import math
from collections.abc import Iterator

from leantrainer.base.sizes import parse_size
from leantrainer.config import LeanConfig
from leantrainer.estimation.counted_steps import CountedSteps
from leantrainer.estimation.dry_run import Setup
from leantrainer.estimation.experiment import Experiment
from leantrainer.estimation.made_up_batches import MadeUpBatches
from leantrainer.estimation.memory_tracker import Usage
from leantrainer.estimation.optimizers import optimizer_named
from leantrainer.estimation.result import RunEstimate
from leantrainer.estimation.search import largest_that_fits, usable
from leantrainer.estimation.splitting import Splitting
from leantrainer.estimation.step_time import StepTime, Traffic, step_time
from leantrainer.estimation.streamed_weights import Streamable, StreamedWeights
from leantrainer.head.heads import find_heads
from leantrainer.ops.accumulator import RING_BYTES
from leantrainer.ops.host_store import DEFAULT_DISK_BYTES
from leantrainer.paging.placement import Placement, place, ram_for_paging, ring_bytes
from leantrainer.schedule.plan import EVERY_LAYER, Schedule, choose

_STEPS_DOWN = 16  # from the whole device's room to none


class Side:
    """Owns the dry run of one trainer, for the length of one estimate. `lean` is None for stock."""

    def __init__(self, experiment: Experiment, lean: LeanConfig | None) -> None:
        self._experiment, self._lean = experiment, lean
        self._arch = experiment.target.gpu_arch
        self.room = experiment.target.capacity
        if lean and lean.memory_limit_bytes is not None:
            self.room = min(self.room, lean.memory_limit_bytes)
        self.advisable = usable(self.room)
        self.batches = MadeUpBatches(experiment.model, experiment.task, experiment.seq_len)
        self.steps = CountedSteps(
            experiment.model_to_train(),
            Setup(lean, self._arch, experiment.dtypes[0]),
            optimizer_named(experiment.optimizer, self._arch is not None),
            self.batches(1, experiment.seq_len),
            experiment.repeats_layers,
            evaluates=experiment.eval_rows > 0,
        )
        self.splitting = Splitting.of(experiment.model, lean)
        self.prediction_bytes = 0
        offload = lean.offload_state if lean else False
        self.may_page = bool(offload)
        self._streamed = StreamedWeights()
        if lean and lean.recover:
            self._streamable = Streamable(self.steps.dry_run.model, self.room, bool(self._arch))
            batch = self.batches(experiment.batch_size, experiment.seq_len)
            size = self._streamable.from_the_start(self.steps.weights, batch, lean.scratch_bytes)
            self._stream(size)
        self._paging = self._place(offload) if self.may_page else None

    def _stream(self, size: int) -> None:
        ram = self._host_share(ram_for_paging(self._experiment.free_ram))
        self._streamed = self._streamable.placed(size, ram)

    @property
    def _ram_beside_weights(self) -> int:
        return self._experiment.free_ram - self._streamed.ram

    def _host_share(self, by_default: int, taken: int = 0) -> int:
        assert self._lean is not None
        if self._lean.host_memory is None:
            return by_default
        budget = parse_size(self._lean.host_memory, "host_memory")
        return min(budget, self._experiment.free_ram) - taken

    def _place(self, offload: bool | str) -> Placement | None:
        experiment, steps = self._experiment, self.steps
        streamed, share = self._streamed, ram_for_paging(self._ram_beside_weights)
        ram = self._host_share(share, streamed.ram) if self._arch else 0
        needs = steps.needs(experiment.accumulation)
        spares_disk = self._arch is not None and self.splitting.recovers
        placement = place(
            needs, self.room - steps.weights + streamed.freed, ram, offload, spares_disk
        )
        return placement if placement.is_paged else None

    def _usage(self, batch_size: int, length: int, schedule: Schedule | None = None) -> Usage:
        experiment, rows = self._experiment, schedule.rows if schedule else batch_size
        if schedule is None and experiment.checkpointing:
            schedule = Schedule(rows, recomputed=EVERY_LAYER)
        accumulates = rows < batch_size or experiment.accumulation > 1
        usage = self.steps.step(self.batches(rows, length), schedule, accumulates, self._paging)
        if experiment.eval_rows:
            at_a_time = (schedule and schedule.layer_rows) or rows
            usage = usage.merged(self._evaluating(min(at_a_time, experiment.eval_rows), length))
        freed = self._streamed.freed
        return usage._replace(weights=usage.weights - freed, peak=usage.peak - freed)

    def _evaluating(self, rows: int, length: int) -> Usage:
        usage, batch_bytes = self.steps.dry_run.evaluate(self.batches(rows, length))
        usage = self.steps.with_paged_state(usage, self._paging)
        total = self.prediction_bytes = batch_bytes * self._experiment.eval_rows // rows
        if self._lean is None:
            # Each batch is joined to a new copy of all that came before.
            held = max(total - batch_bytes, 0)
            kept = 2 * total
            peak = max(usage.peak + held, usage.weights + usage.optimizer + kept)
        else:
            if self._lean.predictions == "lazy":
                self.prediction_bytes = self._kept_when_lazy(total)
            elif self._lean.predictions != "logits":  # next to nothing is left of them
                self.prediction_bytes = 0
            kept = RING_BYTES if self._arch else self._predictions_in_ram()
            peak = usage.peak + kept
        return usage._replace(predictions=kept, peak=peak)

    def _kept_when_lazy(self, logits_bytes: int) -> int:
        """The head's input, and a copy of its weight."""
        for head in find_heads(self.steps.dry_run.model)[-1:]:
            layer = head.module
            return logits_bytes * layer.in_features // layer.out_features + layer.weight.nbytes
        return logits_bytes

    def _predictions_in_ram(self) -> int:
        if self._lean is None:
            return self.prediction_bytes
        return min(self.prediction_bytes, self._ram_for_the_rest())

    def _ram_for_the_rest(self) -> int:
        """For predictions or for offloaded activations."""
        taken = self._streamed.ram + (self._paging.ram if self._paging else 0)
        return self._host_share((self._experiment.free_ram - taken) // 2, taken)

    def least_bytes(self, batch_size: int, length: int, room: int) -> int:
        """The peak on the device under the leanest plan. Above `room`, it pages all that it can."""
        leanest = functools.partial(
            self._usage, batch_size, length, self.splitting.leanest(batch_size)
        )
        peak, chosen = leanest().peak, self._paging
        if peak > room and self.may_page and self.splitting.recovers:
            self._paging = self._place(True)
            if self.has_disk_for_paging:
                peak = min(peak, leanest().peak)
            self._paging = chosen
        return peak

    def _has_disk(self, size: int) -> bool:
        return size <= DEFAULT_DISK_BYTES or bool(self._lean and self._lean.spill_dir)

    @property
    def has_disk_for_paging(self) -> bool:
        return self._paging is None or self._has_disk(self._paging.disk)

    def _schedules(self, usage: Usage) -> Iterator[Schedule]:
        """The trainer's choice, and then what it turns to each time that memory runs out."""
        experiment, splitting, paging = self._experiment, self.splitting, self._paging
        rows, leanest = experiment.batch_size, splitting.leanest(experiment.batch_size)
        sizes = self.steps.sizes(self.batches(rows, experiment.seq_len), rows)
        is_asked = experiment.checkpointing or self.steps.dry_run.checkpoints_itself
        copies = self._streamed.ram or (paging and paging.gradients.paged)  # for each micro-batch
        at_loss = splitting.at_loss and not (is_asked or copies)
        gradients = paging.gradients.device if paging else usage.gradients
        room, chosen = self.room - usage.weights - usage.optimizer, []
        while room > 0 and sizes:
            schedule = choose(
                sizes._replace(loss=usage.logits, gradients=gradients),
                room,
                at_loss,
                splitting.in_layers,
            )
            if schedule not in chosen and not schedule.offloads:
                chosen.append(schedule)
                yield schedule
                if paging and paging.lent:  # inputs go to the host before any room is taken back
                    yield schedule._replace(recomputed=EVERY_LAYER, offloads=True)
            room -= self.room // _STEPS_DOWN
        while splitting.at_loss and rows > 1:
            rows = (rows + 1) // 2
            yield Schedule(rows, recomputed=EVERY_LAYER if is_asked else 0)
        yield leanest

    def _may_fit(self) -> bool:
        """A whole batch can take less than the leanest plan, but only by the gradients."""
        rows, length = self._experiment.batch_size, self._experiment.seq_len
        usage = self._usage(rows, length, self.splitting.leanest(rows))
        return usage.peak - usage.gradients <= self.room

    def _on_device(self) -> RunEstimate:
        rows, length = self._experiment.batch_size, self._experiment.seq_len
        usage = self._usage(rows, length)
        largest = largest_that_fits(
            lambda n: self._usage(n, length).peak, self.advisable, rows, self.batches.most_rows
        )
        if usage.peak > self.room and self.splitting.recovers and self._may_fit():
            for schedule in self._schedules(usage):
                if (peak := self._usage(rows, length, schedule).peak) <= self.room:
                    words = schedule.describe(rows)
                    return RunEstimate(usage, True, largest, words, peak, schedule=schedule)
        return RunEstimate(usage, usage.peak <= self.room, largest)

    def _with_copies(self, outlook: RunEstimate) -> RunEstimate:
        """What the trainer turns to last: offloading, then cutting rows, then streaming."""
        rows, length = self._experiment.batch_size, self._experiment.seq_len
        offloading = self.splitting.leanest(rows)._replace(offloads=True)
        cutting = offloading._replace(cuts_length=self.splitting.in_layers)
        for schedule in (offloading, cutting):
            if (peak := self._usage(rows, length, schedule).peak) <= self.room:
                break
        else:
            before = self._streamed
            self._stream(self._streamable.to_free(before.freed + peak - self.room))
            if (peak := self._usage(rows, length, schedule).peak) > self.room:
                self._streamed = before
                return outlook._replace(recovery_bytes=peak)
        return outlook._replace(
            fits=True, recovery=schedule.describe(rows), recovery_bytes=peak, schedule=schedule
        )

    def _plan(self) -> RunEstimate:
        outlook = self._on_device()
        while not outlook.fits and self._paging and self._paging.lent:
            self._paging = self._paging.taking_back()
            outlook = self._on_device()
        if outlook.fits:
            return outlook
        rows, length = self._experiment.batch_size, self._experiment.seq_len
        if self.least_bytes(rows, length, self.room) <= self.room:
            self._paging = self._place(True)  # as a last resort the trainer pages all that it can
            return self._on_device()
        if not self.splitting.recovers:
            return outlook
        outlook = self._with_copies(outlook)
        if not outlook.fits and self.may_page:
            chosen, self._paging = self._paging, self._place(True)
            if (paged := self._with_copies(outlook)).fits:
                return paged
            self._paging = chosen
        return outlook

    def _offloaded(self, schedule: Schedule, needed: int) -> tuple[int, int]:
        """The bytes of the activations on the host, and the peak on the device."""
        shape = self._experiment.batch_size, self._experiment.seq_len
        held = self._usage(*shape, schedule._replace(offloads=False)).peak
        if self._paging and self._paging.lent:  # they go only as the room runs out
            needed = min(held, self.room)
        return held - needed, needed

    def _time(self, schedule: Schedule, paging: Placement | None, sent: Traffic) -> StepTime | None:
        experiment, streamed = self._experiment, self._streamed
        if self._lean is None or "input_ids" not in self.batches(1, experiment.seq_len):
            return None
        passes = experiment.accumulation * math.ceil(experiment.batch_size / schedule.rows)
        reads = 2 * passes + (2 if streamed.are_trained else 0)
        on_disk = paging.moved_on_disk if paging else 0
        in_ram = paging.moved - on_disk if paging else 0
        weights = Traffic(reads * streamed.ram, reads * streamed.files)
        others = Traffic(in_ram + 2 * passes * sent.ram, on_disk + 2 * passes * sent.disk)
        return step_time(experiment, self.steps.dry_run.model, schedule, weights, others)

    def outlook(self) -> RunEstimate:
        experiment, outlook = self._experiment, self._plan()
        needed, rows = outlook.recovery_bytes or outlook.usage.peak, experiment.batch_size
        is_asked = experiment.checkpointing or self.steps.dry_run.checkpoints_itself
        schedule = outlook.schedule or Schedule(rows, recomputed=EVERY_LAYER if is_asked else 0)
        paging, streamed, sent = self._paging, self._streamed, 0
        if paging and (schedule.layer_rows or schedule.rows < rows or schedule.cuts_length):
            paging = paging.widened()
        if schedule.offloads:
            sent, needed = self._offloaded(schedule, needed)
        sent_to_ram = min(sent, self._ram_for_the_rest()) if sent and self._arch else 0
        ram = self._predictions_in_ram()
        disk = sent - sent_to_ram + (paging.disk if paging else 0)
        disk += streamed.files if streamed.are_trained or not self._arch else 0
        outlook = outlook._replace(
            fits=outlook.fits and self._has_disk(disk),  # predictions would turn lazy
            disk_bytes=disk + self.prediction_bytes - ram,
            paging=paging,
            streamed=streamed if streamed.size else None,
            offloaded_bytes=sent,
        )
        if self._arch is None:
            return outlook._replace(ram_bytes=needed)
        ram += (
            streamed.ram + sent_to_ram + (paging.ram + ring_bytes(paging.bucket) if paging else 0)
        )
        fits = outlook.fits and ram <= experiment.free_ram
        time = self._time(schedule, paging, Traffic(sent_to_ram, sent - sent_to_ram))
        return outlook._replace(
            fits=fits, gpu_bytes=needed, ram_bytes=ram, step_time=time if fits else None
        )
