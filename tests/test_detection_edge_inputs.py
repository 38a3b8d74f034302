"""Videos, strips, drives and class names that ordinary users give detect.py."""

import ntpath
import struct
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from skyolo import Detector, SkyoloError
from skyolo.inference.detection.job import detect
from skyolo.inference.detection.video import VideoReader
from skyolo.synthetic import OBJECTS, generate_overhead_image
from tests.helpers import read_directory, write_file
from utils.io import result_files
from utils.io.imagery.bands import BandConfig
from utils.visualization.drawing import save_image

RUN = Path("runs/detect/exp")
FRAME_COUNT = 20


def make_image(seed):
    return generate_overhead_image(np.random.default_rng(seed), 128)[0]


def write_video(name, frame_count=FRAME_COUNT):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*"mp4v"), 10, (128, 128))
    for seed in range(frame_count):
        writer.write(make_image(seed))
    writer.release()
    return Path(name)


def count_frames(path):
    return len(list(VideoReader(path, 1, BandConfig()).read_frames("clip")))


def patch_field(path, tag, offset, layout, value):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, content.index(tag) + offset, value)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "field", "expected_count"),
    [
        ("clip.mkv", (b"\x44\x89\x88", 3, ">d", 6000.0), 20),  # Duration in ms, as with longer audio
        ("clip.avi", (b"strh", 40, "<I", 60), 20),  # dwLength, as with a variable frame rate
        ("clip.mp4", (b"elst", 12, ">I", 800), 8),  # the edit list's duration in ms, as after trimming with -c copy
    ],
)
def test_a_header_may_overstate_the_frame_count(name, field, expected_count):
    patch_field(path := write_video(name), *field)
    assert VideoReader(path, 1, BandConfig()).frame_count > 2 * expected_count and count_frames(path) == expected_count


@pytest.mark.parametrize("name", ["clip.mkv", "clip.avi"])
@pytest.mark.parametrize("is_preallocated", [False, True])
def test_a_truncated_video_is_an_error(name, is_preallocated):
    content = write_video(name).read_bytes()
    kept = content[: len(content) * 3 // 4]
    write_file(name, kept.ljust(len(content) if is_preallocated else 0, b"\0"))
    with pytest.raises(SkyoloError, match="truncated or corrupt"):
        count_frames(Path(name))


@pytest.mark.parametrize("missing_bytes", [20, 20_000])
def test_a_video_that_does_not_fit_on_the_disk_is_redone(weights, missing_bytes):
    resource = pytest.importorskip("resource")
    kwargs = {"weights": weights, "source": write_video("clip.avi", 8)}
    expected = (detect(**kwargs, name="complete") / "clip.mp4").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(expected) - missing_bytes, limits[1]))
    try:
        with pytest.raises(SkyoloError, match="1 input"):
            detect(**kwargs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(RUN.glob("*.mp4"))
    assert (detect(resume=RUN) / "clip.mp4").read_bytes() == expected


def test_a_shortened_video_leaves_no_stale_frames(weights):
    detect(weights=weights, source=write_video("clip.avi", 4), save_txt=True, save_crop=True, nosave=True)
    assert list(RUN.glob("crops/*/clip_4*"))
    write_video("clip.avi", 2)
    detect(resume=RUN)
    assert sorted(read_directory(RUN / "labels")) == ["clip_1.txt", "clip_2.txt"]
    assert not list(RUN.glob("crops/*/clip_4*"))


def test_save_gpkg_on_a_photo_writes_pixel_coordinates(cli, weights):
    pyogrio = pytest.importorskip("pyogrio")
    (result,) = Detector(weights)(write_file("a.png", make_image(0)))
    assert "no CRS" in cli("detect", "--weights", weights, "--source", "a.png", "--save-gpkg")
    x0, y0, x1, y1 = result.boxes.T
    np.testing.assert_allclose(pyogrio.read_bounds(RUN / "a.gpkg", layer=0)[1], [x0, -y1, x1, -y0], atol=1e-3)
    assert "only videos" in cli("detect", "--source", write_video("a.avi", 1), "--save-gpkg", status=1)


@pytest.mark.parametrize(("suffix", "expected_width"), [(".jpg", 65_500), (".webp", 16_383), (".png", 70_000)])
def test_a_strip_is_downscaled_to_its_formats_limit(suffix, expected_width):
    save_image(path := Path(f"strip{suffix}"), np.zeros((16, 70_000, 3), np.uint8))
    with Image.open(path) as image:
        assert image.size == (expected_width, round(16 * expected_width / 70_000))


def test_inputs_on_several_windows_drives(monkeypatch):
    monkeypatch.setattr(result_files, "os", SimpleNamespace(path=ntpath))
    paths = [r"C:\x\1.jpg", r"D:\x\1.jpg", r"\\server\share\1.jpg", r"D:\2.jpg"]
    assert result_files.build_output_names(list(map(PureWindowsPath, paths))) == [
        "C/x/1",
        "D/x/1",
        "server_share/1",
        "2",
    ]
    paths = [r"C:\Data\x\1.jpg", r"c:\data\y\1.jpg"]
    assert result_files.build_output_names(list(map(PureWindowsPath, paths))) == ["x/1", "y/1"]


def test_skipped_files_are_counted(cli, weights):
    write_file("in/a.png", make_image(0))
    for name in ("b.heic", "c.HEIC", "d.psd", "a.txt", "a.pgw.md", "z.tfw"):
        write_file(f"in/{name}", "")
    for source in ("in", "in/*"):
        printed = cli("detect", "--weights", weights, "--source", source)
        assert "skipped 3 file(s) of unsupported types: 2 .heic, 1 .psd." in printed


def test_data_names_follow_the_class_lookup(weights):
    first, second, third = OBJECTS
    (result,) = Detector(weights)(write_file("a.png", generate_overhead_image(np.random.default_rng(3), 256)[0]))
    assert set(result.names) == set(OBJECTS)

    def get_names(text):
        directory = detect(weights=weights, source="a.png", data=write_file("d.yaml", text), save_csv=True, nosave=True)
        rows = (directory / "predictions.csv").read_text().splitlines()[1:]
        renamed = {name: row.split(",")[1] for name, row in zip(result.names, rows, strict=True)}
        return [renamed[name] for name in OBJECTS]

    assert get_names(f"names: [{third}, x, {second.upper()}]\naliases: {{{first}: x}}") == ["x", second.upper(), third]
    assert get_names(f"names: [x]\naliases: {{{first}: x, {third}: x}}\nignore: [{second}]") == ["x", second, "x"]
    assert get_names("names: [x, y, z]") == ["x", "y", "z"]
    with pytest.raises(SkyoloError, match=f"not the weights' {first}"):
        get_names(f"names: [{third}, x, {second}]")
