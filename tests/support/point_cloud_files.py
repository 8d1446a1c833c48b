"""A small point cloud, and writers that imitate other tools' files."""

import struct

import laspy
import numpy as np

FIELDS = ("x", "y", "z", "intensity")
UTM_OFFSET = np.array([512_345.0, 5_412_345.0, 310.0])


def generate_cloud(count=300):
    """Return (count, 4) float64 points, rounded to millimeters."""
    rng = np.random.default_rng(0)
    return np.column_stack([rng.normal([0, 0, -1], [15, 15, 0.5], (count, 3)), rng.random(count)]).round(3)


def get_file_coordinates(scan):
    """Return the (N, 3) float64 positions of `scan` in the file's coordinates."""
    xyz = scan.points[:, :3].astype(np.float64)
    return xyz + xyz.any(axis=1, keepdims=True) * np.array(scan.origin or (0, 0, 0))


def format_rows(rows, separator=" ", line_end="\n"):
    return "".join(separator.join(f"{value:.13g}" for value in row) + line_end for row in rows)


def encode_pcd(points, encoding="binary", size=4, **entries):
    count = len(points)
    header = {"VERSION": 0.7, "FIELDS": " ".join(FIELDS), "SIZE": f"{size} " * 4, "TYPE": "F F F F", "COUNT": "1 1 1 1"}
    header |= {"WIDTH": count, "HEIGHT": 1, "VIEWPOINT": "0 0 0 1 0 0 0", "POINTS": count} | entries
    body = format_rows(points).encode() if encoding == "ascii" else points.astype(f"<f{size}").tobytes()
    if encoding == "binary_compressed":
        uncompressed = points.T.astype(f"<f{size}").tobytes()
        runs = [uncompressed[offset : offset + 32] for offset in range(0, len(uncompressed), 32)]
        compressed = b"".join(bytes([len(run) - 1]) + run for run in runs)
        body = struct.pack("<II", len(compressed), len(uncompressed)) + compressed
    lines = [f"{key} {value}\n" for key, value in header.items() if value is not None]
    return f"# .PCD v0.7\n{''.join(lines)}DATA {encoding}\n".encode() + body


def encode_ply(points, encoding="binary_little_endian", count=None):
    """Encode `points` with a camera element before the vertices and a face element after them."""
    header = [f"format {encoding} 1.0", "comment Größe", "element camera 1", "property short focus"]
    header += [f"element vertex {len(points) if count is None else count}"]
    header += [f"property double {name}" for name in FIELDS]
    header += ["element face 1", "property list uchar int vertex_indices"]
    order = ">" if "big" in encoding else "<"
    body = struct.pack(f"{order}h", 35) + points.astype(f"{order}f8").tobytes() + struct.pack(f"{order}B3i", 3, 0, 1, 2)
    if encoding == "ascii":
        body = f"35\n{format_rows(points)}3 0 1 2\n".encode()
    return "\n".join(["ply", *header, "end_header\n"]).encode() + body


def write_las(path, points, point_format=6, records=(), intensity_max=255):
    header = laspy.LasHeader(point_format=point_format)
    header.scales = [0.001] * 3
    header.offsets = points[0, :3].round(-2)
    header.vlrs.extend(records)
    las = laspy.LasData(header)
    las.x, las.y, las.z, las.intensity = *points.T[:3], (points[:, 3] * intensity_max).round().astype(np.uint16)
    las.classification = np.arange(len(points)) % 7
    las.write(path)
    return path


def build_geokey_vlr(keys):
    entries = [value for key, code in keys.items() for value in (key, 0, 1, code)]
    return laspy.VLR("LASF_Projection", 34735, "", np.array([1, 1, 0, len(keys), *entries], "<u2").tobytes())


def build_wkt_vlr(definition):
    return laspy.VLR("LASF_Projection", 2112, "", definition.encode() + b"\0")


def _write_npy(path, points):
    np.save(path, points)


WRITERS = {
    "binary.pcd": lambda path, points: path.write_bytes(encode_pcd(points, size=8)),
    "ascii.pcd": lambda path, points: path.write_bytes(encode_pcd(points, "ascii")),
    "compressed.pcd": lambda path, points: path.write_bytes(encode_pcd(points, "binary_compressed", size=8)),
    "little.ply": lambda path, points: path.write_bytes(encode_ply(points)),
    "big.PLY": lambda path, points: path.write_bytes(encode_ply(points, "binary_big_endian")),
    "ascii.ply": lambda path, points: path.write_bytes(encode_ply(points, "ascii")),
    "new.las": write_las,
    "new-packed.laz": write_las,
    "old.las": lambda path, points: write_las(path, points, 1),
    "old-packed.laz": lambda path, points: write_las(path, points, 3),
    "named.csv": lambda path, points: path.write_text("x,y,z,intensity\n" + format_rows(points, ",")),
    "bare.xyz": lambda path, points: path.write_text(format_rows(points)),
    "bare-too.txt": lambda path, points: path.write_text(format_rows(points, "\t")),
    "array.npy": _write_npy,
}


def write_cloud(directory, name, points):
    WRITERS[name](directory / name, points)
    return directory / name
