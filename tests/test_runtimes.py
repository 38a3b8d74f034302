"""Plugin layers, exports and runtimes: channels-last input, failing providers, and the caller's process."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from models import cpu_kernels
from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.layers.experimental import Contract, Expand
from models.registry import LAYERS, register_layer
from models.spec import load_spec
from models.yolo import DecodedModel, DetectionModel
from skyolo import Conv, CrossStage, Detector, SkyoloError, export
from skyolo.inference.backends import onnx as onnx_backend
from skyolo.inference.backends import pytorch as pytorch_backend
from skyolo.inference.backends.telemetry import import_runtime
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, TINY, randomize_weights, run_python, write_file

IMAGE = generate_overhead_image(np.random.default_rng(0), 128)[0]
CPU, CUDA, TENSORRT = onnx_backend.CPU, onnx_backend.CUDA, onnx_backend.TENSORRT


class GroupGate(nn.Module):
    """Calls view on its input, on convolutions' outputs and on a weight."""

    def __init__(self, channels):
        super().__init__()
        self.block, self.conv = Conv(channels, channels, 3), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        batch, _, height, width = x.shape
        groups = [tensor.view(batch * 4, -1, height, width) for tensor in (x, self.block(x), self.conv(x))]
        return (groups[0] * (groups[1] + groups[2]).sigmoid()).view(x.shape) + self.block.conv.weight.view(-1).mean()


class GatedStage(CrossStage):
    def __init__(self, c_in, c_out):
        super().__init__(c_in, c_out, GroupGate)


def save_untrained_model(rows):
    spec = load_spec(write_file("model.yaml", f"base: {TINY}\nlayers: {rows}"))
    info = ModelInfo(names=("aircraft", "storage tank", "truck"), stride=16, imgsz=64)
    Checkpoint(spec, randomize_weights(DetectionModel(spec)).state_dict(), info).save(Path("model.pt"))
    return "model.pt"


def test_a_plugin_may_call_view_in_training_inference_and_export(cli, data, monkeypatch):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))
    register_layer(has_width=False)(GroupGate), register_layer(GatedStage)
    path = save_untrained_model("{3: [-1, 1, GroupGate, []], 5: [-1, 1, GatedStage, [32]]}")
    cli("train", "--data", data, "--weights", path, "--epochs", 1, "--batch", 4, "--noplots")
    assert len(export(weights=path, include=("onnx", "torchscript"), batch_size=2, dynamic=True)) == 2
    checkpoint, images = load_checkpoint(Path(path)), torch.rand(2, 3, 32, 48)
    backend = pytorch_backend.NetworkBackend(checkpoint.build_model(), checkpoint.info, torch.device("cpu"))
    np.testing.assert_allclose(
        backend.forward(images.numpy()), DecodedModel(checkpoint.build_model())(images).detach(), atol=1e-3
    )
    built_in = backend.network.model[5].cv1
    assert isinstance(built_in, cpu_kernels.PackedConv) == torch.backends.mkldnn.is_available()
    assert backend.network.model[4].conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_added_layers_export_with_dynamic_shapes():
    rows = "{1: [-1, 1, Contract, [2]], 2: [-1, 1, MixConv2d, [32, [1, 3, 5], 2]], 3: [-1, 2, C3TR, [32]], "
    path = save_untrained_model(rows + "5: [-1, 1, BottleneckCSP, [32]], 6: [-1, 1, Expand, [2]]}")
    assert len(export(weights=path, include=("onnx", "openvino", "torchscript"), dynamic=True, opset=12)) == 3


def test_contract_and_expand_have_onnxs_channel_order():
    x = torch.arange(8.0).view(1, 2, 2, 2)
    assert Contract(2)(x).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert torch.equal(Expand(8)(Contract(2)(x)), x)


@pytest.mark.parametrize("options", [{"dynamic": True}, {"opset": 12, "simplify": True}], ids=str)
def test_onnx_runtime_runs_an_int8_export_with_integer_convolutions(weights, data, options):
    (path,) = export(weights=weights, include="onnx", int8=True, data=data, **options)
    runtime = import_runtime("onnxruntime")
    settings = runtime.SessionOptions()
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    settings.optimized_model_filepath = "optimized.onnx"
    runtime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    operators = [node.op_type for node in onnx.load("optimized.onnx").graph.node]
    assert (operators.count("QLinearConv"), operators.count("Conv")) == (19, 2)  # the two predictors stay in float


def test_ladh_exports_to_onnx_int8(data):
    path = save_untrained_model("{9: [[8, 5], 1, LADH, [nc, anchors, 64]]}")
    nodes = onnx.load(export(weights=path, include="onnx", int8=True, data=data)[0]).graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    units = [node for node in nodes if node.op_type == "Conv" and "objectness" in node.name and "/conv/" in node.name]
    assert len(units) == 6 and all(node.input[1] in dequantized for node in units)


@pytest.mark.parametrize(
    ("name", "module", "function"), [("onnx", torch.onnx, "export"), ("torchscript", torch.jit, "trace")]
)
def test_the_tracers_deprecation_and_removal_are_reported(cli, weights, monkeypatch, name, module, function):
    if name == "onnx":
        assert "tracer, which is deprecated" in cli("export", "--weights", weights, "--include", name)
    monkeypatch.delattr(module, function)
    assert "needs PyTorch's tracer" in cli("export", "--weights", weights, "--include", name, status=1)


def test_a_failed_torchscript_write_is_an_error_not_an_abort(weights):
    pytest.importorskip("resource")
    code = f"""
import resource, sys
sys.path.insert(0, {str(ROOT)!r})
from skyolo.cli.main import run_command
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
sys.exit(run_command(["export", "--weights", "tiny.pt"]))
"""
    assert "too large" in run_python("-B", "-c", code, status=1)
    assert not list(Path().glob("*.torchscript"))


@pytest.mark.parametrize("operators", ["missing", "wrong"])
def test_cpu_kernels_are_not_used_unless_they_work(weights, monkeypatch, caplog, operators):
    expected = Detector(weights)(IMAGE)[0].detections
    if operators == "missing":
        monkeypatch.setattr(cpu_kernels, "ONEDNN", SimpleNamespace())
    else:
        monkeypatch.setitem(cpu_kernels.FUSED_ACTIVATIONS, nn.SiLU, ("relu", None))
    monkeypatch.setattr(cpu_kernels, "verify_kernels", cpu_kernels.verify_kernels.__wrapped__)
    assert len(expected)
    np.testing.assert_allclose(Detector(weights)(IMAGE)[0].detections, expected, atol=1e-3)
    assert ("Using the standard ones" in caplog.text) == torch.backends.mkldnn.is_available()


@pytest.fixture
def gpu_runtime(weights, monkeypatch):
    """A GPU build of ONNX Runtime, in which only the providers in `loadable_providers` start."""
    runtime, state = import_runtime("onnxruntime"), SimpleNamespace(loadable_providers=[CPU], calls=[], fails=False)
    (state.path,) = export(weights=weights, include="onnx")

    class Session(runtime.InferenceSession):
        def __init__(self, content, settings, providers):
            state.calls.append("session")
            self.started = [name for name, _ in providers if name in state.loadable_providers]
            super().__init__(content, settings, [CPU])
            self.enable_fallback()

        def get_providers(self):
            return self.started

        def run(self, *arguments):
            if state.fails and not self._enable_fallback:
                raise runtime.capi.onnxruntime_pybind11_state.EPFail("CUDA failure 700")
            return super().run(*arguments)

    monkeypatch.setattr(runtime, "InferenceSession", Session)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: state.calls.append("preload"), raising=False)
    return state


def test_a_requested_provider_must_be_the_active_one(gpu_runtime, caplog):
    with pytest.raises(SkyoloError, match=f"could not start {CUDA}"):
        Detector(gpu_runtime.path, device=0)
    assert gpu_runtime.calls == ["preload", "session"]
    assert onnx_backend.OnnxBackend(gpu_runtime.path).on_cpu and f"could not start {CUDA}" in caplog.text
    gpu_runtime.loadable_providers.append(CUDA)
    with pytest.raises(SkyoloError, match=f"could not start {TENSORRT}"):
        Detector(gpu_runtime.path, tensorrt=True)
    detector, gpu_runtime.fails = Detector(gpu_runtime.path, device=0), True
    with pytest.raises(SkyoloError, match=f"{CUDA} failed.*CUDA failure 700"):
        detector(IMAGE)
    for kwargs in ({"tensorrt": True, "device": "cpu"}, {"dnn": True, "device": 0}):
        with pytest.raises(SkyoloError, match="excludes"):
            Detector(gpu_runtime.path, **kwargs)


def test_a_streams_thread_count_is_its_own(monkeypatch):
    def call_in_new_thread(function):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function).result()

    def run_stream():
        pytorch_backend.TorchThreads().limit_threads(2)
        return torch.get_num_threads(), call_in_new_thread(torch.get_num_threads)

    default_count = call_in_new_thread(torch.get_num_threads)
    monkeypatch.setattr(pytorch_backend, "count_threads_per_stream", lambda streams: default_count + 2)
    assert call_in_new_thread(run_stream) == (default_count + 2, default_count)


PROCESS_STATE_PROGRAM = """
import json, logging, os, random, sys, warnings
sys.path.insert(0, sys.argv[1])
import numpy, torch, skyolo
from skyolo import Detector, export

def capture_state():
    return {
        "environment": dict(os.environ),
        "blocked modules": [name for name, module in sys.modules.items() if module is None],
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "safe globals": set(torch.serialization.get_safe_globals()),
        "logging": (logging.getLoggerClass(), logging.root.level, list(logging.root.handlers)),
        "warnings": list(warnings.filters),
        "threads": torch.get_num_threads(),
    }

before = capture_state()
for path in export(weights="tiny.pt", include=("onnx", "openvino"), int8=True, data=sys.argv[2]):
    Detector(path)(numpy.eye(64, dtype="uint8"))
after = capture_state()
changed = [name for name in before if before[name] != after[name]]
telemetry = [name for name in sys.modules if name.startswith("openvino_telemetry")]
print("RESULT", json.dumps([changed, telemetry, logging.getLogger("nncf").level]), "END")
"""


def test_exporting_and_detecting_leave_the_process_unchanged(weights, data):
    printed = run_python("-c", PROCESS_STATE_PROGRAM, ROOT, data)
    assert json.loads(printed.split("RESULT")[1].split("END")[0]) == [[], [], logging.INFO]


def test_onnx_weights_do_not_import_pytorch(weights):
    (path,), image = export(weights=weights, include="onnx"), write_file("a.png", IMAGE)
    code = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from skyolo import Detector
from skyolo.cli.main import run_command
assert len(Detector({str(path)!r})({str(image)!r})[0])
assert run_command(["detect", "--weights", {str(path)!r}, "--source", {str(image)!r}, "--save-txt", "--save-csv"]) == 0
print("torch imported:", "torch" in sys.modules)
"""
    assert "torch imported: False" in run_python("-c", code)
