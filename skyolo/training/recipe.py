"""The hyperparameters of a run. The default recipe follows from the run's length; docs/training.md has the evidence."""

import math

from models.losses.box_losses import BOX_LOSSES
from models.spec import ModelSpec
from skyolo.options.train import TrainOptions
from skyolo.training.hyp import Hyp, load_hyp
from utils.core.choices import BoxType
from utils.io.config import validate_config

YOLOV5_HYP = Hyp()
MIN_STEP_COUNT = 5000  # gradients are summed over several batches only while this many steps remain
WARMUP_FRACTION = 0.05
TUNED_STEP_COUNT = 400
FINE_TUNING_RATE, SCRATCH_RATE = 0.002, 0.006  # Muon's, in a run of TUNED_STEP_COUNT
MIN_RATE_FRACTION = 0.15  # of those; the square root alone would all but stop a run of 500,000 steps
ADAM_TO_MUON_LR_RATIO = 3
AVERAGED_FRACTION = 0.06  # of the steps: the length of the EMA's window when the run ends
MATCH_FOCUS = 3
BN_MOMENTUM, MAX_BN_MOMENTUM = 0.03, 0.3
BN_TIME_CONSTANTS = 3  # in a run, so that 95% of the initial batch norm statistics are replaced
PROFICIENT_MAP50 = 0.7  # initial weights with this score on the training images get the full rate reduction
RECOVERY_STEP_COUNT = 3600  # a run this long recovers what the full rate destroys at its start


def build_default_recipe(
    image_count: int,
    epochs: int,
    batch_size: int,
    pretrained: bool,
    optimizer: str | None = None,
    box_type: BoxType = "horizontal",
) -> Hyp:
    """Return the hyperparameters for a run of this length. An `optimizer` overrides the recipe's choice."""
    sample_count = image_count * epochs
    nominal_batch = min(max(sample_count // MIN_STEP_COUNT, batch_size), YOLOV5_HYP.nominal_batch)
    step_count = sample_count / max(nominal_batch, batch_size)
    # After n steps the EMA averages over about exp(n / ema_steps) steps.
    ema_steps = step_count / math.log1p(AVERAGED_FRACTION * step_count)
    values: dict[str, object] = {
        "optimizer": optimizer or "Muon",
        "nominal_batch": nominal_batch,
        "warmup_epochs": min(max(WARMUP_FRACTION * epochs, 1), epochs / 4, YOLOV5_HYP.warmup_epochs),
        "warmup_min_batches": min(int(WARMUP_FRACTION * sample_count / batch_size), YOLOV5_HYP.warmup_min_batches),
        "ema_steps": min(round(ema_steps), YOLOV5_HYP.ema_steps),
        "match_focus": MATCH_FOCUS,
        "inherit_boxes": True,
        # In overhead images, all flips and 90-degree rotations are equally likely.
        "flipud": 0.5,
        "transpose": 0.5,
        # Other angles would loosen a horizontal box, but leave an oriented one exact.
        "degrees": 180 if box_type == "oriented" else 0,
    }
    if values["optimizer"] != "SGD":
        tuned_lr = FINE_TUNING_RATE if pretrained else SCRATCH_RATE
        learning_rate = tuned_lr * min(max(math.sqrt(TUNED_STEP_COUNT / step_count), MIN_RATE_FRACTION), 1)
        lr0 = learning_rate * ADAM_TO_MUON_LR_RATIO if values["optimizer"] == "Muon" else learning_rate
        values |= {"muon_lr": round(learning_rate, 6), "lr0": round(lr0, 6), "momentum": 0.9, "warmup_bias_lr": 0}
    return validate_config(Hyp, values, "recipe")


def compute_retention(initial_map50: float, step_count: float) -> float:
    """Return how much (0-1) a run must preserve its initial weights, given their mAP50 (0-1) on the training images.

    It is 0 for weights that detect nothing, and for a run that is long enough to relearn what it overwrites.
    """
    return min(initial_map50 / PROFICIENT_MAP50, 1) * max(1 - math.sqrt(step_count / RECOVERY_STEP_COUNT), 0)


def count_steps(hyp: Hyp, image_count: int, epochs: int, batch_size: int) -> float:
    """Return the number of optimizer steps of a run. Every epoch ends with one."""
    return epochs * math.ceil(image_count / max(hyp.nominal_batch, batch_size))


def adapt_recipe(hyp: Hyp, initial_map50: float, image_count: int, epochs: int, batch_size: int) -> Hyp:
    """Adapt the default recipe `hyp` to initial weights with `initial_map50` (0-1) on the training images."""
    proficiency = min(initial_map50 / PROFICIENT_MAP50, 1)
    step_count = count_steps(hyp, image_count, epochs, batch_size)
    rate_factor = min(math.sqrt(step_count / RECOVERY_STEP_COUNT), 1) ** proficiency
    max_warmup_epochs = min(epochs / 4, YOLOV5_HYP.warmup_epochs)
    values = {
        "lr0": hyp.lr0 * rate_factor,
        "muon_lr": hyp.muon_lr * rate_factor,
        "new_class_lr_factor": 1 / rate_factor,  # new outputs have nothing to preserve
        "warmup_epochs": hyp.warmup_epochs + proficiency * (max_warmup_epochs - hyp.warmup_epochs),
        "warmup_bias_lr": hyp.warmup_bias_lr * rate_factor * (1 - proficiency),
    }
    # On other imagery, a short run would end before the running statistics had followed the weights.
    momentum = min(BN_TIME_CONSTANTS / (epochs * math.ceil(image_count / batch_size)), MAX_BN_MOMENTUM)
    if momentum > BN_MOMENTUM:
        values["bn_momentum"] = momentum ** (1 - proficiency) * BN_MOMENTUM**proficiency
    return hyp.model_copy(update={key: float(f"{value:.4g}") for key, value in values.items()})


def choose_hyp(options: TrainOptions, spec: ModelSpec, image_count: int, batch_size: int, pretrained: bool) -> Hyp:
    """Return the run's hyperparameters. Flags override the model YAML, which overrides --hyp or the default recipe."""
    if options.hyp:
        recipe = load_hyp(options.hyp)
    else:
        recipe = build_default_recipe(
            image_count, options.epochs, batch_size, pretrained, options.optimizer, spec.box_type or "horizontal"
        )
    box_loss = (options.box_loss or spec.box_loss or recipe.box_loss).lower()
    BOX_LOSSES[box_loss]  # raises a SkyoloError for an unknown name
    overrides = {"optimizer": options.optimizer, "label_smoothing": options.label_smoothing, "box_loss": box_loss}
    overrides["mosaic"] = 0.0 if options.rect else None
    return recipe.model_copy(update={key: value for key, value in overrides.items() if value is not None})
