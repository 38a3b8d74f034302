"""detect.py --save-dataset, and training on what CVAT and Label Studio export from it."""

import json
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO
from shapely import Point, affinity, box

from skyolo import Detector, SkyoloError
from skyolo.datasets import load_selected_dataset
from skyolo.inference.detection.video import open_video_writer
from skyolo.options.dataset import DatasetOptions
from skyolo.synthetic import generate_overhead_image
from tests.helpers import QUICK, read_directory, sort_boxes, write_file, write_raster
from tests.oriented_weights import write_oriented_weights
from utils.datasets.split import read_splits
from utils.io.imagery.bands import BandConfig
from utils.io.pre_label_files import LabeledImage, save_index_files
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes

SCENE = generate_overhead_image(np.random.default_rng(4), 300)[0]
IMAGES = [generate_overhead_image(np.random.default_rng(seed), 128)[0][:112] for seed in range(5)]
DATASET = Path("runs/detect/exp/dataset")
NAMES = ("aircraft", "storage tank", "truck")


def read_labels(data, box_type="horizontal"):
    """Return the class names and each image's labels by file name, as train.py reads them."""
    dataset = load_selected_dataset(DatasetOptions(data=str(data)), "train")
    splits = read_splits(dataset, ["train", "val"], BandConfig(), box_type=box_type)
    return dataset.names, {sample.path.name: sample.labels for split in splits for sample in split.samples}


def write_photos():
    return [write_file(f"in/照片 {index}+.png", image) for index, image in enumerate(IMAGES)]


@pytest.mark.parametrize("label_format", ["yolo", "coco"])
@pytest.mark.parametrize("box_type", ["horizontal", "oriented"])
def test_the_dataset_holds_the_images_and_their_detections(weights, cli, label_format, box_type):
    weights = write_oriented_weights(Path("oriented.pt")) if box_type == "oriented" else weights
    paths = [*write_photos(), write_file("in/z.png", np.zeros((128, 128, 3), np.uint8))]
    cli("detect", "--weights", weights, "--source", "in", "--save-dataset", label_format, "--nosave")
    names, labels_by_name = read_labels(DATASET / "data.yaml", box_type)
    assert names == NAMES and len(labels_by_name) == 6 and not len(labels_by_name["z.png"])
    for path, result in zip(paths, Detector(weights)(paths), strict=True):
        assert (DATASET / "images/train" / path.name).read_bytes() == path.read_bytes()
        labels = labels_by_name[path.name]
        assert labels.class_ids.tolist() == result.classes.tolist()
        assert (labels.boxes.compute_iou(result.instances.boxes) > 0.99).all()
    if label_format == "coco":
        coco = COCO(DATASET / "annotations/instances_train.json")
        assert len(coco.imgs) == 6 and len(coco.anns) == sum(map(len, labels_by_name.values())) > 5
    else:  # CVAT takes any other key for a subset
        assert list(yaml.safe_load((DATASET / "data.yaml").read_text())) == ["path", "train", "names"]


def test_a_scene_becomes_tiles_that_partition_it(weights, cli):
    pixels = SCENE.copy()
    pixels[:125, :125] = 0
    source = write_raster("scene.tif", pixels, nodata=0)
    cli("detect", "--weights", weights, "--source", source, "--save-dataset", "yolo", "--tile", 128)
    boxes = Detector(weights, tile=128)(source)[0].boxes
    coverage, (_, labels_by_name) = np.zeros((300, 300), int), read_labels(DATASET)
    for name, labels in labels_by_name.items():
        left, top = (int(part[1:]) for part in Path(name).stem.split("_")[1:])
        tile = np.asarray(Image.open(DATASET / "images/train" / name))
        right, bottom = left + tile.shape[1], top + tile.shape[0]
        coverage[top:bottom, left:right] += 1
        source_tile = pixels[top:bottom, left:right]
        assert (tile == source_tile)[source_tile.any(2)].all()
        parts = [(box(*edges), box(*edges) & box(left, top, right, bottom)) for edges in boxes]
        expected = [part.bounds for whole, part in parts if part.area >= 0.2 * whole.area]
        actual = labels.boxes.translate((left, top)).array
        np.testing.assert_allclose(sort_boxes(actual), sort_boxes(np.reshape(expected, (-1, 4))), atol=0.01)
    assert len(labels_by_name) == 8 and coverage.max() == 1 and coverage[pixels.any(2)].all()


def test_rotated_and_deep_images_are_written_as_the_model_saw_them(weights, cli):
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("in").mkdir()
    Image.fromarray(np.rot90(IMAGES[0])).save("in/turned.jpg", exif=exif, quality=98)
    write_file("in/deep.png", IMAGES[0].astype(np.uint16) * 16)
    cli("detect", "--weights", weights, "--source", "in", "--save-dataset", "coco")
    turned, deep = (Image.open(DATASET / "images/train" / name) for name in ("turned.jpg", "deep.png"))
    assert 0x0112 not in turned.getexif() and np.abs(np.asarray(turned, int) - IMAGES[0]).mean() < 4
    assert np.corrcoef(np.ravel(deep), IMAGES[0].ravel())[0, 1] > 0.9 and np.max(deep) > 200


def test_frames_are_sampled_and_no_two_images_share_a_name(weights, cli):
    with open_video_writer(Path("flight.mp4"), 10) as add_frame:
        for image in IMAGES:
            add_frame(image)
    write_file("in/flight.mp4", Path("flight.mp4").read_bytes())
    write_raster("in/scene.tif", SCENE[:128, :200])
    for name in ("flight_3", "scene_x0_y0", "a/1", "b/1", "a_1"):
        write_file(f"in/{name}.png", IMAGES[0])
    cli("detect", "--weights", weights, "--source", "in", "--save-dataset", "yolo", "--vid-stride", 2, "--tile", 128)
    listed = [Path(line) for line in (DATASET / "train.txt").read_text().splitlines()]
    assert len({path.stem for path in listed}) == len(listed) == 3 + 2 + 5
    assert sorted(path.name for path in listed if path.suffix == ".jpg") == [f"flight_mp4_{n}.jpg" for n in (1, 3, 5)]
    assert sorted(listed) == sorted(path.relative_to(DATASET) for path in DATASET.glob("images/train/*"))


def test_a_resumed_run_lists_every_image_and_a_corrected_label_is_kept(weights, cli):
    paths, flags = write_photos(), ("detect", "--weights", weights, "--source", "in", "--save-dataset", "yolo")
    cli(*flags, "--name", "whole")
    content = paths[-1].read_bytes()
    paths[-1].write_bytes(content[:100])
    cli(*flags, status=1)
    paths[-1].write_bytes(content)
    cli("detect", "--resume", "runs/detect/exp")
    assert read_directory(DATASET) == read_directory("runs/detect/whole/dataset")
    label = write_file(DATASET / "labels/train" / f"{paths[0].stem}.txt", "0 0.5 0.5 0.2 0.2\n")
    assert "has been modified" in cli(*flags, "--exist-ok", status=1) and label.read_text().startswith("0 0.5 0.5")
    cli("train", *QUICK, "--epochs", 1, "--data", DATASET)
    assert Detector("runs/train/exp/weights/best.pt").names == NAMES


def test_label_studio_rectangles_are_the_boxes_and_stay_within_its_limits():
    rng = np.random.default_rng(0)
    boxes = RotatedBoxes(rng.uniform((5, 5, 8, 8, -3), (195, 95, 40, 20, 3), (200, 5)))
    objects = Instances(boxes, rng.integers(2, size=200), rng.random(200))
    save_index_files(Path("set"), "yolo", ['<b> & "c"', "船"], [LabeledImage("a b+c.png", (200, 100), objects)])
    (task,) = json.loads(Path("set/label_studio.json").read_text())
    names = [label.get("value") for label in ElementTree.parse("set/label_studio.xml").iter("Label")]
    assert unquote(task["data"]["image"]) == "/data/local-files/?d=images/train/a b+c.png"
    regions = task["predictions"][0]["result"]
    for region, corners, class_id in zip(regions, boxes.corners, objects.class_ids, strict=True):
        value = region["value"]
        percentages = np.array([value[key] for key in ("x", "y", "width", "height")])
        assert 0 <= percentages.min() <= percentages.max() <= 100 and 0 <= value["rotation"] < 360
        x, y, width, height = percentages * (2, 1, 2, 1)
        outline = affinity.rotate(box(x, y, x + width, y + height), value["rotation"], origin=(x, y))
        assert max(min(Point(corner).distance(Point(p)) for p in outline.exterior.coords) for corner in corners) < 0.02
        assert value["rectanglelabels"] == [names[class_id]] == [['<b> & "c"', "船"][class_id]]


def write_tool_export(layout):
    """Write five images, each with one truck at 16, 28, 48, 84, as Datumaro 1.13 and Label Studio's SDK 2.1 do."""
    stems = [f"7ea73b0{index}__a" if layout.startswith("label_studio") else f"a{index}" for index in range(5)]
    image_directory = {"cvat_yolo": "obj_train_data", "cvat_coco": "images/train", "cvat_ultralytics": "images/train"}
    image_directory, row = image_directory.get(layout, "images"), "2 0.25 0.5 0.25 0.5\n"
    for stem, image in zip(stems, IMAGES, strict=True):
        write_file(f"export/{image_directory}/{stem}.png", image)
        if layout.endswith(("yolo", "ultralytics")):
            write_file(f"export/{image_directory.replace('images', 'labels')}/{stem}.txt", row)
    first_id, prefix = (0, "images/") if layout == "label_studio_coco" else (1, "")
    annotation = {"category_id": 2 + first_id, "segmentation": [], "bbox": [16, 28, 32, 56], "iscrowd": 0}
    coco = {
        "images": [
            {"id": i, "width": 128, "height": 112, "file_name": f"{prefix}{s}.png"} for i, s in enumerate(stems)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES, first_id)],
        "annotations": [{"id": index, "image_id": index, **annotation} for index in range(5)],
    }
    xml_labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    xml_box = '<box label="truck" xtl="16" ytl="28" xbr="48" ybr="84"/>'
    xml_images = "".join(f'<image name="{stem}.png" width="128" height="112">{xml_box}</image>' for stem in stems)
    image_list = "".join(f"data/{image_directory}/{stem}.png\n" for stem in stems)
    config = yaml.safe_dump({"names": dict(enumerate(NAMES)), "path": ".", "train": "train.txt"})
    files = {
        "cvat_yolo": {"obj.names": "\n".join(NAMES), "train.txt": image_list},
        "cvat_ultralytics": {"data.yaml": config, "train.txt": image_list},
        "cvat_coco": {"annotations/instances_train.json": json.dumps(coco)},
        "cvat_xml": {
            "annotations.xml": f"<annotations><meta><task><labels>{xml_labels}</labels></task></meta>{xml_images}"
            "</annotations>"
        },
        "label_studio_yolo": {"classes.txt": "\n".join(NAMES), "notes.json": "{}"},
        "label_studio_coco": {"result.json": json.dumps(coco)},
    }
    for name, text in files[layout].items():
        write_file(f"export/{name}", text)


@pytest.mark.parametrize(
    "layout", ["cvat_yolo", "cvat_ultralytics", "cvat_coco", "cvat_xml", "label_studio_yolo", "label_studio_coco"]
)
def test_a_tools_export_is_a_dataset_as_it_is(layout):
    write_tool_export(layout)
    names, labels_by_name = read_labels("export")
    assert names == NAMES and len(labels_by_name) == 5
    for labels in labels_by_name.values():
        assert (labels.class_ids.tolist(), labels.boxes.array.tolist()) == ([2], [[16, 28, 48, 84]])


def test_a_subset_of_cvat_may_have_any_name():
    write_tool_export("cvat_ultralytics")
    Path("export/train.txt").rename("export/Day 1.txt")
    write_file("export/data.yaml", Path("export/data.yaml").read_text().replace("train", "Day 1"))
    assert len(read_labels("export")[1]) == 5


def test_an_exports_subsets_are_its_splits_and_it_needs_its_images():
    write_tool_export("cvat_yolo")
    Path("export/obj_Validation_data").mkdir()
    config = load_selected_dataset(DatasetOptions(data="export"), "train").config
    assert (config.train.images, config.val.images) == (["obj_train_data"], ["obj_Validation_data"])
    for directory in Path("export").glob("obj_*"):
        shutil.rmtree(directory)
    with pytest.raises(SkyoloError, match="Export it again with its images"):
        read_labels("export")
