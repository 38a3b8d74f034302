"""Reading images changes nothing in the caller's process."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.env import get_gdal_config

from tests.helpers import ROOT, run_python, write_file, write_raster
from utils.io.imagery import raster
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.local_gdal import GDAL_OPTIONS, run_gdal
from utils.io.imagery.readers import open_image

PIXELS = np.random.default_rng(0).integers(1, 255, (256, 256, 3), np.uint8)
CALLER_SCRIPT = """
import pathlib, warnings, cv2, PIL.Image, rasterio.warp
get_state = lambda: (PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters), rasterio.env.get_gdal_config("GDAL_CACHEMAX"))
expected = get_state()
from utils.io.imagery.readers import open_image
from utils.io.imagery.bands import BandConfig
for name in ("a.tif", "a.jpg"):
    open_image(pathlib.Path(name), BandConfig()).read((0, 0, 8, 8), (8, 8))
assert get_state() == expected
"""
# In a process of its own, because rasterio holds the GIL during some requests.
SERVER_SCRIPT = """
import http.server, re

class RangeHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        content = open("a.tif", "rb").read()
        first, last = map(int, re.findall(r"\\d+", self.headers["Range"]))
        part = content[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
        self.send_header("Content-Length", len(part))
        self.end_headers()
        self.wfile.write(part)

server = http.server.HTTPServer(("127.0.0.1", 0), RangeHandler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def test_importing_and_reading_leave_the_global_settings():
    for name in ("a.tif", "a.jpg"):
        Image.fromarray(PIXELS).save(name)
    assert run_python(write_file("caller.py", CALLER_SCRIPT), env={"PYTHONPATH": str(ROOT)}) == ""


def test_another_thread_reads_over_http_during_a_local_read(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    path = write_raster("a.tif", PIXELS)
    names = [*GDAL_OPTIONS, "GDAL_CACHEMAX"]
    expected_options = [get_gdal_config(name) for name in names]

    def read_as_caller(url):
        assert [get_gdal_config(name) for name in names] == expected_options
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR"), rasterio.open(url) as dataset:
            return dataset.read()

    def pause_local_read(url):
        assert get_gdal_config("CPL_VSIL_CURL_ALLOWED_FILENAME") == "none"
        with ThreadPoolExecutor(1) as caller_thread:
            return caller_thread.submit(read_as_caller, url).result(60)

    with subprocess.Popen([sys.executable, "-c", SERVER_SCRIPT], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/a.tif"
            actual = run_gdal(lambda: pause_local_read(url), path, "its pixels")
        finally:
            server.terminate()
    np.testing.assert_array_equal(actual.transpose(1, 2, 0), PIXELS)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.bmp", "a.tif"])
def test_the_callers_pillow_limit_does_not_apply_to_scenes(monkeypatch, name):
    Image.fromarray(PIXELS).save(name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reader = open_image(Path(name), BandConfig())
        assert reader.read(reader.full_window, reader.size).shape == PIXELS.shape


@pytest.mark.parametrize(("layout", "expected_open_count"), [({"blockysize": 1}, 2), ({"tiled": True}, 6)])
def test_the_block_cache_is_bounded_but_keeps_a_row_of_strips(monkeypatch, layout, expected_open_count):
    datasets, open_local = [], raster.open_local
    monkeypatch.setattr(raster, "MIN_CACHE_BYTES", 1)
    monkeypatch.setattr(raster, "open_local", lambda *args: datasets.append(open_local(*args)) or datasets[-1])
    pixels = np.tile(PIXELS, (4, 4, 1))
    reader = open_image(write_raster("a.tif", pixels, **layout), BandConfig())
    for top, left in np.ndindex(4, 4):
        window = (256 * left, 256 * top, 256 * left + 256, 256 * top + 256)
        np.testing.assert_array_equal(reader.read(window, (256, 256)), PIXELS)
    assert [dataset.closed for dataset in datasets] == [True] * (expected_open_count - 1) + [False]
