"""The same as `skyolo train`. See --help."""

from skyolo.cli.main import main

if __name__ == "__main__":
    main("train")
