"""The options of detect.py."""

from dataclasses import dataclass

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    LATEST_RUN,
    RunDirectoryOptions,
)
from skyolo.options.inference import DetectorOptions
from utils.core.errors import SkyoloError


@dataclass(frozen=True, kw_only=True)
class DetectOptions(DetectorOptions, RunDirectoryOptions):
    """Detect objects in images, videos and rasters of any size."""

    unsupported_flags = {"--view-img": "Open the images that are written to the run directory."}

    source: str | None = define_flag(None, "a file, a directory, a quoted glob, or a .txt list of files")
    data: str | None = define_flag(None, "dataset YAML whose class names replace the weights'")
    save_txt: bool = define_flag(False, "write labels/<name>.txt for every input")
    save_conf: bool = define_flag(False, "append the confidence to each --save-txt row")
    save_format: int = define_flag(
        0, "--save-txt boxes, in 0-1: 0 for center and size, 1 for x0 y0 x1 y1", choices=(0, 1)
    )
    save_csv: bool = define_flag(False, "write predictions.csv, with pixel coordinates")
    save_crop: bool = define_flag(False, "write each object to crops/<class>/")
    save_gpkg: bool = define_skyolo_flag(False, "write a GeoPackage in each raster's own CRS, beside its GeoJSON")
    aoi: str | None = define_skyolo_flag(None, "vector file of polygons: detect only inside them")
    zones: str | None = define_skyolo_flag(None, "vector file of polygons: write counts.csv and counts.gpkg for them")
    zone_field: str | None = define_skyolo_flag(
        None, "the attribute that names each zone (default: zone, name, or the first text field)"
    )
    merge: bool = define_skyolo_flag(False, "treat adjacent or overlapping rasters as one scene; write merged.geojson")
    min_size: float | None = define_skyolo_flag(None, "minimum length of an object, in meters", limits=(0, 10**7))
    max_size: float | None = define_skyolo_flag(None, "maximum length of an object, in meters", limits=(0.0001, 10**7))
    save_dataset: str | None = define_skyolo_flag(
        None, "write dataset/, with the images and their pre-labels", choices=("yolo", "coco")
    )
    track: bool = define_skyolo_flag(False, "give each object in a video one id; write tracks.csv and counts.csv")
    heatmap: bool = define_skyolo_flag(False, "write a class activation map beside each image")
    heatmap_layer: int | None = define_skyolo_flag(
        None, "the model's row that --heatmap shows (default: the head's inputs)", limits=(0, 1000)
    )
    nosave: bool = define_flag(False, "write no annotated images or videos")
    line_thickness: int | None = define_flag(
        None, "line width of drawn boxes, in pixels (default: by image and box size)", limits=(1, 100)
    )
    hide_labels: bool = define_flag(False, "draw no class names")
    hide_conf: bool = define_flag(False, "draw no confidences")
    vid_stride: int = define_flag(1, "use every Nth frame of a video", limits=COUNT_LIMITS)
    visualize: bool = define_flag(False, "plot each layer's feature maps")
    update: bool = define_flag(False, "afterwards, strip the checkpoint of what only resuming needs")
    resume: str | None = define_skyolo_flag(None, "continue this run directory, or the latest one", const=LATEST_RUN)
    scheduler: str | None = define_skyolo_flag(None, "spread the work over the Dask cluster at this address")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resume:  # the saved run supplies the other flags, which were checked when it started
            return
        if not self.source:
            raise SkyoloError("--source is required, as in: skyolo detect --source photos/")
        if (self.save_conf or self.save_format) and not self.save_txt:
            raise SkyoloError("--save-conf and --save-format change the files of --save-txt. Give that too.")
        self._check_map_flags()

    @property
    def filters_objects(self) -> bool:
        """Whether objects are removed after detection, by their position or size."""
        return bool(self.aoi or self.min_size or self.max_size)

    def _check_map_flags(self) -> None:
        if self.min_size and self.max_size and self.min_size > self.max_size:
            raise SkyoloError(f"--min-size {self.min_size:g} is above --max-size {self.max_size:g}.")
        if self.zone_field and not self.zones:
            raise SkyoloError("--zone-field names an attribute of --zones. Give that too.")
        if self.zones and self.track:
            raise SkyoloError("--zones counts in rasters, and --track in videos. Give one of them.")
        if self.merge and (self.save_txt or self.save_csv):
            raise SkyoloError(
                "--save-txt and --save-csv give positions in each file's pixels, and --merge joins the files. "
                "Read merged.geojson, or add --save-gpkg."
            )
        if self.merge and self.scheduler:
            raise SkyoloError(
                "--merge does not run on a cluster. Join the rasters with gdalbuildvrt, and give the VRT."
            )
