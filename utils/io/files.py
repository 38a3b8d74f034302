"""Finding, naming and safely writing files."""

import hashlib
import itertools
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from utils.core.errors import SkyoloError, suggest_choice
from utils.io.errors import WriteError
from utils.io.guard import check_overwrite, commit_file, rename_over
from utils.io.input_errors import InputFileError
from utils.io.manifest import PARTIAL_PREFIX, DirectoryType, write_marker

BUNDLED_WEIGHTS = "skyolo-nwpu.pt"
MAX_NAME_BYTES = 200
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def get_packaged_path(relative: str) -> Path:
    """Return the file that ships with skyolo at the checkout path `relative`, in a checkout or a wheel."""
    return Path(__file__).resolve().parents[2] / relative


def find_yaml(name: str | Path, directory: str) -> Path:
    """Return the file `name` if it exists, else the YAML of that name that ships under `directory`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = sorted(get_packaged_path(directory).rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    for file in shipped:
        trailing_parts = file.parts[-len(path.parts) :]
        if trailing_parts in (path.parts, (*path.parent.parts, f"{path.name}.yaml")):
            return file
    raise SkyoloError(f"{name}: no such file. {suggest_choice(path.name, (file.name for file in shipped))}")


def get_cache_directory() -> Path:
    """Return the directory of downloaded weights and decoded images: $SKYOLO_CACHE, or ~/.cache/skyolo."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("SKYOLO_CACHE") or Path(base) / "skyolo")


def get_file_signature(path: Path) -> str:
    """Return a string of the size and modification time of `path`. Stored runs hold it, so its format is fixed."""
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def compute_digest(*parts: object) -> str:
    """Return the hexadecimal SHA-256 of the repr of `parts`. Stored runs and dataset splits depend on its value."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def read_bytes(path: Path, limit: int) -> bytes:
    """Return the content of `path`. Raise SkyoloError if it is unreadable or larger than `limit` bytes."""
    try:
        with open(path, "rb", buffering=0) as file:  # unbuffered: datasets have many small files
            if os.fstat(file.fileno()).st_size > limit:
                raise InputFileError(path, f"larger than the limit of {limit >> 20} MB for this file type.")
            return file.readall()
    except OSError as error:
        raise InputFileError(path, f"{error.strerror}.") from error


def read_lines(path: Path, limit: int) -> list[tuple[int, str]]:
    """Return the stripped, non-blank lines of a UTF-8 file of at most `limit` bytes, with line numbers from 1."""
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputFileError(path, "not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputFileError(path, "not UTF-8 text. Save it as UTF-8.")
    return [(line_number, line.strip()) for line_number, line in enumerate(text.splitlines(), 1) if line.strip()]


def _is_disposable(path: Path) -> bool:
    """Return whether `path` is in the cache or in a temporary directory of ours, where no records are kept."""
    if any(part.startswith(PARTIAL_PREFIX) for part in path.parts):
        return True
    if path.suffix == ".npy":
        return path.is_relative_to(get_cache_directory())
    return path.name.startswith("yolov5") and path.parent == get_cache_directory() / "weights"


@contextmanager
def make_temporary_path(path: Path) -> Iterator[Path]:
    """A hidden path beside `path`, deleted on exit. An OSError in the block becomes a WriteError that names `path`."""
    temporary = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError.from_os_error(path, error) from error


def _commit_temporary_file(temporary: Path, path: Path, checksum: str | None = None, durable: bool = False) -> None:
    if _is_disposable(path):
        rename_over(temporary, path)
    else:
        commit_file(temporary, path, checksum, durable)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """A temporary path that replaces `path` only if the block ends normally and `utils.io.guard` allows it."""
    if not _is_disposable(path):
        check_overwrite(path)  # before the block, which can take long
    with make_temporary_path(path) as temporary:
        yield temporary
        _commit_temporary_file(temporary, path)


def write_bytes(path: Path, content: bytes | memoryview, durable: bool = False) -> None:
    """Write all or nothing, if `utils.io.guard` allows it. A `durable` write also survives a power cut."""
    with make_temporary_path(path) as temporary:
        with temporary.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _commit_temporary_file(temporary, path, hashlib.sha256(content).hexdigest(), durable)


def write_text(path: Path, text: str) -> None:
    """Write `text` as UTF-8, as `write_bytes` does."""
    write_bytes(path, text.encode(errors="surrogateescape"))


def create_run_directory(project: str | Path, name: str, exist_ok: bool) -> Path:
    """Create project/name, name2, name3... mkdir is atomic, so simultaneous runs get different directories.

    A directory that this creates is marked as a run directory.
    """
    for suffix in itertools.chain([""], itertools.count(2)):
        directory = Path(project).expanduser() / f"{name}{suffix}"
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            if exist_ok and directory.is_dir():
                return directory
            directory.mkdir()
            write_marker(directory, DirectoryType.RUN)
        except OSError as error:
            if isinstance(error, FileExistsError) and directory.parent.is_dir():
                continue
            raise SkyoloError(f"Cannot create {directory}: {error.strerror}. Choose another --project.") from error
        break
    return directory


def sanitize_file_name(text: str) -> str:
    """Return `text` as one path component that is valid on every operating system."""
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", text).strip(". ")
    name = name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    return f"_{name}" if not name or WINDOWS_DEVICES.match(name) else name


def deduplicate_names(names: list[str]) -> list[str]:
    """Append a counter to each name that would collide, on a case-insensitive file system too."""
    reserved = {name.casefold() for name in names}
    counters: dict[str, int] = {}
    unique_names = []
    for name in names:
        key, unique_name = name.casefold(), name
        if key in counters:
            while unique_name.casefold() in reserved:
                counters[key] += 1
                unique_name = f"{name}_{counters[key]}"
            reserved.add(unique_name.casefold())
        counters.setdefault(key, 1)
        unique_names.append(unique_name)
    return unique_names
