"""The error that reading an input file can raise."""

from utils.core.errors import SkyoloError


class InputFileError(SkyoloError):
    """`file` cannot be used, for `reason`. `location` is the position in it, such as 'line 3', if that is known.

    `file` is a path, or the name of an image in memory.
    """

    def __init__(self, file: object, reason: str, location: str = "") -> None:
        super().__init__(file, reason, location)
        self.file, self.reason, self.location = file, reason, location

    def __str__(self) -> str:
        return format_file_message(self.file, self.location, self.reason)


def format_file_message(file: object, location: str, message: str) -> str:
    """Return 'file, location: message', or 'file: message' if `location` is empty."""
    return f"{file}, {location}: {message}" if location else f"{file}: {message}"
