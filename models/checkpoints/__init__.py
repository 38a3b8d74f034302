"""Weights on disk: skyolo's and YOLOv5's checkpoints, official releases, and transfer between models."""
