"""The commands of docs/maps.md, as typed but for the number of epochs, with a round of corrections."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyogrio
import shapely

from models.checkpoints.checkpoint import load_checkpoint
from tests.helpers import ROOT, read_directory
from tests.map_helpers import read_csv, read_layer
from tests.test_docs import list_commands

SURVEY = Path("runs/detect/survey")


def correct_detections(path):
    """Delete two boxes, rename one and draw one, as QGIS stores them. Return the number of boxes."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM detections WHERE fid IN (1, 2)")
        for function in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):  # named by the index's triggers
            database.create_function(function, 1, lambda _: None)
        database.execute("UPDATE detections SET name = 'helicopter' WHERE fid = 3")
    outline = shapely.to_wkb([shapely.Point(500_700, 4_999_900).buffer(6)])
    layer = {"layer": "detections", "geometry_type": "Polygon", "crs": "EPSG:32633", "append": True}
    pyogrio.raw.write(str(path), outline, [np.array(["truck"], object)], ["name"], **layer)
    return len(read_layer(path)[0])


def test_the_tutorial_runs(cli):
    *commands, (_, last_command, last_flags) = list_commands(ROOT / "docs/maps.md")
    for _, command, flags in commands:
        cli(command, *flags, *(("--epochs", 1) if command == "train" else ()))
    assert set(read_layer("runs/val/first/errors.gpkg")[1]["outcome"]) >= {"true positive"}

    shapes, fields = read_layer(SURVEY / "scene.gpkg")
    zones, zone_fields = read_layer("site/zones.gpkg")
    header, *rows = read_csv(SURVEY / "counts.csv")
    is_inside = shapely.contains(zones[:, None], shapely.centroid(shapes))
    expected_counts = [[str((mask & (fields["name"] == name)).sum()) for name in header[1:]] for mask in is_inside]
    assert len(shapes) > 100 and rows == [
        [zone, *counts] for zone, counts in zip(zone_fields["name"], expected_counts, strict=True)
    ]
    assert read_csv("runs/detect/parts/counts.csv") == [header, *rows]
    (aoi,), _ = read_layer("site/aoi.gpkg")
    assert (
        len(read_layer("runs/detect/apron/scene.geojson")[0]) == shapely.contains(aoi, shapely.centroid(shapes)).sum()
    )
    is_large = (fields["length_m"] >= 15) & (fields["length_m"] <= 30)
    assert len(read_layer("runs/detect/large/scene.geojson")[0]) == is_large.sum()

    assert correct_detections(SURVEY / "scene.gpkg") == len(shapes) - 1
    corrected_files = read_directory(SURVEY)
    output = cli(last_command, *last_flags, "--epochs", 1)
    assert "labeled area is 100" in output and "The val labels are corrected detections" in output
    assert set(load_checkpoint(Path("runs/train/second/weights/best.pt")).info.names) == {*fields["name"], "helicopter"}
    assert read_directory(SURVEY) == corrected_files
