"""The arguments that the accuracy sweeps share."""

import argparse


def build_sweep_parser(module: str, description: str | None, data_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--data", required=True, help=data_help)
    parser.add_argument("--weights", default="skyolo-nwpu.pt")
    parser.add_argument("--split", default="val")
    return parser
