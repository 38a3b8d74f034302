"""The options of skyolo prune."""

from dataclasses import dataclass

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.train import TrainOptions
from utils.core.errors import SkyoloError

DEFAULT_FLOPS_RATIO = 0.5


@dataclass(frozen=True, kw_only=True)
class PruneOptions(TrainOptions):
    """Remove a trained model's least useful channels, and fine-tune what is left."""

    weights: str | None = define_flag(None, "the trained model to prune")
    flops_ratio: float = define_skyolo_flag(DEFAULT_FLOPS_RATIO, "the fraction of the FLOPs to keep", limits=(0.01, 1))
    teacher: str | None = define_skyolo_flag(None, "a checkpoint to distill from (default: --weights)")
    cfg: str = define_flag("", "not accepted: the model is that of --weights")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.weights and not self.resume:
            raise SkyoloError("--weights is required, as in: skyolo prune --weights best.pt --data my.yaml")
        if self.cfg:
            raise SkyoloError("--cfg: prune takes the model of --weights. Train that model first, with train.py.")
        if self.freeze != (0,):
            raise SkyoloError("--freeze: pruning changes every layer, so all must be fine-tuned. Leave it out.")
