"""Finishing an epoch while the next one trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import Generic, TypeVar

Output = TypeVar("Output")


class BackgroundWorker(AbstractContextManager["BackgroundWorker[Output]"], Generic[Output]):
    """Runs one task at a time, and passes each result to `report_result` on the caller's thread.

    Leaving the context waits for the task, also after an error or Ctrl+C, so that a finished epoch is always saved.

    Args:
        is_concurrent: If false, `submit_task` runs the task itself. Otherwise all tasks run on one other thread,
            because PyTorch caches cuDNN's plans for each thread.
    """

    def __init__(self, report_result: Callable[[Output], None], is_concurrent: bool) -> None:
        self._report_result = report_result
        self._executor = ThreadPoolExecutor(1) if is_concurrent else None
        self._future: Future[Output] | None = None

    def __exit__(self, *exception_info: object) -> None:
        if self._executor:
            self._executor.shutdown()
        if self._future and not self._future.exception():  # an error of the task must not hide the caller's
            self.collect_result()

    def submit_task(self, task: Callable[[], Output]) -> None:
        """Start `task`, after collecting the previous one's result."""
        self.collect_result()
        if self._executor:
            self._future = self._executor.submit(task)
        else:
            self._report_result(task())

    def wait_for_task(self) -> None:
        """Return when no task is running. Its result stays uncollected."""
        if self._future:
            wait([self._future])

    def collect_result(self, blocks: bool = True) -> None:
        """Report the task's result, or raise its error. Unless it `blocks`, do nothing while the task is running."""
        if self._future and (blocks or self._future.done()):
            self.wait_for_task()
            future, self._future = self._future, None
            self._report_result(future.result())
