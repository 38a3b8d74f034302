import json
import socket
import threading
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from rasterio import Affine, warp
from rasterio.shutil import copy

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import Detector, SkyoloError
from skyolo.inference.detection import job
from skyolo.synthetic import generate_overhead_image
from tests.helpers import (
    QUICK,
    UTM,
    BlobBackend,
    draw_boxes,
    find_blobs,
    read_directory,
    sort_boxes,
    write_file,
    write_raster,
)
from utils.datasets.config import load_dataset
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.georeference import Georeference
from utils.io.imagery.readers import IMAGE_SUFFIXES, open_image
from utils.io.listing import list_files

RUN_DIRECTORY = Path("runs/detect/exp")
BOXES = [[20, 30, 60, 50], [240, 250, 300, 290], [500, 560, 530, 590]]
SCENE = draw_boxes((600, 600), BOXES)


@pytest.fixture
def blob_backend(monkeypatch):
    backend = BlobBackend()
    monkeypatch.setattr(job, "load_backend", lambda _: backend)
    return backend


def read_pixels(path, **band_config):
    reader = open_image(path, BandConfig(**band_config))
    return reader.read(reader.full_window, reader.size)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.tif", {"driver": "GTiff", "blockysize": 1}),
        ("a.tif", {"driver": "GTiff", "tiled": True, "bigtiff": "yes", "interleave": "band", "sparse_ok": True}),
        ("a.tif", {"driver": "COG"}),
        ("a.jp2", {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100}),
        ("a.vrt", {"driver": "VRT"}),
        ("a.png", {"driver": "PNG"}),
    ],
)
def test_every_container_gives_the_same_boxes_on_the_map(name, layout):
    copy(write_raster("source.tif", SCENE), name, **layout)
    result = find_blobs(name, tile=256)
    assert sort_boxes(result.boxes).tolist() == BOXES and result.reader.georeference.affine.c == 500000


def test_all_windows_of_a_scene_use_one_scaling():
    ramp = np.broadcast_to(np.linspace(0, 2047, 1024).astype(np.uint16)[None, :, None], (64, 1024, 1))
    reader = open_image(write_raster("a.tif", ramp), BandConfig())
    halves = np.hstack([reader.read((left, 0, left + 512, 64), (512, 64)) for left in (512, 0)][::-1])
    assert np.abs(halves[0, :, 1] - np.linspace(0, 255, 1024)).max() < 3
    assert read_pixels(Path("a.tif"), scaling=((0, 4094),) * 3).max() in (127, 128)


def test_masked_pixels_are_gray_and_do_not_affect_the_stretch():
    values = np.random.default_rng(0).uniform(10, 20, (64, 64, 1)).astype(np.float32)
    values[:8], values[8:16] = np.nan, -9999
    floats = read_pixels(write_raster("f.tif", values, nodata=-9999))
    assert (floats[:16] == 114).all() and (floats[16:].min(), floats[16:].max()) == (0, 255)
    rgba = np.full((8, 8, 4), 200, np.uint8)
    rgba[:4, :, 3] = 0
    masked = read_pixels(write_raster("a.tif", rgba, ["red", "green", "blue", "alpha"]))
    assert masked.shape[2] == 3 and (masked[:4] == 114).all() and (masked[4:] == 200).all()
    one_band_at_nodata = np.array([[[255, 0, 0], [255, 255, 255]]], np.uint8)
    assert read_pixels(write_raster("n.tif", one_band_at_nodata, nodata=255)).tolist() == [[[255, 0, 0], [114] * 3]]


def test_band_order_comes_from_color_tags_or_the_bands_flag(cli, blob_backend):
    bgrn = np.dstack([SCENE[..., ::-1], np.full((600, 600), 255, np.uint8)])
    write_raster("tagged.tif", bgrn, ["blue", "green", "red", "undefined"], photometric="minisblack")
    write_raster("plain.tif", bgrn, photometric="minisblack")
    assert "3 red\n" in cli("detect", "--source", "tagged.tif")
    assert "Choose them with --bands" in cli("detect", "--source", "plain.tif", status=1)
    assert "3 red\n" in cli("detect", "--source", "plain.tif", "--bands", 3, 2, 1)
    assert "band 5" in cli("detect", "--source", "plain.tif", "--bands", 5, 2, 1, status=1)
    assert "has 3 channel(s)" in cli("detect", "--source", "plain.tif", "--bands", 1, 2, status=1)


def test_a_palette_is_expanded():
    with rasterio.open(write_raster("p.tif", SCENE[..., :1] // 255, photometric="palette"), "r+") as file:
        file.write_colormap(1, {0: (0, 0, 0), 1: (255, 0, 0)})
    np.testing.assert_array_equal(read_pixels(Path("p.tif")), SCENE)


@pytest.mark.parametrize("layout", [{"tiled": True}, {"blockysize": 1, "compress": "deflate"}])
def test_only_stored_blocks_of_a_sparse_scene_are_processed(layout):
    patch = np.full((1, 200, 200), 300, np.uint16)
    patch[:, 50:90, 60:120] = 2000
    with rasterio.open(
        "s.tif",
        "w",
        "GTiff",
        100_000,
        100_000,
        1,
        dtype="uint16",
        nodata=0,
        sparse_ok=True,
        bigtiff="yes",
        **UTM,
        **layout,
    ) as file:
        file.write(patch, window=((70_000, 70_200), (30_000, 30_200)))
    backend = BlobBackend()
    result = find_blobs("s.tif", backend, classes=0)
    assert result.boxes.tolist() == [[30_060, 70_050, 30_120, 70_090]] and len(backend.shapes) <= 4
    assert result.draw_image().shape == (4096, 4096, 3)


@pytest.mark.parametrize(
    "transform",
    [
        UTM["transform"],
        Affine(0.5, 0, 500000, 0, 0.5, 5000000),
        Affine.translation(500000, 5000000) * Affine.rotation(33) * Affine.scale(0.3, -0.3),
    ],
)
def test_map_outputs_follow_the_geotransform(cli, blob_backend, transform):
    cli("detect", "--source", write_raster("a.tif", SCENE, transform=transform), "--save-gpkg", "--tile-scale", 1)
    for file, crs in (("a.geojson", "EPSG:4326"), ("a.gpkg", "EPSG:32633")):
        meta, _, geometries, (classes, names, *_) = pyogrio.raw.read(RUN_DIRECTORY / file, layer=0)
        assert (meta["crs"], list(meta["fields"]), set(names), set(classes)) == (
            crs,
            ["class", "name", "confidence", "length_m", "width_m", "area_m2"],
            {"red"},
            {0},
        )
        actual_boxes = []
        for polygon in shapely.from_wkb(geometries):
            assert polygon.exterior.is_ccw
            corners = np.array(
                [
                    ~transform * point
                    for point in zip(*warp.transform(crs, UTM["crs"], *polygon.exterior.xy), strict=True)
                ]
            )
            actual_boxes.append([*corners.min(0), *corners.max(0)])
            assert shapely.Polygon(corners).area == pytest.approx(np.ptp(corners, axis=0).prod(), rel=1e-3)
        np.testing.assert_allclose(sort_boxes(actual_boxes), BOXES, atol=0.01)


def test_a_box_on_the_antimeridian_is_cut(cli, blob_backend):
    cli(
        "detect",
        "--source",
        write_raster("a.tif", SCENE, crs="EPSG:4326", transform=Affine(1e-5, 0, 180 - 27e-4, 0, -1e-5, -17)),
        "--tile-scale",
        1,
    )
    shapes = [
        shapely.geometry.shape(feature["geometry"])
        for feature in json.loads((RUN_DIRECTORY / "a.geojson").read_text())["features"]
    ]
    assert sorted(round(shape.area * 1e10) for shape in shapes) == [800, 900, 2400]
    assert sorted(shape.geom_type for shape in shapes) == ["MultiPolygon", "Polygon", "Polygon"]
    assert all(shape.is_valid and np.abs(shape.bounds).max() <= 180 for shape in shapes)


def test_a_box_that_leaves_the_globe_ends_at_its_limb():
    height, radius = 35_786_023, 6_378_137
    crs = rasterio.CRS.from_string(f"+proj=geos +h={height} +lon_0=-75 +R={radius}").to_wkt()
    georeference = Georeference(Affine(110_000, 0, -5_500_000, 0, -110_000, 5_500_000), crs)
    positions = georeference.to_longitude_latitude(np.array([[[50, 50], [100, 50], [50, 0]]] * 12))
    limb = np.degrees(np.arccos(radius / (radius + height)))
    np.testing.assert_allclose(positions, [[[-75, 0], [-75 + limb, 0], [-75, limb]]] * 12, atol=0.2)


def test_listing_skips_runs_and_survives_a_symlink_loop(cli, blob_backend):
    write_file("in/a.jfif", write_file("a.jpg", SCENE).read_bytes())
    cli("detect", "--source", "a.jpg", "--project", "in/runs")
    Path("in/b.jpg").symlink_to("b.jpg"), Path("in/loop").symlink_to(".")
    assert list_files(Path("in"), IMAGE_SUFFIXES, [Path("in/b.jpg")]) == [Path("in/a.jfif"), Path("in/b.jpg")]
    assert list_files(Path("in/runs/exp"), IMAGE_SUFFIXES) == [Path("in/runs/exp/a.jpg")]
    output = cli("detect", "--source", "in", "--exist-ok", status=1)
    assert "b.jpg: Too many levels of symbolic links" in output and "1 of 2 input(s) failed" in output


def test_a_world_file_with_a_prj_georeferences_a_photo(cli, blob_backend):
    write_file("a.png", SCENE), write_file("a.pgw", "0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n")
    assert "pixels only, because it has map coordinates but no CRS" in cli("detect", "--source", "a.png", "--exist-ok")
    assert not (RUN_DIRECTORY / "a.geojson").exists()
    write_file("a.prj", rasterio.CRS.from_epsg(32633).to_wkt())
    cli("detect", "--source", "a.png", "--exist-ok")
    cli("detect", "--source", write_raster("b.tif", SCENE), "--exist-ok")
    assert (RUN_DIRECTORY / "a.geojson").read_text() == (RUN_DIRECTORY / "b.geojson").read_text()


@pytest.mark.parametrize("layout", [{"tiled": True}, {"compress": "deflate"}, {"driver": "PNG"}, {"driver": "JPEG"}])
def test_a_truncated_raster_is_an_error_and_writes_no_results(cli, blob_backend, layout):
    noise = np.random.default_rng(0).integers(0, 99, (600, 600, 3), np.uint8)
    truncated_path = write_raster(f"in/a.{layout.get('driver', 'tif').lower()}", noise, **layout)
    (
        write_file(truncated_path, truncated_path.read_bytes()[: truncated_path.stat().st_size // 2]),
        write_raster("in/b.tif", SCENE),
    )
    output = cli("detect", "--source", "in", "--tile", 256, "--save-txt", "--nosave", status=1)
    issue = "the image is truncated" if "driver" in layout else "cannot read columns"
    assert f"{truncated_path}: {issue}" in output and "no objects" not in output
    assert {name for name in read_directory(RUN_DIRECTORY) if name[0] != "."} == {
        "b.geojson",
        "labels/b.txt",
        "progress.jsonl",
    }


def format_vrt(source):
    file_name = f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
    band = f'<VRTRasterBand dataType="Byte" band="1"><SimpleSource>{file_name}</SimpleSource></VRTRasterBand>'
    return f'<VRTDataset rasterXSize="64" rasterYSize="64">{band}</VRTDataset>'


def test_no_raster_reaches_the_network(weights):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url, connections = f"http://127.0.0.1:{server.getsockname()[1]}", []

        def accept_connections():
            while (connection := server.accept()[0]).recv(4) != b"stop":
                connections.append(connection.close())

        listener = threading.Thread(target=accept_connections, daemon=True)
        listener.start()
        service = write_file("service.tif", f"<GDAL_WMTS><GetCapabilitiesUrl>{url}</GetCapabilitiesUrl></GDAL_WMTS>")
        write_file(f"{write_raster('masked.tif', SCENE)}.msk", service.read_text())
        direct = [
            write_file("a.vrt", format_vrt(f"/vsicurl/{url}/a.tif")),
            write_file("b.tif", format_vrt(f"{url}/a.tif")),
            service,
            "masked.tif",
        ]
        for path in (
            *direct,
            write_file("nested.vrt", format_vrt("a.vrt")),
            write_file("c.vrt", format_vrt(service)),
            write_file("d.vrt", format_vrt(write_file("disguised.png", b"\x89PNG" + service.read_bytes()))),
            write_file("loop.vrt", format_vrt("loop.vrt")),
        ):
            with pytest.raises(SkyoloError, match=r"not a local file|not a GeoTIFF|in a loop"):
                Detector(weights)(path)
        with socket.create_connection(server.getsockname()) as last:
            last.sendall(b"stop")
        listener.join()
    assert not connections


def test_resume_continues_within_a_scene(cli, blob_backend, monkeypatch):
    flags = (
        "detect",
        "--source",
        write_raster("a.tif", SCENE + np.eye(600, dtype=np.uint8)[::-1, :, None]),
        "--tile",
        128,
        "--save-txt",
    )
    cli(*flags, "--project", "whole")
    pass_count, predict = len(blob_backend.shapes), blob_backend.predict_rows

    def predict_until_interrupt(*arguments):
        if len(blob_backend.shapes) == pass_count + 7:
            raise KeyboardInterrupt
        return predict(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(blob_backend, "predict_rows", predict_until_interrupt)
        cli(*flags, status=130)
    cli("detect", "--resume", RUN_DIRECTORY)
    assert (
        len(blob_backend.shapes) == 2 * pass_count
        and (RUN_DIRECTORY / "a.geojson").read_text() == Path("whole/exp/a.geojson").read_text()
    )


def write_gis_dataset(pixels, objects, file):
    write_raster("set/images/a.tif", pixels, photometric="minisblack")
    rings = [
        [UTM["transform"] * corner for corner in ((x0, y0), (x1, y0), (x1, y1), (x0, y1))]
        for x0, y0, x1, y1 in objects[:, :4]
    ]
    crs = "EPSG:4326" if file.endswith("geojson") else "EPSG:3857"
    shapes = [shapely.Polygon(np.transpose(warp.transform(UTM["crs"], crs, *np.transpose(ring)))) for ring in rings]
    class_names = np.array(["Aircraft", "storage_tank", "truck"], object)[objects[:, 5].astype(int)]
    pyogrio.raw.write(f"set/{file}", shapely.to_wkb(shapes), [class_names], ["label"], geometry_type="Polygon", crs=crs)
    return write_file(
        "set/d.yaml", f"format: gis\ntrain: images\nval: images\nlabels: {file}\nnames: [aircraft, storage tank, truck]"
    )


@pytest.mark.parametrize("file", ["labels.geojson", "labels.gpkg"])
def test_training_on_five_deep_bands_with_gis_labels(cli, file):
    pixels, objects = generate_overhead_image(np.random.default_rng(0), 200)
    objects = objects.to_rows()
    data = write_gis_dataset(pixels[..., [0, 1, 2, 0, 1]].astype(np.uint16) * 8, objects, file)
    (sample,) = read_split(load_dataset(data), "train", BandConfig(5)).require_usable().samples
    np.testing.assert_allclose(sample.labels.boxes.array, objects[:, :4], atol=0.01)
    assert sample.labels.class_ids.tolist() == objects[:, 5].tolist()
    bands = ("--bands", 5, 4, 1, 2) if file.endswith("gpkg") else ()
    cli("train", "--data", data, *QUICK, "--epochs", 1, *bands)
    best = Path("runs/train/exp/weights/best.pt")
    info = load_checkpoint(best).info
    assert (info.channels, info.bands, info.scale) == (4 if bands else 5, bands[1:] or None, 1)
    assert all(200 < low < 700 and 1200 < high < 2048 for low, high in info.scaling)
    assert "tile(s)" in cli("detect", "--weights", best, "--source", "set/images")
    assert "--bands" in cli("detect", "--weights", best, "--source", write_file("a.jpg", pixels), status=1)


def test_a_feature_that_gdal_would_skip_is_an_error():
    pixels, objects = generate_overhead_image(np.random.default_rng(0), 200)
    data = write_gis_dataset(pixels, objects.to_rows(), "labels.geojson")
    write_file("set/labels.geojson", Path("set/labels.geojson").read_text().replace('"Feature"', '"feature "', 1))
    with pytest.raises(SkyoloError, match="feature 1 lacks"):
        read_split(load_dataset(data), "train", BandConfig()).require_usable()


def test_real_rasters(real, cli, weights):
    output = cli("detect", "--weights", weights, "--source", real / "rasters", "--tile", "off", status=1)
    assert (
        "ms1.tif: 4 band(s)" in output
        and "1 of 8 input(s) failed" in output
        and len(list(RUN_DIRECTORY.glob("*.geojson"))) == 7
    )
    assert json.loads((RUN_DIRECTORY / "all-nodata.geojson").read_text())["features"] == []
    for text, count in (
        ("gis\nlabels: geotiff_labels.geojson\ntrain: sample_geotiff.tif", 43),
        ("voc\ntrain: OSBS_029.tif", 61),
    ):
        dataset = load_dataset(write_file("d.yaml", f"names: [tree]\nformat: {text}"), real / "rasters")
        assert len(read_split(dataset, "train", BandConfig()).require_usable().samples[0].labels) == count
