"""Builds a wheel with one top-level name: `models`, `utils` and `data` move under `skyolo`, and imports follow.

packages/skyolo-onnx builds the same files with other dependencies.
"""

import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

CHECKOUT = Path(__file__).resolve().parent
DIRECTORIES = {"skyolo": "skyolo", "models": "skyolo/models", "utils": "skyolo/utils", "data": "skyolo/data"}
SHIPPED_SUFFIXES = (".py", ".yaml", ".txt", ".typed", ".pt", ".md")
FIRST_PARTY_IMPORT = re.compile(r"^( *from )(?=(?:models|utils)[. ])", re.MULTILINE)
UNUSED_BY_ONNX = ("matplotlib", "pandas", "scipy", "torch")  # as utils/core/errors.py reports them


class OnnxMetadataHook(MetadataHookInterface):
    """Derives skyolo-onnx's dependencies and extras from skyolo's, so that each version limit is written once."""

    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        extras = project["optional-dependencies"]
        lines = (CHECKOUT / "requirements.txt").read_text(encoding="utf-8").splitlines()
        requirements = [requirement for line in lines if (requirement := line.partition("#")[0].strip())]
        metadata["dependencies"] = [
            *(requirement for requirement in requirements if not requirement.startswith(UNUSED_BY_ONNX)),
            *(requirement for requirement in extras["export"] if requirement.startswith("onnxruntime")),
        ]
        scipy = [requirement for requirement in requirements if requirement.startswith("scipy")]  # for --merge
        metadata["optional-dependencies"] = extras | {"gis": extras["gis"] + scipy}


class SinglePackageBuildHook(BuildHookInterface):
    """Supplies every file of the wheel, with first-party imports rewritten in temporary copies."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("A checkout runs as it is: pip install -r requirements.txt, then python train.py.")
        self._temporary_directory = tempfile.TemporaryDirectory()
        for directory, destination in DIRECTORIES.items():
            root = CHECKOUT / directory
            for file in sorted(path for path in root.rglob("*") if path.suffix in SHIPPED_SUFFIXES):
                wheel_path = f"{destination}/{file.relative_to(root).as_posix()}"
                if file.suffix == ".py":
                    source = FIRST_PARTY_IMPORT.sub(r"\1skyolo.", file.read_text(encoding="utf-8"))
                    file = Path(self._temporary_directory.name, wheel_path)
                    file.parent.mkdir(parents=True, exist_ok=True)
                    file.write_text(source, encoding="utf-8")
                build_data["force_include"][str(file)] = wheel_path

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
