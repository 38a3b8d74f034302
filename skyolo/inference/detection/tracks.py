"""--track: tracks.csv and counts.csv."""

import json
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.detection.output_names import format_image_name
from skyolo.inference.detection.outputs import CORNER_COLUMNS
from skyolo.inference.detection.video import VideoReader
from skyolo.inference.tracking.tracker import CONFIRMATION_HIT_COUNT, NO_TRACK, ObjectTracker
from utils.core.console import log
from utils.core.errors import format_list
from utils.core.types import Array
from utils.io.files import write_atomically, write_text
from utils.io.result_files import flatten_corners
from utils.io.tables import format_csv, make_printable
from utils.structures.instances import Instances, zip_fields

MOT_COLUMNS = ("frame", "id", "bb_left", "bb_top", "bb_width", "bb_height", "conf")


class _ClassElection:
    """Gives each track of a video the class with the largest sum of confidences over its detections."""

    def __init__(self) -> None:
        self._votes: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        """By track id, then class id; only for live tracks, so that memory does not grow with the video."""
        self.class_ids = array("i")
        """Each ended track's class, at its id - 1."""

    def add_votes(self, track_ids: Array, detections: Instances) -> None:
        for track_id, class_id, score in zip_fields(track_ids, detections.class_ids, detections.scores):
            self._votes[track_id][class_id] += score

    def end_tracks(self, live_track_ids: set[int]) -> None:
        """Elect the class of every track that is not in `live_track_ids`."""
        for track_id in self._votes.keys() - live_track_ids:
            votes = self._votes.pop(track_id)
            self.class_ids.extend([0] * (track_id - len(self.class_ids)))
            self.class_ids[track_id - 1] = max(votes, key=votes.__getitem__)


class TrackWriter(Extension):
    """A frame's record has its `rows`, without their class. A video's last record has its tracks' `class_ids`."""

    def __init__(self, context: RunContext) -> None:
        self._inputs, self._class_names = context.inputs, context.class_names
        self._confidence = context.pipeline.postprocessor.confidence
        self._has_corners = context.pipeline.backend.info.box_type == "oriented"
        self._tracks_path, self._counts_path = context.directory / "tracks.csv", context.directory / "counts.csv"

    def list_run_outputs(self) -> Iterable[Path]:
        return self._tracks_path, self._counts_path

    def start_video(self, name: str, video: VideoReader) -> None:
        self._tracker, self._election = ObjectTracker(video.frame_rate, self._confidence), _ClassElection()
        self._detection_count = self._tracked_count = 0

    def process_frames(self, frames: Iterator[DetectedImage]) -> Iterator[DetectedImage]:
        for frame, track_ids in self._tracker.track_frames(frames, lambda frame: (frame.plan.reader, frame.detections)):
            frame.track_ids = track_ids
            indices = track_ids.argsort()[np.count_nonzero(track_ids == NO_TRACK) :]
            self._detection_count += len(track_ids)
            self._tracked_count += len(indices)
            if len(indices):
                tracked_ids, detections = track_ids[indices], frame.detections[indices]
                frame.records[self] = {"rows": self._build_rows(frame.plan.source.index, tracked_ids, detections)}
                self._election.add_votes(tracked_ids, detections)
            self._election.end_tracks(self._tracker.live_track_ids)
            yield frame

    def _build_rows(self, frame_index: int, track_ids: Array, detections: Instances) -> list[list[float]]:
        """Return the values of `MOT_COLUMNS` for each detection, and those of any `CORNER_COLUMNS`."""
        bounds = detections.boxes.bounding_boxes
        columns = [bounds.top_left.round(2), bounds.sizes.round(2), detections.scores.round(4)]
        if self._has_corners:
            columns.append(flatten_corners(detections.boxes).round(2))
        objects = zip_fields(track_ids, np.column_stack(columns))
        return [[frame_index + 1, track_id, *values] for track_id, values in objects]

    def finish_video(self, name: str) -> Any:
        self._election.end_tracks(live_track_ids=set())
        class_ids, file = self._election.class_ids.tolist(), self._inputs[name]
        counts = (f"{count} {self._class_names[class_id]}" for class_id, count in Counter(class_ids).most_common())
        log.info(make_printable(f"{file}: unique objects: {format_list(counts, 12) or 'none'}"))
        if self._tracked_count < self._detection_count / 2:
            log.warning(
                f"  Only {self._tracked_count:,} of {self._detection_count:,} detections are in a track. To be "
                f"counted, an object needs a confidence of {self._tracker.confirmation_confidence:.2g} in "
                f"{CONFIRMATION_HIT_COUNT} frames. Lower --conf-thres or --vid-stride."
            )
        return {"source": format_image_name(name, file), "class_ids": class_ids}

    def finish_run(self, records: Iterator[Any]) -> None:
        count_rows: list[list[Any]] = [["source", *self._class_names]]
        header = [*MOT_COLUMNS, "class", "name", "source", *CORNER_COLUMNS * self._has_corners]
        with (
            write_atomically(self._tracks_path) as temporary_path,
            temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
            tempfile.TemporaryFile("w+", dir=temporary_path.parent) as spool,
        ):
            file.write(format_csv([header]))
            for record in records:
                if "rows" in record:  # a track's class is known only at the end of its video, so its rows wait on disk
                    spool.write(json.dumps(record["rows"]) + "\n")
                else:
                    file.writelines(self._format_spooled_rows(spool, record["source"], record["class_ids"]))
                    counts = np.bincount(np.array(record["class_ids"], int), minlength=len(self._class_names))
                    count_rows.append([record["source"], *counts.tolist()])
        write_text(self._counts_path, format_csv(count_rows))

    def _format_spooled_rows(self, spool: IO[str], source: str, class_ids: list[int]) -> Iterator[str]:
        """Yield the lines of tracks.csv for one video, and empty `spool`."""
        spool.seek(0)
        for rows in map(json.loads, spool):
            for row in rows:
                class_id = class_ids[row[MOT_COLUMNS.index("id")] - 1]
                row[len(MOT_COLUMNS) : len(MOT_COLUMNS)] = class_id, self._class_names[class_id], source
            yield format_csv(rows)
        spool.seek(0)
        spool.truncate()
