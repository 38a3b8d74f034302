"""Device selection and the process group under torchrun."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from skyolo import SkyoloError
from skyolo.training.distributed import initialize_distributed
from tests.helpers import write_file
from tests.test_training import run_torchrun
from utils.core.devices import select_device


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("name", "expected"), [("", [0, 1, 2]), ("cuda", [0, 1, 2]), ("3,1,2", [3, 1, 2]), ("cuda:1, cuda:2, 3", [1, 2, 3])]
)
def test_each_rank_gets_a_different_gpu(four_gpus, name, expected):
    assert [select_device(name, local_rank, 3).index for local_rank in range(3)] == expected


@pytest.mark.parametrize(
    ("name", "process_count", "message"),
    [("0", 2, "GPU of its own"), ("1,1", 2, "GPU of its own"), ("0,1", 3, "GPU of its own"), ("cuda", 5, "per-node 4")],
)
def test_sharing_a_gpu_is_refused_on_every_rank(four_gpus, name, process_count, message):
    for local_rank in range(process_count):
        with pytest.raises(SkyoloError, match=message):
            select_device(name, local_rank, process_count)


@pytest.mark.parametrize(("has_nccl", "expected_backend"), [(True, "nccl"), (False, "gloo")])
def test_the_backend_exists_and_the_current_gpu_is_restored(four_gpus, monkeypatch, has_nccl, expected_backend):
    events = []

    @contextmanager
    def use_device(device):
        events.append(str(device))
        yield
        events.append("restored")

    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device", use_device)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, timeout: events.append(backend))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: events.append("destroyed"))
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    with initialize_distributed("cuda", -1):
        assert events == ["cuda:1", expected_backend]
    assert events[2:] == ["destroyed", "restored"]


@pytest.mark.parametrize(("world_size", "message"), [("2", "unset WORLD_SIZE"), ("two", "WORLD_SIZE must be")])
def test_world_size_without_a_launcher_is_reported(monkeypatch, world_size, message):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    with pytest.raises(SkyoloError, match=message), initialize_distributed("cpu", -1):
        pass


def test_a_process_group_of_the_caller_is_used_and_kept(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with initialize_distributed("cpu", -1) as distributed:
            assert distributed.world_size == 1
        assert dist.is_initialized()
    finally:
        dist.destroy_process_group()


FAILING_RANK_0_SCRIPT = """
import json, logging, pathlib, sys
from skyolo import SkyoloError
from skyolo.training.distributed import initialize_distributed

def raise_error(error):
    raise error

results = []
with initialize_distributed("cpu", -1) as distributed:
    for error in (SkyoloError("runs/exp is locked."), PermissionError(13, "Denied"), ValueError(lambda: "unpicklable")):
        try:
            distributed.broadcast_object(lambda: raise_error(error))
        except Exception as caught:
            results.append([type(caught).__name__, str(caught)[:29]])
    results.append(distributed.broadcast_object(lambda: distributed.rank + 7))
results.append([logging.getLogger("skyolo").level, sys.excepthook is sys.__excepthook__])
pathlib.Path(f"rank{distributed.rank}.json").write_text(json.dumps(results))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="binds gloo to Linux's loopback interface")
def test_an_error_on_rank_0_reaches_every_rank():
    run_torchrun(write_file("failing.py", FAILING_RANK_0_SCRIPT))
    rank0, rank1 = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert rank0[0] == rank1[0] == ["SkyoloError", "runs/exp is locked."]
    assert rank0[1][1] == rank1[1][1] == "[Errno 13] Denied"
    assert rank0[2][0] == "ValueError" and rank1[2] == ["SkyoloError", "Rank 0 failed with ValueError"]
    assert rank0[3:] == rank1[3:] == [7, [0, True]]
