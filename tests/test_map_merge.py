"""detect.py --merge: adjacent and overlapping rasters as one scene."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import Affine, warp

from skyolo.inference.detection.journal import Journal
from tests.helpers import UTM, BlobBackend, sort_boxes, write_file, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from tests.map_helpers import RUN, generate_blob_scene, read_csv, read_layer, read_pixel_boxes, use_backend
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.mosaic import MAX_OPEN_MEMBERS, MosaicReader
from utils.io.imagery.readers import open_image

PIXELS, BOXES, _ = generate_blob_scene()
MERGE = ("detect", "--source", "in", "--merge", "--tile", 256, "--nosave")


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    return use_backend(monkeypatch, BlobBackend())


def write_part(name, pixels, left, top, gsd=0.5, **profile):
    """Write `pixels` with their corner at (`left`, `top`) in the pixels of the whole scene."""
    transform = Affine(gsd, 0, 500000 + left / 2, 0, -gsd, 5000000 - top / 2)
    return write_raster(f"in/{name}.tif", pixels, transform=transform, **profile)


def cut_scene(pixels, size=300, overlap=0):
    starts = itertools.product(range(0, len(pixels), size), repeat=2)
    return [write_part(f"{x}_{y}", pixels[y : y + size + overlap, x : x + size + overlap], x, y) for x, y in starts]


def open_mosaic(paths):
    return MosaicReader([open_image(path, BandConfig()) for path in paths], BandConfig())


def assert_finds_each_object_once(path, tolerance=0.01):
    centers, expected = ((boxes[:, :2] + boxes[:, 2:]) / 2 for boxes in (read_pixel_boxes(path), BOXES))
    assert len(centers) == len(expected)
    assert np.linalg.norm(expected[:, None] - centers, axis=2).min(1).max() <= tolerance


@pytest.mark.parametrize("overlap", [0, 40])
def test_a_cut_scene_gives_the_objects_of_the_whole(cli, overlap):
    cut_scene(PIXELS, overlap=overlap)
    write_vector_file("zones.gpkg", convert_to_map([shapely.box(0, 0, 900, 900)]))
    assert "9 raster(s) form 1 scene(s)" in cli(*MERGE, "--save-gpkg", "--zones", "zones.gpkg")
    assert [path.name for path in RUN.glob("*.geojson")] == ["merged.geojson"]
    for name in ("merged.geojson", "merged.gpkg"):
        np.testing.assert_allclose(sort_boxes(read_pixel_boxes(RUN / name)), sort_boxes(BOXES), atol=0.01)
    assert sum(map(int, read_csv(RUN / "counts.csv")[1][1:])) == len(BOXES)
    (area,), _ = read_layer(RUN / "merged.gpkg", "labeled_area")
    assert area.equals(convert_to_map(shapely.box(0, 0, 900, 900)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_mosaic_has_the_pixels_of_the_whole_raster_and_few_open_files(dtype):
    gradient = np.linspace(0.2, 1, 200)[:, None, None]  # each part alone would get another contrast stretch
    pixels = (np.random.default_rng(0).uniform(0.1, 0.9, (200, 200, 3)) * gradient * np.iinfo(dtype).max).astype(dtype)
    members = [open_image(path, BandConfig()) for path in cut_scene(pixels, 50)]
    mosaic, whole = MosaicReader(members, BandConfig()), open_image(write_raster("whole.tif", pixels), BandConfig())
    assert mosaic.georeference == whole.georeference
    for window, size in (((0, 0, 200, 200), (200, 200)), ((33, 49, 151, 101), (59, 26))):
        np.testing.assert_array_equal(mosaic.read(window, size), whole.read(window, size))
    assert sum(member._file._dataset is not None for member in members) == MAX_OPEN_MEMBERS


@pytest.mark.parametrize("border", ["nodata", "alpha", "undeclared"])
def test_a_rasters_empty_border_does_not_hide_its_neighbor(border):
    pixels = np.random.default_rng(0).integers(1, 200, (40, 100, 3), np.uint8)
    first, profile = pixels[:, :70].copy(), {"nodata": 255} if border == "nodata" else {}
    first[:, 50:] = 0 if border == "undeclared" else 255
    if border == "alpha":
        first = np.dstack([first, np.where(first[..., :1] == 255, 0, 255).astype(np.uint8)])
    mosaic = open_mosaic([write_part("a", first, 0, 0, **profile), write_part("b", pixels[:, 40:], 40, 0)])
    np.testing.assert_array_equal(mosaic.read(mosaic.full_window, mosaic.size), pixels)


def test_rasters_of_mixed_crs_and_resolution_are_resampled(cli):
    write_part("a", PIXELS[:, :300], 0, 0)
    write_part("b", PIXELS[:, 300:600].repeat(2, 0).repeat(2, 1), 300, 0, gsd=0.25)
    planes = PIXELS.transpose(2, 0, 1)[:, :, 590:].copy()
    source = {"src_transform": Affine(0.5, 0, 500295, 0, -0.5, 5000000), "src_crs": UTM["crs"]}
    planes, transform = warp.reproject(planes, **source, dst_crs="EPSG:32634", dst_resolution=0.3)
    write_raster("in/c.tif", planes.transpose(1, 2, 0), crs="EPSG:32634", transform=transform)
    cli(*MERGE)
    assert_finds_each_object_once(RUN / "merged.geojson", tolerance=1)


def test_distant_rasters_are_separate_scenes_in_one_file_and_gaps_are_skipped(cli, backend):
    for index in range(3):
        write_part(f"diagonal{index}", PIXELS[:300, :300], 300 * index, 300 * index)
    write_raster("in/sydney.tif", PIXELS[:100, :100], crs="EPSG:32756")
    assert "4 raster(s) form 2 scene(s)" in cli(*MERGE[:-1], "--save-gpkg")
    assert sorted(path.name for path in RUN.glob("*.jpg")) == ["merged_1.jpg", "merged_2.jpg"]
    assert len(backend.shapes) < 20  # of 25 tiles, and one pass
    longitudes = shapely.bounds(read_layer(RUN / "merged.geojson")[0])[:, 0]
    assert sorted(set(longitudes.round())) == [15, 153] and len(read_layer(RUN / "merged.gpkg")[0]) == len(longitudes)


def test_merge_resumes_from_its_tiles_and_restarts_if_a_raster_is_added(cli, backend, monkeypatch):
    first_path = cut_scene(PIXELS)[0].rename("later.tif")
    add_tile = Journal.add_tile

    def add_or_interrupt(self, name, index, detections):
        if index == 20:
            raise KeyboardInterrupt
        add_tile(self, name, index, detections)

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add_tile", add_or_interrupt)
        cli(*MERGE, status=130)
    backend.shapes.clear()
    cli("detect", "--resume")
    assert 0 < len(backend.shapes) <= 5 and len(read_pixel_boxes(RUN / "merged.geojson")) < len(BOXES)
    first_path.rename("in/0_0.tif")
    assert "rasters of --merge have changed" in cli("detect", "--resume")
    assert_finds_each_object_once(RUN / "merged.geojson")
    assert "1 input(s) are done" in cli("detect", "--resume")
    assert_finds_each_object_once(RUN / "merged.geojson")


def test_rasters_that_cannot_merge_are_refused_by_name(cli):
    write_part("a", PIXELS[:100, :100], 0, 0)
    write_part("b", PIXELS[:100, :100].astype(np.uint16), 100, 0)
    assert "b.tif has 8-bit values" in cli(*MERGE, status=1)
    write_part("b", PIXELS[:100, :100], 100, 0, gsd=30)
    assert "b.tif has pixels of 30 m" in cli(*MERGE, status=1)
    Path("in/b.tif").unlink()
    write_file("in/b.png", PIXELS)
    assert "b.png: its position on the map is needed" in cli(*MERGE, status=1)
    assert "--merge joins the files" in cli(*MERGE, "--save-txt", status=1)
    assert not RUN.exists()
