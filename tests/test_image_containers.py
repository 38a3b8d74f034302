"""The same image gives the same pixels and boxes in any container; a damaged or partly readable one is an error."""

import io
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, features
from rasterio.shutil import copy

from skyolo import Detector, SkyoloError
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY_WEIGHTS, UTM, write_file, write_raster
from utils.datasets.survey import survey_band_config
from utils.io.imagery import base as band_reader
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.in_memory import open_in_memory_image
from utils.io.imagery.readers import IMAGE_SUFFIXES, open_image
from utils.io.imagery.sources import get_source_signature

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

NOISE_IMAGE = np.random.default_rng(0).integers(1, 255, (48, 80, 3), np.uint8)
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n"
GDAL_LAYOUTS = {
    "strips.tif": {"driver": "GTiff", "blockysize": 1, "compress": "lzw"},
    "tiles.btf": {"driver": "GTiff", "tiled": True, "bigtiff": "yes", "endianness": "big", "interleave": "band"},
    "cog.tif": {"driver": "COG", "blocksize": 128},
    "a.j2k": {"driver": "JP2OpenJPEG", "reversible": "yes", "quality": 100},
    "a.img": {"driver": "HFA"},
    "a.ntf": {"driver": "NITF", "icords": "N"},
    "a.vrt": {"driver": "VRT"},
    "gdal.png": {"driver": "PNG"},
}


def open_source(source, **band_config):
    if isinstance(source, str | Path):
        return open_image(Path(source), BandConfig(**band_config))
    return open_in_memory_image(source, BandConfig(**band_config), "image0")


def read_pixels(source, **band_config):
    reader = open_source(source, **band_config)
    return reader.read(reader.full_window, reader.size)


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def save_image(name, pixels, **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(name, **options)
    return Path(name)


def make_containers(pixels):
    """`pixels` of shape (height, width, 1 or 3), without loss, in every container that can hold them."""
    source = write_raster("source.tif", pixels)
    for name, layout in GDAL_LAYOUTS.items():
        copy(source, name, **layout)
    opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
    color = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    plane = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    containers = [source, *GDAL_LAYOUTS, pixels, pixels.transpose(2, 0, 1), np.dstack([color, opaque])]
    containers += [write_file("opencv.png", plane), write_file("a.pnm", plane)]
    containers.append(write_raster("bgr.tif", color[..., ::-1], ["blue", "green", "red"]))
    if pixels.dtype == np.uint16:
        floats = pixels.astype(np.float32)
        containers += [floats, write_raster("float.tif", floats), pixels.astype(">u2"), pixels.astype(np.int16)]
    if pixels.dtype == np.uint8 or plane.ndim == 2:
        image = Image.fromarray(plane)
        rotated = image.transpose(Image.Transpose.ROTATE_90)
        containers += [image, save_image("misnamed.jpg", image, format="TIFF")]
        containers += [save_image(f"rotated.{suffix}", rotated, exif=make_exif(6)) for suffix in ("png", "tif")]
        containers.append(Image.open("rotated.png"))
    if pixels.dtype == np.uint8:
        containers += [save_image("a.bmp", image), save_image("a.webp", image, lossless=True)]
        containers.append(save_image("alpha.png", image.convert(f"{image.mode}A")))
    return containers


@pytest.fixture(scope="module")
def detector():
    return Detector(TINY_WEIGHTS, conf_thres=0.05)


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize("is_deep", [False, True])
@settings(max_examples=3)
@given(seed=st.integers(0, 999), width=st.integers(100, 200), height=st.integers(100, 200))
def test_the_same_image_gives_the_same_boxes_in_any_container(detector, band_count, is_deep, seed, width, height):
    pixels = generate_overhead_image(np.random.default_rng(seed), 200)[0][:height, :width, :band_count]
    containers = make_containers(pixels.astype(np.uint16) * 7 + 90 if is_deep else pixels)
    expected, *results = detector(containers)
    assert len(expected)
    for container, result in zip(containers[1:], results, strict=True):
        np.testing.assert_array_equal(result.detections, expected.detections, err_msg=str(container)[:80])


def test_a_large_image_is_downscaled_identically_in_any_container(monkeypatch):
    monkeypatch.setattr(band_reader, "MAX_UNSPLIT_PIXELS", 1000)
    monkeypatch.setattr(band_reader, "CHUNK_SIZE", (64, 16))
    ramp = np.broadcast_to(np.arange(250, dtype=np.uint8)[None, :, None], (130, 250, 3))
    expected, *others = (open_source(item).read((0, 0, 250, 130), (37, 19)) for item in make_containers(ramp.copy()))
    assert np.abs(expected[5, :, 0] - ((np.arange(37) + 0.5) * 250 / 37 - 0.5)).max() <= 1
    assert all(np.array_equal(other, expected) for other in others)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_one_orientation_rule_in_every_format(orientation):
    exif, xmp = make_exif(orientation), f'<rdf:Description tiff:Orientation="{orientation}"/>'.encode()
    rgba = Image.fromarray(NOISE_IMAGE).convert("RGBA")
    paths = [save_image(name, NOISE_IMAGE, exif=exif) for name in ("a.jpg", "sidecar.jpg", "a.png", "a.tif", "a.webp")]
    paths += [save_image("rgba.png", rgba, exif=exif), save_image("xmp.tif", NOISE_IMAGE, tiffinfo={700: xmp})]
    paths += [save_image(name, NOISE_IMAGE, xmp=xmp) for name in ("xmp.jpg", "xmp.webp")]
    paths += [save_image("a.avif", NOISE_IMAGE, exif=exif)] if "avif" in features.get_supported_modules() else []
    content, chunk = save_image("late.png", NOISE_IMAGE).read_bytes(), b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    paths.append(write_file("late.png", content[:-12] + chunk + content[-12:]))
    write_file("sidecar.jpg.aux.xml", '<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')
    for path in paths:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        assert expected.shape[:2] == ((80, 48) if orientation > 4 else (48, 80))
        for reader in (open_source(path), open_source(Image.open(path))):
            assert reader.size == expected.shape[1::-1], path
            np.testing.assert_array_equal(reader.read((3, 5, 30, 41), (27, 36)), expected[5:41, 3:30], str(path))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_rotated_image_keeps_its_map_coordinates(orientation):
    stored = np.zeros((48, 80), np.uint8)
    stored[10, 70] = 255
    write_file("a.PGW", WORLD_FILE), write_file("a.PRJ", "\ufeff" + rasterio.CRS.from_epsg(32633).to_wkt() + "\r\n")
    path = save_image("a.png", stored, exif=make_exif(orientation))
    (row, column), *_ = np.argwhere(read_pixels(path)[..., 0])
    position = open_source(path).georeference.to_map(np.array([column + 0.5, row + 0.5]))
    assert position.tolist() == list(UTM["transform"] * (70.5, 10.5))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_sidecars_never_change_a_photo(name):
    pixels = np.where(np.arange(80)[:, None] < 40, 0, NOISE_IMAGE)
    expected = read_pixels(save_image(name, pixels))
    bands = "".join(f'<PAMRasterBand band="{band}"><NoDataValue>0</NoDataValue></PAMRasterBand>' for band in (1, 2, 3))
    for metadata in (f"<PAMDataset>{bands}</PAMDataset>", "<PAMDataset"):
        write_file(f"{name}.aux.xml", metadata), write_file("a.wld", WORLD_FILE)
        np.testing.assert_array_equal(read_pixels(name), expected)


def test_a_fourth_band_is_data_unless_its_values_are_a_mask():
    infrared = np.dstack([NOISE_IMAGE, NOISE_IMAGE[::-1, :, 0]])
    infrared[:8, :, 3] = 0  # water
    for source in (write_raster("infrared.tif", infrared), save_image("infrared.png", infrared), infrared):
        np.testing.assert_array_equal(read_pixels(source), NOISE_IMAGE)
        np.testing.assert_array_equal(read_pixels(source, bands=(4, 1, 2)), infrared[..., [3, 0, 1]])
        np.testing.assert_array_equal(read_pixels(source, channels=4), infrared)
    masked = infrared.copy()
    masked[8:, :, 3], masked[8, :, 3] = 255, 128
    for source in (write_raster("masked.tif", masked), save_image("masked.png", masked), masked):
        assert (read_pixels(source)[:8] == 114).all() and (read_pixels(source)[8:] == NOISE_IMAGE[8:]).all()
        with pytest.raises(SkyoloError, match="band 4"):
            read_pixels(source, bands=(4, 1, 2))
    blank = write_raster("blank.tif", infrared * 0)
    assert survey_band_config([blank, Path("infrared.tif")], 3, None).channels == 4
    assert survey_band_config([blank, Path("masked.tif")], 3, None).channels == 3
    assert not read_pixels(blank, channels=4).any()


def test_every_form_of_transparency_is_gray():
    indices = np.arange(48 * 80).reshape(48, 80).astype(np.uint8) % 3
    colors = np.array([(9, 9, 9), (200, 0, 0), (0, 0, 200)], np.uint8)
    paletted = Image.fromarray(indices)
    paletted.putpalette(colors.tobytes())
    sources = [save_image(name, paletted, transparency=0) for name in ("a.png", "a.gif")]
    sources.append(save_image("key.png", colors[indices], transparency=(9, 9, 9)))
    sources += [Image.open(path) for path in sources]
    sources.append(np.ma.masked_equal(colors[indices], 9))
    with rasterio.open(write_raster("palette.tif", indices[..., None], photometric="palette", nodata=0), "r+") as file:
        file.write_colormap(1, dict(enumerate(map(tuple, colors))))
    with rasterio.open(write_raster("mask.tif", colors[indices]), "r+") as file:
        file.write_mask(indices > 0)
    copy("a.png", "palette.vrt", driver="VRT")
    expected = np.where(indices[..., None] == 0, 114, colors[indices])
    for source in (*sources, "palette.tif", "mask.tif", "palette.vrt"):
        np.testing.assert_array_equal(read_pixels(source), expected, str(source)[:80])


@pytest.mark.parametrize(
    ("bit_depth", "photometric"), [(1, "minisblack"), (4, "minisblack"), (4, "miniswhite"), (8, "miniswhite")]
)
def test_shallow_and_inverted_tiffs_span_all_levels(bit_depth, photometric):
    values = NOISE_IMAGE[..., :1] >> (8 - bit_depth)
    expected = values * (255 // (2**bit_depth - 1))
    pixels = read_pixels(write_raster("a.tif", values, nbits=bit_depth, photometric=photometric))
    np.testing.assert_array_equal(pixels[..., :1], 255 - expected if photometric == "miniswhite" else expected)


def test_a_vrt_may_mix_band_types():
    planes = [
        NOISE_IMAGE[..., :1],
        NOISE_IMAGE[..., 1:2].astype(np.uint16) * 9,
        NOISE_IMAGE[..., 2:].astype(np.float32),
    ]
    bands = "".join(
        f'<VRTRasterBand dataType="{data_type}" band="{band}"><SimpleSource><SourceFilename relativeToVRT="1">'
        f"{write_raster(f'{band}.tif', plane)}</SourceFilename></SimpleSource></VRTRasterBand>"
        for band, (data_type, plane) in enumerate(zip(("Byte", "UInt16", "Float32"), planes, strict=True), 1)
    )
    path = write_file("a.vrt", f'<VRTDataset rasterXSize="80" rasterYSize="48">{bands}</VRTDataset>')
    np.testing.assert_array_equal(read_pixels(path, scaling=((0, 255), (0, 255 * 9), (0, 255))), NOISE_IMAGE)


@pytest.mark.parametrize("name", ["a.tif", "a.webp", "a.png", "a.gif"])
def test_a_file_of_several_images_is_refused(name):
    save_image(name, NOISE_IMAGE, save_all=True, append_images=[Image.fromarray(NOISE_IMAGE[::-1])])
    with pytest.raises(SkyoloError, match=f"{name}: (a TIFF with several pages|an animation)"):
        read_pixels(name)


def test_a_thumbnail_is_neither_a_page_nor_the_image():
    save_image("a.tif", NOISE_IMAGE, save_all=True, append_images=[Image.fromarray(NOISE_IMAGE[::4, ::4])])
    np.testing.assert_array_equal(read_pixels("a.tif"), NOISE_IMAGE)
    with pytest.raises(SkyoloError, match="only a preview"):
        read_pixels(save_image("a.dng", NOISE_IMAGE, format="TIFF", tiffinfo={254: 1}))


def test_a_truncated_image_is_an_error_in_any_container():
    paths = [
        Path(item)
        for item in make_containers(np.tile(NOISE_IMAGE, (4, 4, 1)) ^ NOISE_IMAGE.repeat(4, 0).repeat(4, 1))[:9]
    ]
    paths += [save_image(name, NOISE_IMAGE) for name in ("b.jpg", "b.png", "b.webp", "b.bmp", "b.ppm", "b.gif")]
    for path in (path for path in paths if path.suffix != ".vrt"):
        assert path.suffix in IMAGE_SUFFIXES | {".gif"}
        for length in (0, 20, path.stat().st_size // 2):
            truncated = write_file(f"cut{path.suffix}", path.read_bytes()[:length])
            with pytest.raises(SkyoloError, match=truncated.name):
                read_pixels(truncated)
    with pytest.raises(SkyoloError, match="image0: the image is truncated"):
        read_pixels(Image.open(io.BytesIO(Path("b.jpg").read_bytes()[:-500])))


@pytest.mark.parametrize("is_progressive", [False, True])
def test_a_damaged_jpeg_is_an_error_but_an_irregular_one_is_read(is_progressive):
    path = save_image("a.jpg", np.tile(NOISE_IMAGE, (4, 4, 1)), quality=95, progressive=is_progressive)
    content, expected = path.read_bytes(), np.asarray(Image.open(path))
    start, scan_offset = len(content) // 3, content.index(b"\xff\xda")
    for replacement in (bytes(4096), b"\x55" * 4096, b"", content[start : start + 2048] * 3):
        with pytest.raises(SkyoloError, match=r"a\.jpg: the image is truncated or corrupt"):
            read_pixels(write_file(path, content[:start] + replacement + content[start + 4096 :]))
    irregular_contents = [
        content + b"trailer",
        content[:-2] + b"\x01" * 20 + content[-2:],
        content[:scan_offset] + bytes(3) + content[scan_offset:],
        content.replace(b"JFIF\0\1", b"JFIF\0\3"),
    ]
    if not is_progressive:
        irregular_contents.append(content[: scan_offset + 12] + b"\0" + content[scan_offset + 13 :])
    for irregular_content in irregular_contents:
        np.testing.assert_array_equal(read_pixels(write_file(path, irregular_content)), expected)


def test_a_prepared_reader_can_be_pickled():
    for path in (write_raster("a.tif", NOISE_IMAGE.astype(np.uint16) * 8), save_image("a.png", NOISE_IMAGE)):
        reader = open_source(path)
        expected = reader.read(reader.full_window, reader.size)
        np.testing.assert_array_equal(
            pickle.loads(pickle.dumps(reader)).read(reader.full_window, reader.size), expected
        )


def test_the_signature_covers_every_file_that_is_read():
    source, status = write_raster("a.tif", NOISE_IMAGE), Path("a.tif").stat()
    assert get_source_signature(source) == f"{status.st_size}-{status.st_mtime_ns}"
    vrt_template = '<VRTDataset><SourceFilename relativeToVRT="1">{}</SourceFilename></VRTDataset>'
    write_file("inner.vrt", vrt_template.format("a.tif")), write_file("outer.vrt", vrt_template.format("inner.vrt"))
    signatures = {get_source_signature(Path("outer.vrt"))}
    for count, name in enumerate(("a.tif", "a.tfw", "a.PRJ", "a.tif.aux.xml", "a.tif.msk", "inner.vrt.ovr"), 2):
        write_file(name, "changed")
        signatures.add(get_source_signature(Path("outer.vrt")))
        assert len(signatures) == count
    assert get_source_signature(write_file("corrupt.vrt", "<VRTDataset"))
