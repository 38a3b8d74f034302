"""The contrast stretch shows the ground alike whatever else is in the scene."""

import logging

import cv2
import numpy as np
import pytest
from PIL import Image

from models.checkpoints.info import ModelInfo
from skyolo import Detector
from tests.helpers import write_raster
from utils.datasets.survey import survey_band_config
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image

FLOAT_MAX = np.finfo(np.float32).max


def make_ground(seed=0):
    """(400, 600, 3) counts between 200 and 1,400: fields with sensor noise."""
    rng = np.random.default_rng(seed)
    fields = cv2.resize(rng.uniform(220, 1380, (50, 75, 1)), (600, 400), interpolation=cv2.INTER_NEAREST)
    return (fields[..., None] + rng.uniform(-20, 20, (400, 600, 3))).astype(np.uint16)


def read_raster(values, band_config=None, **profile):
    reader = open_image(write_raster("a.tif", values, **profile), band_config or BandConfig())
    return reader.read(reader.full_window, reader.size).astype(int)


def add_cover(values, cover):
    """Brighten part of the last 100 rows."""
    covered = values.copy()
    if cover == "glint":
        covered[300:][np.random.default_rng(1).random((100, 600)) < 0.08] = 30_000
    elif cover == "snow":
        covered[300:, :240] = 5000 + covered[300:, :240] // 4
    else:
        opacity = np.zeros((400, 600))
        opacity[340:, :280] = 1
        opacity = cv2.blur(opacity, (21, 21))[..., None]
        covered = (covered * (1 - opacity) + 9000 * opacity).astype(np.uint16)
    return covered


@pytest.mark.parametrize("cover", ["cloud", "snow", "glint"])
def test_the_ground_keeps_its_contrast_under_bright_cover(cover):
    values = add_cover(make_ground(), cover)
    paths = [write_raster(f"{seed}.tif", add_cover(make_ground(seed), cover)) for seed in range(3)]
    for band_config in (None, survey_band_config(paths, 3, None)):
        pixels = read_raster(values, band_config)
        # A linear stretch of the ground alone has a deviation of 255 / sqrt(12) = 74; one that includes the cover, 17.
        assert pixels[:300].std() > 35 and 70 < np.median(pixels[:300]) < 140
        assert (pixels[values.min(2) > 5000] == 255).all()


@pytest.mark.parametrize("has_cloud", [False, True])
def test_open_water_stays_smooth_and_its_ships_keep_their_detail(has_cloud):
    values = np.random.default_rng(0).normal((120, 180, 260), 3, (1200, 1200, 3)).astype(np.uint16)
    for top in (100, 500):
        values[top : top + 12, 300:330], values[top : top + 12, 330:360] = 700, 1300
    if has_cloud:
        values[900:, :400] = 8000
    pixels = read_raster(values)
    water, deck, bridge = pixels[600:800], pixels[105, 310], pixels[105, 340]
    assert water.std() < 3 and (deck > water.mean() + 40).all() and (bridge > deck + 30).all()


def test_dead_and_hot_pixels_do_not_set_the_range():
    values = make_ground() + 7000
    values[:2, :100], values[-2:, :100] = 40, 60_000
    assert np.abs(read_raster(values) - (values - 7200.0) / 1200 * 255)[2:-2].max() < 5


def test_a_narrow_range_with_a_large_offset_is_stretched():
    centikelvins = make_ground()[..., :1] + 29_000
    assert np.abs(read_raster(centikelvins) - (centikelvins - 29_200.0) / 1200 * 255).max() < 5


@pytest.mark.parametrize(("defect", "pixel_count"), [(60_000, 1), (60_000, 2000), (3, 30)])
def test_defective_pixels_in_thermal_data_are_not_ships(defect, pixel_count):
    centikelvins = make_ground()[..., :1] + 29_000
    expected = read_raster(centikelvins)
    is_defective = np.zeros((400, 600), bool)
    # Even coordinates are those that the sample takes.
    is_defective[tuple(2 * np.random.default_rng(0).integers((200, 300), size=(pixel_count, 2)).T)] = True
    centikelvins[is_defective] = defect
    assert np.abs(read_raster(centikelvins) - expected)[~is_defective].max() < 5


def test_fine_tuning_keeps_the_stored_stretch_if_the_data_is_in_its_units():
    initial = BandConfig(scaling=((100, 2000),) * 3, gamma=0.7)

    def survey_values(values):
        return survey_band_config([write_raster("a.tif", values, photometric="minisblack")], 3, None, initial)

    ground = make_ground()
    assert survey_values(ground) == survey_values(add_cover(ground, "cloud")) == initial
    for factor in (1 / 1400, 3, 16):
        refitted = survey_values((ground * factor).astype(np.float32))
        np.testing.assert_allclose(refitted.scaling, [(200 * factor, 1400 * factor)] * 3, rtol=0.05)
    assert len(survey_values(ground[..., [0, 1, 2, 0, 1]]).scaling) == 5
    assert survey_values((ground // 8).astype(np.uint8)).scaling is None


@pytest.mark.parametrize(
    ("dtype", "fill", "nodata"),
    [
        ("float32", -9999, None),
        ("float32", -FLOAT_MAX, None),
        ("float32", -FLOAT_MAX, -3.40282e38),
        ("float32", 9.96921e36, None),
        ("float64", np.finfo(np.float64).min, None),
        ("int16", -32768, None),
        ("uint16", 65535, None),
        ("uint16", 0, None),
    ],
)
@pytest.mark.parametrize("row_count", [4, 300])
def test_fill_is_nodata_whether_declared_or_not(dtype, fill, nodata, row_count):
    values = make_ground().astype(dtype)
    expected = (values[row_count:] - 200.0) / 1200 * 255
    values[:row_count] = fill
    for band_config in (None, BandConfig(scaling=((200, 1400),) * 3)):
        pixels = read_raster(values, band_config, nodata=nodata)
        assert (pixels[:row_count] == 114).all() and np.abs(pixels[row_count:] - expected).max() < 4


def test_shadow_and_saturation_are_not_fill():
    ramp = np.linspace(-9000, 75_000, 600).clip(0, 65535).astype(np.uint16)
    pixels = read_raster(np.broadcast_to(ramp[None, :, None], (40, 600, 3)))
    assert (pixels[:, :60] == 0).all() and (pixels[:, -60:] == 255).all()


def test_an_edge_does_not_outweigh_the_scene():
    values = np.random.default_rng(0).integers(1000, 2000, (549, 549, 1)).astype(np.uint16)
    values[520:545, 100:130] = 9000
    assert np.abs(read_raster(values) - ((values - 1000.0) * 0.255).clip(0, 255)).max() < 2


def test_a_stored_scaling_without_gamma_is_linear():
    band_config = ModelInfo.model_validate({"names": ["a"], "scaling": [[0, 5100]] * 3}).band_config
    values = make_ground()
    assert np.abs(read_raster(values, band_config) - values / 20).max() <= 0.501


@pytest.mark.parametrize(("factor", "dtype"), [(1 / 1400, "float32"), (1 / 16, "uint16"), (16, "uint16")])
def test_an_image_in_other_units_is_stretched_by_its_own_values(caplog, factor, dtype):
    values, band_config = make_ground(), BandConfig(scaling=((200, 1400),) * 3)
    expected = read_raster(values, band_config)
    with caplog.at_level(logging.WARNING, "skyolo"):
        assert not caplog.text
        assert np.abs(read_raster((values * factor).astype(dtype), band_config) - expected).max() < 6
        assert "trained on values of 200 to 1400" in caplog.text


def test_dark_water_keeps_the_stored_scaling():
    water = np.random.default_rng(0).integers(195, 206, (64, 64, 3)).astype(np.uint16)
    assert np.abs(read_raster(water, BandConfig(scaling=((100, 5200),) * 3)) - 5).max() == 0


def test_real_airplanes_are_found_beside_a_cloud(real):
    light = (np.asarray(Image.open(real / "nwpu/images/val/006.jpg")) / 255) ** 2.2
    counts = (light * (1500, 1800, 1300) + (90, 160, 240)).astype(np.uint16)
    counts[:64, :80] = 10_000
    (result,) = Detector()(counts)
    boxes = result.boxes[result.classes == 0]
    centers = np.loadtxt(real / "nwpu/labels/val/006.txt")[:, None, 1:3] * result.size
    assert np.linalg.norm(centers - (boxes[:, :2] + boxes[:, 2:]) / 2, axis=2).min(1).max() < 8
