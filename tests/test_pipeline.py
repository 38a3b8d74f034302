"""The contract between the pipeline and a backend, and how a failed tile affects its input."""

from pathlib import Path

import numpy as np
import pytest

from models.checkpoints.info import ModelInfo
from skyolo import SkyoloError
from skyolo.inference.backends.base import Backend
from skyolo.inference.detection import job
from skyolo.inference.letterbox import letterbox_image, parse_imgsz
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.tiling import Source
from skyolo.inference.timing import StageTimer
from skyolo.inference.tta import detect_augmented
from skyolo.options.inference import DetectorOptions
from tests.helpers import BlobBackend, draw_boxes, find_blobs, sort_boxes, write_file
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ArrayReader

BOXES = [[20, 30, 60, 90], [150, 100, 200, 120]]


class InstancesOnlyBackend(Backend):
    """Overrides only `detect_objects`, as a backend that runs NMS on its device does. Its `predict_rows` raises."""

    def __init__(self):
        self._delegate = BlobBackend()
        self.info = self._delegate.info

    def detect_objects(self, pixels, postprocessor, stream_count=1, timer=None):
        return self._delegate.detect_objects(pixels, postprocessor, stream_count, timer)


class FailingReader(ArrayReader):
    """Cannot decode any tile but the first."""

    read_count = 0

    def read(self, window, *args, **kwargs):
        self.read_count += 1
        if window[0] or window[1]:
            raise SkyoloError("corrupt block")
        return super().read(window, *args, **kwargs)


@pytest.mark.parametrize(
    ("size", "options"), [(256, {}), (256, {"augment": True}), (1500, {})], ids=["one_pass", "augment", "scale_probe"]
)
def test_the_pipeline_needs_only_instances_from_a_backend(size, options):
    result = find_blobs(draw_boxes((size, size), BOXES), InstancesOnlyBackend(), **options)
    np.testing.assert_allclose(sort_boxes(result.boxes), BOXES, atol=2 + size / 256)


def test_each_augmentation_maps_its_boxes_back_to_the_original():
    pixels, without_nms = draw_boxes((256, 160), BOXES)[None], PostProcessor(0.25, 0.45, skips_nms=True)
    (candidates,) = detect_augmented(BlobBackend(), pixels, without_nms, 1, StageTimer())
    boxes = candidates.boxes.array
    np.testing.assert_allclose(boxes[boxes[:, 0].argsort()], np.repeat(BOXES, 3, axis=0), atol=1.5)


def test_the_scale_probe_passes_are_reused_with_the_callers_class_filter():
    pixels = draw_boxes((600, 600), BOXES[:1], channel=0) + draw_boxes((600, 600), BOXES[1:], channel=1)
    assert find_blobs(pixels, classes=[1]).names == ["green"]


def test_a_failed_tile_fails_its_input_and_skips_the_remaining_tiles():
    pixels = draw_boxes((1000, 1000), BOXES)
    failing_reader = FailingReader(pixels, BandConfig(), Path("corrupt.tif"))
    sources = [Source("corrupt", failing_reader), Source("valid", ArrayReader(pixels, BandConfig(), Path("valid.tif")))]
    pipeline, tiles = Pipeline(BlobBackend(), DetectorOptions.from_values({"tile": 128, "workers": 0})), []
    failed, valid = pipeline.run_sources(sources, tiles.append)
    assert str(failed.error) == "corrupt block" and failing_reader.read_count == 2
    assert [tile.index for tile in tiles if tile.plan is failed.plan and not tile.error] == [0]
    assert valid.error is None and len(valid.detections) == len(BOXES)


def test_failed_and_skipped_tiles_are_redone_on_resume(weights, monkeypatch):
    pixels = draw_boxes((400, 400), BOXES)
    kwargs = {"weights": weights, "source": write_file("a.png", pixels), "tile": 128, "save_txt": True, "workers": 0}
    monkeypatch.setattr(job, "load_backend", lambda options: BlobBackend())
    with monkeypatch.context() as patch, pytest.raises(SkyoloError, match="1 of 1 input"):
        patch.setattr("skyolo.inference.pipeline.open_image", lambda path, bands: FailingReader(pixels, bands, path))
        job.detect(**kwargs)
    assert len((job.detect(resume="runs/detect/exp") / "labels/a.txt").read_text().splitlines()) == len(BOXES)


def test_every_stage_is_timed():
    pipeline = Pipeline(BlobBackend(), DetectorOptions())
    list(pipeline.run_or_raise([Source("", write_file("a.png", draw_boxes((256, 256), BOXES)))]))
    assert list(pipeline.seconds) == ["read", "network", "suppress"] and all(pipeline.seconds.values())


@pytest.mark.parametrize(("imgsz", "expected"), [(None, (256, 256)), ([100], (128, 128)), ([60, 200], (224, 64))])
def test_imgsz_is_a_height_and_a_width_rounded_up_to_the_stride(imgsz, expected):
    assert parse_imgsz(imgsz, ModelInfo(names=("a",), imgsz=256, stride=32)) == expected


def test_letterboxing_pads_with_gray_around_the_offset():
    canvas = letterbox_image(np.zeros((1, 2, 1), np.uint8), canvas_size=(4, 2), offset=(1, 0))
    assert canvas[..., 0].tolist() == [[114, 0, 0, 114], [114, 114, 114, 114]]


def run_restricted(pixels, bounds, backend, **options):
    reader = ArrayReader(pixels, BandConfig(), "scene")
    source = Source("scene", reader, select_tiles=lambda _, grid: grid.find_tiles(bounds))
    pipeline, tiles = Pipeline(backend, DetectorOptions.from_values(options)), []
    (result,) = pipeline.run_sources([source], tiles.append)
    return result, tiles


def test_only_the_selected_tiles_run():
    pixels, backend = draw_boxes((600, 600), [*BOXES, [500, 500, 540, 540]]), BlobBackend()
    result, tiles = run_restricted(pixels, (100, 100, 250, 110), backend, tile=128, overlap=0)
    assert [(tile.index, tile.is_first, tile.is_last) for tile in tiles] == [(0, True, False), (1, False, True)]
    assert len(backend.shapes) == 2 and sort_boxes(result.detections.boxes.array).tolist() == BOXES
    assert "2 of 25 tile(s)" in result.plan.format_summary()


@pytest.mark.parametrize("options", [{}, {"tile": 128}, {"tile": "off"}], ids=str)
def test_an_input_with_no_selected_tile_has_an_empty_result(options):
    backend = BlobBackend()
    result, _ = run_restricted(draw_boxes((600, 600), BOXES), (700, 0, 800, 100), backend, **options)
    assert (result.error, len(result.detections), backend.shapes) == (None, 0, [])


def test_the_scale_probe_samples_only_the_selected_tiles():
    pixels, backend = np.zeros((3000, 3000, 3), np.uint8), BlobBackend()
    pixels[::5] = 50  # no tile is uniform
    pixels[2500:2900, 2500:2900, 0] = 255  # outside the selected tile, so no evidence for resizing
    result, _ = run_restricted(pixels, (0, 0, 10, 10), backend)
    assert result.plan.is_tiled and len(backend.shapes) == 2  # that tile, and the resized input


def test_a_pipeline_with_other_thresholds_leaves_the_original_unchanged():
    pipeline = Pipeline(BlobBackend(), DetectorOptions())
    pixels = draw_boxes((256, 256), BOXES[:1], channel=0) + draw_boxes((256, 256), BOXES[1:], channel=1)
    filtered = Pipeline(pipeline.backend, DetectorOptions(), PostProcessor(0.25, 0.45, classes=(1,)))
    source = Source("", write_file("a.png", pixels))
    assert [len(next(each.run_or_raise([source])).detections) for each in (filtered, pipeline)] == [1, 2]
    with pytest.raises(SkyoloError, match="classes are 0 to 2"):
        Pipeline(pipeline.backend, DetectorOptions(), PostProcessor(0.25, 0.45, classes=(3,)))
