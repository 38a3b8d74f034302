"""The errors that writing a file can raise."""

from pathlib import Path

from utils.core.errors import SkyoloError


class WriteError(SkyoloError):
    """A file could not be written. The previous file, if there was one, is intact."""

    @classmethod
    def from_os_error(cls, path: Path, error: OSError) -> "WriteError":
        """Return the error that reports `error` for `path`."""
        return cls(f"Cannot write {path}: {error.strerror or error}.")


class OverwriteError(WriteError):
    """The existing file was not written by skyolo, or has been edited since."""


class FileLockedError(WriteError):
    """Another program holds the file open, as Excel does on Windows. The write can be repeated later."""

    @classmethod
    def from_os_error(cls, path: Path, error: OSError) -> "FileLockedError":
        return cls(f"Cannot write {path}: {error.strerror or error}. Close the program that has it open.")
