"""Sizes and headings on the map, styles, and a user's edits of a GeoPackage."""

import os
import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio import Affine

from tests.helpers import BlobBackend, draw_boxes, write_file, write_raster
from tests.map_helpers import ELLIPSOID, RUN, read_layer, use_backend
from utils.io.imagery.georeference import Georeference
from utils.io.map_files import save_geojson
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes
from utils.visualization.drawing import get_class_color

GEOREFERENCES = {
    "UTM, far from its meridian": Georeference(Affine(0.5, 0, 250000, 0, -0.5, 7500000), "EPSG:32633"),
    "degrees": Georeference(Affine(1e-5, 0, 20, 0, -1e-5, 65), "EPSG:4326"),
    "feet": Georeference(Affine(1, 0, 990000, 0, -1, 200000), "EPSG:2263"),
    "Web Mercator": Georeference(Affine(0.6, 0, 2e6, 0, -0.6, 9e6), "EPSG:3857"),
    "rotated": Georeference(Affine(0.24, 0.18, 500000, 0.18, -0.24, 5000000), "EPSG:32633"),
    "south-up": Georeference(Affine(0.5, 0, 500000, 0, 0.5, 5000000), "EPSG:32633"),
    "polar": Georeference(Affine(10, 0, -3e5, 0, -10, -2e5), "EPSG:3031"),
}


@pytest.mark.parametrize("georeference", GEOREFERENCES.values(), ids=GEOREFERENCES)
def test_sizes_and_headings_agree_with_geodesics(tmp_path, georeference):
    rng = np.random.default_rng(0)
    sizes = rng.permuted(np.column_stack([rng.uniform(60, 90, 20), rng.uniform(5, 20, 20)]), axis=1)
    boxes = RotatedBoxes(np.column_stack([rng.uniform(100, 900, (20, 2)), sizes, rng.uniform(-4, 4, 20)]))
    save_geojson(tmp_path / "a.geojson", Instances(boxes, np.zeros(20, int), np.ones(20)), georeference, ["ship"])
    shapes, fields = read_layer("a.geojson")
    for index, shape in enumerate(shapes):
        ring = shapely.get_coordinates(shape)
        azimuths, _, sides = ELLIPSOID.inv(*ring[:-1].T, *ring[1:].T)
        expected = sides.max(), sides.min(), ELLIPSOID.geometry_area_perimeter(shape)[0]
        np.testing.assert_allclose([fields[name][index] for name in ("length_m", "width_m", "area_m2")], expected, 1e-3)
        assert abs((fields["heading"][index] - azimuths[sides.argmax()] + 90) % 180 - 90) < 0.1
    assert ((fields["heading"] >= 0) & (fields["heading"] < 180)).all()


def test_size_limits_apply_to_the_length_in_meters(cli, monkeypatch):
    use_backend(monkeypatch, BlobBackend())
    pixels = draw_boxes((200, 200), [[5, 5, 15, 15], [30, 30, 40, 70], [100, 10, 140, 20], [10, 100, 110, 180]])
    write_raster("a.tif", pixels, crs="EPSG:3857", transform=Affine(1, 0, 0, 0, -1, 8399738))  # 0.5 m at 60 degrees
    cli("detect", "--source", "a.tif", "--tile-scale", 1, "--min-size", 6, "--max-size", 30, "--save-txt")
    _, fields = read_layer(RUN / "a.geojson")
    np.testing.assert_allclose([fields["length_m"], fields["width_m"]], [[20, 20], [5, 5]], 0.005)
    assert "heading" not in fields and len((RUN / "labels/a.txt").read_text().splitlines()) == 2
    output = cli("detect", "--source", write_file("a.png", pixels), "--min-size", 6, status=1)
    assert "a.png: --min-size and --max-size are in meters, but it is not georeferenced" in output
    assert "above --max-size" in cli("detect", "--source", "a.tif", "--min-size", 6, "--max-size", 5, status=1)


def test_the_geopackage_has_a_default_style_with_each_classs_color(cli, monkeypatch):
    backend, names = use_backend(monkeypatch, BlobBackend()), ('a "<b>" & c', "车", "007")
    backend.info = backend.info.model_copy(update={"names": names})
    cli("detect", "--source", write_raster("a.tif", np.zeros((64, 64, 3), np.uint8)), "--save-gpkg")
    assert pyogrio.list_layers(RUN / "a.gpkg")[:, 0].tolist() == ["detections", "labeled_area", "layer_styles"]
    with closing(sqlite3.connect(RUN / "a.gpkg")) as database:
        query = "SELECT styleQML FROM layer_styles WHERE f_table_name = 'detections' AND useAsDefault"
        renderer = ElementTree.fromstring(database.execute(query).fetchone()[0]).find("renderer-v2")
    colors = {
        category.get("value"): renderer.find(f".//symbol[@name='{category.get('symbol')}']//*[@name='outline_color']")
        for category in renderer.iter("category")
    }
    assert renderer.get("attr") == "name" and list(colors) == [*names, ""]
    for class_id, name in enumerate(names):
        assert colors[name].get("value") == ",".join(map(str, (*get_class_color(class_id), 255)))


@pytest.mark.parametrize("has_hidden_files", [True, False])
def test_no_later_job_overwrites_an_edited_geopackage(cli, monkeypatch, has_hidden_files):
    use_backend(monkeypatch, BlobBackend())
    flags = ("detect", "--source", write_raster("a.tif", draw_boxes((64, 64), [[5, 5, 30, 30]])), "--save-gpkg")
    cli(*flags)
    with closing(sqlite3.connect(RUN / "a.gpkg")) as database, database:
        database.execute("DELETE FROM detections")
    os.utime(RUN / "a.gpkg", (os.path.getmtime(RUN / "a.gpkg") + 60,) * 2)
    edited = (RUN / "a.gpkg").read_bytes()
    if not has_hidden_files:  # as after `cp -p exp/* elsewhere`
        shutil.copytree(RUN.rename("original"), RUN, ignore=shutil.ignore_patterns(".*"))
    assert "1 input(s) are done" in cli("detect", "--resume")
    assert "not overwritten" in cli(*flags, "--exist-ok", status=1)
    write_raster("a.tif", draw_boxes((64, 64), [[9, 9, 40, 30]]))
    assert "not overwritten" in cli("detect", "--resume", status=1)
    cli(*flags)
    assert (RUN / "a.gpkg").read_bytes() == edited
