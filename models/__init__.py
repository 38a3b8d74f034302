"""Layers, the YAML parser, the network and its checkpoints."""
