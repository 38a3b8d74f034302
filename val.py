"""The same as `skyolo val`. See --help."""

from skyolo.cli.main import main

if __name__ == "__main__":
    main("val")
