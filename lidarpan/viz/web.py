"""A self-contained HTML file that shows a point cloud in 3D, without network access."""

import json
from base64 import b64encode
from pathlib import Path

import numpy as np
from matplotlib.colors import to_hex
from plotly.offline import get_plotlyjs

from lidarpan.utils.filesystem import write_atomically
from lidarpan.viz.render_cloud import BOX_OUTLINE_PATH, RenderCloud
from lidarpan.viz.scene import LegendEntry

TEMPLATE_PATH = Path(__file__).with_name("web.html")


def _encode_base64(values: np.ndarray, dtype: str) -> str:
    return b64encode(values.astype(dtype).tobytes()).decode()


def _serialize_entry(entry: LegendEntry) -> dict[str, str]:
    return {"name": entry.name, "color": to_hex(tuple(entry.color)), "amount": entry.amount}


def save_html(cloud: RenderCloud, path: str | Path) -> None:
    """Write the viewer for `cloud` to `path`.

    Names are embedded as JSON and displayed as plain text. They are never passed to Plotly, which interprets markup.
    """
    payload = {
        "title": cloud.title,
        "summary": cloud.summary,
        "center": cloud.center.tolist(),
        "eye": cloud.eye.tolist(),
        "xyz": _encode_base64(cloud.xyz, "<f4"),
        "instance": None if cloud.instance is None else _encode_base64(cloud.instance, "<i4"),
        "colorings": [
            {
                "name": name,
                "groups": _encode_base64(scheme.entry_indices, "<u2"),
                "entries": [*map(_serialize_entry, scheme.entries)],
            }
            for name, scheme in cloud.color_schemes.items()
        ],
        "corners": len(BOX_OUTLINE_PATH),
        "boxes": [
            _serialize_entry(group.entry)
            | {"outlines": _encode_base64(group.outlines, "<f4"), "captions": group.captions}
            for group in cloud.boxes
        ],
    }
    data = json.dumps(payload).replace("<", "\\u003c")  # a name must not close the script element
    start, middle, end = TEMPLATE_PATH.read_text(encoding="utf-8").split("/* filled in */")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(start + get_plotlyjs() + middle + data + end, encoding="utf-8")
