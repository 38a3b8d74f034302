"""The same as `skyolo detect`. See --help."""

from skyolo.cli.main import main

if __name__ == "__main__":
    main("detect")
