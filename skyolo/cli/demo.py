"""skyolo demo: train, validate and detect on generated images."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.evaluation.job import validate
from skyolo.flags import format_flag_name
from skyolo.inference.detection.job import detect
from skyolo.jobs import initialize_job, open_run_directory
from skyolo.options.demo import DemoOptions
from skyolo.synthetic import generate_overhead_image, write_dataset, write_site
from skyolo.training.job import train
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.visualization.drawing import save_image

IMAGE_SIZE, SCENE_SIZE = 160, 640  # pixels
SCENE_COUNT = 3


def run_demo(**kwargs: Any) -> None:
    """Run the demo. Takes the flags of `skyolo demo` as keywords."""
    options = DemoOptions.from_values(kwargs)
    if options.dataset:
        _refuse_other_flags("--dataset", kwargs.keys() - {"dataset", "images"})
        data = _generate_dataset(Path(options.dataset).expanduser(), options.images)
        log.info(f"Wrote {data}, with its images and labels.")
    elif options.site:
        _refuse_other_flags("--site", kwargs.keys() - {"site"})
        write_site(directory := Path(options.site).expanduser())
        log.info(
            f"Wrote {directory / 'scene.tif'}, its parts, and labels.gpkg, labeled_area.gpkg, zones.gpkg and aoi.gpkg."
        )
    else:
        initialize_job(options)
        with open_run_directory(options, "demo", []) as directory:
            _run_steps(options, directory)


def _refuse_other_flags(flag: str, other_names: Collection[str]) -> None:
    if other_names:
        flags = ", ".join(map(format_flag_name, sorted(other_names)))
        raise SkyoloError(f"{flag} only generates files, so it takes no {flags}.")


def _generate_dataset(directory: Path, train_count: int) -> Path:
    return write_dataset(directory, {"train": train_count, "val": 32, "test": 32}, IMAGE_SIZE)


def _run_steps(options: DemoOptions, directory: Path) -> None:
    common_kwargs: dict[str, Any] = {"project": directory, "exist_ok": True, "device": options.device}

    log.info("1/4 Generating a dataset")
    data = _generate_dataset(directory / "dataset", options.images)
    for index in range(SCENE_COUNT):
        scene, _ = generate_overhead_image(np.random.default_rng([1, index]), SCENE_SIZE)
        save_image(directory / "scenes" / f"scene{index}.jpg", scene)

    log.info("\n2/4 Training YOLO-DRS, at nano width, from scratch")
    run = train(
        cfg="yolo-drs-n.yaml",
        weights="",
        data=data,
        imgsz=IMAGE_SIZE,
        epochs=options.epochs,
        name="train",
        **common_kwargs,
    )

    log.info("\n3/4 Scoring it on images that it has not seen")
    validate(weights=run.best, data=data, task="test", name="val", **common_kwargs)

    log.info("\n4/4 Detecting in scenes four times as wide as the training images")
    detection_directory = detect(weights=run.best, source=directory / "scenes", name="detect", **common_kwargs)
    log.info(f"\nLook at {detection_directory / 'scene0.jpg'} and {run.directory / 'results.png'}")
