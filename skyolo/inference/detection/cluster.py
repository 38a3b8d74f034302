"""The client side of detection on a Dask cluster. cluster_worker.py is the other side, and defines the messages."""

import dataclasses
import itertools
import json
import logging
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from skyolo import __version__
from skyolo.inference.backends.base import Backend
from skyolo.inference.detection.cluster_worker import PROTOCOL_VERSION, encode_plan
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiles import Tile
from skyolo.inference.tiling import TilePlan
from skyolo.jobs import serialize_options
from skyolo.options.detect import DetectOptions
from skyolo.options.inference import DetectorOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line, import_optional
from utils.core.runtime import iterate_results
from utils.io.manifest import compute_checksum
from utils.structures.instances import Instances

TILES_PER_TASK = 8
TASKS_PER_THREAD = 3
TIMEOUT_SECONDS = 30  # for the scheduler to respond, and for a worker to join a cluster that has none
POLL_SECONDS = 1

Response = dict[str, Any]


class ClusterConnection:
    """A Dask `client` of the scheduler at `address`, with timeouts, and with every failure raised as SkyoloError."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def check_workers(self) -> None:
        """Refuse a cluster that has no worker, or an incompatible one."""
        log.info(f"Using {len(self._run_on_workers(None))} worker(s) of {self._address}")

    def resolve_precision(self, device: str) -> str:
        """Return what --precision auto means on `device` of every worker; fp32 if they differ."""
        responses = self._run_on_workers(json.dumps({"device": device}))
        precisions = {response["precision"] for response in responses}
        precision = precisions.pop() if len(precisions) == 1 else "fp32"
        log.info(f"The workers run the network in {precision}.")
        return precision

    def _run_on_workers(self, request: str | None) -> list[Response]:
        with _convert_dask_errors():
            self._wait_for_worker()
            responses = self._client.run(_build_task(request, []), on_error="ignore")
        for address, response in responses.items():
            if "error" in response:
                raise SkyoloError(f"Worker {address}: {response['error']}")
        return list(responses.values())

    def count_threads(self) -> int:
        """Return the number of tasks that the workers can run at once."""
        with _convert_dask_errors():
            return sum(self._client.nthreads().values())

    def submit_request(self, request: dict[str, Any], frames: list[bytes]) -> "_PendingResponse":
        """Queue one call of `cluster_worker.handle_request`."""
        with _convert_dask_errors():
            future = self._client.submit(_build_task(json.dumps(request), frames), pure=False)
        return _PendingResponse(future, self._wait_for_response)

    def _wait_for_worker(self, advice: str = "") -> None:
        """Return once the cluster has a worker. Dask itself would keep tasks queued forever."""
        if self._client.nthreads():
            return
        log.warning(f"The cluster at {self._address} has no worker. Waiting {TIMEOUT_SECONDS} s for one.")
        try:
            self._client.wait_for_workers(1, timeout=TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise SkyoloError(
                f"--scheduler {self._address}: no worker joined within {TIMEOUT_SECONDS} s. "
                f"Start one with 'dask worker {self._address}'.{advice}"
            ) from error

    def _wait_for_response(self, future: Any) -> Response:
        with _convert_dask_errors():
            while True:
                try:
                    response = future.result(timeout=TIMEOUT_SECONDS if future.done() else POLL_SECONDS)
                except TimeoutError:
                    self._wait_for_worker(" Then continue with --resume.")
                else:
                    break
            if "error" in response:  # workers that join later are checked by their first task
                addresses = self._client.who_has([future]).get(future.key, ())
                raise SkyoloError(f"Worker {', '.join(addresses)}: {response['error']}")
        return response


@contextmanager
def connect_cluster(address: str) -> Iterator[ClusterConnection]:
    """Connect to the scheduler at `address` for the `with` block, once its workers pass `check_workers`."""
    distributed = import_optional("distributed", "cluster")
    try:
        client = distributed.Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SkyoloError(f"--scheduler {address}: cannot connect: {get_first_line(error)}") from error
    try:
        connection = ClusterConnection(client, address)
        connection.check_workers()
        yield connection
    finally:
        _close_client(client)


class ClusterPipeline(Pipeline):
    """Chooses each input's scale and merges its tiles in this process. The workers read and run the tiles."""

    def __init__(
        self, backend: Backend, options: DetectOptions, cluster: ClusterConnection, weights_checksum: str
    ) -> None:
        super().__init__(backend, options)
        self.precision = options.precision
        values = serialize_options(options)
        self._cluster, self._run_id = cluster, uuid.uuid4().hex
        self._model_description = {
            "options": {field.name: values[field.name] for field in dataclasses.fields(DetectorOptions)},
            "weights_checksum": weights_checksum,
            "plugin_checksums": {name: compute_checksum(Path(name)) for name in values["plugin"]},
        }

    def run_tiles(self, tiles: Iterable[Tile]) -> Generator[Tile, None, None]:
        blocks_to_submit, blocks = itertools.tee(_split_blocks(iter(tiles)))
        max_pending_count = TASKS_PER_THREAD * max(self._cluster.count_threads(), 2)
        errors: dict[TilePlan, SkyoloError] = {}
        submit_block = partial(self._submit_block, errors=errors)
        with closing(iterate_results(submit_block, blocks_to_submit, max_pending_count)) as responses:
            for block, response in zip(blocks, responses, strict=True):
                for tile, result in zip(block, response["views"], strict=True):
                    plan = tile.plan
                    if result["error"]:
                        errors.setdefault(plan, SkyoloError(result["error"]))
                    detections = Instances.from_rows(result["detections"], self.box_class)
                    detections = plan.finished_tiles.get(tile.index, detections)
                    yield Tile(plan, tile.index, detections=detections, error=tile.error or errors.get(plan))
                    if tile.is_last:
                        errors.pop(plan, None)

    def _submit_block(self, block: list[Tile], errors: dict[TilePlan, SkyoloError]) -> "_PendingResponse":
        """Submit one task for the tiles of `block` that are not finished, and whose input has not failed."""
        encoded_plans = []
        frames: list[bytes] = []
        for plan, tiles in itertools.groupby(block, lambda tile: tile.plan):
            indices = [
                None if tile.error or plan in errors or tile.index in plan.finished_tiles else tile.index
                for tile in tiles
            ]
            encoded_plans.append(encode_plan(plan, indices, frames))
        request = {"model": self._model_description, "run_id": self._run_id, "scans": encoded_plans}
        return self._cluster.submit_request(request, frames)


@dataclasses.dataclass(frozen=True)
class _PendingResponse:
    """A Dask future, with the methods of `concurrent.futures.Future`, that times out on a cluster with no worker."""

    future: Any
    wait_for_response: Callable[[Any], Response]

    def result(self) -> Response:
        return self.wait_for_response(self.future)

    def cancel(self) -> None:
        self.future.release()  # unlike `future.cancel`, it needs no response from the scheduler


@contextmanager
def _convert_dask_errors() -> Iterator[None]:
    try:
        yield
    except SkyoloError:
        raise
    except (Exception, CancelledError) as error:  # Dask's exceptions share no base class
        cause = get_first_line(error).rstrip(".")
        raise SkyoloError(f"The cluster failed: {cause}. Continue with --resume.") from error


def _split_blocks(tiles: Iterator[Tile]) -> Iterator[list[Tile]]:
    while block := list(itertools.islice(tiles, TILES_PER_TASK)):
        yield block


def _close_client(client: Any) -> None:
    # After the scheduler is lost, closing cancels Dask's attempt to reconnect, which it logs with a traceback.
    dask_logger = logging.getLogger("distributed.client")
    dask_logger.addFilter(_has_no_traceback)
    try:
        client.close()
    finally:
        dask_logger.removeFilter(_has_no_traceback)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def _build_task(request: str | None, frames: list[bytes]) -> Callable[[], Response]:
    """A task that checks the worker's skyolo version, then handles `request`, if there is one.

    Dask pickles a nested function by value. This one refers to nothing of skyolo's, so the scheduler, which unpickles
    every task, needs no skyolo, and a worker with another version, or none, can still report that.
    """
    expected = f"skyolo {__version__} (cluster protocol {PROTOCOL_VERSION})"

    def detect_tiles() -> "Response":
        import importlib

        installed = "no skyolo"
        try:
            installed = f"skyolo {importlib.import_module('skyolo').__version__}"
            module = importlib.import_module("skyolo.inference.detection.cluster_worker")
            installed += f" (cluster protocol {module.PROTOCOL_VERSION})"
        except (ImportError, AttributeError) as error:
            installed += f" ({error})"
        if installed != expected:
            return {"error": f"it has {installed}, but the client has {expected}. Install the client's version there."}
        return module.handle_request(request, frames) if request else {}

    return detect_tiles
