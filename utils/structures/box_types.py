"""The class of each box type, by the name that model YAMLs, checkpoints and exports store."""

from utils.core.choices import BoxType
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.rotated_boxes import RotatedBoxes

BOX_CLASSES: dict[BoxType, type[BaseBoxes]] = {"horizontal": Boxes, "oriented": RotatedBoxes}
