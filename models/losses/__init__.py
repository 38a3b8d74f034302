"""The criteria that heads train with, and their assigners."""
