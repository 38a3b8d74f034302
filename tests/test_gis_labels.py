"""Vector labels as GIS programs save them."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from rasterio import warp
from rasterio.transform import from_origin

from tests.helpers import write_file, write_raster
from tests.label_writers import BOX, convert_to_map, load_split, read_objects, write_image, write_vector_file
from utils.core.errors import SkyoloError

SQUARES = [convert_to_map(shapely.box(x, 0, x + 5, 5)) for x in (0, 10, 20)]


@pytest.fixture(autouse=True)
def raster():
    return write_image("set/images/a.tif")


def read_features(file="labels.gpkg", **keys):
    return read_objects(format="gis", labels=file, **keys)["images/a.tif"]


def read_boxes(*shapes):
    write_vector_file("set/labels.gpkg", convert_to_map(shapes))
    return [box for _, box in read_features(names=["ship"])]


def read_names(fields, **keys):
    write_vector_file("set/labels.gpkg", SQUARES, **fields)
    return [name for name, _ in read_features(**keys)]


def convert_to_geographic(shape, crs="EPSG:32633"):
    return shapely.transform(shape, lambda points: np.transpose(warp.transform(crs, "EPSG:4326", *points.T)))


@pytest.mark.parametrize(
    ("fields", "keys", "expected"),
    [
        ({"class": [0, 0, 0], "name": ["car", "ship", "car"]}, {}, ["car", "ship", "car"]),
        ({"class": [0, 1, 0], "name": ["car", "car", "car"]}, {"class_field": "CLASS"}, ["ship", "car", "ship"]),
        ({"class": ["1", "0", "1"]}, {}, ["car", "ship", "car"]),
        ({"label": ["checked"] * 3, "name": ["car"] * 3}, {}, ["car"] * 3),
        ({"class": [1, 2, 1]}, {"aliases": {1: "ship", 2: "car"}}, ["ship", "car", "ship"]),
        ({"class": [1.0, 2.0, 1.0]}, {"names": ["1", "2", "3"]}, ["1", "2", "1"]),
        ({"class": [0, 99, 1]}, {"ignore": [99]}, ["ship", "car"]),
        ({"class": ["ship", "road", None]}, {"names": ["ship"], "ignore": ["road"]}, ["ship", "ship"]),
        ({"name": ["Aurora", "Fram", None]}, {"names": ["ship"]}, ["ship"] * 3),
        ({"height": [1, 2, 3]}, {"single_class": True}, ["ship"] * 3),
    ],
)
def test_class_attributes(fields, keys, expected):
    assert read_names(fields, **keys) == expected


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"class": [0, 0, 0], "name": ["boat"] * 3}, {}, "feature 1: the class 'boat' is not in names:"),
        ({"class": [1, 0, 1]}, {"aliases": {1: "ship", 2: "car"}}, "feature 2: the class '0' is not in names:"),
        ({"class": ["ship", "road", "ship"]}, {"names": ["ship"]}, "feature 2: the class 'road' is not in names:"),
        ({"class": ["ship", "car", None]}, {}, "feature 3: its class attribute is empty"),
        ({"kind": ["ship"] * 3}, {}, "class_field: in the YAML. It has kind"),
        ({"kind": ["ship"] * 3}, {"class_field": "type"}, "no class_field 'type'. It has kind"),
    ],
)
def test_unknown_classes_are_refused(fields, keys, message):
    with pytest.raises(SkyoloError, match=message):
        read_names(fields, **keys)


def test_a_ring_that_crosses_itself_gives_its_own_box():
    on_edge = shapely.Polygon([(180, 80), (210, 80), (180, 110), (210, 110)])
    inside = shapely.Polygon([(20, 10), (60, 10), (20, 50), (60, 50)])
    assert read_boxes(on_edge, inside) == [[180, 80, 200, 100], BOX]


def test_parts_of_a_multipolygon_are_objects_unless_they_touch():
    parts = [shapely.box(20, 10, 40, 50), shapely.box(150, 60, 160, 70), shapely.box(41, 10, 60, 50)]
    assert read_boxes(shapely.MultiPolygon([*parts, shapely.box(500, 0, 510, 9)])) == [BOX, [150, 60, 160, 70]]


def test_features_with_no_area_are_dropped_and_counted():
    ring = [[499_995, 4_999_995], [500_015, 4_999_985], [499_995, 4_999_995]]
    geometries = [convert_to_map(shapely.box(*BOX)).__geo_interface__, None, {"type": "Polygon", "coordinates": [ring]}]
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
    write_file("set/labels.geojson", json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))
    split = load_split(format="gis", labels="labels.geojson", names=["ship"]).require_usable()
    assert split.samples[0].labels.boxes.array.tolist() == [BOX]
    assert "polygon with no area (1x)" in split.format_summary() and "no geometry (1x)" in split.format_summary()


def test_a_geometry_that_gdal_reads_as_null_is_refused():
    geometry = {"type": "Polygon", "coordinates": [[["15", "45"], ["15.1", "45"], ["15", "45.1"], ["15", "45"]]]}
    write_file("set/labels.geojson", json.dumps({"type": "Feature", "properties": {}, "geometry": geometry}))
    with pytest.raises(SkyoloError, match="feature 1 has a malformed geometry"):
        read_features("labels.geojson", names=["ship"])


def test_a_feature_on_another_continent_is_not_on_the_raster():
    shapes = [
        shapely.box(104, 0, 105, 1),
        convert_to_geographic(convert_to_map(shapely.box(*BOX))),
        shapely.box(-75, 0, -74, 1),
    ]
    write_vector_file("set/labels.gpkg", shapes, "EPSG:4326")
    assert read_features(names=["ship"]) == [("ship", BOX)]


def test_an_object_cut_at_the_antimeridian_is_one_box():
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:32660", [180], [-17])
    pixels = np.full((100, 200, 3), 90, np.uint8)
    write_raster("set/images/a.tif", pixels, crs="EPSG:32660", transform=from_origin(x - 100, y + 50, 1, 1))
    halves = [shapely.box(179.9999, -17.0001, 180, -16.9999), shapely.box(-180, -17.0001, -179.9999, -16.9999)]
    write_vector_file("set/labels.gpkg", [shapely.MultiPolygon(halves)], "EPSG:4326")
    ((_, box),) = read_features(names=["ship"])
    assert box == pytest.approx([89.3, 38.9, 110.7, 61.1], abs=0.3)  # 0.0001 degrees is 10.7 m east and 11.1 m north


def test_projected_coordinates_without_a_crs_are_refused():
    feature = {"type": "Feature", "properties": {}, "geometry": SQUARES[0].__geo_interface__}
    write_file("set/labels.geojson", json.dumps({"type": "FeatureCollection", "features": [feature]}))
    with pytest.raises(SkyoloError, match="GeoJSON that names no CRS is longitude and latitude"):
        read_features("labels.geojson", names=["ship"])


@pytest.mark.parametrize(
    ("suffix", "message"), [(".prj", r"keeps it in labels\.prj"), (".shx", "not a valid shapefile")]
)
def test_an_incomplete_shapefile_is_refused(suffix, message):
    write_vector_file("set/labels.shp", SQUARES)
    Path("set/labels").with_suffix(suffix).unlink()
    with pytest.raises(SkyoloError, match=message):
        read_features("labels.shp", names=["ship"])


def test_points_are_refused_unless_their_class_is_ignored():
    write_vector_file(
        "set/labels.gpkg", [convert_to_map(shapely.box(*BOX)), SQUARES[0].centroid], name=["ship", "buoy"]
    )
    assert read_features(ignore="buoy") == [("ship", BOX)]
    with pytest.raises(SkyoloError, match="feature 2 is not a polygon"):
        read_features()


def test_check_reports_a_dataset_with_no_readable_label(cli):
    write_file("set/labels.geojson", "{")
    data = write_file("set/d.yaml", "format: gis\ntrain: images\nval: images\nlabels: labels.geojson\nnames: [ship]")
    output = cli("check", "--data", data, status=1)
    assert "1 problem(s)" in output and "labels.geojson: not valid GeoJSON" in output
