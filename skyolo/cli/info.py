"""The `skyolo info` command: a model's layers, parameters and GFLOPs."""

from typing import Any

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from models.flops import count_gflops, count_parameters, count_thop_gflops
from models.fuse import fuse_model
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.jobs import initialize_job
from skyolo.options.info import InfoOptions
from utils.core.errors import format_list
from utils.io.tables import format_console_table, make_printable
from utils.transforms.image import round_up

COLUMNS = ["Row", "From", "Repeats", "Layer", "Arguments", "Channels", "Stride", "Parameters"]
TEXT_COLUMN_INDICES = (3, 4)


def print_model_info(**kwargs: Any) -> None:
    """Describe a model YAML or a checkpoint. `kwargs` are the command's flags."""
    options = InfoOptions.from_values(kwargs)
    initialize_job(options)
    if options.weights:
        checkpoint = load_checkpoint(find_weights(options.weights))
        model = checkpoint.build_model()
        print(make_printable(f"Classes: {format_list(checkpoint.info.names, 100)}"))
        print(", ".join(f"{key} {value}" for key, value in checkpoint.info if key != "names" and value is not None))
    else:
        spec = load_spec(str(options.cfg))
        model = DetectionModel(spec.with_values(nc=options.nc or spec.nc), options.cfg).eval()
    print(_format_layer_table(model))
    fused_model, imgsz = fuse_model(model), round_up(options.imgsz, model.stride)
    unfused_gflops, fused_gflops = count_thop_gflops(model, imgsz), count_thop_gflops(fused_model, imgsz)
    print(f"Parameters: {count_parameters(model):,} unfused, {count_parameters(fused_model):,} fused")
    print(f"GFLOPs at {imgsz} x {imgsz}: {count_gflops(model, imgsz):.2f} in convolutions")
    print(f"  by thop's rules, as papers count: {unfused_gflops:.2f} unfused, {fused_gflops:.2f} fused")


def _format_layer_table(model: DetectionModel) -> str:
    table = []
    for index, (row, module) in enumerate(zip(model.spec.rows, model.model, strict=True)):
        repeats, channels, stride = model.shapes[index]
        strides = model.head.strides if module is model.head else [stride]
        arguments, parameter_count = format_list(row.arguments, 8), f"{count_parameters(module):,}"
        table.append(
            [index, row.source, repeats, row.layer, arguments, channels, format_list(strides), parameter_count]
        )
    return format_console_table(COLUMNS, table, TEXT_COLUMN_INDICES)
