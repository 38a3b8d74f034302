"""All public names at once, for type checkers and for preloading. `skyolo` itself imports them one by one."""

from models.box_coders import BoxCoder, make_cell_grid
from models.heads.base import Head
from models.layers.conv import Conv, DWConv
from models.layers.csp import C3, Bottleneck, CrossStage
from models.losses.base import Assigner, Criterion
from models.losses.box_losses import register_box_loss
from models.losses.config import LossConfig
from models.registry import register_layer
from skyolo.comparison.job import compare_runs as compare
from skyolo.evaluation.job import validate
from skyolo.evaluation.report import Metrics
from skyolo.exporting.job import export
from skyolo.inference.detector import Detector
from skyolo.inference.result import Result
from skyolo.pruning.job import prune
from skyolo.training.callbacks.base import Callback, RunState, register_callback
from skyolo.training.job import train
from utils.core.errors import SkyoloError
from utils.datasets.formats import LabelFormat, register_format
from utils.datasets.labels import Annotation
from utils.structures.targets import Targets
