"""Score and time --track on simulated flights over mosaics of a dataset's val images.

python -m benchmarks.tracking --data my.yaml
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.flights import Flight, count_detectable_objects, identify_objects
from skyolo.inference.detection.job import detect
from utils.core.console import log
from utils.datasets.config import load_dataset
from utils.datasets.samples import Sample
from utils.datasets.split import read_split
from utils.io.files import BUNDLED_WEIGHTS
from utils.io.imagery.bands import BandConfig
from utils.structures.boxes import BaseBoxes, Boxes
from utils.transforms.image import create_canvas, paste_image

COLUMN_COUNT, ROW_COUNT, CELL_SIZE = 6, 3, (640, 480)
FRAME_SIZE, FRAME_COUNT, MOVING_COUNT = (1280, 720), 150, 12


def plan_flight(samples: Sequence[Sample], seed: int) -> Flight:
    """Return a flight over a mosaic of randomly chosen `samples`."""
    scene, boxes = create_canvas((COLUMN_COUNT * CELL_SIZE[0], ROW_COUNT * CELL_SIZE[1]), 3), []
    for cell_index, sample_index in enumerate(
        np.random.default_rng(seed).choice(len(samples), COLUMN_COUNT * ROW_COUNT)
    ):
        sample, (row, column) = samples[sample_index], divmod(cell_index, COLUMN_COUNT)
        reader, offset = sample.open_image(BandConfig()), (column * CELL_SIZE[0], row * CELL_SIZE[1])
        paste_image(scene, reader.read(reader.full_window, CELL_SIZE), *offset)
        boxes.append(sample.labels.boxes.scale(np.divide(CELL_SIZE, sample.size)).translate(offset))
    return Flight(scene, Boxes.concatenate(boxes), FRAME_SIZE, FRAME_COUNT, MOVING_COUNT, seed)


def identify_rows(table: pd.DataFrame, boxes: Boxes, labels_by_frame: Sequence[BaseBoxes]) -> pd.DataFrame:
    """Return `table`, whose rows have these `boxes`, with the index of each row's labeled `object`, or -1."""
    object_indices = np.full(len(table), -1)
    for frame_number, indices in table.groupby("frame").indices.items():
        object_indices[indices] = identify_objects(boxes[indices], labels_by_frame[frame_number - 1])
    return table.assign(object=object_indices)


def score_run(directory: Path, labels_by_frame: Sequence[BaseBoxes]) -> str:
    """Compare the tracks in a run `directory` with the labeled objects that its detections cover."""
    detections, tracks = pd.read_csv(directory / "predictions.csv"), pd.read_csv(directory / "tracks.csv")
    detections["frame"] = detections["Image Name"].str.extract(r"_(\d+)\.mp4")[0].astype(int)
    detections = identify_rows(detections, Boxes(detections[["xmin", "ymin", "xmax", "ymax"]]), labels_by_frame)
    top_left, sizes = tracks[["bb_left", "bb_top"]].to_numpy(), tracks[["bb_width", "bb_height"]].to_numpy()
    tracks = identify_rows(tracks, Boxes.from_extents(top_left, top_left + sizes), labels_by_frame)
    detectable_count = count_detectable_objects(rows.to_numpy() for _, rows in detections.groupby("frame")["object"])
    is_labeled = tracks.groupby("id")["object"].agg(lambda indices: (indices >= 0).mean() >= 0.5)
    return (
        f"{len(detections)} detections, {detectable_count} detectable objects, "
        f"{is_labeled.sum()} tracks on labeled objects, {(~is_labeled).sum()} on false detections"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--weights", default=BUNDLED_WEIGHTS)
    parser.add_argument("--conf-thres", type=float, default=0.25)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    log.setLevel("ERROR")  # the one-frame warm-up would warn that it has no tracks
    samples = read_split(load_dataset(arguments.data), "val", BandConfig()).samples
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as directory:
            video = Path(directory, "flight.mp4")
            labels_by_frame, cpu_seconds = plan_flight(samples, seed).save_video(video), []
            kwargs = {"weights": arguments.weights, "conf_thres": arguments.conf_thres, "save_csv": True}
            kwargs |= {"source": video, "project": Path(directory, "runs")}
            detect(**kwargs, track=True, vid_stride=FRAME_COUNT)  # imports everything before the timed runs
            for track in (False, True):
                start_time = time.process_time()
                run_directory = detect(**kwargs, track=track)
                cpu_seconds.append(time.process_time() - start_time)
            print(
                f"seed {seed}: {score_run(run_directory, labels_by_frame)}; "
                f"{cpu_seconds[0]:.1f} CPU seconds, and {cpu_seconds[1]:.1f} with --track"
            )


if __name__ == "__main__":
    main()
