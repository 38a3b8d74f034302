"""The training images in an accelerator's memory."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from utils.core.runtime import prefetch_map
from utils.core.types import Size
from utils.transforms.image import PAD_VALUE
from utils.transforms.image_cache import ImageCache, MapFunction
from utils.transforms.tensor_kernel import PAD_ADDRESS

SLOT_COUNT = 2  # the device reads one while the next batch arrives in the other


class StagedImages(NamedTuple):
    """The images of one batch, ready for `DeviceImageCache.upload_images`."""

    addresses: dict[int, int]
    """The buffer's row at which each image will start, by index."""
    pixels: Tensor
    """(pixel count, channels) uint8 on the host: the images that are not resident."""
    slot_index: int


class DeviceImageCache:
    """The images of `source` in one buffer on `device`, which never moves, so that a CUDA graph can read it.

    As many images as `max_resident_bytes` allows stay there. The others arrive with each batch, in one of two slots.

    Args:
        sizes: The width and height of each image of `source`.
        max_batch_image_count: The most images that one batch can show.

    Attributes:
        buffer: (pixel count, channels) uint8: the padding color, the resident images, and then the slots. An image's
            pixels are in row-major order.
        resident_count: The images from index 0 up to this one are resident.
    """

    def __init__(
        self,
        source: ImageCache,
        sizes: Sequence[Size],
        max_batch_image_count: int,
        max_resident_bytes: int,
        device: torch.device,
    ) -> None:
        self._source, channel_count = source, source.read_image(0).shape[2]
        self._pixel_counts = [width * height for width, height in sizes]
        self.resident_count = int(np.sum(np.cumsum(self._pixel_counts) * channel_count <= max_resident_bytes))
        slot_length = sum(sorted(self._pixel_counts[self.resident_count :])[-max_batch_image_count:])
        lengths = self._pixel_counts[: self.resident_count] + [slot_length] * SLOT_COUNT
        *addresses, buffer_length = itertools.accumulate(lengths, initial=PAD_ADDRESS + 1)
        self._resident_addresses, self._slot_addresses = addresses[:-SLOT_COUNT], addresses[-SLOT_COUNT:]
        self.buffer = torch.full((buffer_length, channel_count), PAD_VALUE, dtype=torch.uint8, device=device)
        self._uploader = _AsyncUploader(device) if device.type == "cuda" else None

    def load_resident_images(self, thread_count: int) -> Iterator[None]:
        """Copy the resident images to the device, and yield after each. The host keeps no copy of them."""
        with closing(prefetch_map(self._source.take_image, range(self.resident_count), thread_count)) as images:
            for address, image in zip(self._resident_addresses, images, strict=True):
                # PyTorch warns of an array that is not writable.
                pixels = torch.from_numpy(np.require(image, requirements=["C", "W"])).flatten(0, 1)
                self.buffer[address : address + len(pixels)].copy_(pixels)
                yield

    def stage_images(self, indices: Sequence[int], batch_index: int, map_function: MapFunction) -> StagedImages:
        """Read the images of `indices` that are not resident into one block of host memory. Any thread may call it."""
        slot_index = batch_index % SLOT_COUNT
        addresses = {index: self._resident_addresses[index] for index in indices if index < self.resident_count}
        streamed_indices = [index for index in indices if index not in addresses]
        *offsets, length = itertools.accumulate((self._pixel_counts[index] for index in streamed_indices), initial=0)
        is_pinned = self.buffer.is_cuda and length > 0
        with torch.cuda.device(self.buffer.device if is_pinned else -1):  # a new thread starts on GPU 0
            pixels = torch.empty((length, self.buffer.shape[1]), dtype=torch.uint8, pin_memory=is_pinned)
        rows = pixels.numpy()

        def stage_image(index: int, offset: int) -> None:
            image = self._source.read_image(index)
            rows[offset : offset + self._pixel_counts[index]] = image.reshape(-1, rows.shape[1])
            addresses[index] = self._slot_addresses[slot_index] + offset

        list(map_function(stage_image, streamed_indices, offsets))
        return StagedImages(addresses, pixels, slot_index)

    def upload_images(self, staged: StagedImages) -> None:
        """Make `staged` readable by the work that follows. All work on the previous batch must have been launched."""
        if not len(staged.pixels):
            return
        address = self._slot_addresses[staged.slot_index]
        destination = self.buffer[address : address + len(staged.pixels)]
        if self._uploader:
            self._uploader.copy_to_slot(destination, staged.pixels, staged.slot_index)
        else:
            destination.copy_(staged.pixels)


class _AsyncUploader:
    """Copies pinned memory on a stream of its own, while the GPU works on the previous batch."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._last_slot_index = 0
        self._slot_free_events = [torch.cuda.current_stream(device).record_event() for _ in range(SLOT_COUNT)]

    def copy_to_slot(self, destination: Tensor, source: Tensor, slot_index: int) -> None:
        compute_stream = torch.cuda.current_stream(destination.device)
        self._slot_free_events[self._last_slot_index] = compute_stream.record_event()
        self._last_slot_index = slot_index
        # The host waits, not only the stream, so that it never holds the pinned memory of many batches.
        self._slot_free_events[slot_index].synchronize()
        with torch.cuda.stream(self._stream):
            destination.copy_(source, non_blocking=True)
        compute_stream.wait_stream(self._stream)
