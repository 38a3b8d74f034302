"""--data scene.tif --labels objects.gpkg: classes, the labeled area, the spatial split and point labels."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import pyproj
import pytest
import shapely
import yaml
from rasterio.transform import from_origin

from skyolo.datasets import load_selected_dataset
from skyolo.options.train import TrainOptions
from skyolo.options.val import ValOptions
from skyolo.training.data import load_training_data
from tests.helpers import make_detections, write_file, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from utils.core.errors import SkyoloError
from utils.datasets.raster_dataset import adapt_to_classes
from utils.datasets.saved_split import save_split
from utils.datasets.split import read_split, read_splits
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image
from utils.io.map_layers import MapLayer, save_geopackage_layers
from utils.transforms.image import PAD_VALUE

SIZE = 600
CRS = "EPSG:32633"
CENTERS = np.array([(x, y) for x in range(20, SIZE, 40) for y in range(20, SIZE, 40)], float)


def build_squares(centers, radius=6):
    return convert_to_map(shapely.box(*(np.subtract(centers, radius)).T, *(np.add(centers, radius)).T))


def reproject_shapes(shapes, crs):
    transformer = pyproj.Transformer.from_crs(CRS, crs, always_xy=True)
    return shapely.transform(shapes, lambda points: np.transpose(transformer.transform(*points.T)))


def write_scene(path="scene.tif", pixels=None, origin=(0, 0)):
    pixels = np.full((SIZE, SIZE, 3), 30, np.uint8) if pixels is None else pixels
    transform = from_origin(500_000 + origin[0] / 2, 5_000_000 - origin[1] / 2, 0.5, 0.5)
    return write_raster(path, pixels, crs=CRS, transform=transform)


@pytest.fixture(autouse=True)
def write_default_inputs():
    write_scene()
    write_vector_file("trees.gpkg", build_squares(CENTERS))


def load_rasters(options_class=TrainOptions, **values):
    return load_selected_dataset(options_class(**{"data": "scene.tif", "labels": "trees.gpkg"} | values), "train")


def read_both(**values):
    return [split.require_usable() for split in read_splits(load_rasters(**values), ("train", "val"), BandConfig())]


def get_map_ground(split):
    """The ground that the split's samples show within their labeled areas, on the map."""
    grounds = [
        shapely.transform(
            sample.labeled_area.geometry if sample.labeled_area else shapely.box(0, 0, *sample.size),
            sample.local_georeference.to_map,
        )
        for sample in split.samples
    ]
    return shapely.union_all(grounds)


def count_scored(split):
    return sum(int((~sample.labels.is_difficult).sum()) for sample in split.samples)


@pytest.mark.parametrize(
    ("fields", "values", "expected"),
    [
        ({"height": [1.5] * 12}, {}, ("objects",)),
        ({"species": ["oak", "Pine", "pine "] * 4, "height": list(range(12))}, {}, ("oak", "Pine")),
        (
            {"species": ["oak", "pine"] * 6, "uuid": list("abcdefghijkl"), "note": ["?", *[None] * 11]},
            {},
            ("oak", "pine"),
        ),
        ({"building": ["yes"] * 12, "source": ["osm"] * 12, "name": ["Occlusion", None] * 6}, {}, ("objects",)),
        ({"label": ["ship", "car"] * 6, "author": ["a", "b", "c"] * 4}, {}, ("car", "ship")),
        ({"kind": ["a", "b"] * 6, "code": [7, 3, 3] * 4}, {"class_field": "CODE"}, ("3", "7")),
        ({"kind": ["a", "b"] * 6}, {"class_field": ""}, ("objects",)),
    ],
)
def test_the_class_field_is_the_one_that_can_hold_classes(fields, values, expected):
    write_vector_file("objects.gpkg", build_squares(CENTERS[:12]), **fields)
    dataset = load_rasters(labels="objects.gpkg", val_fraction=0, **values)
    (sample,) = read_split(dataset, "train", BandConfig()).require_usable().samples
    assert dataset.names == expected and len(sample.labels) == 12
    assert set(sample.labels.class_ids) == set(range(len(expected)))


@pytest.mark.parametrize("suffix", ["geojson", "geojsonl", "fgb", "kml", "gml", "sqlite", "tab", "gdb", "zip"])
def test_every_vector_format_gives_the_same_boxes(suffix):
    path = Path("source", f"a.{'shp' if suffix == 'zip' else suffix}")
    path.parent.mkdir()
    shapes, names = reproject_shapes(build_squares(CENTERS[:2]), "EPSG:4326"), np.array(["oak", "pine"], object)
    driver = {"kml": "KML", "sqlite": "SQLite", "gdb": "OpenFileGDB"}.get(suffix)
    pyogrio.raw.write(
        str(path), shapely.to_wkb(shapes), [names], ["name"], driver=driver, geometry_type="Polygon", crs="EPSG:4326"
    )
    if suffix == "zip":
        path = Path(shutil.make_archive("a", "zip", ".", "source"))
    files_before = sorted(Path("source").rglob("*"))
    dataset = load_rasters(labels=path, val_fraction=0)
    labels = read_split(dataset, "train", BandConfig()).require_usable().samples[0].labels
    assert dataset.names == ("oak", "pine") and sorted(Path("source").rglob("*")) == files_before
    order = labels.class_ids.argsort()
    assert labels.boxes.centers[order] == pytest.approx(CENTERS[:2], abs=0.2)  # MapInfo rounds to about 0.1 m


@pytest.mark.parametrize("suffix", ["gml", "fgb", "tab", "zip", "vrt"])
def test_a_reference_to_another_source_is_not_followed(suffix):
    layer = '<OGRVRTLayer name="trees"><SrcDataSource>trees.gpkg</SrcDataSource></OGRVRTLayer>'
    text = f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>"
    path = write_file(f"link.{suffix}", text)
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("link.shp", text)
    with pytest.raises(SkyoloError, match=f"link.{suffix}"):
        load_rasters(labels=path)


def test_the_split_partitions_the_ground_and_keeps_each_class_on_both_sides():
    names = ["oak"] * len(CENTERS)
    names[0] = names[-1] = "elm"
    names[100] = "yew"
    write_vector_file("species.gpkg", build_squares(CENTERS), species=names)
    train, val = read_both(labels="species.gpkg")
    train_ground, val_ground = get_map_ground(train), get_map_ground(val)
    assert train_ground.intersection(val_ground).area == 0
    assert train_ground.area + val_ground.area == pytest.approx((SIZE / 2) ** 2)
    assert val_ground.area / (SIZE / 2) ** 2 == pytest.approx(0.2, abs=0.03)
    assert count_scored(val) == shapely.intersects(val_ground, convert_to_map(shapely.points(CENTERS))).sum()
    class_sets = [{int(i) for sample in split.samples for i in sample.labels.class_ids} for split in (train, val)]
    assert class_sets == [{0, 1, 2}, {0, 1}]  # the only yew trains


@pytest.mark.parametrize("crop_size", [None, 100, 400])
def test_no_pixel_of_val_or_of_unlabeled_ground_reaches_training(crop_size):
    triangle = shapely.Polygon([(0, 0), (SIZE, 0), (0, SIZE)])
    write_vector_file("area.geojson", reproject_shapes([convert_to_map(triangle)], "EPSG:4326"), "EPSG:4326")
    rows, columns = np.mgrid[:SIZE, :SIZE]
    pixels = np.where((rows + columns >= SIZE)[..., None], np.uint8([255, 30, 30]), np.uint8(30))
    for sample in read_both(labeled_area="area.geojson")[1].samples:
        left, top, right, bottom = sample.window
        pixels[top:bottom, left:right, 0] = 255
    write_scene(pixels=pixels)
    keys = {"format": "gis", "train": "scene.tif", "labels": "trees.gpkg", "labeled_area": "area.geojson"}
    write_file("d.yaml", yaml.safe_dump(keys | {"names": ["tree"], "crop": crop_size}))
    options = TrainOptions(data="d.yaml")
    images = load_training_data(load_selected_dataset(options, "train"), options, 256, BandConfig(), None).images
    values_seen = np.unique([value for index in range(len(images)) for value in np.unique(images.read_image(index))])
    assert values_seen.tolist() == [30, PAD_VALUE]


def test_overlapping_rasters_do_not_leak_val():
    write_scene("rasters/a.tif")
    write_scene("rasters/b.tif", origin=(200, 0))
    train, val = read_both(data="rasters")
    assert {sample.path.name for sample in val.samples} == {"a.tif", "b.tif"}
    assert get_map_ground(train).intersection(get_map_ground(val)).area == 0


def test_ground_far_from_every_label_is_left_out():
    write_vector_file("left.gpkg", build_squares(CENTERS[CENTERS[:, 0] < SIZE / 2]))
    train, val = read_both(labels="left.gpkg")
    ground = get_map_ground(train).union(get_map_ground(val))
    assert ground.covers(convert_to_map(shapely.box(0, 0, 286, SIZE)))
    assert not ground.intersects(convert_to_map(shapely.box(330, 0, SIZE, SIZE)))
    whole = read_both(labels="left.gpkg", labeled_area="all")
    assert sum(get_map_ground(split).area for split in whole) == pytest.approx((SIZE / 2) ** 2)


def test_only_detections_and_labels_inside_the_labeled_area_are_scored(caplog):
    bowtie = shapely.Polygon([(0, 0), (200, 200), (200, 0), (0, 200)])
    write_vector_file("area.gpkg", [convert_to_map(bowtie)])
    (sample,) = read_split(load_rasters(labeled_area="area.gpkg", val_fraction=1), "val", BandConfig()).samples
    expected_count = shapely.intersects(shapely.make_valid(bowtie), shapely.points(CENTERS)).sum()
    assert sample.window == (0, 0, 212, 212) and (~sample.labels.is_difficult).sum() == expected_count
    assert f"{len(CENTERS) - expected_count} label(s) under train lie outside" in caplog.text
    assert len(sample.select_scored(make_detections([[10, 90, 30, 110], [90, 10, 110, 30]]))) == 1


def test_a_later_command_uses_the_ground_that_the_run_held_out():
    write_vector_file("area.gpkg", [convert_to_map(shapely.Point(300, 300).buffer(290))])
    train, val = read_both(labeled_area="area.gpkg", val_fraction=0.3)
    save_split(Path("run"), train.records + val.records)
    Path("trees.gpkg").unlink()
    write_vector_file("trees.gpkg", build_squares(CENTERS[30:]))
    later = read_split(load_rasters(ValOptions, weights="run/weights/best.pt"), "val", BandConfig())
    assert get_map_ground(later).equals(get_map_ground(val))
    assert [sample.window for sample in later.samples] == [sample.window for sample in val.samples]
    next_train = read_both(weights="run/weights/best.pt")[0]
    assert get_map_ground(next_train).intersection(get_map_ground(val)).area == 0

    write_scene("other.tif", origin=(1000, 0))
    write_vector_file("other.gpkg", build_squares(np.add(CENTERS, (1000, 0))))
    other = load_rasters(ValOptions, data="other.tif", labels="other.gpkg", weights="run/weights/best.pt")
    assert count_scored(read_split(other, "val", BandConfig())) == len(CENTERS)


def test_the_saved_ground_of_rasters_in_different_crss_is_found_again():
    write_scene("rasters/a.tif")
    pixels = np.full((SIZE, SIZE, 3), 30, np.uint8)
    write_raster("rasters/b.tif", pixels, crs="EPSG:4326", transform=from_origin(15.01, 45.15, 1e-5, 1e-5))
    train, val = read_both(data="rasters", labeled_area="all")
    save_split(Path("run"), train.records + val.records)
    later = read_split(load_rasters(ValOptions, data="rasters", weights="run/weights/best.pt"), "val", BandConfig())
    assert {sample.path.name for sample in val.samples} == {"a.tif", "b.tif"}
    assert [(sample.path, sample.window) for sample in later.samples] == [(s.path, s.window) for s in val.samples]


def test_training_ground_is_not_scored_by_default():
    save_split(Path("run"), read_both(val_fraction=0)[0].records)
    with pytest.raises(SkyoloError, match="held out none of the ground"):
        read_split(load_rasters(ValOptions, weights="run/weights/best.pt"), "val", BandConfig())


def test_a_val_block_reads_its_own_pixels_and_coordinates():
    pixels = np.random.default_rng(0).integers(1, 255, (SIZE, SIZE, 3), np.uint8)
    write_scene(pixels=pixels)
    sample = max(read_both()[1].samples, key=lambda sample: sample.window)
    left, top, right, bottom = sample.window
    with closing(sample.open_image(BandConfig())) as reader:
        assert np.array_equal(reader.read(reader.full_window, reader.size), pixels[top:bottom, left:right])
        assert reader.georeference.to_map(np.zeros(2)).tolist() == [500_000 + left / 2, 5_000_000 - top / 2]


def test_a_point_gets_a_box_in_meters_in_any_crs():
    write_raster(
        "mercator.tif", np.full((100, 100, 3), 30, np.uint8), crs="EPSG:3857", transform=from_origin(0, 8_399_738, 1, 1)
    )
    points = [shapely.Point(50, 8_399_688), shapely.MultiPoint([(2, 8_399_718), (500, 8_399_718)])]
    write_vector_file("points.gpkg", points, "EPSG:3857")
    dataset = load_rasters(data="mercator.tif", labels="points.gpkg", point_box_size=10, val_fraction=0)
    (sample,) = read_split(dataset, "train", BandConfig()).require_usable().samples
    assert sample.point_radii == pytest.approx((10, 10), rel=0.005)  # at 60 degrees north, a unit is half a meter
    assert sample.labels.is_point.all() and sample.labels.corners.mean(1) == pytest.approx(
        np.array([(50, 50), (2, 20)])
    )
    assert sample.labels.boxes.array[1] == pytest.approx([0, 10, 12, 30], abs=0.05)


def write_corrected_detections(names):
    """Write what is left of detect.py's GeoPackage after edits: a gap in its ids, stale classes, and null fields."""
    count = len(names) + 1
    fields = {"class": np.zeros(count), "name": np.array(["oak", *names], object), "confidence": np.full(count, np.nan)}
    layers = [
        MapLayer("detections", build_squares(CENTERS[:count]), CRS, fields),
        MapLayer("labeled_area", np.array([convert_to_map(shapely.box(0, 0, 400, SIZE))]), CRS, {}),
    ]
    save_geopackage_layers(Path("scene.gpkg"), layers)
    with closing(sqlite3.connect("scene.gpkg")) as connection, connection:
        connection.execute("DELETE FROM detections WHERE fid = 1")


@pytest.mark.parametrize(("names", "expected"), [(["oak", None], ["oak", "oak"]), (["pine", "oak"], ["pine", "oak"])])
def test_corrected_detections_train_with_the_searched_ground(names, expected):
    write_corrected_detections(names)
    dataset = load_rasters(labels="scene.gpkg", val_fraction=0)
    (sample,) = read_split(dataset, "train", BandConfig()).require_usable().samples
    assert [dataset.names[class_id] for class_id in sample.labels.class_ids] == expected
    assert sample.labeled_area.geometry.equals(shapely.box(0, 0, 400, SIZE))


def test_a_drawn_feature_of_unclear_class_is_named_by_its_fid():
    write_corrected_detections(["pine", "oak", None])
    with pytest.raises(SkyoloError, match=r"scene\.gpkg, feature 4: its class attribute is empty"):
        read_both(labels="scene.gpkg")


def test_detections_on_a_photo_train_without_a_crs():
    write_file("photo.png", np.full((100, 200, 3), 30, np.uint8))
    write_vector_file("photo.gpkg", [shapely.box(20, -50, 60, -10)], 'LOCAL_CS["Undefined Cartesian SRS"]')
    assert open_image(Path("photo.png"), BandConfig()).georeference is None
    train = read_both(data="photo.png", labels="photo.gpkg", val_fraction=0)[0]
    assert train.samples[0].labels.boxes.array.tolist() == [[20, 10, 60, 50]]


def test_weights_are_matched_to_the_classes_of_a_layer():
    assert adapt_to_classes(load_rasters(), ["tree"]).names == ("tree",)
    assert adapt_to_classes(load_rasters(), ["car", "Trees"]).config.ignore == ["car"]
    with pytest.raises(SkyoloError, match="--single-cls"):
        adapt_to_classes(load_rasters(), ["car", "ship"])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"labels": "far.gpkg"}, r"far\.gpkg: .*None of its features lies on scene\.tif"),
        ({"labels": "absent.gpkg"}, r"absent\.gpkg: no such file"),
        ({"labels": "points.gpkg"}, r"points\.gpkg: feature 1 is not a polygon.*--point-box-size"),
        ({"labels": "two_fields.gpkg"}, r"two_fields\.gpkg: each of the fields kind, state"),
        ({"labels": "one.gpkg"}, r"one\.gpkg: .*--val-fraction 0"),
        ({"labels": None}, "--data scene.tif --labels trees.gpkg"),
        ({"labeled_area": "far.gpkg"}, r"far\.gpkg: none of its polygons lies on"),
        ({"labeled_area": "empty.gpkg"}, r"empty\.gpkg: it has no polygon"),
        ({"labeled_area": "points.gpkg"}, r"points\.gpkg: feature 1 is not a polygon"),
        ({"data": "photo.png"}, r"photo\.png: GIS labels need a georeferenced raster"),
        ({"data": "DIOR.yaml", "labels": None, "val_fraction": 0.1}, "--val-fraction needs a dataset"),
        ({"data": "DIOR.yaml", "labels": None, "class_field": "kind"}, "--class-field needs a dataset"),
    ],
)
def test_bad_input_is_refused_by_name(values, message):
    files = {
        "far.gpkg": (build_squares(CENTERS[:3] + 5000), {}),
        "points.gpkg": (convert_to_map(shapely.points(CENTERS[:3])), {}),
        "two_fields.gpkg": (build_squares(CENTERS[:2]), {"kind": ["a", "b"], "state": ["c", "d"]}),
        "one.gpkg": (build_squares(CENTERS[:1]), {}),
        "empty.gpkg": (np.zeros(0, object), {}),
    }
    for name in files.keys() & values.values():
        write_vector_file(name, files[name][0], **files[name][1])
    write_file("photo.png", np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(SkyoloError, match=message):
        read_both(**values)


def test_a_run_resumes_and_is_scored_on_its_own_split_after_its_area_was_edited(cli, weights):
    dataset_flags = ("--data", "scene.tif", "--labels", "trees.gpkg")
    training_flags = ("--weights", weights, "--img", 64, "--epochs", 2, "--save-period", 1, "--noplots", "--noval")
    Path("trees.gpkg").unlink()
    write_vector_file("trees.gpkg", build_squares(CENTERS[(CENTERS < 160).all(1)]))
    cli("train", *dataset_flags, *training_flags)
    run = Path("runs/train/exp")
    with closing(sqlite3.connect(run / "labeled_area.gpkg")) as connection, connection:
        connection.execute("UPDATE gpkg_contents SET description = 'checked'")
    edited_content = (run / "labeled_area.gpkg").read_bytes()
    assert "held out, as in" in cli("train", "--resume", run / "weights/epoch0.pt")
    assert (run / "labeled_area.gpkg").read_bytes() == edited_content
    cli("val", *dataset_flags, "--weights", run / "weights/best.pt", "--noplots")
    trained, later = (json.loads((path / "metrics.json").read_text()) for path in (run, Path("runs/val/exp")))
    assert trained["instances"] > 0
    assert all(trained[key] == later[key] for key in ("images", "instances", "map50", "false_positives"))
