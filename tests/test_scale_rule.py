"""Each input is seen at the scale that the model was trained on."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from rasterio import Affine

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import Detector, SkyoloError, export, train, validate
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiling import Source
from skyolo.options.inference import DetectorOptions
from skyolo.options.train import TrainOptions
from skyolo.synthetic import generate_overhead_image
from skyolo.training.data import compute_label_sizes, load_training_data
from tests.helpers import TINY, BlobBackend, draw_boxes, find_blobs, make_labels, sort_boxes, write_file, write_raster
from utils.datasets.config import load_dataset
from utils.datasets.crops import cut_crops
from utils.datasets.split import Sample
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.georeference import Georeference
from utils.ops.gsd import compute_gsd

OBJECT_SIZE = 16  # network pixels


class SizeSensitiveBackend(BlobBackend):
    """Like a trained model, it is confident only of objects that are about `OBJECT_SIZE` pixels wide and high."""

    def __init__(self, **info):
        super().__init__()
        self.info = self.info.model_copy(update=info)

    def predict_rows(self, pixels, confidence, stream_count=1):
        outputs = super().predict_rows(pixels, confidence, stream_count)
        for rows in outputs:
            rows[:, 4] = 0.95 * np.exp(-4 * np.square(np.log(rows[:, 2:4] / OBJECT_SIZE)).sum(1))
        return [rows[rows[:, 4] > confidence] for rows in outputs]


def draw_objects(image_size, object_size):
    """Return an image with a square object near each of two opposite corners, and their boxes."""
    far = image_size - object_size - image_size // 8
    boxes = [[start, start, start + object_size, start + object_size] for start in (image_size // 8, far)]
    return draw_boxes((image_size, image_size), boxes), boxes


def make_transform(x_gsd, y_gsd=None):
    return Affine(x_gsd, 0, 500_000, 0, -(y_gsd or x_gsd), 5_000_000)


@pytest.mark.parametrize("size", [64, 100, 200, 256, 320, 330, 510, 520, 1500, 4000])
@pytest.mark.parametrize("is_photo", [False, True], ids=["tile_or_scene", "thumbnail_or_camera_original"])
def test_objects_are_found_at_every_input_size(size, is_photo):
    pixels, boxes = draw_objects(size, round(OBJECT_SIZE * size / 256) if is_photo else OBJECT_SIZE)
    result = find_blobs(pixels, SizeSensitiveBackend(), conf_thres=0.6)
    np.testing.assert_allclose(sort_boxes(result.boxes), boxes, atol=1 + size / 256)


def test_an_input_near_the_training_size_takes_exactly_one_pass():
    backend = SizeSensitiveBackend(scale_range=(0.5, 1.0))
    for size in (210, 256, 300, 500):
        find_blobs(draw_objects(size, OBJECT_SIZE)[0], backend)
    assert backend.shapes == [(256, 256, 3)] * 4


def test_choosing_the_scale_of_a_scene_costs_one_small_pass_and_of_a_photo_a_bounded_sample():
    scene = draw_boxes((4000, 4000), [[500, 500, 500 + OBJECT_SIZE, 500 + OBJECT_SIZE]])  # too few to identify a scene
    scene[2000:2180, 2000:2180, 1] = 255  # some evidence for resizing, so that tiles are sampled
    probed_backend, fixed_scale_backend = SizeSensitiveBackend(), SizeSensitiveBackend()
    np.testing.assert_array_equal(
        find_blobs(scene, probed_backend).boxes, find_blobs(scene, fixed_scale_backend, tile_scale=1).boxes
    )
    assert sorted(probed_backend.shapes) == sorted([(256, 256, 3), *fixed_scale_backend.shapes])

    photo, backend = draw_objects(4096, OBJECT_SIZE * 16)[0], SizeSensitiveBackend()
    photo[..., 2] = np.arange(4096) % 100  # no tile is uniform
    assert len(find_blobs(photo, backend)) == 2 and len(backend.shapes) <= 7  # of 16 tiles


def test_a_scene_whose_first_tile_has_many_objects_is_never_resized():
    starts = range(100, 2500, 300)
    boxes = [[x, y, x + OBJECT_SIZE, y + OBJECT_SIZE] for x in starts for y in starts]
    backend = SizeSensitiveBackend()
    assert len(find_blobs(draw_boxes((2600, 2600), boxes), backend)) == len(boxes)
    assert len(backend.shapes) == 9 and (256, 256, 3) not in backend.shapes


def test_the_choice_ignores_thresholds_filters_and_imgsz():
    pixels = draw_objects(1024, OBJECT_SIZE * 4)[0]
    for options in ({"conf_thres": 0.99}, {"classes": [2]}, {"imgsz": 64}, {"max_det": 1}, {"conf_thres": 0.001}):
        pipeline = Pipeline(SizeSensitiveBackend(), DetectorOptions.from_values(options))
        plan = pipeline.plan_source(Source("", write_file("photo.png", pixels)))
        assert not plan.is_tiled and plan.scale[0] == options.get("imgsz", 256) / 1024


@pytest.mark.parametrize(
    ("options", "size", "expected_shape"),
    [
        ({"imgsz": 64}, 256, 64),
        ({"imgsz": 1024}, 128, 1024),
        ({"tile_scale": 2}, 256, 512),
        ({"tile_scale": 0.5, "imgsz": 256}, 256, 128),
        ({"tile": "off"}, 2000, 256),
    ],
)
def test_scale_flags_are_obeyed(options, size, expected_shape):
    backend = SizeSensitiveBackend()
    find_blobs(draw_objects(size, OBJECT_SIZE)[0], backend, **options)
    assert backend.shapes == [(expected_shape, expected_shape, 3)]


@pytest.mark.parametrize(
    ("crs", "affine", "expected"),
    [
        ("EPSG:32633", (0.5, 0, 500_000, 0, -0.25, 5e6), (0.5 / 0.9996, 0.25 / 0.9996)),  # UTM's central scale factor
        ("EPSG:32633", (0.3, 0.4, 500_000, 0.4, -0.3, 5e6), (0.5, 0.5)),  # rotated
        ("EPSG:2263", (1, 0, 984_000, 0, -1, 200_000), (0.3048, 0.3048)),  # US survey feet
        ("EPSG:4326", (1e-5, 0, 10, 0, -1e-5, 60), (0.55800, 1.11412)),  # a degree at 60 N: 55,800 m by 111,412 m
        ("EPSG:4326", (1e-5, 0, 179.99949, 0, -1e-5, 0), (1.11320, 1.10574)),  # across the antimeridian
        ("EPSG:3857", (1, 0, 0, 0, -1, 8_399_738), (0.50126, 0.50042)),  # at 60 N
    ],
)
def test_gsd_is_measured_on_the_ground(crs, affine, expected):
    assert compute_gsd(Georeference(Affine(*affine), crs), (101, 101)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("gsd", [(0.025, 0.025), (0.1, 0.1), (0.4, 0.4), (0.05, 0.2)])
def test_a_raster_is_resampled_to_the_models_gsd(gsd):
    boxes = np.round(np.array([[8, 8, 9.6, 9.6], [40, 24, 41.6, 25.6]]) / np.tile(gsd, 2)).astype(int)  # 1.6 m wide
    size = [round(64 / axis_gsd) for axis_gsd in gsd]
    path = write_raster("a.tif", draw_boxes(size, boxes), transform=make_transform(*gsd))
    result = find_blobs(path, SizeSensitiveBackend(gsd=0.1), conf_thres=0.8)
    np.testing.assert_allclose(sort_boxes(result.boxes), boxes, atol=1.01)


def test_gsd_flag_serves_inputs_that_state_none():
    pixels, backend = draw_objects(256, OBJECT_SIZE * 2)[0], SizeSensitiveBackend(gsd=0.1)
    assert [len(find_blobs(pixels, backend, **options)) for options in ({}, {"gsd": 0.05})] == [0, 2]
    assert len(find_blobs(write_raster("a.tif", pixels, transform=make_transform(0.05)), backend, gsd=0.4)) == 2
    with pytest.raises(SkyoloError, match="--gsd needs weights"):
        find_blobs(pixels, SizeSensitiveBackend(), gsd=0.05)


def test_an_implausible_gsd_is_an_error_that_names_both():
    path = write_raster("landsat.tif", draw_objects(256, 4)[0], transform=make_transform(30))
    with pytest.raises(SkyoloError, match=r"landsat.tif.* 30 m.* 0\.1 m"):
        find_blobs(path, SizeSensitiveBackend(gsd=0.1))
    assert len(find_blobs(path, SizeSensitiveBackend(gsd=0.1), tile_scale=4)) == 2


def write_georeferenced_dataset(gsds, root="set"):
    """Each raster covers 64 m, with one object of 8 m."""
    for index, gsd in enumerate(gsds):
        size = round(64 / gsd)
        pixels = draw_boxes((size, size), [[size * 7 // 16] * 2 + [size * 9 // 16] * 2]) + np.uint8(index)
        split = "val" if index == 0 else "train"
        write_raster(f"{root}/images/{split}/{index}.tif", pixels, transform=make_transform(gsd))
        write_file(f"{root}/labels/{split}/{index}.txt", "0 .5 .5 .125 .125")
    return write_file(f"{root}/data.yaml", "train: images/train\nval: images/val\nnames: [tree]\ncrop: 64")


def test_training_brings_rasters_to_one_gsd_and_records_it():
    data = write_georeferenced_dataset([0.5, 0.25, 0.5, 0.5, 1.0])
    images = load_training_data(load_dataset(data), TrainOptions(), 64, BandConfig(), None).images
    assert set(np.round(compute_label_sizes(images).max(1))) == {16}  # 8 m at 0.5 m
    run = train(data=data, cfg=TINY, weights="", imgsz=64, epochs=1, batch_size=4, noplots=True)
    assert load_checkpoint(run.best).info.gsd == pytest.approx(0.5, rel=1e-3)
    for path in export(weights=run.best, include="onnx", dynamic=True):
        plan = Detector(path)._pipeline.plan_source(Source("", Path("set/images/train/1.tif")))
        assert plan.scale == pytest.approx((0.5, 0.5), rel=1e-3)

    finer = write_georeferenced_dataset([0.25] * 3, "finer")
    finer.write_text(finer.read_text().replace("crop: 64", ""))
    continued = train(data=finer, weights=run.best, epochs=1, batch_size=4, noplots=True)
    assert load_checkpoint(continued.last).info.gsd == pytest.approx(0.5, rel=1e-3)  # resizing alone would give 1 m


def test_an_object_far_longer_than_a_crop_is_labeled_in_each_crop_that_it_crosses():
    scene = Sample(Path("road.tif"), (5000, 500), make_labels([[0, 100, 5000, 105]]))
    crops = cut_crops(scene, 500)
    assert len(crops) >= 10 and all(crop.labels.boxes.array.tolist() == [[0, 100, crop.size[0], 105]] for crop in crops)


def test_training_records_the_range_of_its_scales():
    for index, size in enumerate([100, *[64] * 10, *[128] * 10, 1000]):
        split = "val" if index == 0 else "train"
        write_file(f"set/images/{split}/{index}.png", draw_objects(size, size // 8)[0] + np.uint8(index))
        write_file(f"set/labels/{split}/{index}.txt", "0 .1875 .1875 .125 .125")
    data = write_file("set/data.yaml", "train: images/train\nval: images/val\nnames: [tree]")
    info = load_checkpoint(train(data=data, cfg=TINY, weights="", imgsz=64, epochs=1, noplots=True).best).info
    assert (info.scale_range, info.gsd) == ((0.5, 1.0), None)  # without the outlier's 0.064


def test_an_export_at_another_size_resizes_to_that_size(weights):
    (path,) = export(weights=weights, include="onnx", imgsz=256)
    image = write_file("a.png", generate_overhead_image(np.random.default_rng(0), 128)[0])
    assert Detector(path)._pipeline.plan_source(Source("", image)).scale == (2, 2)


def test_a_trained_model_scores_camera_originals_as_their_reduced_copies(weights, dataset_copy):
    expected = validate(weights=weights, data=dataset_copy, noplots=True).map50
    for path in (dataset_copy.parent / "images/val").iterdir():
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), None, fx=6, fy=6, interpolation=cv2.INTER_CUBIC))
    assert validate(weights=weights, data=dataset_copy, noplots=True).map50 == pytest.approx(expected, abs=0.03)


def test_each_log_line_gives_the_scale_and_the_reason(cli, weights, data):
    checkpoint = load_checkpoint(weights)
    replace(checkpoint, info=checkpoint.info.model_copy(update={"gsd": 0.5})).save(Path("geo.pt"))
    image = generate_overhead_image(np.random.default_rng(0), 128)[0]
    write_file("in/usual.png", image)
    write_file("in/scene.png", generate_overhead_image(np.random.default_rng(0), 640)[0])
    write_raster("in/raster.tif", image, transform=make_transform(1))
    output = cli("detect", "--weights", "geo.pt", "--source", "in", "--nosave")
    assert "usual.png: 128 x 128 in one pass at scale 1 (within the training scales)" in output
    assert "at scale 1 (the training scale; resizing was not more confident)" in output
    assert "at scale 2 (its GSD of 1 m matched to the weights' 0.5 m)" in output
    output = cli("val", "--weights", weights, "--data", data, "--img", 32, "--noplots")
    assert "6 image(s) in one pass at scale 0.25 (--imgsz)" in output


def test_all_frames_of_a_video_share_one_scale(cli, weights, monkeypatch):
    writer = cv2.VideoWriter("flight.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (640, 640))
    for index in range(12):
        frame = generate_overhead_image(np.random.default_rng(index), 128)[0][..., ::-1]
        writer.write(cv2.resize(frame if index < 8 else frame // 16 + 100, (640, 640), interpolation=cv2.INTER_CUBIC))
    writer.release()
    output = cli("detect", "--weights", weights, "--source", "flight.mp4", "--nosave")
    assert "12 frames of 640 x 640 in one pass at scale 0.2" in output  # the last frame, which shows no objects


def test_assigning_a_detector_option_is_obeyed_or_refused(weights):
    detector, image = Detector(weights), generate_overhead_image(np.random.default_rng(0), 128)[0]
    scores = detector(image)[0].scores
    detector.conf_thres = threshold = float(scores[:2].mean())
    assert (len(detector(image)[0]), detector.conf_thres) == (1, threshold)
    for name, value in {"conf_thres": 2, "device": "cpu", "conf": 0.5}.items():
        with pytest.raises(SkyoloError):
            setattr(detector, name, value)


@pytest.mark.parametrize("dataset", ["SIMD", "RSOD"])
def test_a_scene_of_unfamiliar_imagery_keeps_the_training_scale(real, dataset):
    paths = sorted((real / "native" / dataset).rglob("*.jpg"))[:16]
    cells = [cv2.resize(cv2.imread(str(path)), (939, 800))[..., ::-1] for path in paths]
    scene = np.vstack([np.hstack(cells[start : start + 4]) for start in range(0, 16, 4)])
    np.testing.assert_allclose(Detector()(scene)[0].boxes, Detector(tile_scale=512 / 939)(scene)[0].boxes, atol=0.01)
