"""Parsing XML files without entity expansion."""

from pathlib import Path
from xml.etree import ElementTree

from utils.io.files import read_bytes
from utils.io.input_errors import InputFileError


def load_xml(path: Path, limit: int) -> ElementTree.Element:
    """Parse an XML file of at most `limit` bytes, and return its root element. A DOCTYPE is refused."""
    content = read_bytes(path, limit).lstrip()
    # defusedxml would refuse entities too, but its parser takes 2.5 times as long on label files.
    if b"<!DOCTYPE" in content.replace(b"\0", b""):  # in UTF-16 too
        raise InputFileError(path, "remove its DOCTYPE, whose entities could expand without bound.")
    try:
        return ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputFileError(path, f"invalid XML: {error}. Save it as well-formed UTF-8 XML.") from error
