"""`Detector` in a service: its inputs, per-call options, typed keywords and results."""

import http.server
import io
import json
import re
import socket
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import Image
from rasterio.vrt import WarpedVRT

from skyolo import Detector, SkyoloError
from skyolo.inference.detection.video import open_video_writer
from skyolo.inference.hub import custom
from skyolo.inference.keywords import CallKeywords, DetectorKeywords
from skyolo.options.inference import DetectorOptions
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, TINY_WEIGHTS, run_python, write_file, write_raster
from tests.oriented_weights import write_oriented_weights
from tests.test_docs import find_code_blocks

IMAGES = [generate_overhead_image(np.random.default_rng(seed), 128)[0] for seed in range(6)]


@pytest.fixture(scope="module")
def detector():
    return Detector(TINY_WEIGHTS, precision="fp32")


def encode_image(pixels, image_format="PNG", **kwargs):
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, image_format, **kwargs)
    return content.getvalue()


def assert_same_detections(actual, expected):
    assert len(expected)
    np.testing.assert_allclose(actual.detections, expected.detections, atol=1e-3)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "BMP", "TIFF", "JPEG2000"])
def test_bytes_and_file_objects_give_the_result_of_their_file(detector, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    content = encode_image(IMAGES[0][:, :96], image_format, exif=exif)
    (expected,) = detector(path := write_file("upload", content))
    with path.open("rb") as file:
        results = detector([content, bytearray(content), memoryview(content), io.BytesIO(content), file])
    for result in [*results, *detector(content), *detector(io.BytesIO(content))]:
        assert_same_detections(result, expected)
        assert result.path is None and np.array_equal(result.draw_image(), expected.draw_image())


def test_the_bytes_of_a_16_bit_geotiff_keep_their_stretch_and_georeference(detector):
    path = write_raster("deep.tif", IMAGES[0].astype(np.uint16) * 16)
    expected, actual = detector([path, path.read_bytes()])
    assert_same_detections(actual, expected)
    first = actual.to_dict()["objects"][0]
    assert (first["longitude"], first["latitude"]) == pytest.approx((15.0004, 45.1532), abs=5e-4)


def test_any_iterable_is_read_lazily_even_if_it_refills_one_buffer(detector):
    def generate_frames():
        buffer = np.empty_like(IMAGES[0])
        for index in range(1000):
            buffer[:] = IMAGES[index % len(IMAGES)]
            yield buffer

    frames = generate_frames()
    for expected, actual in zip(detector(IMAGES), detector.stream(frames), strict=False):
        assert_same_detections(actual, expected)
    assert len(list(frames)) > 900
    write_file("in/a.png", IMAGES[0])
    assert [len(detector(source)) for source in (Path("in").iterdir(), {"in/a.png"}, iter([]))] == [1, 1, 0]


class AsyncUpload:
    async def read(self):
        return b""


def create_closed_file():
    with io.BytesIO(b"content") as file:
        return file


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "0 bytes"),
        (b"not an image", "image0: not an image"),
        (encode_image(IMAGES[0], "JPEG")[:2000], "image0: the image is truncated"),
        (encode_image(IMAGES[0], "TIFF")[:2000], "image0: cannot read"),
        (b"<VRTDataset></VRTDataset>", "VRT format is read only from a file"),
        (io.BytesIO(), r"seek\(0\)"),
        (io.StringIO("text"), "returns str, not bytes"),
        (create_closed_file(), "closed file"),
        (AsyncUpload(), "await file.read"),
        (None, "image0 is NoneType"),
        ({"image": 1}, "image0 is dict"),
        ([IMAGES[0], [1]], "image1 is list"),
        (np.zeros((8, 8), bool), "dtype bool"),
        ("absent.mp4", "no such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_raises_skyolo_error(detector, source, message):
    with pytest.raises(SkyoloError, match=message):
        detector(source)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"conf_thresh": 0.5}, "Did you mean 'conf_thres'"),
        ({"conf": 0.5}, "Did you mean 'conf_thres'"),
        ({"conf_thres": 2}, "from 0 to 1"),
        ({"conf_thres": float("nan")}, "from 0 to 1"),
        ({"classes": [3]}, "classes are 0 to 2"),
        ({"precision": "bf16"}, "fixed once the model is loaded"),
        ({"vid_stride": 0}, "at least 1"),
    ],
)
def test_a_bad_keyword_is_refused_before_iteration(detector, kwargs, message):
    with pytest.raises(SkyoloError, match=message):
        detector.stream(IMAGES[0], **kwargs)


def test_precision_cannot_be_assigned(detector):
    with pytest.raises(SkyoloError, match=r"Detector\(precision="):
        detector.precision = "bf16"


def test_concurrent_calls_with_their_own_options_equal_separate_detectors(detector):
    settings = [{"conf_thres": 0.01}, {"conf_thres": 0.6}, {"classes": [1]}, {"conf_thres": 0.01, "iou_thres": 0.9}, {}]
    expected = [
        [result.to_dict() for result in Detector(TINY_WEIGHTS, precision="fp32", **kwargs)(IMAGES, batch_size=1)]
        for kwargs in settings
    ]
    assert len(set(map(json.dumps, expected))) == len(settings)
    contents = [encode_image(image) for image in IMAGES]

    def check_call(index):
        setting_index, image_index = index % len(settings), index % len(IMAGES)
        (result,) = detector(contents[image_index], **settings[setting_index])
        return result.to_dict() == expected[setting_index][image_index]

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check_call, range(120)))
    assert (detector.conf_thres, detector.classes) == (0.25, None)


def test_the_typed_keywords_are_the_options_fields():
    assert {"weights", *typing.get_type_hints(DetectorKeywords)} == {field.name for field in fields(DetectorOptions)}
    load_names = DetectorKeywords.__optional_keys__ - CallKeywords.__optional_keys__
    assert load_names == {"device", "precision", "half", "dnn", "tensorrt", "plugin"}


def test_mypy_catches_a_misspelled_keyword():
    pytest.importorskip("mypy")
    program = write_file(
        "program.py",
        "from skyolo.inference.detector import Detector\n"
        "detector = Detector('best.pt', conf_thres=0.4, classes=[0], tile=512, precision='fp32')\n"
        "detector([b'', b''], iou_thres=0.5, track=True)\n"
        "Detector(conf_thresh=0.4)\n"
        "detector('a.jpg', clases=[0])\n"
        "detector.stream('a.jpg', device='cpu')\n",
    )
    checked = [ROOT / "skyolo/inference" / name for name in ("detector.py", "keywords.py")]
    flags = ["--follow-imports=skip", "--no-site-packages", "--ignore-missing-imports", "--config-file="]
    output = run_python("-m", "mypy", *flags, program, *checked, status=1)
    errors = re.findall(r'program.py:(\d): error: (?:Unexpected keyword argument "(\w+)")?', output)
    assert errors == [("4", "conf_thresh"), ("5", "clases"), ("6", "device")], output


def test_a_video_gives_its_frames_without_keeping_them(detector):
    with open_video_writer(Path("flight.mp4"), 10) as add_frame:
        for image in IMAGES * 3:
            add_frame(image)
    capture = cv2.VideoCapture("flight.mp4")
    expected = detector([capture.read()[1][..., ::-1] for _ in range(18)][::4])
    *results, last = detector(["flight.mp4", IMAGES[0]], vid_stride=4)
    assert [(result.path.name, result.frame_index) for result in results] == [
        ("flight.mp4", i) for i in range(0, 18, 4)
    ]
    assert last.frame_index is None
    for actual, frame in zip(results, expected, strict=True):
        assert_same_detections(actual, frame)
        assert np.array_equal(actual.draw_image(), frame.draw_image()) and actual.reader._pixels is None
    Path("flight.mp4").unlink()
    with pytest.raises(SkyoloError, match="cannot read frame 5 again"):
        results[1].draw_image()


def test_an_open_dataset_is_read_and_left_open(detector):
    path = write_raster("scene.tif", generate_overhead_image(np.random.default_rng(0), 300)[0])
    (expected,) = detector(path, tile=128)
    with rasterio.open(path) as dataset, WarpedVRT(dataset) as warped, ThreadPoolExecutor(4) as pool:
        for (result,) in pool.map(lambda source: detector(source, tile=128), [dataset] * 4 + [warped]):
            assert_same_detections(result, expected)
        assert not dataset.closed and result.reader.georeference == expected.reader.georeference
    result.save("scene.geojson")
    with pytest.raises(SkyoloError, match="the dataset is closed"):
        result.draw_image()


@contextmanager
def serve_with_token(content, token):
    """Serve `content` by byte ranges, to requests with `token`. Gives the URL and the list of response sizes."""
    response_sizes = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["X-Token"] != token or not self.path.startswith("/scene.tif?"):
                return self.send_error(403)
            start, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(content)}")))
            body = content[start : last + 1]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                response_sizes.append(len(body))
                self.wfile.write(body)
            return None

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/scene.tif?signature=secret", response_sizes
        finally:
            server.shutdown()


def test_a_remote_cog_is_read_by_windows_with_the_callers_credentials(detector, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    source = write_raster("source.tif", generate_overhead_image(np.random.default_rng(0), 640)[0])
    rasterio.shutil.copy(source, "scene.tif", driver="COG", blocksize=128, compress="none", overviews="none")
    content = Path("scene.tif").read_bytes()

    def detect_remotely(url):
        options = {"GDAL_HTTP_HEADERS": "X-Token: key", "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
        with rasterio.Env(**options), rasterio.open(url) as dataset:
            return detector(dataset, tile=192)[0]

    # A web framework calls from a worker thread, whose GDAL options the reading threads do not inherit.
    with serve_with_token(content, "key") as (url, response_sizes), ThreadPoolExecutor(1) as pool:
        result = pool.submit(detect_remotely, url).result()
    assert_same_detections(result, detector("scene.tif", tile=192)[0])
    assert max(response_sizes) < len(content) / 2 and "secret" not in repr(result)


def test_a_result_converts_to_json_supervision_and_a_preview(detector):
    (result,) = detector(write_file("a.png", IMAGES[0][:96]))
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert document | {"objects": 0} == {"path": "a.png", "frame_index": None, "width": 128, "height": 96, "objects": 0}
    (x0, y0, x1, y1, score, class_id), name = result.detections[0], result.names[0]
    assert document["objects"][0] == {"class": class_id, "name": name, "confidence": score, "box": [x0, y0, x1, y1]}
    assert result.corners[0].tolist() == [[x0, y0], [x0, y1], [x1, y1], [x1, y0]]
    assert Image.open(io.BytesIO(result._repr_jpeg_())).size == (128, 96) and name in repr(result)
    (empty,) = detector(IMAGES[0], conf_thres=1)
    assert empty.to_dict()["objects"] == [] and empty.corners.shape == (0, 4, 2)
    supervision = pytest.importorskip("supervision")
    merged = supervision.Detections.merge([result.to_supervision(), empty.to_supervision()])
    np.testing.assert_array_equal(np.column_stack([merged.xyxy, merged.confidence, merged.class_id]), result.detections)
    assert merged["class_name"].tolist() == result.names


def test_a_missing_extra_is_named(detector, monkeypatch):
    monkeypatch.setitem(sys.modules, "supervision", None)
    with pytest.raises(SkyoloError, match=r"\[supervision\]"):
        detector(IMAGES[0])[0].to_supervision()


def test_an_oriented_model_gives_corners_through_detector_and_hub():
    weights = write_oriented_weights(Path("oriented.pt"))
    (result,) = Detector(weights, precision="fp32")(IMAGES[0])
    corners = result.corners
    edges = np.roll(corners, -1, 1) - corners
    assert len(result) and np.abs(edges).min(2).max() > 1  # some edge is slanted
    np.testing.assert_allclose((edges[:, 0] * edges[:, 1]).sum(1), 0, atol=1e-6)
    np.testing.assert_allclose(result.boxes, np.hstack([corners.min(1), corners.max(1)]))
    assert [item["corners"] for item in result.to_dict()["objects"]] == corners.tolist()
    detections = custom(weights)(IMAGES[0])
    np.testing.assert_allclose(detections.corners[0], corners, atol=1e-2)
    np.testing.assert_allclose(detections.xyxy[0], result.detections, atol=1e-2)
    assert len(detections.crop(save=False)) == len(detections.pandas().xywhn[0]) == len(result)
    assert detections.render()[0].shape == IMAGES[0].shape
    pytest.importorskip("supervision")
    np.testing.assert_array_equal(result.to_supervision()["xyxyxyxy"], corners)


def test_the_documented_service_answers_over_http(weights):
    uvicorn, requests = pytest.importorskip("uvicorn"), pytest.importorskip("requests")
    weights.rename("best.pt")
    (code,) = [code for code in find_code_blocks(ROOT / "docs/api.md", "python") if "FastAPI" in code]
    exec(code, namespace := {})
    server = uvicorn.Server(uvicorn.Config(namespace["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, requests.Session() as session:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        session.trust_env = False  # no proxy
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/detect"
        try:
            good, bad = (
                session.post(url, params={"conf_thres": 0.01}, files={"image": content}, timeout=60)
                for content in (encode_image(IMAGES[0]), b"text")
            )
        finally:
            server.should_exit = True
            thread.join()
    assert good.json() == Detector("best.pt", conf_thres=0.01)(IMAGES[0])[0].to_dict() and good.json()["objects"]
    assert bad.status_code == 400 and "not an image" in bad.json()["detail"]
