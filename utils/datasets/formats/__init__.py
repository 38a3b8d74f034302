"""Label formats, a file each. Importing a file registers its format."""

from utils.datasets.formats import coco, cvat, dota, gis, hrsc, nwpu, visdrone, voc, yolo  # noqa: F401
from utils.datasets.formats.base import FORMATS, LabelFormat, register_format

__all__ = ["FORMATS", "LabelFormat", "register_format"]
