"""detect.py: running the pipeline over files, and writing what it finds."""
