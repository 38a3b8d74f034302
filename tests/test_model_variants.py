"""Model YAMLs that edit the rows of their base, and the files that YOLOv5's users name."""

import pytest

from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.training.hyp import load_hyp
from tests.helpers import write_file
from utils.core.errors import SkyoloError


def load_variant(text):
    return load_spec(write_file("variant.yaml", f"base: yolov5n.yaml\n{text}"))


def test_later_rows_read_the_inserted_rows():
    spec = load_variant("insert_after:\n  4: [-1, 1, SE, []]\n  17: [[-1, 1, CA, []], [[-1, 17], 1, Concat, [1]]]")
    assert [spec.rows[index].layer for index in (5, 19, 20, 27)] == ["SE", "CA", "Concat", "Detect"]
    assert len(spec.backbone) == 11
    sources = {index: row.source for index, row in enumerate(spec.rows) if row.source != -1}
    assert sources == {13: [-1, 7], 17: [-1, 5], 20: [-1, 18], 22: [-1, 15], 25: [-1, 11], 27: [20, 23, 26]}
    assert DetectionModel(spec).head.strides == [8, 16, 32]


def test_a_replacement_uses_the_numbers_of_the_base():
    spec = load_variant("insert_after: {21: [-1, 1, SE, []]}\nlayers: {24: [[17, -4, -1], 1, LADH, [nc, anchors]]}")
    assert DetectionModel(spec).sources[-1] == [17, 20, 24]


def test_a_variant_of_a_variant_uses_the_new_numbers():
    write_file("first.yaml", "base: yolov5n.yaml\ninsert_after: {9: [-1, 1, SE, []]}")
    spec = load_spec(write_file("second.yaml", "base: first.yaml\ninsert_after: {10: [-1, 1, ECA, []]}"))
    assert [row.layer for row in spec.backbone[9:]] == ["SPPF", "SE", "ECA"]
    assert spec.rows[-1].source == [19, 22, 25]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[-1, 1, SE, []]", "insert_after: should map row numbers to rows"),
        ("{24: [-1, 1, SE, []]}", "no row 24 .* 0 to 23"),
        ("{4: SE}", r"should be \[source, repeats"),
        ("{4: [-1, SE, []]}", r"should be \[source, repeats"),
        ("{4: [6, 1, SE, []]}", "its source 6 is not an earlier row"),
    ],
)
def test_an_invalid_insertion_names_the_file_and_the_cause(value, message):
    with pytest.raises(SkyoloError, match=f"variant.yaml.*{message}"):
        load_variant(f"insert_after: {value}")


def test_the_files_of_yolov5_are_found_by_name_and_by_its_paths():
    hub_suffixes = [*(f"{size}6" for size in "nsmlx"), "-p2", "s-transformer", "s-LeakyReLU"]
    for directory, suffixes in ("models", "nsmlx"), ("models/hub", hub_suffixes):
        for suffix in suffixes:
            assert load_spec(f"{directory}/yolov5{suffix}.yaml") == load_spec(f"yolov5{suffix}.yaml")
    for name in "scratch-low", "scratch-med", "scratch-high", "no-augmentation":
        assert load_hyp(f"data/hyps/hyp.{name}.yaml") == load_hyp(f"hyp.{name}.yaml")
