"""detect.py's --aoi and --zones."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from rasterio import Affine

from skyolo.inference.detection.journal import Journal
from tests.helpers import BlobBackend, draw_boxes, sort_boxes, write_file, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from tests.map_helpers import (
    ELLIPSOID,
    RUN,
    generate_blob_scene,
    read_csv,
    read_layer,
    read_pixel_boxes,
    reproject_shapes,
    use_backend,
)
from utils.io.imagery.raster import RasterReader

PIXELS, BOXES, CLASS_IDS = generate_blob_scene()
CENTERS = shapely.points((BOXES[:, :2] + BOXES[:, 2:]) / 2)
DETECT = ("detect", "--source", "scene.tif", "--tile", 256)
WHOLE_SCENE = shapely.box(0, 0, 900, 900)


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    write_raster("scene.tif", PIXELS, tiled=True)
    return use_backend(monkeypatch, BlobBackend())


def write_polygons(path, pixel_shapes, crs="EPSG:32633", **fields):
    write_vector_file(path, reproject_shapes(convert_to_map(pixel_shapes), "EPSG:32633", crs), crs, **fields)
    return path


def count_in_zone(zone):
    return [str(shapely.contains(zone, CENTERS[class_id == CLASS_IDS]).sum()) for class_id in range(3)]


@pytest.mark.parametrize(
    ("file", "crs"), [("aoi.gpkg", "EPSG:32633"), ("aoi.geojson", "EPSG:4326"), ("aoi.shp", "EPSG:3857")]
)
def test_aoi_reads_only_its_tiles_and_keeps_the_objects_centered_in_it(cli, backend, monkeypatch, file, crs):
    aoi = shapely.Polygon(
        [(30.3, 20.2), (310.1, 60.3), (120.2, 330.1)], [[(100.1, 100.1), (170.1, 100.1), (130.1, 190)]]
    )
    windows, read = [], RasterReader.read
    monkeypatch.setattr(
        RasterReader,
        "read",
        lambda self, window, *rest, **kwargs: windows.append(window) or read(self, window, *rest, **kwargs),
    )
    assert "4 of 25 tile(s)" in cli(*DETECT, "--aoi", write_polygons(file, [aoi], crs), "--save-gpkg")
    assert len(backend.shapes) == 4 and np.max(windows) <= 448
    expected_boxes = BOXES[shapely.contains(aoi, CENTERS)]
    np.testing.assert_allclose(
        sort_boxes(read_pixel_boxes(RUN / "scene.geojson")), sort_boxes(expected_boxes), atol=0.01
    )
    (area,), _ = read_layer(RUN / "scene.gpkg", "labeled_area")
    assert area.symmetric_difference(convert_to_map(aoi)).area < 1e-3 * area.area
    assert Image.open(RUN / "scene.jpg").size == (374, 394)  # the bounds and the margin, within the raster


def test_the_drawing_of_an_aoi_has_its_boxes_on_the_objects(cli):
    write_raster("one.png.tif", draw_boxes((900, 900), [[500, 600, 540, 630]], channel=2))
    aoi = write_polygons("aoi.gpkg", [shapely.box(464, 564, 600, 700)])
    cli("detect", "--source", "one.png.tif", "--aoi", aoi, "--hide-labels", "--line-thickness", 3)
    drawing = np.asarray(Image.open(RUN / "one.png.jpg"), int)
    red, green, blue = drawing.transpose(2, 0, 1)
    np.testing.assert_allclose(
        np.argwhere(drawing.min(2) > 200).min(0), [64, 64], atol=2
    )  # the white outline of the area
    for mask in (blue - red > 150, green - blue > 100):  # the blue object, and its green box
        center = (np.argwhere(mask).min(0) + np.argwhere(mask).max(0)) / 2
        np.testing.assert_allclose(center, [115, 120], atol=1.5)  # the drawing starts at (400, 500)


def test_aoi_skips_other_rasters_and_applies_before_max_det(cli):
    write_raster("in/near.tif", PIXELS)
    write_raster("in/far.tif", PIXELS, transform=Affine(0.5, 0, 600000, 0, -0.5, 5000000))
    write_file("in/photo.png", PIXELS)
    aoi = write_polygons("aoi.gpkg", [shapely.box(700, 700, 900, 900)])
    output = cli("detect", "--source", "in", "--aoi", aoi, "--max-det", 5, "--nosave", status=1)
    assert "Skipped 1 input(s)" in output and "photo.png: its position on the map is needed" in output
    assert [path.name for path in RUN.glob("*.geojson")] == ["near.geojson"]
    assert len(read_pixel_boxes(RUN / "near.geojson")) == 5


def test_an_aoi_far_larger_than_the_domain_of_the_rasters_crs_keeps_everything(cli):
    write_vector_file("world.geojson", [shapely.box(-180, -90, 180, 90)], "EPSG:4326")
    assert f"{len(BOXES)} objects" in cli(*DETECT, "--aoi", "world.geojson", "--nosave")


@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:4326"])
def test_zone_counts_equal_shapelys(cli, crs):
    seeds = shapely.multipoints(np.random.default_rng(1).uniform(0, 900, (6, 2)))
    zones = [*shapely.intersection(shapely.get_parts(shapely.voronoi_polygons(seeds)), shapely.box(0, 0, 900, 800))]
    zones[0] = zones[0].difference(zones[0].centroid.buffer(60))
    zones += [shapely.box(450, 800, 1350, 900), shapely.box(2000, 0, 2100, 100)]
    names = ["007", "=1+1", 'a, "b"', "北区", None, "007", "half outside", "outside"]
    output = cli(*DETECT, "--zones", write_polygons("zones.gpkg", zones, crs, district=names), "--nosave")
    assert "not searched in full (see coverage in counts.gpkg): half outside, outside." in output
    csv_names = ["007", "'=1+1", 'a, "b"', "北区", "feature 5", *names[5:]]
    expected_rows = [[name, *count_in_zone(zone)] for name, zone in zip(csv_names, zones, strict=True)]
    assert read_csv(RUN / "counts.csv") == [["zone", "red", "green", "blue"], *expected_rows]
    shapes, fields = read_layer(RUN / "counts.gpkg", crs="EPSG:4326")
    counts = np.array([row[1:] for row in expected_rows], int)
    areas = np.abs([ELLIPSOID.geometry_area_perimeter(shape)[0] for shape in shapely.normalize(shapes)])
    assert fields["zone"][1] == "=1+1" and fields["green count"].tolist() == counts[:, 1].tolist()
    np.testing.assert_allclose(fields["area_m2"], areas, rtol=1e-4)
    np.testing.assert_allclose(areas, shapely.area(zones) / 4, rtol=1e-3)
    np.testing.assert_allclose(fields["coverage"], [1] * 6 + [0.5, 0], atol=1e-3)
    searched_km2 = areas * ([1] * 6 + [0.5, np.nan]) / 1e6
    np.testing.assert_allclose(fields["density_per_km2"], counts.sum(1) / searched_km2, rtol=1e-3)


def test_an_object_on_a_border_or_in_nested_zones_counts_once(cli):
    write_raster("two.tif", draw_boxes((200, 200), [[90, 20, 110, 40], [20, 120, 40, 140]]))
    zones = [shapely.box(0, 0, 100, 200), shapely.box(100, 0, 190, 200), shapely.box(10, 100, 60, 150)]
    file = write_polygons("zones.gpkg", zones, code=[7, 8, 9], name=list("abc"))
    output = cli("detect", "--source", "two.tif", "--zones", file, "--zone-field", "CODE", "--classes", 0)
    assert read_csv(RUN / "counts.csv") == [["zone", "red"], ["7", "0"], ["8", "1"], ["9", "1"]]
    assert "2 object(s) are in more than one zone" in output


def test_invalid_polygons_are_repaired(cli):
    bowtie = shapely.Polygon([(0.1, 0), (400.1, 400), (400.1, 0), (0.1, 400)])
    triangles = shapely.MultiPolygon([([(x, 0), (200.1, 200), (x, 400)], []) for x in (0.1, 400.1)])
    parts = [shapely.box(500.1, 0, 800.1, 300.1), shapely.box(600.1, 100.1, 900, 400.1)]
    write_vector_file("zones.gpkg", convert_to_map([bowtie, None, shapely.MultiPolygon(parts)]))
    assert "no geometry: feature 2." in cli(*DETECT, "--zones", "zones.gpkg", "--nosave")
    assert read_csv(RUN / "counts.csv")[1:] == [
        ["feature 1", *count_in_zone(triangles)],
        ["feature 3", *count_in_zone(shapely.union_all(parts))],
    ]


@pytest.mark.parametrize("west", [179.9955, -180.0045])
def test_zones_and_aoi_work_across_the_antimeridian(cli, west):
    write_raster("fiji.tif", PIXELS, crs="EPSG:4326", transform=Affine(1e-5, 0, west, 0, -1e-5, -17))
    write_vector_file(
        "zones.geojson", [shapely.box(179, -18, 180, -16), shapely.box(-180, -18, -179, -16)], "EPSG:4326"
    )
    cli("detect", "--source", "fiji.tif", "--zones", "zones.geojson", "--aoi", "zones.geojson", "--nosave")
    west_count, east_count = (sum(map(int, row[1:])) for row in read_csv(RUN / "counts.csv")[1:])
    assert west_count + east_count == len(BOXES)
    assert (shapely.get_x(CENTERS) < 450).sum() <= west_count <= (shapely.get_x(CENTERS) <= 450).sum()


@pytest.mark.parametrize("flag", ["--aoi", "--zones"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "area.gpkg: it has no polygon"),
        ([WHOLE_SCENE, shapely.Point(5, 5)], "area.gpkg, feature 2: this Point has no area"),
        ([shapely.Polygon([(0, 0), (5, 5), (9, 9)])], "area.gpkg, feature 1: this Polygon has no area"),
        ([shapely.box(901, 0, 1000, 100)], "area.gpkg: none of its polygons overlaps scene.tif"),
    ],
)
def test_unusable_polygons_are_refused_before_anything_is_written(cli, flag, shapes, message):
    write_vector_file("area.gpkg", convert_to_map(np.array(shapes, object)))
    assert message in cli(*DETECT, flag, "area.gpkg", status=1)
    assert not RUN.exists()


def test_other_bad_input_names_its_file(cli):
    write_polygons("zones.shp", [WHOLE_SCENE], name=["a"])
    assert "no --zone-field 'x'. It has name." in cli(*DETECT, "--zones", "zones.shp", "--zone-field", "x", status=1)
    write_file("photo.png", PIXELS)
    assert "photo.png: its position" in cli("detect", "--source", "photo.png", "--zones", "zones.shp", status=1)
    write_raster("in/a.tif", PIXELS)
    write_raster("in/b.tif", PIXELS, transform=Affine(0.5, 0, 500400, 0, -0.5, 5000000))
    assert "a.tif and in/b.tif overlap" in cli("detect", "--source", "in", "--zones", "zones.shp", status=1).replace(
        os.sep, "/"
    )
    Path("zones.prj").unlink()
    assert "zones.shp: it has no CRS" in cli(*DETECT, "--zones", "zones.shp", status=1)
    assert "missing.gpkg: no such file" in cli(*DETECT, "--aoi", "missing.gpkg", status=1)
    assert not RUN.exists()


def test_counts_survive_resume_and_follow_changed_inputs(cli, backend, monkeypatch):
    for index, name in enumerate(("a", "counts")):
        write_raster(f"in/{name}.tif", PIXELS, transform=Affine(0.5, 0, 500000 + 450 * index, 0, -0.5, 5000000))
    write_polygons("zones.gpkg", [shapely.box(0, 0, 1800, 900)])
    finish_input = Journal.finish_input

    def finish_or_interrupt(self, name, *rest):
        if name != "a":
            raise KeyboardInterrupt
        finish_input(self, name, *rest)

    def read_total():
        return sum(int(cell) for row in read_csv(RUN / "counts.csv")[1:] for cell in row[1:])

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "finish_input", finish_or_interrupt)
        cli("detect", "--source", "in", "--zones", "zones.gpkg", "--save-gpkg", "--nosave", status=130)
    assert "1 input(s) are done" in cli("detect", "--resume") and read_total() == 2 * len(BOXES)
    assert len(read_layer(RUN / "counts_2.gpkg")[0]) == len(
        BOXES
    )  # the input does not take the name of the run's layer
    write_raster("in/a.tif", draw_boxes((900, 900), [[5, 5, 30, 30]]))
    assert "1 input(s) are done" in cli("detect", "--resume") and read_total() == len(BOXES) + 1
    Path("in/a.tif").rename("in/b.tif")
    assert "1 input(s) are done" in cli("detect", "--resume") and read_total() == len(BOXES) + 1
    shutil.rmtree(RUN / ".records")
    assert "0 input(s) are done" in cli("detect", "--resume") and read_total() == len(BOXES) + 1
    Path("zones.gpkg").unlink()
    write_polygons("zones.gpkg", [WHOLE_SCENE])
    assert "polygons of --zones have changed" in cli("detect", "--resume") and read_total() == 1
