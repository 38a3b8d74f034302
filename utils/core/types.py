"""Type aliases that every package uses."""

import numpy as np

Array = np.ndarray
Size = tuple[int, int]
"""Width and height, in pixels."""
Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in source pixels."""
Scale = tuple[float, float]
"""Network pixels for each source pixel, along the image's x and y axes."""
