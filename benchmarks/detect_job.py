"""detect.py, in a process that imports PyTorch only if the weights need it."""

import re
import time
from logging.handlers import BufferingHandler
from typing import Any

from skyolo.cli.main import configure_process
from skyolo.inference.detection.job import detect
from utils.core.console import log


def time_directory(**options: Any) -> dict[str, Any]:
    if options["weights"].endswith((".pt", ".torchscript")):
        import torch  # noqa: F401  (no contender is charged for importing it)
    configure_process()  # as detect.py does
    log.addHandler(messages := BufferingHandler(capacity=10**9))
    start = time.perf_counter()
    detect(**options)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "note": re.sub(" objects.*", " boxes", messages.buffer[-1].getMessage())}
