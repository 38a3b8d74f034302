"""Writing the same objects in each label format, and reading a split back as plain values."""

import json
import math
from pathlib import Path

import numpy as np
import pyogrio
import shapely
import yaml

from tests.helpers import write_file, write_raster
from utils.datasets.config import load_dataset
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig

WIDTH, HEIGHT = 200, 100
VECTOR_SUFFIXES = ("geojson", "gpkg", "shp")
FILE_TYPES = ("yolo", "voc", "rolabelimg", "coco", "cvat", "dota", *VECTOR_SUFFIXES)
BOX = [20, 10, 60, 50]


def write_image(path, seed=0):
    """An image whose content `seed` decides. A .tif has the georeference that `convert_to_map` assumes."""
    pixels = np.random.default_rng(seed).integers(1, 255, (HEIGHT, WIDTH, 3), np.uint8)
    return write_raster(path, pixels) if Path(path).suffix == ".tif" else write_file(path, pixels)


def convert_to_map(shape):
    return shapely.transform(shape, lambda points: points * (0.5, -0.5) + (500_000, 5_000_000))


def write_vector_file(path, shapes, crs="EPSG:32633", **fields):
    """`shapes` are in map coordinates; each field has a value for each."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    columns = [
        np.array(values, object if any(isinstance(item, str) for item in values) else None)
        for values in fields.values()
    ]
    pyogrio.raw.write(str(path), shapely.to_wkb(shapes), columns, list(fields), geometry_type="Unknown", crs=crs)


def format_voc(objects):
    """`objects` are pairs of a class name and the XML of its box."""
    return (
        "<annotation>"
        + "".join(f"<object><name>{name}</name>{box}</object>" for name, box in objects)
        + "</annotation>"
    )


def format_tags(tag, **values):
    return f"<{tag}>" + "".join(f"<{key}>{value}</{key}>" for key, value in values.items()) + f"</{tag}>"


def format_coco(objects_by_path, names):
    images, annotations = [], []
    for image_id, (path, objects) in enumerate(objects_by_path.items()):
        images.append({"id": image_id, "file_name": path})
        annotations += [
            {"image_id": image_id, "category_id": names.index(name) + 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, (x0, y0, x1, y1) in objects
        ]
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def format_cvat(objects_by_path):
    images = (
        f'<image name="{path}" width="{WIDTH}" height="{HEIGHT}">'
        + "".join(f'<box label="{name}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>' for name, (a, b, c, d) in objects)
        + "</image>"
        for path, objects in objects_by_path.items()
    )
    return f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def format_image_labels(file_type, objects, names):
    """The suffix and the text of one image's label file."""
    rows = []
    for name, (x0, y0, x1, y1) in objects:
        x, y, width, height = (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0
        rows.append(
            {
                "yolo": f"{names.index(name)} {x / WIDTH} {y / HEIGHT} {width / WIDTH} {height / HEIGHT}",
                "dota": f"{x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1} {name} 0",
                "voc": (name, format_tags("bndbox", xmin=x0, ymin=y0, xmax=x1, ymax=y1)),
                "rolabelimg": (name, format_tags("robndbox", cx=x, cy=y, w=height, h=width, angle=math.pi / 2)),
            }[file_type]
        )
    return (".txt", "\n".join(rows)) if file_type in ("yolo", "dota") else (".xml", format_voc(rows))


def write_labels(file_type, directory, objects_by_path, names):
    """Write `directory`/labels for images whose paths are relative to `directory`/images; return the YAML's keys.

    Objects are pairs of a class name and a box. `names` is the class order of the files.
    """
    labels = Path(directory, "labels")
    if file_type in ("coco", "cvat"):
        text = format_coco(objects_by_path, names) if file_type == "coco" else format_cvat(objects_by_path)
        file = write_file(labels / ("all.json" if file_type == "coco" else "all.xml"), text)
        return {"format": file_type, "labels": str(file.absolute())}
    for path, objects in objects_by_path.items():
        if file_type in VECTOR_SUFFIXES:
            shapes, object_names = (
                [convert_to_map(shapely.box(*box)) for _, box in objects],
                [name for name, _ in objects],
            )
            fields = {"class": [names.index(name) for name in object_names], "name": object_names}
            write_vector_file((labels / path).with_suffix(f".{file_type}"), shapes, **fields)
        else:
            suffix, text = format_image_labels(file_type, objects, names)
            write_file((labels / path).with_suffix(suffix), text)
    if file_type == "yolo":
        write_file(labels / "classes.txt", "\n".join(names))
    format_name = "gis" if file_type in VECTOR_SUFFIXES else "voc" if file_type == "rolabelimg" else file_type
    return {"format": format_name, "labels": str(labels.absolute())}


def load_split(split="train", single_class=False, yaml_path="set/d.yaml", **keys):
    dataset = load_dataset(write_file(yaml_path, yaml.safe_dump({"train": "images", "names": ["ship", "car"]} | keys)))
    return read_split(dataset, split, BandConfig(), single_class=single_class)


def read_objects(split="train", single_class=False, **keys):
    """{image path under set/: [(class name, box)]}, as training would read them."""
    names = keys.get("names", ["ship", "car"])
    return {
        sample.path.resolve().relative_to(Path("set").resolve()).as_posix(): [
            (names[class_id], box)
            for class_id, box in zip(sample.labels.class_ids, sample.labels.boxes.array.round(3).tolist(), strict=True)
        ]
        for sample in load_split(split, single_class, **keys).require_usable().samples
    }
