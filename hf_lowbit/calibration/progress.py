"""One progress bar for all stages of quantizing a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.logging import tqdm

_TOTAL_STEPS = 1000


class StagedProgress:
    def __init__(self, bar: Any) -> None:
        self._bar = bar
        self._completed_fraction = 0.0
        self._displayed_steps = 0

    def add_stage(self, time_fraction: float) -> Callable[[float], None]:
        """Return a callback that advances the bar by a fraction of a stage, which takes `time_fraction` of the time."""

        def report_progress(stage_fraction: float) -> None:
            self._completed_fraction += time_fraction * stage_fraction
            steps = min(round(self._completed_fraction * _TOTAL_STEPS), _TOTAL_STEPS)
            self._bar.update(steps - self._displayed_steps)
            self._displayed_steps = steps

        return report_progress


@contextmanager
def show_progress(description: str = "Quantizing weights") -> Iterator[StagedProgress]:
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
    with tqdm(total=_TOTAL_STEPS, desc=description, bar_format=bar_format, smoothing=0) as bar:
        progress = StagedProgress(bar)
        yield progress
        progress.add_stage(1)(1)  # completes the bar if a stage was skipped
