"""The names that the outputs of each input and video frame take."""

import re
from collections.abc import Sequence
from pathlib import Path

from skyolo.inference.inputs import is_video
from utils.io.files import deduplicate_names
from utils.io.result_files import build_output_names


def name_inputs(files: list[Path], reserved_names: Sequence[str] = ()) -> dict[str, Path]:
    """Return `files` by unique output name. A video gets its suffix added if another input is named like its frames.

    `reserved_names` are those of the run's own outputs, which no input gets.
    """
    names = build_output_names(files)
    conflicting_names = set(map(parse_video_name, names))
    names = [
        f"{name}_{file.suffix[1:]}" if name in conflicting_names and is_video(file) else name
        for name, file in zip(names, files, strict=True)
    ]
    return dict(zip(deduplicate_names([*reserved_names, *names])[len(reserved_names) :], files, strict=True))


def format_frame_name(video_name: str, frame_index: int) -> str:
    """Return the output name of a video's frame. Frames are numbered from 1, as in YOLOv5."""
    return f"{video_name}_{frame_index + 1}"


def parse_video_name(frame_name: str) -> str | None:
    """Return the video name from which `format_frame_name` gives `frame_name`, or None if there is none."""
    match = re.fullmatch(r"(.*)_\d+", frame_name)
    return match[1] if match else None


def format_image_name(name: str, path: Path) -> str:
    """Return predictions.csv's first column for the input `path`, whose outputs are called `name`."""
    return name if name.endswith(f"{path.stem}_{path.suffix[1:]}") else name + path.suffix
