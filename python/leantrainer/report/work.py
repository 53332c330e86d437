"""The work that a trainer skipped, and the work that it added, against stock."""

from dataclasses import dataclass

from leantrainer.report.entries import Paragraph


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

    def paragraphs(self) -> list[Paragraph]:
        found = []
        if skipped := self.skipped_positions:
            share = _percent(skipped / self.positions)
            found.append(
                [
                    f"Work skipped: the layers left out {share} of the token positions.",
                    f"That is {skipped:,} of {self.positions:,}, counted as they ran.",
                ]
            )
        if self.recomputed != self.stock_recomputed:
            kind = "skipped" if self.recomputed < self.stock_recomputed else "added to fit"
            ours = _percent(self.recomputed / self.batches)
            stock = _percent(self.stock_recomputed / self.batches)
            found.append(
                [
                    f"Work {kind}: {ours} of the layers were recomputed in backward.",
                    f"Stock would recompute {stock} of them.",
                ]
            )
        return found


def _percent(share: float) -> str:
    if share in (0, 1):
        return "all" if share else "none"
    return f"{share:.0%}" if 0.01 <= share <= 0.99 else f"{share:.2%}"
