"""The layers that ship with skyolo, a file for each family. Importing a file registers its layers.

Unless its docstring says otherwise, a layer maps (batch, c_in, height, width) to (batch, c_out, height, width), with
height and width divided by its `stride`. A layer that takes `channels` keeps that count. "Width" in a YAML row means
a channel count. Names of submodules are state_dict keys, and the order of arguments is the YAML grammar.
"""

from models.layers import attention, conv, csp, experimental, faster, plain, transformer, upsample

__all__ = ["attention", "conv", "csp", "experimental", "faster", "plain", "transformer", "upsample"]
