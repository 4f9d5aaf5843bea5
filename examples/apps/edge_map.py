"""Turns a picture into its edge map. Needs Pillow.

python examples/apps/edge_map.py photo.jpg edges.png
"""

import argparse
import tempfile
from pathlib import Path
from string import Template

import numpy as np

from tensorferry.apps import AppRunner, write_application


def write_edge_detector(folder: Path, height: int, width: int) -> Path:
    """Write an application for pictures of this size, and return its xclbin."""
    template = Template(Path(__file__).with_name("edges.mlir").read_text())
    graph = template.substitute(width=width, last_row=height - 1, pixels=height * width)
    return write_application(folder / "edges.xclbin", graph)


def main() -> None:
    from PIL import Image, ImageOps

    parser = argparse.ArgumentParser(description="Turn a picture into its edge map.")
    parser.add_argument("picture")
    parser.add_argument("output")
    parser.add_argument("--level", type=int, default=40, help="the weakest edge to leave out")
    options = parser.parse_args()

    try:
        pixels = np.asarray(ImageOps.exif_transpose(Image.open(options.picture)).convert("RGBA"))
    except OSError as error:
        parser.error(f"cannot read the picture: {error}")
    height, width, _ = pixels.shape
    if height < 2:
        parser.error("the picture must be at least two pixels high")

    with (
        tempfile.TemporaryDirectory() as folder,
        AppRunner(write_edge_detector(Path(folder), height, width)) as app,
    ):
        app.threshold.level.value = options.level
        picture, edges = app.allocate(pixels.shape), app.allocate(pixels.shape)
        picture[:] = pixels
        picture.sync_to_npu()
        app.call(picture, edges)
        edges.sync_from_npu()
        Image.fromarray(np.array(edges[..., 0])).save(options.output)


if __name__ == "__main__":
    main()
