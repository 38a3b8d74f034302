"""The command line: parse, call, and turn errors into one message and an exit status."""

import _thread
import gc
import importlib
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

from skyolo import __version__
from skyolo.flags import Options, parse_flags
from skyolo.options.ablate import AblateOptions
from skyolo.options.compare import CompareOptions
from skyolo.options.dataset import CheckOptions
from skyolo.options.demo import DemoOptions
from skyolo.options.detect import DetectOptions
from skyolo.options.export import ExportOptions
from skyolo.options.info import InfoOptions
from skyolo.options.prune import PruneOptions
from skyolo.options.train import TrainOptions
from skyolo.options.val import ValOptions
from utils.core.errors import SkyoloError, report_missing_package, suggest_choice

COMMANDS: dict[str, tuple[type[Options], str, str]] = {
    "train": (TrainOptions, "skyolo.training.job", "train"),
    "val": (ValOptions, "skyolo.evaluation.job", "validate"),
    "detect": (DetectOptions, "skyolo.inference.detection.job", "detect"),
    "export": (ExportOptions, "skyolo.exporting.job", "export"),
    "prune": (PruneOptions, "skyolo.pruning.job", "prune"),
    "check": (CheckOptions, "skyolo.cli.check", "check_dataset"),
    "info": (InfoOptions, "skyolo.cli.info", "print_model_info"),
    "ablate": (AblateOptions, "skyolo.ablation.job", "run_ablation"),
    "compare": (CompareOptions, "skyolo.comparison.job", "compare_runs"),
    "demo": (DemoOptions, "skyolo.cli.demo", "run_demo"),
}
"""Each command's options class, and the module and function that run it, which are imported only then."""
EXIT_INTERRUPTED, EXIT_TERMINATED = 130, 143  # 128 plus the signal number, as shells report SIGINT and SIGTERM
SIGNAL_RETRY_SECONDS = 0.1


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM. Like Ctrl-C, it bypasses `except Exception` and runs every `finally` block."""


def _handle_signal(signal_number: int, frame: FrameType | None) -> None:
    """Unwind the stack on SIGINT or SIGTERM, as soon as no import is in progress."""
    if any(caller.f_code.co_name == "_find_and_load" for caller, _ in traceback.walk_stack(frame)):
        # An exception inside the import of PyTorch aborts the process, and NumPy turns one into an ImportError.
        retry = threading.Timer(SIGNAL_RETRY_SECONDS, _thread.interrupt_main, [signal_number])
        retry.daemon = True
        retry.start()
        return
    # A repeated SIGTERM (`timeout` signals the process, then its group) must not interrupt the cleanup.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated if signal_number == signal.SIGTERM else KeyboardInterrupt


def main(command: str | None = None) -> NoReturn:
    """Run `command` with the process's arguments; with none, the first argument names it."""
    # A shell starts a background job with SIGINT ignored, and it stays ignored.
    handled_signals = [
        signal_number
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) != signal.SIG_IGN
    ]
    for signal_number in handled_signals:
        signal.signal(signal_number, _handle_signal)
    _configure_streams()
    if command:
        status = run_command([command, *sys.argv[1:]], program=Path(sys.argv[0]).name)
    else:
        status = run_command(sys.argv[1:])
    for signal_number in handled_signals:
        signal.signal(signal_number, signal.SIG_DFL)  # nothing is left to clean up
    _discard_unwritten_output()
    gc.freeze()  # spares the exit a collection of everything that PyTorch imported
    sys.exit(status)


def _configure_streams() -> None:
    """Make printing safe if a standard stream is closed, or if its encoding (such as cp1252) lacks a character."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python sets it for stderr


def _discard_unwritten_output() -> None:
    """After a broken pipe or a full disk, keep Python's flush at exit from reporting the failure again."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def configure_process() -> None:
    """Apply the process-wide settings that the command line may change and a library call may not."""
    from utils.core.console import show_messages
    from utils.core.runtime import keep_freed_memory

    show_messages()
    keep_freed_memory()


def _dispatch_command(arguments: Sequence[str], program: str | None) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "--version"):
        print(f"skyolo {__version__}")
        if "--version" not in arguments:
            print("usage: skyolo COMMAND [options]\n")
            print("\n".join(f"  {name:8}{options_class.__doc__}" for name, (options_class, _, _) in COMMANDS.items()))
        return
    command, *flags = arguments
    if command not in COMMANDS:
        raise SkyoloError(f"Unknown command '{command}'. {suggest_choice(command, COMMANDS)}")
    options_class, module, function = COMMANDS[command]
    values = parse_flags(options_class, program or f"skyolo {command}", flags)
    options_class.from_values(values)  # bad values are reported before the slow imports
    configure_process()
    with report_missing_package():
        getattr(importlib.import_module(module), function)(**values)


def run_command(arguments: Sequence[str], program: str | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    try:
        _dispatch_command(arguments, program)
        sys.stdout.flush()  # a result that cannot be written is a failure
    except BrokenPipeError:  # the reader, such as `head`, has exited
        return 1
    except (SkyoloError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        is_terminated = isinstance(interrupt, Terminated)
        advice = " Continue with --resume." if arguments and arguments[0] in ("train", "prune", "detect") else ""
        print(f"\n{'Terminated' if is_terminated else 'Interrupted'}.{advice}", file=sys.stderr)
        return EXIT_TERMINATED if is_terminated else EXIT_INTERRUPTED
    return 0
