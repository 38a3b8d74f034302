"""3 x 3 matrices that transform points in homogeneous coordinates, with x to the right and y down."""

import math

import numpy as np

from utils.core.types import Array, Size


def build_translation(x: float, y: float) -> Array:
    """Move points by (`x`, `y`) pixels."""
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def build_scaling(x_factor: float, y_factor: float) -> Array:
    """Scale about the origin."""
    return np.array([[x_factor, 0, 0], [0, y_factor, 0], [0, 0, 1]], float)


def build_rotation(degrees: float, scale_factor: float) -> Array:
    """Rotate counterclockwise on screen about the origin, and scale."""
    radians = math.radians(degrees)
    cos, sin = scale_factor * math.cos(radians), scale_factor * math.sin(radians)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def build_shear(x_degrees: float, y_degrees: float) -> Array:
    """Move x in proportion to y, and y in proportion to x."""
    x_slope, y_slope = math.tan(math.radians(x_degrees)), math.tan(math.radians(y_degrees))
    return np.array([[1, x_slope, 0], [y_slope, 1, 0], [0, 0, 1]])


def build_perspective(x_coefficient: float, y_coefficient: float) -> Array:
    """Divide each point by `1 + x_coefficient * x + y_coefficient * y`."""
    return np.array([[1, 0, 0], [0, 1, 0], [x_coefficient, y_coefficient, 1]])


def build_flip(size: Size, horizontal: bool, vertical: bool) -> Array:
    """Mirror an image of `size` onto itself."""
    x_row = [-1, 0, size[0]] if horizontal else [1, 0, 0]
    y_row = [0, -1, size[1]] if vertical else [0, 1, 0]
    return np.array([x_row, y_row, [0, 0, 1]], float)


def convert_to_pixel_indices(matrix: Array) -> Array:
    """Convert `matrix`, or a stack of them, for resampling: pixel i is centered at i there, instead of at i + 0.5."""
    return build_translation(-0.5, -0.5) @ matrix @ build_translation(0.5, 0.5)
