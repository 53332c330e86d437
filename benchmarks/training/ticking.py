"""What every benchmark that runs a Trainer shares: quiet arguments, and a tick for each step."""

from typing import Any

from benchmarks.harness.turns import Clock, Result

COMPARED_STEPS = 6  # training amplifies rounding


def quiet_arguments(clock: Clock) -> dict[str, Any]:
    return {
        "output_dir": clock.folder,
        "max_steps": clock.steps,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": clock.place.type == "cpu",
        "dataloader_pin_memory": clock.place.type == "cuda",
    }


def _plan(trainer: Any) -> str:
    if not hasattr(trainer, "lean_report"):
        return ""
    report = trainer.lean_report()
    plans = [recovery.plan for recovery in report.recoveries[-1:]]
    plans += ["skipped tokens"] * bool(report.skipped)
    stock_parts = sorted({fallback.part for fallback in report.fallbacks})
    return ", ".join(plans + [f"{part} as stock" for part in stock_parts])


def train(
    trainer: Any,
    clock: Clock,
    cap: int = 0,
    compared_steps: int = COMPARED_STEPS,
    names: tuple[str, ...] = ("loss", "grad_norm"),
) -> None:
    """The figures are those `names` in the logs of the first steps."""
    import transformers

    names = ("loss",) if trainer.args.fp16 else names  # scaled gradients may overflow

    def result() -> Result:
        logs = trainer.state.log_history[:compared_steps]
        return Result([log[name] for log in logs for name in names], _plan(trainer))

    class Ticks(transformers.TrainerCallback):
        def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            if "loss" in logs:  # and not the run's summary
                clock.tick(result)

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(Ticks())
    clock.start(cap, held=sum(weight.nbytes for weight in trainer.model.parameters()))
    trainer.train()
