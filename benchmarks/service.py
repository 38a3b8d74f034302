"""Check that concurrent calls with their own thresholds are exact, cheap and flat in memory.

python -m benchmarks.service --weights tests/fixtures/v1/tiny.pt --size 128
"""

import argparse
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import simplejpeg

from skyolo.inference.detector import Detector
from skyolo.synthetic import generate_overhead_image

THRESHOLDS = (0.05, 0.25, 0.4, 0.6, 0.8)
IMAGE_COUNT, THREAD_COUNT, ROUND_COUNT = 8, 8, 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", required=True)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--calls", type=int, default=5000)
    arguments = parser.parse_args()
    images = [generate_overhead_image(np.random.default_rng(seed), arguments.size)[0] for seed in range(IMAGE_COUNT)]
    contents = [simplejpeg.encode_jpeg(image) for image in images]
    shared_detector = Detector(arguments.weights)
    detectors = [Detector(arguments.weights, conf_thres=threshold) for threshold in THRESHOLDS]

    def call_directly(index: int) -> np.ndarray:
        pixels = simplejpeg.decode_jpeg(contents[index % IMAGE_COUNT])  # so that both sides pay for decoding
        return detectors[index % len(THRESHOLDS)](pixels)[0].detections

    def call_service(index: int) -> np.ndarray:
        threshold = THRESHOLDS[index % len(THRESHOLDS)]
        return shared_detector(contents[index % IMAGE_COUNT], conf_thres=threshold)[0].detections

    indices = range(arguments.calls // ROUND_COUNT)
    direct_seconds = service_seconds = mismatch_count = 0.0
    peak_megabytes = []
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for _ in range(ROUND_COUNT):  # alternating, so that both sides meet the same load
            start_time = time.process_time()
            expected = list(map(call_directly, indices))
            middle_time = time.process_time()
            actual = list(pool.map(call_service, indices))
            direct_seconds += middle_time - start_time
            service_seconds += time.process_time() - middle_time
            mismatch_count += len(indices) - sum(map(np.array_equal, actual, expected))
            peak_megabytes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    print(f"{mismatch_count:.0f} of {arguments.calls} results differ. Peak MB after each round: {peak_megabytes}")
    print(f"CPU seconds: {direct_seconds:.1f} serially on arrays, {service_seconds:.1f} on {THREAD_COUNT} threads")


if __name__ == "__main__":
    main()
