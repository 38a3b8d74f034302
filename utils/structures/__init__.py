"""Typed containers for boxes, detections and labels. NumPy only, so that inference on exports needs no PyTorch."""
