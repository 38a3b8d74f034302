"""Past a stated limit, input is refused quickly; and no YAML causes anything but a result or a SkyoloError."""

import contextlib
import re
import struct
import sys
import zlib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.training.hyp import load_hyp
from tests.helpers import ROOT, TINY, TINY_WEIGHTS, run_python, write_file
from utils.core.errors import SkyoloError
from utils.datasets.config import load_dataset

RESOURCE_LIMITED_SCRIPT = """
import resource, signal, sys
import skyolo.api, skyolo.cli.check, skyolo.cli.info, skyolo.inference.detection.job
from skyolo.cli.main import run_command

used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (1 << 30),) * 2)
for command in sys.argv[1:]:
    signal.alarm(30)
    assert run_command(command.split()) == 1, command
"""


def build_png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_refusals_within_limits_on_memory_and_time(dataset_copy):
    alias_chain = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    models = {
        "large": "#" * (2 << 20),
        "deep": "a: " + "[" * 5000,
        "aliases": alias_chain,
        "cycle": "a: &a [*a]",
        "ping": "base: pong.yaml",
        "pong": "base: ping.yaml",
        "wide": "base: yolov5n.yaml\nlayers: {1: [-1, 1, Conv, [1000000000]]}",
        "heavy": "base: yolov5n.yaml\nlayers: {1: [-1, 1, Conv, [16000, 999]]}",
        "long": "base: yolov5n.yaml\nbackbone: [&r [-1, 100, C3, [8]]" + ", *r" * 400 + "]",
    }
    commands = [f"info --cfg {write_file(f'{name}.yaml', text)}" for name, text in models.items()]
    with (dataset_copy.parent / "labels/val/val0000.txt").open("wb") as file:
        file.truncate(1 << 32)
    commands.append(f"val --weights {TINY_WEIGHTS} --data {dataset_copy}")
    commands.append(f"detect --weights {TINY_WEIGHTS} --source {write_file('a.png', build_png_header(60_000, 60_000))}")
    output = run_python(write_file("capped.py", RESOURCE_LIMITED_SCRIPT), *commands, env={"PYTHONPATH": str(ROOT)})
    assert len(re.findall(r"\blimit", output)) == len(commands), output


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-3, 70)
    | st.floats()
    | st.sampled_from(["", "nc", "anchors", "None", "C3", "Detect", "CARAFE", "LEC", "\0", "x/y"])
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(SCALARS, inner, max_size=2), max_leaves=6
)


def write_mutated_yaml(document, data):
    container = document
    key = data.draw(st.sampled_from([*document, "base", "layers"]))
    while isinstance(container, list) or key in container:
        if not isinstance(container[key], list) or not container[key] or not data.draw(st.integers(0, 4)):
            break
        container, key = container[key], data.draw(st.integers(0, len(container[key]) - 1))
    container[key] = data.draw(VALUES)
    return write_file("any.yaml", yaml.safe_dump(document, sort_keys=False))


@pytest.mark.parametrize(
    ("file", "load"),
    [
        (TINY, lambda path: DetectionModel(load_spec(path))),
        (ROOT / "data/RSOD.yaml", load_dataset),
        (ROOT / "data/hyps/hyp.scratch-low.yaml", load_hyp),
    ],
)
@given(data=st.data())
def test_any_yaml_gives_a_result_or_a_skyolo_error(file, load, data):
    for path in (
        write_mutated_yaml(yaml.safe_load(Path(file).read_text()), data),
        write_file("random.yaml", data.draw(st.binary(max_size=30))),
    ):
        with contextlib.suppress(SkyoloError):
            assert load(path) is not None
