"""skyolo ablate: train each variant with several seeds, and compare their scores."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skyolo.ablation.report import SeedResult, VariantResult, write_report
from skyolo.ablation.variants import DATASET_OPTIONS, Variant, build_variants, list_modules
from skyolo.comparison.costs import measure_cost
from skyolo.comparison.runs import get_rescoring_directory
from skyolo.evaluation.job import validate
from skyolo.evaluation.report import Metrics
from skyolo.jobs import initialize_job, open_run_directory, save_yaml
from skyolo.options.ablate import AblateOptions
from skyolo.options.common import RunDirectoryOptions
from skyolo.training.job import train
from skyolo.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT
from utils.core.console import log, print_result
from utils.core.errors import SkyoloError
from utils.io.config import load_yaml
from utils.io.files import deduplicate_names, sanitize_file_name

MUTABLE_OPTIONS = ("device", "plugin", "data_root")  # these may change while a study continues
SCORING_OPTIONS = (*DATASET_OPTIONS, "device", "precision", "workers", "single_cls")  # val.py takes these from train.py
TIMES_FILE = "seconds.yaml"


def run_ablation(**kwargs: Any) -> Path:
    """Takes skyolo ablate's flags as keywords, and returns the study's directory."""
    options = AblateOptions.from_values(kwargs)
    initialize_job(options)
    options.get_dataset_paths("ablate --paper drs")
    variants, seeds = build_variants(options), list(dict.fromkeys(options.seeds))
    study_directory = Path(options.project).expanduser() / options.name
    directory_names = deduplicate_names([sanitize_file_name(variant.name) for variant in variants])
    pairs = [(variant, study_directory / name) for variant, name in zip(variants, directory_names, strict=True)]
    # A study always continues in its directory. Each training run checks its own inputs.
    run_options = RunDirectoryOptions(project=options.project, name=options.name, exist_ok=True)
    with open_run_directory(run_options, "ablate", []):
        for variant, directory in pairs:
            _prepare_directory(directory, variant)
        for seed in seeds:  # seed by seed, so that a study that is interrupted still covers every variant
            for variant, directory in pairs:
                _complete_run(directory, seed, variant)
        results = [
            VariantResult(
                name=variant.name,
                modules=modules,
                runs=[_score_run(directory, seed, variant, options.protocol) for seed in seeds],
                cost=measure_cost(directory / f"seed{seeds[0]}" / BEST_CHECKPOINT, None, options.device),
            )
            for (variant, directory), modules in zip(pairs, list_modules(variants), strict=True)
        ]
        print_result(write_report(study_directory, results))
    log.info(f"The table and its plot are in {study_directory}")
    return study_directory


def _prepare_directory(directory: Path, variant: Variant) -> None:
    """Write the variant's definition to `directory`, unless that holds runs of a different one."""
    fixed_settings = {key: value for key, value in variant.settings.items() if key not in MUTABLE_OPTIONS}
    for name, values in (("model.yaml", variant.spec.model_dump(mode="json")), ("settings.yaml", fixed_settings)):
        if (directory / name).is_file() and load_yaml(directory / name) == values:
            continue
        if any(directory.glob("seed*")):
            raise SkyoloError(f"{directory} holds runs with another {name}. Choose another --name for this study.")
        save_yaml(directory / name, values)


def _complete_run(directory: Path, seed: int, variant: Variant) -> None:
    """Train `variant` with one `seed` under `directory`, or resume that run if it exists."""
    run_directory = directory / f"seed{seed}"
    log.info(f"\n{variant.name}, seed {seed}")
    is_started = (run_directory / LAST_CHECKPOINT).is_file()
    if is_started:
        settings = {"resume": run_directory, **{key: variant.settings[key] for key in MUTABLE_OPTIONS}}
    else:
        settings = variant.settings | _get_pinned_settings(run_directory, variant)
        settings |= {"cfg": directory / "model.yaml", "seed": seed}
        settings |= {"project": directory, "name": run_directory.name, "exist_ok": True}
    if is_started and (run_directory / "metrics.json").is_file():  # at most its last write remains
        train(**settings)
        return
    with _record_seconds(directory, run_directory.name, is_started):
        train(**settings)


def _get_pinned_settings(run_directory: Path, variant: Variant) -> dict[str, Any]:
    """Return the settings that keep a new run like the study's others, as defaults may have changed since it began."""
    directory = run_directory.parent
    hyp_files = [file for file in directory.glob("seed*/hyp.yaml") if file.parent != run_directory]
    settings: dict[str, Any] = {"hyp": min(hyp_files, default=variant.settings.get("hyp"))}
    if any("warm_start_steps" not in load_yaml(file) for file in directory.parent.glob("*/seed*/opt.yaml")):
        log.warning(
            "An earlier release began this study, so this run has no warm start either. Training has changed in other "
            "ways too; a study with another --name is the fair comparison."
        )
        settings["warm_start_steps"] = variant.settings.get("warm_start_steps", 0)
    return settings


def _read_seconds(directory: Path) -> dict[str, float | None]:
    """Return the wall time of each of a variant's runs, by the name of its directory. None is unknown."""
    return load_yaml(directory / TIMES_FILE) if (directory / TIMES_FILE).is_file() else {}


@contextmanager
def _record_seconds(directory: Path, run_name: str, is_resumed: bool) -> Iterator[None]:
    """Add the block's wall time to a run's, also if it is interrupted. If the process is killed, that is unknown."""
    seconds_by_run = _read_seconds(directory)
    earlier_seconds = seconds_by_run.get(run_name) if is_resumed else 0.0
    save_yaml(directory / TIMES_FILE, seconds_by_run | {run_name: None})
    start = time.perf_counter()
    try:
        yield
    finally:
        if earlier_seconds is not None:
            seconds = round(earlier_seconds + time.perf_counter() - start, 1)
            save_yaml(directory / TIMES_FILE, seconds_by_run | {run_name: seconds})


def _score_run(directory: Path, seed: int, variant: Variant, protocol: str) -> SeedResult:
    """Read a finished run's scores by `protocol`. If its training did not use that protocol, score best.pt once."""
    run_name = f"seed{seed}"
    metrics = Metrics.from_file(directory / run_name / "metrics.json")
    if metrics.map50 is None:
        raise SkyoloError("The val split has no labeled object, so the variants cannot be compared.")
    coco_metrics = metrics.coco or metrics
    if protocol == "coco":
        metrics = coco_metrics
    elif protocol != metrics.protocol:
        project = get_rescoring_directory(directory, protocol)
        if not (project / run_name / "metrics.json").is_file():
            settings = {key: value for key, value in variant.settings.items() if key in SCORING_OPTIONS}
            settings |= {"weights": directory / run_name / BEST_CHECKPOINT, "protocol": protocol, "noplots": True}
            validate(**settings, project=project, name=run_name, exist_ok=True)
        metrics = Metrics.from_file(project / run_name / "metrics.json")
    return SeedResult(seed, metrics, coco_metrics, _read_seconds(directory).get(run_name))
