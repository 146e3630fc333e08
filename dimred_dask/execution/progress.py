"""Progress bars for passes, shown only in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from html import escape
from typing import Any

_INITIAL_DELAY_SECONDS = 0.25  # The delay before a bar appears, so that short passes have none.
_REDRAW_SECONDS = 0.1

_DrawFunction = Callable[[int], object]


class Progress:
    """Displays the progress bars of one job."""

    def __init__(self) -> None:
        self._display_handle: Any = None  # The notebook display handle that all passes share.

    @contextmanager
    def open_bar(self, name: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a callback that advances a bar of `total` tasks by a number of tasks."""
        open_bar: Callable[[str, int], AbstractContextManager[_DrawFunction]] | None = None
        if _is_notebook():
            open_bar = self._open_notebook_bar
        elif sys.stderr is not None and sys.stderr.isatty():
            open_bar = _open_terminal_bar
        next_draw_time = time.perf_counter() + _INITIAL_DELAY_SECONDS
        completed_count = 0
        draw: _DrawFunction | None = None

        def advance(count: int) -> None:
            nonlocal draw, completed_count, next_draw_time
            completed_count = min(completed_count + count, total)
            if open_bar and (
                time.perf_counter() >= next_draw_time or (draw and completed_count == total)
            ):
                draw = draw or stack.enter_context(open_bar(name, total))
                draw(completed_count)
                next_draw_time = time.perf_counter() + _REDRAW_SECONDS

        with ExitStack() as stack:
            yield advance

    @contextmanager
    def _open_notebook_bar(self, name: str, total: int) -> Iterator[_DrawFunction]:
        """Draw the bar as plain HTML, which every front end displays without widgets."""
        from IPython.display import display

        def draw(completed_count: int) -> None:
            html = f'<progress value="{completed_count}" max="{total}"></progress> {escape(name)}'
            self._display_handle.update(
                {"text/html": html, "text/plain": f"{name}: {completed_count}/{total}"}, raw=True
            )

        blank = {"text/plain": ""}
        self._display_handle = self._display_handle or display(blank, raw=True, display_id=True)
        try:
            yield draw
        finally:
            self._display_handle.update(blank, raw=True)


def _is_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def _open_terminal_bar(name: str, total: int) -> Iterator[_DrawFunction]:
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(name, total=total)
        yield lambda completed_count: bar.update(task, completed=completed_count)
