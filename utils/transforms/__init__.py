"""Resizing and augmenting images, and their labels."""
