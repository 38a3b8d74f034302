"""Building a file or a directory beside its target, then replacing the target in one step."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from utils.core.errors import SkyoloError
from utils.io.errors import OverwriteError, WriteError
from utils.io.guard import check_overwrite, commit_file, rename_over
from utils.io.locks import lock_directory
from utils.io.manifest import MANIFEST_NAME, PARTIAL_PREFIX, Manifest, compute_checksum

BACKUP_NAME = ".previous"


@contextmanager
def stage_output(target: Path) -> Iterator[Path]:
    """Yield a draft path with `target`'s name. If the block ends normally, the draft replaces `target`."""
    try:
        for stale_directory in filter(Path.is_dir, target.parent.glob(f"{PARTIAL_PREFIX}*")):
            remove_staging_directory(stale_directory)
        staging_directory = Path(tempfile.mkdtemp(prefix=PARTIAL_PREFIX, dir=target.parent))
        try:
            with lock_directory(staging_directory):
                draft = staging_directory / target.name
                yield draft
                if draft.is_dir():
                    _commit_directory(draft, target)
                else:
                    commit_file(draft, target)
        finally:
            _discard_staging_directory(staging_directory)
    except OSError as error:
        raise WriteError.from_os_error(target, error) from error


def check_directory_overwrite(target: Path, names: list[str]) -> None:
    """Raise OverwriteError unless files with these `names` can be written into the directory `target`."""
    if target.is_symlink() or target.is_file():
        raise OverwriteError(f"{target} is a symbolic link or a file, so it is not overwritten. Move or delete it.")
    for name in names:
        check_overwrite(target / name)


def remove_staging_directory(directory: Path) -> None:
    """Delete a staging directory that a killed process left. One that is in use is kept."""
    with suppress(SkyoloError, OSError):
        with lock_directory(directory):
            pass
        _discard_staging_directory(directory)


def _discard_staging_directory(staging_directory: Path) -> None:
    """Delete the directory, but first restore a target that was moved into it and not replaced."""
    for backup in staging_directory.glob(f"{BACKUP_NAME}/*"):
        if not os.path.lexists(target := staging_directory.parent / backup.name):
            backup.rename(target)
    shutil.rmtree(staging_directory, ignore_errors=True)


def _commit_directory(draft: Path, target: Path) -> None:
    """Swap whole directories, because a model whose files come from two exports would load and be wrong."""
    names = sorted(file.name for file in draft.iterdir())
    check_directory_overwrite(target, names)
    if target.is_dir():  # a user's own files there are kept
        shutil.copytree(
            target,
            draft,
            symlinks=True,
            ignore=lambda directory, _: [*names, MANIFEST_NAME] if Path(directory) == target else [],
            dirs_exist_ok=True,
        )
    Manifest(str(draft)).append((name, compute_checksum(draft / name)) for name in names)
    if target.is_dir():
        (backup_directory := draft.with_name(BACKUP_NAME)).mkdir()
        target.rename(backup_directory / target.name)
    rename_over(draft, target)
