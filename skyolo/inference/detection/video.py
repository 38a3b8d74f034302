"""Reading and writing videos."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2

from skyolo.inference.detection.output_names import format_frame_name
from skyolo.inference.tiling import Source
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.io.errors import WriteError
from utils.io.files import write_atomically
from utils.io.imagery.bands import RGB, BandConfig
from utils.io.imagery.orientation import UPRIGHT
from utils.io.imagery.photo_formats import PhotoHeader
from utils.io.imagery.readers import DecodedImageReader
from utils.io.tables import make_printable
from utils.io.video_containers import is_truncated

MAX_PROBED_FRAMES = 1000
SCALE_SAMPLE_FRAMES = 9
DEFAULT_FRAME_RATE = 25


class FrameReader(DecodedImageReader):
    """Frame `frame_index`, from 0, of the video at `path`, which `capture` has just decoded to `bgr_pixels`."""

    def __init__(
        self, path: Path, frame_index: int, capture: cv2.VideoCapture, bgr_pixels: Array, band_config: BandConfig
    ) -> None:
        self.path, self.frame_index = path, frame_index
        self._timestamp = capture.get(cv2.CAP_PROP_POS_MSEC)
        self._pixels: Array | None = cv2.cvtColor(bgr_pixels, cv2.COLOR_BGR2RGB)
        self._keeps_pixels = True
        height, width, _ = bgr_pixels.shape
        super().__init__(path, band_config, PhotoHeader("", (width, height), RGB, UPRIGHT))

    def release_pixels(self) -> None:
        """Free the pixels, now and at each `close`. Reading them then decodes the frame again, which is slow."""
        self._keeps_pixels = False
        self.close()

    def close(self) -> None:
        if not self._keeps_pixels:
            self._pixels = None

    def _get_array(self) -> Array:
        with self._lock:
            if self._pixels is None:
                self._pixels = cv2.cvtColor(self._decode_frame(), cv2.COLOR_BGR2RGB)
            return self._pixels

    def _decode_frame(self) -> Array:
        # Seeking finds another frame if the frame rate varies. Decoding from the start is exact.
        for start_index in (self.frame_index, 0):
            capture = _open_capture(self.path)
            try:
                if start_index:
                    capture.set(cv2.CAP_PROP_POS_FRAMES, start_index)
                is_decoded = all(capture.grab() for _ in range(start_index, self.frame_index + 1))
                if is_decoded and capture.get(cv2.CAP_PROP_POS_MSEC) == self._timestamp:
                    return capture.retrieve()[1]
            finally:
                capture.release()
        raise SkyoloError(f"{self.path}: cannot read frame {self.frame_index + 1} again. Has the file changed?")


class VideoReader:
    """Decodes every `stride`th frame of the video at `path`, as RGB."""

    def __init__(self, path: Path, stride: int, band_config: BandConfig) -> None:
        self.path, self.stride, self._band_config = path, stride, band_config
        self._capture = _open_capture(path)
        if not self._capture.isOpened():
            raise SkyoloError(f"{path}: not a video, or a corrupt one.")
        self.frame_count = max(int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT)), 0)
        """The header's estimate, before `stride`."""
        self.frame_rate = (self._capture.get(cv2.CAP_PROP_FPS) or DEFAULT_FRAME_RATE) / stride
        """Frames per second, after `stride`."""

    def sample_frames(self) -> Iterator[Source]:
        """Yield up to `SCALE_SAMPLE_FRAMES` evenly spaced frames, through a separate decoder."""
        frame_indices = {self.frame_count * part // SCALE_SAMPLE_FRAMES for part in range(SCALE_SAMPLE_FRAMES)}
        capture = _open_capture(self.path)
        try:
            for frame_index in sorted(frame_indices):
                capture.set(cv2.CAP_PROP_POS_FRAMES, frame_index)
                is_read, bgr_pixels = capture.read()
                if is_read:
                    yield Source("", FrameReader(self.path, frame_index, capture, bgr_pixels, self._band_config))
        finally:
            capture.release()

    def read_frames(self, video_name: str, is_tiled: bool | None = None) -> Iterator[Source]:
        """Yield the frames, once, as sources with this `is_tiled`. Raises SkyoloError if the video is truncated."""
        decoded_count = 0
        try:
            while self._capture.grab():
                if decoded_count % self.stride == 0:
                    _, bgr_pixels = self._capture.retrieve()
                    frame = FrameReader(self.path, decoded_count, self._capture, bgr_pixels, self._band_config)
                    name = format_frame_name(video_name, decoded_count)
                    yield Source(name, frame, is_tiled=is_tiled, index=decoded_count)
                decoded_count += 1
            self._check_end(decoded_count)
        finally:
            self._capture.release()

    def _check_end(self, decoded_count: int) -> None:
        if not decoded_count or self._has_lost_frames(decoded_count):
            raise SkyoloError(f"{self.path}: truncated or corrupt after frame {decoded_count} of {self.frame_count}.")
        if decoded_count < self.frame_count - 1:
            message = f"{self.path}: it ends after {decoded_count:,} frames; its header estimates {self.frame_count:,}."
            log.info(make_printable(message))

    def _has_lost_frames(self, decoded_count: int) -> bool:
        """Return whether decoding stopped before the end of the video.

        The header's count alone cannot tell: trimming, a variable frame rate or longer audio all overstate it.
        """
        missing_count = self.frame_count - decoded_count
        if missing_count <= 0:
            return False
        # Past a corrupt frame, decoding continues; past the end, it does not.
        has_later_frame = any(self._capture.grab() for _ in range(min(missing_count, MAX_PROBED_FRAMES)))
        return has_later_frame or is_truncated(self.path)


@contextmanager
def open_video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[Array], None]]:
    """Give a function that adds a (height, width, 3) RGB frame. The file appears only if every frame was stored."""
    writer, frame_count = cv2.VideoWriter(), 0
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    with write_atomically(path) as temporary_path:

        def add_frame(frame: Array) -> None:
            nonlocal frame_count
            size = frame.shape[1], frame.shape[0]
            if not writer.isOpened() and not writer.open(str(temporary_path), codec, frame_rate, size):
                raise WriteError(f"Cannot write {path}: no MPEG-4 stream of {size[0]} x {size[1]} pixels opens there.")
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
            frame_count += 1

        try:
            yield add_frame
        finally:
            writer.release()
        # OpenCV reports no write errors. MP4's index is written last, so a failure leaves it missing or incomplete.
        if is_truncated(temporary_path) or _read_frame_count(temporary_path) != frame_count:
            raise WriteError(f"Cannot write {path}: not all {frame_count} frames were stored. Check the free space.")


def _open_capture(path: Path) -> cv2.VideoCapture:
    return cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)


def _read_frame_count(path: Path) -> int:
    capture = _open_capture(path)
    frame_count = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    capture.release()
    return frame_count
