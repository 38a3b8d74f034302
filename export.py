"""The same as `skyolo export`. See --help."""

from skyolo.cli.main import main

if __name__ == "__main__":
    main("export")
