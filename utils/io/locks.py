"""One writer at a time for a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.io.errors import WriteError

LOCK_NAME = ".skyolo-lock"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the directory's lock, which the operating system releases if the process is killed."""
    lock = FileLock(directory / LOCK_NAME, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise SkyoloError(
            f"{directory} is in use by another skyolo job. Wait for it to end, or choose another --name."
        ) from error
    except NotImplementedError:
        log.warning(f"The file system of {directory} has no locks, so a second job there would not be refused.")
    except OSError as error:
        raise WriteError.from_os_error(directory, error) from error
    try:
        yield
    finally:
        lock.release()
