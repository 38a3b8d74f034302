"""The runtimes that can execute a model. Each is imported only when a file needs it."""

from pathlib import Path

from skyolo.inference.backends.base import Backend
from skyolo.options.detect import DetectOptions
from skyolo.options.inference import InferenceOptions
from skyolo.options.val import ValOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line, report_missing_package


def _get_format_suffix(path: Path) -> str:
    return ".xml" if path.name and path.expanduser().is_dir() else path.suffix.lower()


def is_export(path: Path) -> bool:
    """Return whether `path` is named as an ONNX, OpenVINO or TorchScript export, and not as a checkpoint."""
    return _get_format_suffix(path) in (".onnx", ".xml", ".torchscript")


def load_backend(options: InferenceOptions) -> Backend:
    """Load --weights in the runtime that its suffix, --dnn and --tensorrt select, on --device."""
    path = Path(options.weights[0]).expanduser()
    suffix = _get_format_suffix(path)
    if (options.dnn or options.tensorrt) and suffix != ".onnx":
        raise SkyoloError("--dnn and --tensorrt run ONNX files. Make one with export.py --include onnx.")
    if not is_export(path):
        with report_missing_package():
            return _load_checkpoint(options)
    if not path.exists():
        raise SkyoloError(f"{path}: no such weights file.")
    if options.half:
        raise SkyoloError("--half applies to checkpoints. An export's precision is set by export.py --half.")
    if options.precision == "fp16" or (options.precision == "bf16" and suffix != ".xml"):
        raise SkyoloError(
            f"--precision {options.precision} does not apply to {path}. bf16 takes a checkpoint or an OpenVINO export, "
            "and fp16 a checkpoint. Another export's precision is set by export.py --half or --int8."
        )
    try:
        with report_missing_package():
            return _load_export(path, suffix, options)
    except SkyoloError:
        raise
    except Exception as error:  # each runtime has its own exceptions
        raise SkyoloError(
            f"{path}: not a detection model that this runtime can load: {get_first_line(error)}"
        ) from error


def _load_checkpoint(options: InferenceOptions) -> Backend:
    from skyolo.inference.backends.graph_replay import GraphBackend, is_replay_enabled
    from skyolo.inference.backends.pytorch import NetworkBackend, load_network_backend

    precision = "fp16" if options.half else options.precision
    cuda_class = GraphBackend if is_replay_enabled() else NetworkBackend
    backend = load_network_backend(options.weights[0], options.device, precision, cuda_class)
    mode = ", as CUDA graphs" if backend.replays_graphs else ""
    log.info(f"The network runs on {backend.device} in {backend.precision}{mode}.")
    return backend


def _load_export(path: Path, suffix: str, options: InferenceOptions) -> Backend:
    data = options.data if isinstance(options, DetectOptions) else None
    if isinstance(options, ValOptions) and options.data and len(options.data) == 1:
        data = options.data[0]
    if suffix == ".onnx":
        from skyolo.inference.backends.onnx import OnnxBackend, OpenCvBackend

        if options.dnn and (options.tensorrt or options.device not in ("", "cpu")):
            raise SkyoloError("--dnn runs on the CPU, so it excludes --tensorrt and a GPU as --device.")
        return OpenCvBackend(path, data) if options.dnn else OnnxBackend(path, options.device, options.tensorrt, data)
    if suffix == ".xml":
        from skyolo.inference.backends.openvino import OpenVinoBackend

        return OpenVinoBackend(path, options.device, data, options.precision)
    from skyolo.inference.backends.torchscript import TorchScriptBackend

    return TorchScriptBackend(path, options.device, data)
