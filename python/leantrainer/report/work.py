"""The work that a trainer skipped, and the work that it added, against stock."""

from dataclasses import dataclass


@dataclass
class Work:
    """Over the trainer's whole life."""

    positions: int = 0  # of text, that were given to a model
    skipped_positions: int = 0
    latest_share: float = 1.0  # of the latest batch's positions, that were computed
    batches: int = 0  # in training, since the layers were first measured
    # The share of each of those batches' layers that ran again in backward, summed.
    recomputed: float = 0.0
    stock_recomputed: float = 0.0

    def add_positions(self, positions: int, skipped: int) -> None:
        self.positions += positions
        self.skipped_positions += skipped
        self.latest_share = 1 - skipped / max(positions, 1)

    def add_batch(self, recomputed: float, stock_recomputes: bool) -> None:
        self.batches += 1
        self.recomputed += recomputed
        self.stock_recomputed += stock_recomputes

    def lines(self) -> list[str]:
        lines = []
        if skipped := self.skipped_positions:
            lines.append(
                f"Work skipped: the layers left out {_percent(skipped / self.positions)} of the "
                f"token positions ({skipped:,} of {self.positions:,}), as counted during the run."
            )
        if self.recomputed != self.stock_recomputed:
            kind = "skipped" if self.recomputed < self.stock_recomputed else "added to fit"
            ours, stock = (
                _percent(share / self.batches) for share in (self.recomputed, self.stock_recomputed)
            )
            lines.append(
                f"Work {kind}: backward ran {ours} of the layers again, where stock would run "
                f"{stock} again, as counted during the run."
            )
        return lines


def _percent(share: float) -> str:
    if share in (0, 1):
        return "all" if share else "none"
    return f"{share:.0%}" if 0.01 <= share <= 0.99 else f"{share:.2%}"
