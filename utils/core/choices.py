"""The values of options that several packages read. This imports nothing heavy, so that --help is instant."""

from typing import Literal, get_args

BoxType = Literal["horizontal", "oriented"]
BOX_TYPES = get_args(BoxType)
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
