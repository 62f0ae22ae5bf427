"""Progress bars, shown in a terminal or a notebook for work that has taken over a second."""

import sys
from contextlib import ExitStack

from tqdm import tqdm


class ProgressBars(ExitStack):
    """One bar per label. The bars are cleared on exit."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, tqdm] = {}

    def update(self, label: str, finished_count: int, total_count: int) -> None:
        if label not in self._bars:
            # Jupyter leaves a red box behind for anything written to stderr.
            file = sys.stdout if "ipykernel.zmqshell" in sys.modules else sys.stderr
            is_hidden = file is sys.stderr and not file.isatty()
            bar = tqdm(desc=label, unit="step", leave=False, delay=1, file=file, disable=is_hidden)
            self._bars[label] = self.enter_context(bar)
        self._bars[label].total = total_count
        self._bars[label].update(finished_count - self._bars[label].n)

    def remove(self, label: str) -> None:
        if label in self._bars:
            self._bars.pop(label).close()
