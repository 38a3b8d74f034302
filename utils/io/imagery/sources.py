"""The files that one image is read from: itself, its sidecars and, for a VRT, its sources."""

import os
from contextlib import suppress
from pathlib import Path

from utils.core.errors import SkyoloError
from utils.io.files import compute_digest, get_file_signature
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

HEADER_BYTES = 1024
MAX_VRT_BYTES = 256 << 20
SOURCE_FIELDS = ("sourcefilename", "sourcedataset")
PLAIN_VRT_SUBCLASSES = ("", "vrtsourcedrasterband", "vrtwarpeddataset", "vrtwarpedrasterband")
OTHER_REFERENCES = ("rpctransformer", "geoloctransformer", "verticalshiftgrids", "openoptions")


def get_source_signature(path: Path) -> str:
    """Return a string that changes when any file that `path`'s pixels or georeference are read from changes.

    It equals `get_file_signature(path)` for an image that is a single file. Only a missing `path` raises OSError.
    """
    file_signature = get_file_signature(path)
    # Only file signatures, in a fixed order and without paths, so that moving a directory keeps the signature.
    dependency_signatures, visited, pending = [], {path}, [path]
    while pending:
        for dependency in _list_dependencies(pending.pop()):
            if dependency not in visited:
                visited.add(dependency)
                pending.append(dependency)
                with suppress(OSError):
                    dependency_signatures.append(get_file_signature(dependency))
    return (
        f"{file_signature}-{compute_digest(*dependency_signatures)[:16]}" if dependency_signatures else file_signature
    )


def _list_dependencies(path: Path) -> list[Path]:
    dependencies = [*find_georeference_sidecars(path), *find_projection_files(path), *find_raster_sidecars(path)]
    with suppress(SkyoloError, OSError):  # reading the image reports a corrupt file
        if is_vrt(read_header(path)):
            dependencies += list_vrt_sources(path)
    return dependencies


def _find_with_suffixes(base: str, *suffixes: str) -> list[Path]:
    """Return the existing files named `base` plus a suffix in lower or upper case, as GDAL searches for them."""
    names = dict.fromkeys(base + spelling for suffix in suffixes for spelling in (suffix.lower(), suffix.upper()))
    return [Path(name) for name in names if os.path.isfile(name)]


def find_georeference_sidecars(path: Path) -> list[Path]:
    """Return the existing world files (.jgw, .jpgw, .wld), MapInfo .tab file and GDAL .aux.xml of `path`."""
    stem, suffix = os.path.splitext(path)
    world_files = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w") if suffix else ()
    return _find_with_suffixes(stem, *world_files, ".wld", ".tab") + _find_with_suffixes(str(path), ".aux.xml")


def find_projection_files(path: Path) -> list[Path]:
    """Return the existing .prj file of `path`, which holds the CRS that a world file lacks."""
    return _find_with_suffixes(os.path.splitext(path)[0], ".prj")


def find_raster_sidecars(path: Path) -> list[Path]:
    """Return the external overviews and masks of `path`, which GDAL opens as separate rasters."""
    return _find_with_suffixes(str(path), ".ovr", ".msk")


def read_header(path: Path) -> bytes:
    """Return the first HEADER_BYTES of `path`, which identify its format."""
    with path.open("rb") as file:
        return file.read(HEADER_BYTES)


def is_vrt(header: bytes) -> bool:
    """Return whether GDAL reads a file with this `header` as a VRT: it has the tag anywhere before the first NUL."""
    return b"<VRTDataset" in header.partition(b"\0")[0]


def list_vrt_sources(path: Path) -> list[Path]:
    """Return the files that a VRT names. Raises InputFileError unless it is a mosaic or warp of local files."""
    sources = []
    for element in load_xml(path, MAX_VRT_BYTES).iter():
        # GDAL ignores case and namespaces, and takes an attribute where it expects an element.
        tag = element.tag.rpartition("}")[2].lower()
        attributes = {name.lower(): value for name, value in element.attrib.items()}
        subclass = (element.text or "") if tag == "subclass" else attributes.get("subclass", "")
        is_plain = subclass.lower() in PLAIN_VRT_SUBCLASSES and tag not in OTHER_REFERENCES
        if not is_plain or attributes.keys() & set(SOURCE_FIELDS):
            raise InputFileError(path, "only mosaic and warped VRTs are read. Convert it with gdal_translate.")
        if tag in SOURCE_FIELDS:
            name = element.text or ""
            source = path.parent / name if attributes.get("relativetovrt") == "1" else Path(name)
            if name.startswith("/vsi") or ":" in name[2:] or "<" in name or not source.is_file():
                raise InputFileError(path, f"its source {name} is not a local file, and skyolo reads no others.")
            sources.append(source.resolve())
    return sources
