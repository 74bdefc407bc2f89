"""Time from bytes to a checked clip, for each common form of a synthetic walk. Linux only, for the memory figures.

python -m benchmarks.speed.reading [FOLDER_OR_FILE...] [--minute]
"""

import argparse
import re
import time
from pathlib import Path

import cv2
import numpy as np

from gaitdef.model.decode.files import Parts
from gaitdef.model.silhouette.reading import convert_masks_to_walk
from gaitdef.uploads import read_upload_files
from harness import formats
from harness.formats import read_walk


def read_memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def time_reading(label: str, parts: Parts, repeats: int) -> None:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_mib, times = read_memory_mib("VmRSS"), []
    for _ in range(repeats):
        start, start_cpu = time.perf_counter(), time.process_time()
        frames = len(read_walk(parts).clip().masks)
        times.append((time.perf_counter() - start, time.process_time() - start_cpu))
    (best, _), (wall, cpu) = 1000 * np.min(times, 0), 1000 * np.median(times, 0)
    print(
        f"{label:34}{frames:7}{best:10.1f}{wall:10.1f}{cpu:10.1f}{read_memory_mib('VmHWM') - initial_mib:12.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("walks", nargs="*", type=Path, help="real walks to time as well")
    parser.add_argument("--minute", action="store_true", help="also a minute of 1080p")
    args = parser.parse_args()
    masks = formats.generate_masks(frames=80)
    print(f"{'':34}{'frames':>7}{'best ms':>10}{'median':>10}{'CPU ms':>10}{'peak MiB +':>12}")
    time_reading("aligned npy", formats.encode_npy(convert_masks_to_walk(masks).clip().masks), 300)
    for name in ("png parts", "stored zip", "1-bit png", "rgb", "npy", "coco list", "gif", "h264 mp4"):
        time_reading(f"352x240 {name}", (formats.LOSSLESS | formats.LOSSY)[name](masks), 15)
    for path in args.walks:
        time_reading(str(path)[-33:], read_upload_files(path), 15)
    if args.minute:
        encoded = [cv2.imencode(".png", cv2.resize(mask, (1920, 1080)))[1].tobytes() for mask in masks]
        looped = (encoded + encoded[-2:0:-1]) * 10
        time_reading(
            "1080p zip of png", formats.encode_zip([(f"{n}.png", data) for n, data in enumerate(looped[:1500])]), 1
        )


if __name__ == "__main__":
    main()
