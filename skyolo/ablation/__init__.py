"""Comparing variants over several seeds."""
