"""Checking a vector file before GDAL reads it.

GDAL picks a driver by content, and some drivers, linked CRSs and linked schemas reach the network. So each supported
suffix has a check that the content is of that format.
"""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from utils.core.errors import format_list
from utils.io.files import read_bytes
from utils.io.input_errors import InputFileError

MAX_TEXT_BYTES = 2 << 30
SQLITE_SIGNATURE, SHAPEFILE_SIGNATURE = b"SQLite format 3\0", b"\0\0\x27\x0a"
SIGNATURES = {
    ".gpkg": SQLITE_SIGNATURE,
    ".sqlite": SQLITE_SIGNATURE,
    ".shp": SHAPEFILE_SIGNATURE,
    ".fgb": b"fgb\x03fgb",
}
GEOJSON_SUFFIXES, GEOJSON_LINES_SUFFIXES = (".geojson", ".json"), (".geojsonl", ".geojsons")
GEODATABASE_SUFFIX = ".gdb"
FORMAT_NAMES = {
    **dict.fromkeys(GEOJSON_SUFFIXES + GEOJSON_LINES_SUFFIXES, "valid GeoJSON"),
    ".gpkg": "a valid GeoPackage",
    ".sqlite": "a valid SpatiaLite file",
    ".shp": "a valid shapefile",
    ".zip": "a valid zipped shapefile",
    ".fgb": "valid FlatGeobuf",
    GEODATABASE_SUFFIX: "a valid file geodatabase",
    ".tab": "a valid MapInfo table",
    ".mif": "a valid MapInfo file",
    ".kml": "valid KML",
    ".kmz": "valid KMZ",
    ".gml": "valid GML",
    ".gpx": "valid GPX",
}
SIDECAR_SUFFIXES = {".shp": (".shx", ".dbf", ".prj", ".cpg"), ".tab": (".map", ".dat", ".id"), ".mif": (".mid",)}
HEADER_BYTES = 1 << 16
MAPINFO_START = re.compile(rb"\s*(!table|version)\s", re.IGNORECASE)
XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<")
# The tags by which GDAL recognizes a reference to other data sources.
REFERENCE_TAG = re.compile(rb"OGRVRTDataSource|OGRWFSDataSource|WFS_Capabilities|<!ENTITY", re.IGNORECASE)
SCHEMA_LINK = re.compile(rb"schemaLocation", re.IGNORECASE)
SRS_LINK = re.compile(rb"""srsName\s*=\s*["']\s*(?!https?://(www\.)?opengis\.net/(def/crs|gml/srs)/)(https?:|/)""")


def validate_vector_source(file: Path) -> tuple[str | bytes, set[int]]:
    """Return the path or bytes to pass to GDAL; and for GeoJSON, the indices of features that state a geometry.

    Raises ValueError or OSError if the content is not of the format that the suffix states.
    """
    suffix = file.suffix.lower()
    if suffix not in FORMAT_NAMES:
        raise InputFileError(file, f"convert it to one of these vector formats: {format_list(FORMAT_NAMES, 20)}.")
    if suffix in GEOJSON_SUFFIXES + GEOJSON_LINES_SUFFIXES:
        return _validate_geojson(file)
    if suffix in (".zip", ".kmz"):
        return _validate_archive(file), set()
    if suffix in (".kml", ".gml", ".gpx"):
        return _validate_xml(read_bytes(file, MAX_TEXT_BYTES)), set()
    if suffix == GEODATABASE_SUFFIX:
        if not any(file.glob("*.gdbtable")):
            raise ValueError("it is not a directory of .gdbtable files.")
        return str(file.absolute()), set()
    with file.open("rb") as stream:
        header = stream.read(HEADER_BYTES)
    is_mapinfo = MAPINFO_START.match(header) and not REFERENCE_TAG.search(header)
    if not (header.startswith(SIGNATURES[suffix]) if suffix in SIGNATURES else is_mapinfo):
        raise ValueError("it does not start as such a file does.")
    return str(file.absolute()), set()


def list_sidecar_files(file: Path) -> list[Path]:
    """Return the files beside a shapefile or a MapInfo file that hold its index, attributes, CRS and encoding."""
    suffixes = SIDECAR_SUFFIXES.get(file.suffix.lower(), ())
    return list(filter(Path.is_file, map(file.with_suffix, (*suffixes, *map(str.upper, suffixes)))))


def _validate_archive(file: Path) -> str | bytes:
    """Return GDAL's path of the one shapefile in a .zip, or the content of the one KML file in a .kmz."""
    member_suffix = ".shp" if file.suffix.lower() == ".zip" else ".kml"
    try:
        with zipfile.ZipFile(file) as archive:
            members = [
                member
                for member in archive.infolist()
                if member.filename.lower().endswith(member_suffix) and not member.filename.startswith("__MACOSX")
            ]
            if len(members) != 1 or members[0].file_size > MAX_TEXT_BYTES:
                raise ValueError(f"expected one {member_suffix} file of up to 2 GB in it. Unzip it.")
            with archive.open(members[0]) as stream:
                if member_suffix == ".kml":
                    return _validate_xml(stream.read())
                if stream.read(len(SHAPEFILE_SIGNATURE)) != SHAPEFILE_SIGNATURE:
                    raise ValueError(f"{members[0].filename} does not start as a shapefile does.")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(str(error)) from error
    return f"/vsizip/{file.absolute().as_posix()}/{members[0].filename}"


def _validate_xml(content: bytes) -> bytes:
    """Return KML, GML or GPX without its schema link. From memory, GDAL also writes no .gfs file beside it."""
    if not XML_START.match(content):
        raise ValueError("it is not UTF-8 XML.")
    if REFERENCE_TAG.search(content) or SRS_LINK.search(content):
        raise ValueError("it refers to other data sources. Save its features as a GeoPackage.")
    return SCHEMA_LINK.sub(b"unusedLocation", content)


def _validate_geojson(file: Path) -> tuple[bytes, set[int]]:
    content = read_bytes(file, MAX_TEXT_BYTES)
    if file.suffix.lower() in GEOJSON_LINES_SUFFIXES:  # a feature on each line, perhaps after a record separator
        lines = filter(bytes.strip, content.replace(b"\x1e", b"").splitlines())
        document = {
            "type": "FeatureCollection",
            "features": [json.loads(line, object_hook=_refuse_links) for line in lines],
        }
    else:
        document = json.loads(content, object_hook=_refuse_links)
    if not isinstance(document, dict) or document.get("type") not in ("FeatureCollection", "Feature"):
        raise ValueError("expected a FeatureCollection.")
    features: Any = document.get("features", [document])
    for feature_number, feature in enumerate(features if isinstance(features, list) else [None], 1):
        if not isinstance(feature, dict) or feature.get("type") != "Feature":  # GDAL would skip it silently
            raise ValueError(f'feature {feature_number} lacks "type": "Feature".')
    members = ("type", "crs", "features", "geometry", "properties")
    stated_geometries = {index for index, feature in enumerate(features) if feature.get("geometry")}
    return json.dumps({key: document[key] for key in members if key in document}).encode(), stated_geometries


def _refuse_links(member: dict[str, Any]) -> dict[str, Any]:
    for key, crs in member.items():
        if key.lower() == "crs" and isinstance(crs, dict) and str(crs.get("type")).lower() not in ("name", "epsg"):
            raise ValueError("its CRS is a link. Give it by name, such as EPSG:32633.")
    return member
