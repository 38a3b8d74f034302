"""Times skyolo and its peers on the same inputs, interleaved, and prints Markdown tables. Needs Linux."""

import argparse
import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import (
    ROOT,
    TUNED_ALLOCATOR,
    Contender,
    ContenderError,
    compare_contenders,
    is_peer_installed,
    read_processor_name,
)
from benchmarks.scenes import make_scene
from skyolo.synthetic import write_dataset
from utils.core.choices import BOX_TYPES
from utils.core.runtime import count_cores
from utils.datasets.config import load_dataset
from utils.datasets.split import Sample, read_split
from utils.io.files import write_text
from utils.io.imagery.bands import BandConfig
from utils.io.result_files import format_yolo_rows
from utils.structures.rotated_boxes import RotatedBoxes

PEER_SECTIONS = ("directory", "single", "list", "validation", "training", "scene", "oriented", "exports", "startup")
SOLO_SECTIONS = ("seams", "growth", "dior")
# A GPU needs more images than a CPU before start-up stops dominating.
CPU_IMAGE_COUNTS = {"train": 96, "val": 64}
GPU_IMAGE_COUNTS = {"train": 640, "val": 1024}
GENERATED_IMAGE_COUNT = 64
SLICE_SIZE = 416
OUTLINE_ANGLE = 0.5  # radians; oriented training refuses labels that are all horizontal
MAX_ORIENTED_PEER_BOXES = 25  # in an image; its threshold alone leaves it many more to draw than skyolo has
MODELS = ("yolov5s", "yolov5s-faster", "yolo-drs")
FAST_GPU_PEER_SETTINGS = {"quantize": 16, "batch": 32}  # Ultralytics predicts in fp32, one image at a time, by default
EXPORTS: dict[str, dict[str, Any]] = {
    "OpenVINO INT8": {"include": "openvino", "int8": True},
    "OpenVINO": {"include": "openvino"},
    "ONNX Runtime": {"include": "onnx"},
    "TorchScript": {"include": "torchscript"},
}


class Suite:
    """The benchmark's sections, each a `time_` method that prints one or more tables."""

    def __init__(self, arguments: argparse.Namespace, scratch_directory: Path) -> None:
        self.arguments, self.scratch_directory, self.device = arguments, scratch_directory, arguments.device
        self.peers = str(Path(arguments.peers).absolute())
        generated = dict.fromkeys(("train", "val"), GENERATED_IMAGE_COUNT)
        self.dataset = load_dataset(arguments.data or write_dataset(scratch_directory / "generated", generated, 640))
        self.samples = {name: read_split(self.dataset, name, BandConfig()).samples for name in ("train", "val")}
        self.trained = str(Path(arguments.weights or ROOT / "tests/fixtures/v1/tiny.pt").absolute())
        # A copy in YOLO's layout, which the peer can read, and write its caches into.
        default_counts = CPU_IMAGE_COUNTS if self.device == "cpu" else GPU_IMAGE_COUNTS
        self.count, self.train_count = arguments.images or default_counts["val"], default_counts["train"]
        train_step = max(len(self.samples["train"]) // self.train_count, 1)
        self._copy_split("train", self.samples["train"][::train_step], self.train_count)
        self._copy_split("val", self.samples["val"], self.count)
        self.data, self.images = self._write_dataset_yaml("val"), scratch_directory / "images/val"
        self._prepared: dict[str, dict[str, Any]] = {}

    def _write_dataset_yaml(self, val_split: str, train_split: str = "train") -> Path:
        path, names = self.scratch_directory / f"{val_split}.yaml", list(self.dataset.names)
        write_text(
            path,
            f"path: {self.scratch_directory}\ntrain: images/{train_split}\nval: images/{val_split}\nnames: {names}",
        )
        return path

    def _copy_split(self, split: str, samples: list[Sample], count: int, has_outlines: bool = False) -> None:
        """Write `count` images, repeating `samples` as needed, and their labels: rotated, with `has_outlines`."""
        (self.scratch_directory / "images" / split).mkdir(parents=True)
        for index, sample in enumerate(itertools.islice(itertools.cycle(samples), count)):
            shutil.copyfile(sample.path, self.scratch_directory / "images" / split / f"{index:05}{sample.path.suffix}")
            objects = sample.labels.to_instances()
            if has_outlines:
                angles = np.full(len(objects), OUTLINE_ANGLE)
                values = np.column_stack([objects.boxes.to_center_form(), angles])
                objects = objects.with_boxes(RotatedBoxes.from_center_form(values))
            text = format_yolo_rows(objects, sample.size, False)
            write_text(self.scratch_directory / "labels" / split / f"{index:05}.txt", text)

    def _compare_contenders(
        self, title: str, contenders: dict[str, Contender], items: int = 1, once: bool = False
    ) -> None:
        compare_contenders(title, contenders, 1 if once else self.arguments.repeats, self.scratch_directory, items)

    def _prepare_untrained(self, model: str, task: str, threshold: str = "conf") -> dict[str, Any]:
        """A model's file, with the confidence that gives it the same number of boxes as every other.

        As in Ultralytics' names, the suffix -obb selects oriented boxes.
        """
        weights = self.scratch_directory / f"untrained-{model}.pt"
        if model not in self._prepared:
            common = {"cfg": f"{model}.yaml", "source": self.images, "weights": weights}
            is_peer = model.startswith("yolo26")
            preparer = (
                Contender(
                    "ultralytics_peer.prepare_model", common | {"class_count": len(self.dataset.names)}, self.peers
                )
                if is_peer
                else Contender("skyolo_contenders.prepare_model", common | {"data": self.data})
            )
            self._prepared[model] = preparer.run(self.scratch_directory)
        return {"weights": weights, threshold: self._prepared[model][task], "device": self.device}

    def _build_ultralytics_contenders(
        self, name: str, function: str, arguments: dict[str, Any], task: str = ""
    ) -> dict[str, Contender]:
        """The peer's rows, if it is installed. With `task`, it runs an untrained model at that task's threshold."""
        if not is_peer_installed(self.peers, "ultralytics"):
            return {}
        if task:
            arguments = arguments | self._prepare_untrained(name.lower(), task)
        contender = Contender(f"ultralytics_peer.{function}", arguments | {"threads": count_cores()}, self.peers)
        contenders = {name: contender}
        if self.device == "cpu":
            contenders[f"{name}, allocator tuned"] = replace(contender, environment=TUNED_ALLOCATOR)
        elif task:
            fast_arguments = {**contender.arguments, **FAST_GPU_PEER_SETTINGS}
            contenders[f"{name}, fp16, batch 32"] = replace(contender, arguments=fast_arguments)
        if self.arguments.peer_defaults:
            contenders[f"{name}, its default threads"] = replace(contender, arguments=arguments | {"threads": 0})
        return contenders

    def _add_graph_replay(self, contender: Contender) -> dict[str, Contender]:
        """On a GPU, the row of `contender` with CUDA graphs, which inference does not use by default."""
        replayed = replace(contender, environment={"SKYOLO_CUDA_GRAPHS": "1"})
        return {} if self.device == "cpu" else {"skyolo, with CUDA graphs": replayed}

    def _build_directory_contender(self, model: str, **options: Any) -> Contender:
        arguments = self._prepare_untrained(model, "detect", "conf_thres") | {"source": self.images}
        return Contender("detect_job.time_directory", arguments | options)

    def _compare_on_directory(self, subject: str, contenders: dict[str, Contender]) -> None:
        title = f"{subject} on a directory of {self.count} images at 640 px, drawn and saved"
        self._compare_contenders(title, contenders, self.count)

    def time_directory(self) -> None:
        source = {"source": self.images}
        contenders = {
            **self._build_ultralytics_contenders("YOLO26s", "time_directory", source, "detect"),
            "yolov5s, run as YOLOv5 runs it": Contender(
                "yolov5_stand_in.time_directory", self._prepare_untrained("yolov5s", "detect") | source
            ),
            **{model: self._build_directory_contender(model) for model in MODELS},
        }
        contenders |= self._add_graph_replay(contenders["yolov5s"])
        self._compare_on_directory("Checkpoints", contenders)

    def time_exports(self) -> None:
        checkpoint = self._build_directory_contender("yolov5s")
        contenders = {"yolov5s": checkpoint}
        for name, format_options in EXPORTS.items():
            options = format_options | {"weights": checkpoint.arguments["weights"], "dynamic": True}
            if "int8" in options:
                options["data"] = self.data
            path = Contender("skyolo_contenders.export_model", options).run(self.scratch_directory)["path"]
            contenders[f"yolov5s, {name}"] = self._build_directory_contender("yolov5s", weights=path)
        self._compare_on_directory("Exports", contenders)

    def time_list(self) -> None:
        arguments = self._prepare_untrained("yolov5s", "detect") | {"source": self.images}
        contenders = {
            "yolov5s's fused forward pass alone": Contender("yolov5_stand_in.time_forward_passes", arguments),
            "yolov5s, Detector": Contender("skyolo_contenders.time_image_list", arguments),
        }
        self._compare_contenders(
            f"A list of {self.count} decoded images through the Python API", contenders, self.count
        )

    def time_oriented(self) -> None:
        models = ("yolov5n", "yolov5n-obb")
        peer_arguments = {"source": self.images, "max_det": MAX_ORIENTED_PEER_BOXES}
        contenders = {
            **self._build_ultralytics_contenders("YOLO26n-obb", "time_directory", peer_arguments, "detect"),
            **{model: self._build_directory_contender(model) for model in models},
        }
        self._compare_on_directory("Oriented boxes", contenders)
        scene = self._make_scene("val", 416)["source"]
        contenders = {model: self._build_directory_contender(model, source=scene, tile_scale=1) for model in models}
        self._compare_contenders("Oriented boxes on a scene, through detect.py", contenders)
        self._copy_split("outlined", self.samples["train"], self.train_count, has_outlines=True)
        data = self._write_dataset_yaml("outlined", train_split="outlined")
        arguments = {"data": data, "device": self.device, "cfg": "yolov5n.yaml", "imgsz": 416}
        contenders = {
            box_type: Contender("skyolo_contenders.time_training", arguments | {"box_type": box_type})
            for box_type in BOX_TYPES
        }
        self._compare_contenders("Training yolov5n at 416 px, batch 16, for each image", contenders, self.train_count)

    def time_single(self) -> None:
        source = {"source": self.images}
        contenders = {**self._build_ultralytics_contenders("YOLO26s", "time_single_image", source, "detect")}
        for model in MODELS:
            contenders[model] = Contender(
                "skyolo_contenders.time_single_image", self._prepare_untrained(model, "detect") | source
            )
        contenders |= self._add_graph_replay(contenders["yolov5s"])
        self._compare_contenders("One decoded image through the Python API", contenders)

    def time_validation(self) -> None:
        self._copy_split("quarter", self.samples["val"], self.count // 4)
        data = {"small_data": self._write_dataset_yaml("quarter"), "data": self.data}
        contenders = {
            **self._build_ultralytics_contenders("YOLO26s", "time_validation", data, "val"),
            "yolov5s": Contender(
                "skyolo_contenders.time_validation", self._prepare_untrained("yolov5s", "val", "conf_thres") | data
            ),
        }
        title = f"Validating at 640 px: the slope from {self.count // 4} to {self.count} images"
        self._compare_contenders(title, contenders, self.count - self.count // 4)

    def time_training(self) -> None:
        width, imgsz = ("n", 416) if self.device == "cpu" else ("s", 640)
        common = {"data": self.data, "device": self.device, "imgsz": imgsz}
        peer_arguments, arguments = (common | {"cfg": f"{family}{width}.yaml"} for family in ("yolo26", "yolov5"))
        variants: dict[str, dict[str, Any]] = {"": {}, ", YOLOv5's recipe": {"hyp": "hyp.scratch-low.yaml"}}
        if self.device != "cpu":
            variants[", --compile"] = {"compile": True}
        contenders = self._build_ultralytics_contenders(f"YOLO26{width}", "time_training", peer_arguments)
        for suffix, options in variants.items():
            contenders[f"yolov5{width}{suffix}"] = Contender("skyolo_contenders.time_training", arguments | options)
        self._compare_contenders(f"Training at {imgsz} px, batch 16, for each image", contenders, self.train_count)

    def _make_scene(self, split: str, cell: int, columns: int = 12, rows: int = 11, size: int = 0) -> dict[str, Any]:
        path = self.scratch_directory / f"{split}-{cell}-{columns}-{size}.tif"
        truth = make_scene(path, self.samples[split], cell, columns, rows, size)
        return {"weights": self.trained, "source": path, "truth": truth, "conf_thres": 0.05, "device": self.device}

    def time_scene(self) -> None:
        scene, contenders = self._make_scene("val", 416), {}
        if is_peer_installed(self.peers, "sahi"):
            contenders["SAHI, 416 px tiles"] = Contender(
                "sahi_peer.time_scene", scene | {"size": SLICE_SIZE}, self.peers
            )
        # SAHI runs at scale 1, so skyolo must too, whatever scale the weights record.
        same_tiles = {"tile_scale": 1, "tile": SLICE_SIZE}
        contenders["skyolo, 416 px tiles"] = Contender("skyolo_contenders.time_scene", scene | same_tiles)
        contenders["skyolo, default tiles"] = Contender("skyolo_contenders.time_scene", scene | {"tile_scale": 1})
        self._compare_contenders("A scene of 5,142 x 4,726 px", contenders)

    def time_seams(self) -> None:
        for split, cell in (("val", 416), ("train", 480)):
            scene = self._make_scene(split, cell) | {"tile_scale": 1}
            variants = {"One pass": {"tile": 16_384}, "Default tiles": {}, "--tile 416": {"tile": 416}}
            variants |= {f"--tile 416 --overlap {overlap}": {"tile": 416, "overlap": overlap} for overlap in (128, 160)}
            contenders = {
                name: Contender("skyolo_contenders.time_scene", scene | options) for name, options in variants.items()
            }
            self._compare_contenders(f"Seams: the {split} split in cells of {cell} px", contenders, once=True)

    def time_growth(self) -> None:
        scenes = {
            "6,390 px square": self._make_scene("val", 416, 15, 15),
            "20,118 px square": self._make_scene("val", 416, 48, 48),
        }
        scenes["100,000 px square, sparse"] = self._make_scene("val", 416, 15, 15, 100_000)
        runs = {
            name: Contender("detect_job.time_directory", {k: v for k, v in scene.items() if k != "truth"})
            for name, scene in scenes.items()
        }
        self._compare_contenders("Growth: detect.py on scenes", runs, once=True)
        runs = {}
        for times in (1, 10):
            self._copy_split(f"times{times}", self.samples["val"], 100 * times)
            source = self.scratch_directory / "images" / f"times{times}"
            runs[f"{100 * times:,} images"] = Contender(
                "detect_job.time_directory", {"weights": self.trained, "source": source, "device": self.device}
            )
        self._compare_contenders("Growth: detect.py on directories", runs, once=True)
        usual = {"images": 2000, "labels": 20, "classes": 20}
        runs = {"2,000 images, 20 labels each, 20 classes": Contender("bulk.time_dataset", usual)}
        runs |= {
            f"Ten times the {key}": Contender("bulk.time_dataset", usual | {key: 10 * value})
            for key, value in usual.items()
        }
        self._compare_contenders("Growth: reading and scoring a dataset", runs, once=True)
        runs = {f"{size:,} px square": Contender("bulk.time_tile_merge", {"size": size}) for size in (6750, 21_300)}
        self._compare_contenders("Growth: merging tiles", runs, once=True)

    def time_dior(self) -> None:
        if not self.arguments.dior:
            raise SystemExit("The dior section needs --dior FOLDER.")
        self._compare_contenders(
            "Reading DIOR's labels",
            {"skyolo": Contender("bulk.time_dior_labels", {"root": Path(self.arguments.dior).absolute()})},
        )
        contenders = {
            "pycocotools": Contender("bulk.time_scoring", {"oracle": True}),
            "skyolo": Contender("bulk.time_scoring", {"oracle": False}),
        }
        self._compare_contenders("Scoring a million detections on DIOR's test split", contenders, once=True)

    def time_startup(self) -> None:
        def time_help(script: str) -> float:
            start = time.perf_counter()
            subprocess.run([sys.executable, ROOT / script, "--help"], check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - start

        scripts = ("train.py", "val.py", "detect.py", "export.py")
        print(
            "\n--help: "
            + ", ".join(f"{name} {statistics.median(time_help(name) for _ in range(5)):.2f} s" for name in scripts)
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has benchmarks/peers.txt")
    parser.add_argument("--only", nargs="+", choices=PEER_SECTIONS + SOLO_SECTIONS, default=PEER_SECTIONS)
    parser.add_argument("--data", help="dataset YAML of photos (default: generated images)")
    parser.add_argument("--weights", help="trained on that dataset at 416 px, for the scenes")
    parser.add_argument("--dior", help="a directory with DIOR's Annotations and ImageSets")
    parser.add_argument("--images", type=int, help="val images to use (default: 64 on a CPU, 1,024 on a GPU)")
    parser.add_argument("--peer-defaults", action="store_true", help="also run Ultralytics on the threads it picks")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if bool(arguments.data) != bool(arguments.weights):
        parser.error("--data and --weights go together")
    print(
        f"{count_cores()} cores of {read_processor_name()}, device {arguments.device}, medians of {arguments.repeats}"
    )
    with tempfile.TemporaryDirectory() as scratch_directory:
        suite = Suite(arguments, Path(scratch_directory))
        failed_sections = []
        for section in arguments.only:
            try:
                getattr(suite, f"time_{section}")()
            except ContenderError as error:  # the other sections are still worth their time
                print(f"\n### The {section} benchmark failed\n\n```\n{error}\n```", flush=True)
                failed_sections.append(section)
    if failed_sections:
        raise SystemExit(f"Failed: {', '.join(failed_sections)}")


if __name__ == "__main__":
    main()
