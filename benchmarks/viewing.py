"""Pictures and 3D pages of a scan with a full result, at its own size and in copies laid side by side."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.timing import Row, measure_cpu_ms
from lidarpan.cli.view import MAX_HTML_POINTS
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.preview import convert_labels_to_prediction
from lidarpan.structures import Prediction, Scan
from lidarpan.viz.picture import save_picture
from lidarpan.viz.render_cloud import RenderCloud
from lidarpan.viz.web import save_html


def _save_page(scan: Scan, prediction: Prediction, path: Path) -> None:
    save_html(RenderCloud.from_scan(scan, prediction, "scan", MAX_HTML_POINTS), path)


def run(data: Path | None) -> Iterator[Row]:
    """Always of a simulated scan, as that has every kind of label."""
    dataset = open_dataset(DataSettings(), "val")
    sample = dataset[0]
    for copy_count in (1, 10, 80):
        tiled_sample = sample.select_points(np.tile(np.arange(len(sample.points)), copy_count))
        tiled_sample.points[:, 1] += np.arange(copy_count).repeat(len(sample.points)) * 40
        scan = Scan(tiled_sample.points)
        prediction = convert_labels_to_prediction(tiled_sample, dataset.info)
        size = f"{len(tiled_sample.points):,} points"
        with TemporaryDirectory() as directory:
            picture_ms = measure_cpu_ms(partial(save_picture, scan, prediction, Path(directory, "a.png"), "scan"))
            page_ms = measure_cpu_ms(partial(_save_page, scan, prediction, page := Path(directory, "a.html")))
            times = {f"picture, {size}": picture_ms, f"page of {page.stat().st_size / 1e6:.1f} MB, {size}": page_ms}
        yield from (Row(case=case, device="cpu", ours_ms=ms, peer=None, peer_ms=None) for case, ms in times.items())
