"""Drawing detections on images."""

import colorsys
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.io.files import write_bytes
from utils.io.imagery.readers import ImageReader
from utils.io.qgis_styles import CategoryStyle, Color
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances, zip_fields
from utils.transforms.image import paste_image, resize_image, scale_size, to_rgb
from utils.visualization.fonts import get_drawable_names, load_font

MAX_CAPTIONS = 50  # with more boxes, captions would hide the objects, so a legend replaces them
MAX_LEGEND_ROWS = 20
OVERVIEW_LENGTH = 4096
MAX_FULL_SIZE_PIXELS = 50_000_000
MIN_OVERVIEW_WIDTH = 256
MAX_JPEG_LENGTH = 65_500
MAX_LENGTH_BY_SUFFIX = {
    **dict.fromkeys((".jpg", ".jpeg", ".jpe"), MAX_JPEG_LENGTH),
    **dict.fromkeys((".png", ".tif", ".tiff", ".bmp", ".dib", ".ppm", ".pnm", ".pam", ".jp2"), 1_000_000),
    **dict.fromkeys((".webp", ".avif", ".gif"), 16_383),
}
"""The longest side, in pixels, that each format's encoder accepts and common viewers open."""
GRID_MARGIN = 2  # pixels around each image

_font_lock = threading.Lock()  # a FreeType face serves one thread at a time


def get_class_color(class_id: int) -> Color:
    """Return a class's color. Hues advance by the golden angle, so that consecutive classes differ clearly."""
    hue, saturation = class_id * 0.618034 % 1, (0.85, 0.6)[class_id // 5 % 2]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 1)
    return round(red * 255), round(green * 255), round(blue * 255)


def build_class_style(class_names: Sequence[str]) -> CategoryStyle:
    """Return the map style that gives each class the color that it has in drawings."""
    return CategoryStyle("name", {name: get_class_color(class_id) for class_id, name in enumerate(class_names)})


@lru_cache(maxsize=4096)
def _render_caption(text: str, font_size: int, background: Color) -> Array:
    """Return (height, width, 3) RGB pixels of `text`, in black or white to contrast with `background`."""
    is_light = np.dot(background, (0.3, 0.59, 0.11)) > 130
    with _font_lock:
        font = load_font(text, font_size)
        caption = Image.new("RGB", (math.ceil(font.getlength(text)) + 4, font_size + 3), background)
        ImageDraw.Draw(caption).text((2, font_size / 2 + 1), text, "black" if is_light else "white", font, "lm")
    return np.asarray(caption)


@dataclass(frozen=True)
class Visualizer:
    """Draws the outlines of boxes of any type, with a caption for each or a legend."""

    class_names: tuple[str, ...]
    thickness: int | None = None
    """Of outlines, in pixels. None adapts it to the sizes of the image and the box."""
    show_names: bool = True
    show_scores: bool = True

    @cached_property
    def _drawable_names(self) -> list[str]:
        return get_drawable_names(self.class_names)

    def draw_instances(
        self,
        reader: ImageReader,
        detections: Instances,
        output_length: int | None = None,
        track_ids: Array | None = None,
    ) -> Array:
        """Return the image as (height, width, 3) RGB pixels with `detections`, which are in source pixels.

        `output_length` is the result's longest side. By default only a very large scene is resized, to an overview.
        """
        scale = (output_length or _choose_output_length(reader.size)) / max(reader.size)
        pixels = reader.read(reader.full_window, scale_size(reader.size, scale))
        return self.draw_on(pixels, detections.with_boxes(detections.boxes.scale(scale)), track_ids)

    def draw_on(self, pixels: Array, detections: Instances, track_ids: Array | None = None) -> Array:
        """Return an RGB copy of (height, width, channels) `pixels` with `detections`, which are sorted best first.

        Each of the (n,) `track_ids` starts its detection's caption, unless it is negative.
        """
        canvas = to_rgb(pixels).copy()
        self._draw_outlines(canvas, detections[::-1])  # the best detection is drawn last, on top
        if self.show_names:
            font_size = min(max(round(max(canvas.shape) / 64), 11), 28)
            is_every_class_named = len(detections) <= MAX_CAPTIONS and self._draw_captions(
                canvas, detections, np.full(len(detections), -1) if track_ids is None else track_ids, font_size
            )
            if not is_every_class_named:
                self._draw_legend(canvas, detections, font_size)
        return canvas

    def _draw_outlines(self, canvas: Array, detections: Instances) -> None:
        max_thickness = min(max(round(max(canvas.shape) / 400), 1), 4)
        outlines = detections.boxes.corners.round().astype(np.int32)
        short_sides = detections.boxes.from_corners(outlines).sizes.min(1).astype(int).tolist()
        for outline, short_side, class_id in zip(outlines, short_sides, detections.class_ids.tolist(), strict=True):
            thickness = self.thickness or min(max_thickness, 1 + short_side // 48)
            cv2.polylines(canvas, [outline], True, get_class_color(class_id), thickness)

    def _draw_captions(self, canvas: Array, detections: Instances, track_ids: Array, font_size: int) -> bool:
        """Draw each caption that hides no other caption and little of any box. Return whether every class got one."""
        caption_boxes, captioned_class_ids = Boxes(), set()
        boxes, max_hidden_areas = detections.boxes, detections.boxes.areas / 3
        columns = boxes.bounding_boxes.array, detections.scores, detections.class_ids, track_ids
        for (x0, y0, _, y1), score, class_id, track_id in zip_fields(*columns):
            prefix = f"#{track_id} " if track_id >= 0 else ""
            text = prefix + self._drawable_names[class_id] + (f" {score:.2f}" if self.show_scores else "")
            caption = _render_caption(text, font_size, get_class_color(class_id))
            height, width = caption.shape[:2]
            left = max(min(round(x0), canvas.shape[1] - width), 0)
            # Above the box if it fits there, else below it, else inside it.
            top = round(y0) - height if y0 >= height else round(y1 if y1 + height <= canvas.shape[0] else y0)
            caption_box = Boxes((left, top, left + width, top + height))
            hides_a_box = (boxes.compute_intersection(caption_box) > max_hidden_areas).any()
            if not hides_a_box and not caption_boxes.compute_intersection(caption_box).any():
                paste_image(canvas, caption, left, top)
                caption_boxes = Boxes.concatenate([caption_boxes, caption_box])
                captioned_class_ids.add(class_id)
        return captioned_class_ids == set(detections.class_ids.tolist())

    def _draw_legend(self, canvas: Array, detections: Instances, font_size: int) -> None:
        class_ids, counts = np.unique(detections.class_ids, return_counts=True)
        order = np.argsort(-counts, kind="stable")[:MAX_LEGEND_ROWS]
        for row, (class_id, count) in enumerate(zip_fields(class_ids[order], counts[order])):
            text = f"{self._drawable_names[class_id]}: {count}"
            caption = _render_caption(text, font_size, get_class_color(class_id))
            paste_image(canvas, caption, 0, row * len(caption))


def _choose_output_length(size: Size) -> int:
    """Return the longest side, in pixels, at which an image of `size` is drawn by default."""
    if math.prod(size) <= MAX_FULL_SIZE_PIXELS:
        return max(size)
    # A narrow strip keeps enough pixels across it to show its objects.
    strip_length = min(MIN_OVERVIEW_WIDTH * max(size) // min(size), max(size))
    return max(OVERVIEW_LENGTH, min(strip_length, MAX_JPEG_LENGTH))


def _resize_to_length(image: Array, length: int, always_average: bool = False) -> Array:
    """Resize `image` so that its longest side is `length` pixels."""
    height, width = image.shape[:2]
    return resize_image(image, scale_size((width, height), length / max(width, height)), always_average)


def make_grid(images: Sequence[Array], cell_size: int = 480) -> Array:
    """Return one RGB image with the RGB `images` in rows, each resized to fit a square of `cell_size` pixels."""
    column_count = math.ceil(math.sqrt(len(images)))
    row_count, step = math.ceil(len(images) / column_count), cell_size + 2 * GRID_MARGIN
    grid = np.full((row_count * step, column_count * step, 3), 255, np.uint8)
    for index, image in enumerate(images):
        row, column = divmod(index, column_count)
        paste_image(grid, _resize_to_length(image, cell_size), column * step + GRID_MARGIN, row * step + GRID_MARGIN)
    return grid


def save_image(path: Path, rgb: Array) -> None:
    """Write `rgb` in the format of `path`'s suffix, downscaled if it exceeds that format's maximum size."""
    if (max_length := MAX_LENGTH_BY_SUFFIX.get(path.suffix.lower())) is None:
        suffixes = " ".join(MAX_LENGTH_BY_SUFFIX)
        raise SkyoloError(f"Cannot write an image to {path}: its suffix must be one of {suffixes}.")
    if max(rgb.shape[:2]) > max_length:
        rgb = _resize_to_length(rgb, max_length, always_average=True)
    try:
        is_encoded, content = cv2.imencode(path.suffix, cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))
    except cv2.error:  # some builds of OpenCV lack a codec
        is_encoded = False
    if not is_encoded:
        raise SkyoloError(f"Cannot encode {rgb.shape[1]} x {rgb.shape[0]} pixels as {path}. Use .jpg or .png.")
    write_bytes(path, content.data)
