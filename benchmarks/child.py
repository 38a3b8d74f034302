"""The process that one contender runs in: python -m benchmarks.child MODULE.FUNCTION ARGUMENTS."""

import importlib
import json
import re
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function = sys.argv[1].split(".")
    result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(**json.loads(sys.argv[2]))
    # getrusage would report the parent's peak, which a child inherits.
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    print("\nRESULT", json.dumps(result | {"peak": int(peak) // 1024}), flush=True)
