"""Messages, progress bars and results. Only results go to stdout.

The library logs to the `skyolo` logger and configures nothing. It adds no NullHandler either, so the standard
library's last-resort handler prints warnings for a caller who has not set up logging.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock  # type: ignore[attr-defined]

log = logging.getLogger("skyolo")


class _ProgressBar(tqdm):
    """A tqdm bar that leaves no monitor thread running, and no multiprocessing start method chosen."""

    monitor_interval = 0


# tqdm's default lock includes a multiprocessing lock, and creating one makes a later `set_start_method` raise.
_ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


class _ConsoleHandler(logging.Handler):
    """Writes each message to stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        _ProgressBar.write(self.format(record), file=sys.stderr)


def show_messages() -> None:
    """Print skyolo's messages from level INFO up. This configures logging, so only the command line calls it."""
    if not any(isinstance(handler, _ConsoleHandler) for handler in log.handlers):
        log.addHandler(_ConsoleHandler())
        log.propagate = False  # a dependency may give the root logger a handler, which would repeat each message
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)


def print_result(text: object) -> None:
    """Print `text` to stdout. Characters that its encoding lacks, such as Chinese in cp1252, are escaped."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def create_progress_bar(items: Iterable[Any] | None = None, **kwargs: Any) -> "tqdm[Any]":
    """A bar that appears on a terminal after half a second, unless the `skyolo` logger's level is set above INFO."""
    is_hidden = log.level > logging.INFO or sys.stderr is None  # pythonw.exe has no stderr
    # With disable=None, tqdm hides the bar if stderr is not a terminal.
    return _ProgressBar(
        items, disable=is_hidden or None, leave=False, delay=0.5, miniters=1, dynamic_ncols=True, **kwargs
    )
