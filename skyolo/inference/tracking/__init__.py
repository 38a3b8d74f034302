"""Giving each object in a video one id."""
