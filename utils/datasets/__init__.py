"""Labelled datasets, read in place."""
