import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import QUICK, make_labels, read_directory, write_file
from utils.core.errors import SkyoloError
from utils.datasets.config import DatasetConfig, load_dataset
from utils.datasets.crops import cut_crops
from utils.datasets.labels import Annotation, LabelCleaner, LabelIssue
from utils.datasets.leakage import separate_splits
from utils.datasets.split import Sample, read_split
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image
from utils.io.input_errors import InputFileError
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores

IMAGE = np.zeros((100, 200, 3), np.uint8)
VOC_TEMPLATE = (
    "<annotation><size><width>200</width><height>100</height></size><object><name>{}</name>"
    "<bndbox><xmin>20</xmin><ymin>10</ymin><ymax>50</ymax><xmax>60</xmax></bndbox></object></annotation>"
)
COCO_DOCUMENT = {
    "images": [{"id": 5, "file_name": "a.png", "width": 200, "height": 100}],
    "annotations": [{"image_id": 5, "category_id": 9, "bbox": [20, 10, 40, 40]}],
    "categories": [{"id": 9, "name": "Storage Tank"}],
}
LABEL_FILES = {
    "yolo": ("labels/a.txt", "1 0.2 0.3 0.2 0.4"),
    "voc": ("Annotations/a.xml", VOC_TEMPLATE.format("STORAGE_TANK")),
    "coco": ("images/_annotations.coco.json", json.dumps(COCO_DOCUMENT)),
    "dota": ("labelTxt/a.txt", "imagesource:GoogleEarth\ngsd:null\n20 30 40 10 60 30.0 40 50 storagetank"),
    "nwpu": ("ground truth/a.txt", "( 20, 10),(60,50),2 "),
}


def read_one_image_split(format_name, content=None, extra="", file=None):
    write_file("set/images/a.png", IMAGE)
    write_file(
        Path("set", file or LABEL_FILES[format_name][0]), LABEL_FILES[format_name][1] if content is None else content
    )
    dataset = load_dataset(
        write_file(
            "set/d.yaml", f"format: {format_name}\ntrain: images\nval: images\nnames: [ship, storage-tank]\n{extra}"
        )
    )
    return read_split(dataset, "train", BandConfig())


@pytest.mark.parametrize(
    "reformat", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n", lambda text: f"\n{text}  \n"]
)
@pytest.mark.parametrize("format_name", LABEL_FILES)
def test_each_format_gives_the_same_box(format_name, reformat):
    labels = read_one_image_split(format_name, reformat(LABEL_FILES[format_name][1])).require_usable().samples[0].labels
    np.testing.assert_allclose(labels.boxes.array, [[20, 10, 60, 50]])
    assert labels.class_ids.tolist() == [1]
    assert labels.has_outline.all() == (format_name == "dota")


def test_yolo_polygons_and_labels_beside_images():
    labels = (
        read_one_image_split("yolo", "0 0.1 0.1 0.3 0.2 0.2 0.5\n1\t0.5 0.5 0.1 0.1", file="images/a.txt")
        .samples[0]
        .labels
    )
    np.testing.assert_allclose(labels.boxes.array, [[20, 10, 60, 50], [90, 45, 110, 55]])


def test_a_box_outside_the_image_is_clipped_and_counted():
    rows = [f"0 {0.1 + index / 200} 0.5 0.1 0.1" for index in range(100)]
    split = read_one_image_split(
        "yolo", "\n".join([*rows, rows[0], "1 1.03 0.5 0.2 0.2", "0 0.5 0.5 0 0.1"])
    ).require_usable()
    assert len(split.samples[0].labels) == 101
    assert split.samples[0].labels.boxes.array[-1].tolist() == pytest.approx([186, 40, 200, 60])
    assert "clipped a box to the image (1x)" in split.format_summary()
    assert [issue.location for issue in split.issues] == ["line 101", "line 102", "line 103"]


@pytest.mark.parametrize(
    ("format_name", "content", "message"),
    [
        ("yolo", "0 .5 .5 .1 .1\n0 100 50 20 20", "a.txt, line 2: these look like pixel coordinates"),
        ("yolo", "2 .5 .5 .1 .1", "line 1: its class is not one of the 2"),
        ("yolo", "0 0,5 0,5 0,1 0,1", "a point for decimals"),
        ("yolo", "0 .5 .5 .1 .1 .9", "expected 5 values"),
        ("yolo", "0 nan .5 .1 .1", "finite"),
        ("yolo", "0 .5 .5 -.1 .1", "negative width"),
        ("yolo", "0 .5 .5 .1 .1".encode("utf-16"), "Save it as UTF-8"),
        (
            "voc",
            VOC_TEMPLATE.format("shipp"),
            "object 1: the class 'shipp' is not in names:, aliases: or ignore:. Did you mean 'ship'",
        ),
        ("voc", VOC_TEMPLATE.format("ship").replace("200", "400"), "it labels a 400 x 100 image"),
        ("voc", VOC_TEMPLATE[:50], "line 1"),
        ("voc", '<!DOCTYPE a [<!ENTITY e SYSTEM "d.yaml">]>' + VOC_TEMPLATE.format("&e;"), "DOCTYPE"),
        ("coco", '{"images": []}', "annotations Field required"),
        ("dota", "1 2 3 4 ship 0", "line 1: expected x1 y1"),
        ("nwpu", "(1,2),(3,4),0", "must be 1 to 2"),
    ],
)
def test_invalid_labels_report_their_location(format_name, content, message):
    with pytest.raises(SkyoloError) as raised:
        read_one_image_split(format_name, content).require_usable()
    assert message in str(raised.value)


@pytest.mark.parametrize("format_name", LABEL_FILES)
@given(data=st.data())
def test_any_label_file_gives_valid_boxes_or_a_skyolo_error(format_name, data):
    clean = LABEL_FILES[format_name][1].encode()
    start = data.draw(st.integers(0, len(clean)))
    inserted_bytes = data.draw(
        st.binary(max_size=6) | st.sampled_from([b"-", b"1e999", b"9" * 400, b"nan", b"\n", b" 7 ", b"null"])
    )
    try:
        split = read_one_image_split(
            format_name, clean[:start] + inserted_bytes + clean[start + data.draw(st.integers(0, 5)) :]
        ).require_usable()
    except SkyoloError:
        return
    boxes = split.samples[0].labels.boxes.array
    assert (boxes >= 0).all() and (boxes[:, 2:] > boxes[:, :2]).all() and (boxes[:, 2:] <= (200, 100)).all()


def test_an_error_names_its_file_once_and_survives_pickling():
    (issue,) = read_one_image_split("voc", "<annotation>").issues
    assert str(issue).count("a.xml") == 1 and issue.message.startswith("invalid XML")
    error = pickle.loads(pickle.dumps(InputFileError(Path("a.png.aux.xml"), "corrupt.", "line 2")))
    assert LabelIssue.from_error(Path("a.png.aux.xml"), error).location == "line 2"
    assert str(LabelIssue.from_error(Path("a.png"), error)) == "a.png: a.png.aux.xml, line 2: corrupt."


def test_stated_areas_and_outlines_stay_with_their_objects():
    diamond = [30, 0, 60, 20, 30, 40, 0, 20]
    annotations = [
        Annotation("a", (0, 0, 0, 0), corners=[0] * 8, area=1),
        Annotation("a", (190, 0, 230, 10), crowd=True),
        Annotation("a", (0, 0, 60, 40), corners=diamond),
        Annotation("a", (0, 0, 5, 5), difficult=True, area=7),
    ]
    labels, _ = LabelCleaner(DatasetConfig(names=["a"])).clean_annotations(annotations, Path("a.txt"), (200, 100))
    assert labels.areas.tolist() == [100, 2400, 7]
    assert labels.has_outline.tolist() == [False, True, False] and labels.corners[1].ravel().tolist() == diamond
    assert (labels.is_crowd.tolist(), labels.is_difficult.tolist()) == ([True, False, False], [False, False, True])


def test_aliases_and_ignored_classes():
    assert read_one_image_split("voc", VOC_TEMPLATE.format("boat"), "aliases: {Boat: ship}").samples[
        0
    ].labels.class_ids.tolist() == [0]
    assert not len(
        read_one_image_split("voc", VOC_TEMPLATE.format("tree"), "ignore: tree").require_usable().samples[0].labels
    )


def test_an_edited_label_is_read_even_if_its_mtime_is_unchanged():
    before = read_one_image_split("yolo").samples[0].labels.class_ids
    times = Path("set/labels/a.txt").stat()
    write_file("set/labels/a.txt", "0 0.2 0.3 0.2 0.4")
    os.utime("set/labels/a.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    after = read_split(load_dataset("set/d.yaml"), "train", BandConfig()).samples[0].labels.class_ids
    assert (before.tolist(), after.tolist()) == ([1], [0])


def test_labels_follow_the_exif_orientation_and_the_file_is_unchanged():
    stored, exif = IMAGE.copy(), Image.Exif()
    stored[:20, :40], exif[0x0112] = 255, 6
    path = write_file("set/images/a.jpg", b"")
    Image.fromarray(stored).save(path, exif=exif)
    content = write_file(path, path.read_bytes() + b"trailing").read_bytes()
    write_file("set/labels/a.txt", "0 0.9 0.1 0.2 0.2")
    (sample,) = read_split(
        load_dataset(write_file("set/d.yaml", "train: images\nnames: [a]")), "train", BandConfig()
    ).samples
    reader = open_image(path, BandConfig())
    assert sample.size == reader.size == (100, 200)
    assert reader.read(tuple(sample.labels.boxes.array[0].round().astype(int)), (20, 40)).mean() > 240
    assert path.read_bytes() == content


def test_dataset_yaml_forms(tmp_path):
    write_file("set/train/images/a.png", IMAGE)
    write_file("set/train/labels/a.txt", "0 .5 .5 .1 .1")
    write_file("set/list.txt", ".\\train\\images\\a.png\r\n")
    forms = {
        "set/a.yaml": "train: ../train/images\nroboflow: {version: 1}\nlicense: x\ntest:\ndownload: mkdir ran",
        "set/b.yaml": "nc: 2\nname: harbor\ntrain: [list.txt, train/images]",
        "other/c.yaml": "path: ../set\ntrain: train/images",
        "other/d.yaml": "path: set\ntrain: list.txt",
    }
    for file, text in forms.items():
        dataset = load_dataset(write_file(file, f"{text}\nnames: {{1: 007, 0: no}}"))
        assert dataset.names == ("no", "007")
        assert [len(sample.labels) for sample in read_split(dataset, "train", BandConfig()).samples] == [1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("names: [a]\ntrian: x", "Did you mean 'train'"),
        ("names: {0: a, 2: b}", "no gaps"),
        ("train: x", "'names' is missing"),
        ("train: x\nname: [a]", "Did you mean 'names'"),
        ("train: x\nnc: 3\nnames: [a, b]", "nc is 3, but names: lists 2 classes"),
        ("names: [a]\ntrain: .\nformat: vocc", "Did you mean 'voc'"),
    ],
)
def test_invalid_dataset_yamls_are_refused(cli, text, message):
    write_file("a.png", IMAGE)
    assert message in cli("check", "--data", write_file("d.yaml", text), status=1)


def test_missing_data_shows_layout_and_source(cli):
    output = cli("check", "--data", "DIOR.yaml", status=1)
    assert "JPEGImages-trainval" in output and "https://gcheng-nwpu.github.io" in output and "--data-root" in output


def test_tiles_of_one_scene_stay_in_one_split():
    for scene in range(10):
        for x in (0, 824):
            write_file(f"set/images/P{scene}__1__{x}___0.png", IMAGE + 2 * scene + bool(x))
            write_file(f"set/labelTxt/P{scene}__1__{x}___0.txt", LABEL_FILES["dota"][1])
    common_keys = "format: dota\nnames: [storage-tank]\n"
    fraction_yaml = write_file(
        "set/a.yaml", common_keys + "train: {images: images, share: [0, 0.7]}\nval: {images: images, share: [0.7, 1]}"
    )
    leaking_yaml = write_file("set/b.yaml", common_keys + "train: {images: images, without: v.txt}\nval: v.txt")
    write_file("set/v.txt", "images/P3__1__0___0.png")
    for file, counts in ((fraction_yaml, (14, 6)), (leaking_yaml, (18, 1))):
        train, val = separate_splits(*(read_split(load_dataset(file), name, BandConfig()) for name in ("train", "val")))
        assert (len(train.samples), len(val.samples)) == counts
        assert not {sample.path.name[:2] for sample in train.samples} & {sample.path.name[:2] for sample in val.samples}


def test_crops_keep_labels_above_the_minimum_visible_fraction():
    scene = Sample(
        Path("s.png"), (1800, 1000), make_labels([[10, 10, 50, 50], [990, 0, 1090, 40], [900, 100, 1100, 140]])
    )
    left, right = cut_crops(scene, 1000)
    assert (left.window, right.window) == ((0, 0, 1000, 1000), (800, 0, 1800, 1000))
    assert left.labels.boxes.array.tolist() == [[10, 10, 50, 50], [900, 100, 1000, 140]]
    assert right.labels.boxes.array.tolist() == [[190, 0, 290, 40], [100, 100, 300, 140]]


def test_check_lists_every_issue(cli, dataset_copy):
    root = dataset_copy.parent
    shutil.copy(root / "images/train/train0000.jpg", root / "images/val/copy.jpg")
    assert "train0000.jpg: left out an image that is also in val" in cli("check", "--data", dataset_copy)
    write_file(root / "labels/train/train0001.txt", "0 .5 .5 .1 .1\n9 .5 .5 .1 .1\nx")
    write_file(root / "images/val/val0000.jpg", (root / "images/val/val0000.jpg").read_bytes()[:2000])
    output = cli("check", "--data", dataset_copy, status=1)
    assert all(
        part in output
        for part in ("train0001.txt, line 2", "train0001.txt, line 3", "val0000.jpg: the image is truncated")
    )
    assert Path("runs/check/exp2/samples.jpg").is_file()


NATIVE_DATASETS = {
    "DIOR": ("DIOR", {"train": (6, 23), "val": (5, 182)}),
    "DIOR-val": ("DIOR", {"train": (1, 1), "val": (5, 22)}),
    "DOTA": ("DOTA", {"train": (1, 536), "val": (1, 64)}),
    "SIMD": ("SIMD", {"train": (32, 456), "val": (3, 90)}),
    "RSOD": ("RSOD", {"train": (15, 168), "val": (3, 21), "test": (2, 40)}),
    "NWPU": ("NWPU VHR-10 dataset", {"train": (15, 85)}),
}


@pytest.mark.parametrize("name", NATIVE_DATASETS)
def test_native_datasets_as_downloaded(real, cli, name):
    root, counts = real / "native" / NATIVE_DATASETS[name][0], NATIVE_DATASETS[name][1]
    before = read_directory(root)
    dataset = load_dataset(f"{name}.yaml", root)
    for split, expected in counts.items():
        labels = [sample.labels for sample in read_split(dataset, split, BandConfig()).require_usable().samples]
        assert (len(labels), sum(map(len, labels))) == expected
        evaluation_data = EvaluationData.from_images(labels, [image_labels.to_instances() for image_labels in labels])
        assert [
            compute_scores(evaluation_data, len(dataset.names), protocol).map50
            for protocol in ("coco", "voc07", "dota")
        ] == [
            1,
            1,
            1,
        ]
    data = ("--data", f"{name}.yaml", "--data-root", root)
    output = cli("train", *data, *QUICK, "--epochs", 1)
    assert ("best.pt will be the last epoch" in output) == (name in ("DIOR", "SIMD", "NWPU"))
    output = cli("val", *data, "--weights", "runs/train/exp/weights/best.pt", "--task", list(counts)[-1], "--noplots")
    metrics = json.loads(Path("runs/val/exp/metrics.json").read_text())
    assert f"Protocol: {dataset.config.protocol}" in output and metrics["protocol"] == dataset.config.protocol
    header = next(line for line in output.splitlines() if line.startswith("Class"))
    assert (metrics["map50_95"] is None) == ("coco mAP50 " in header) == (dataset.config.protocol != "coco")
    assert read_directory(root) == before


def test_tiled_dota(real):
    dataset = load_dataset(
        write_file("d.yaml", "base: DOTA.yaml\ntrain: images\nlabels: labelTxt"), real / "native/DOTA-tiles"
    )
    assert [len(sample.labels) for sample in read_split(dataset, "train", BandConfig()).require_usable().samples] == [
        138,
        0,
    ]
