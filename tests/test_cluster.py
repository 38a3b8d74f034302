"""Detection on a Dask cluster of real processes on the loopback interface, started as docs/cluster.md says."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from distributed import Client

from skyolo.inference.detection import cluster as cluster_module
from skyolo.inference.detection.journal import Journal
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, read_directory, run_python, write_file, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from tests.oriented_weights import write_oriented_weights

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
FLAGS = ("detect", "--weights", "tiny.pt", "--source", "in", "--save-txt", "--save-conf", "--nosave")
TILED = (*FLAGS, "--tile", 128)


class Cluster:
    """A scheduler that cannot import skyolo, and workers that import it from a chosen directory."""

    def __init__(self, directory):
        self.directory, self.workers = directory, []
        self.scheduler = self.start_process("", "scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        self.address = self.wait_for_address()
        self.client = Client(self.address, set_as_default=False)

    def start_process(self, search_path, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
        return subprocess.Popen(command, cwd=self.directory, env=os.environ | {"PYTHONPATH": str(search_path)})

    def wait_for_address(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            try:
                return json.loads((self.directory / "scheduler.json").read_text())["address"]
            except (OSError, ValueError):
                time.sleep(0.05)
        self.scheduler.kill()
        raise TimeoutError("The scheduler did not start.")

    def start_workers(self, *search_paths, thread_count=1):
        flags = ("worker", self.address, "--no-nanny", "--nthreads", str(thread_count))
        self.workers += [self.start_process(search_path, *flags) for search_path in search_paths]
        self.client.wait_for_workers(len(self.workers), timeout=120)

    def close(self):
        self.client.close()
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()

    def kill_workers(self):
        while self.workers:
            self.workers[-1].kill()
            self.workers.pop().wait()
        while self.client.nthreads():
            time.sleep(0.05)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(scheduler):
    yield scheduler
    scheduler.kill_workers()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The directory of an unpacked wheel."""
    directory = tmp_path_factory.mktemp("wheel")
    run_python(
        "-c", f"import os, hatchling.build; os.chdir({str(ROOT)!r}); hatchling.build.build_wheel({str(directory)!r})"
    )
    shutil.unpack_archive(next(directory.glob("*.whl")), directory / "site", "zip")
    return directory / "site"


@pytest.fixture
def inputs(weights):
    """An 8-bit and a 16-bit scene, a photo, a video, a file that is no image, and a truncated one."""
    rng = np.random.default_rng(0)
    write_raster("in/a.tif", generate_overhead_image(rng, 700)[0], tiled=True)
    write_raster("in/deep.tif", generate_overhead_image(rng, 500)[0].astype(np.uint16) * 13 + 200)
    write_file("in/c.png", generate_overhead_image(rng, 128)[0])
    write_file("in/broken.png", "text")
    write_file("in/truncated.png", Path("in/c.png").read_bytes()[:9000])
    video = cv2.VideoWriter("in/clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (160, 128))
    for _ in range(3):
        video.write(np.ascontiguousarray(generate_overhead_image(rng, 160)[0][:128, :, ::-1]))
    video.release()


def read_results(name):
    files = read_directory(Path("runs/detect", name))
    return {path: content for path, content in files.items() if path.endswith((".txt", ".geojson"))}


def call_at_tile(monkeypatch, tile_index, action):
    """Call `action` whenever the client records that tile of an input."""
    add_tile = Journal.add_tile

    def add_and_call(self, key, index, *arguments):
        add_tile(self, key, index, *arguments)
        if index == tile_index:
            action()

    monkeypatch.setattr(Journal, "add_tile", add_and_call)


def test_a_checkouts_client_gets_the_local_boxes_from_wheel_workers_though_one_is_killed(
    cli, inputs, cluster, wheel, monkeypatch
):
    cli(*TILED, "--name", "local", status=1)
    cluster.start_workers(wheel, wheel)
    call_at_tile(monkeypatch, 10, cluster.workers[0].kill)
    printed = cli(*TILED, "--name", "remote", "--scheduler", cluster.address, status=1)
    assert "2 of 6 input(s) failed" in printed and "broken.png" in printed and "truncated.png" in printed
    assert cluster.workers[0].poll() is not None

    def describe_worker():
        load_pipeline = sys.modules["skyolo.inference.detection.cluster_worker"].load_pipeline
        return load_pipeline.cache_info().misses, "skyolo.utils" in sys.modules, "utils" in sys.modules

    assert list(cluster.client.run(describe_worker).values()) == [(1, True, False)]
    expected = read_results("local")
    assert read_results("remote") == expected
    assert all(expected[f"labels/{name}.txt"] for name in ("a", "deep", "c", "clip_2"))


def test_workers_give_the_local_oriented_boxes_in_an_area_of_interest(cli, inputs, cluster):
    write_vector_file("aoi.gpkg", [convert_to_map(shapely.box(200, 300, 500, 600))])
    flags = (
        *TILED,
        "--weights",
        write_oriented_weights(Path("oriented.pt")),
        "--source",
        "in/a.tif",
        "--aoi",
        "aoi.gpkg",
    )
    cli(*flags, "--name", "local")
    cluster.start_workers(ROOT)
    cli(*flags, "--name", "remote", "--scheduler", cluster.address)
    expected = read_results("local")
    assert read_results("remote") == expected and b"heading" in expected["a.geojson"]


def test_a_wheels_client_gets_the_local_boxes_from_a_checkouts_worker(cli, inputs, cluster, wheel):
    flags = (*FLAGS, "--bands", 3, 2, 1, "--conf-thres", 0.05)  # the client chooses each scale
    cli(*flags, "--name", "local", status=1)
    cluster.start_workers(ROOT, thread_count=2)
    remote_flags = (*flags, "--name", "remote", "--scheduler", cluster.address)
    printed = run_python("-m", "skyolo", *remote_flags, env={"PYTHONPATH": str(wheel)}, status=1)
    assert "2 of 6 input(s) failed" in printed and "Traceback" not in printed
    expected = read_results("local")
    assert read_results("remote") == expected and expected["labels/a.txt"] and expected["labels/clip_1.txt"]


def test_losing_every_worker_ends_with_an_error_and_the_run_resumes(cli, weights, cluster, monkeypatch):
    write_raster("in/a.tif", generate_overhead_image(np.random.default_rng(0), 1100)[0], tiled=True)
    cli(*TILED, "--name", "local")
    cluster.start_workers(ROOT)
    with monkeypatch.context() as patches:
        patches.setattr(cluster_module, "TIMEOUT_SECONDS", 2)
        call_at_tile(patches, 10, cluster.kill_workers)
        printed = cli(*TILED, "--name", "remote", "--scheduler", cluster.address, status=1)
    assert "has no worker" in printed and "no worker joined within 2 s" in printed and "--resume" in printed
    cli("detect", "--resume", "runs/detect/remote")
    assert read_results("remote") == read_results("local")


KILLING_PLUGIN = """
import os, signal
from skyolo.inference.detection.journal import Journal
Journal.add_tile = lambda self, key, index, *rest: index == 10 and os.kill({process_id}, signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="uses SIGKILL")
def test_losing_the_scheduler_ends_with_one_error(weights, tmp_path):
    write_raster("in/a.tif", generate_overhead_image(np.random.default_rng(0), 1100)[0], tiled=True)
    with closing(Cluster(tmp_path)) as cluster:
        cluster.start_workers(ROOT)
        plugin = write_file("killing.py", KILLING_PLUGIN.format(process_id=cluster.scheduler.pid))
        printed = run_python(
            ROOT / "detect.py", *TILED[1:], "--scheduler", cluster.address, "--plugin", plugin, status=1
        )
    assert "Error: The cluster failed" in printed and "--resume" in printed and "Traceback" not in printed


def test_a_worker_with_other_weights_or_an_outdated_plugin_is_refused(cli, weights, cluster, monkeypatch):
    write_file("in/a.png", generate_overhead_image(np.random.default_rng(0), 256)[0])
    cluster.start_workers(ROOT)
    flags = (*TILED, "--scheduler", cluster.address)
    cli(*flags, "--plugin", write_file("layers.py", "GAIN = 1"))
    assert "another version of --plugin" in cli(*flags, "--plugin", write_file("layers.py", "GAIN = 2"), status=1)
    monkeypatch.setattr("skyolo.inference.detection.job.compute_files_checksum", lambda paths: "that of another file")
    (worker_address,) = cluster.client.nthreads()
    assert f"Worker {worker_address}: {weights} differs from the client's" in cli(*flags, status=1)


def test_a_worker_with_another_version_or_none_is_refused_by_name(cli, inputs, cluster, tmp_path):
    write_file("old/skyolo/__init__.py", "__version__ = '0.0.7'")
    for search_path, expected in ((tmp_path / "old", "it has skyolo 0.0.7"), ("", "it has no skyolo")):
        cluster.start_workers(search_path)
        (worker_address,) = cluster.client.nthreads()
        printed = cli(*FLAGS, "--scheduler", cluster.address, status=1)
        assert f"Worker {worker_address}: {expected}" in printed and cluster_module.__version__ in printed
        assert not Path("runs/detect/exp").exists()
        cluster.kill_workers()
