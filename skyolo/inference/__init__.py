"""The one pipeline behind val.py, detect.py and Detector."""
