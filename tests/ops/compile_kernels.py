"""Compile every Triton kernel for an NVIDIA architecture without a GPU: `python compile_kernels.py 80 radial:float32`.

The public operators run on CPU tensors with each launch replaced by a compilation, so kernels get the constants,
alignment hints and warp counts of real launches. Outputs are uninitialized, so no `exercise_*` function may depend on
them. Attention compiles slowly, so the arguments after the first select its window types and dtypes.
"""

import ast
import json
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lidarpan_ops import decoding, dense, gpu, registry, results, scans
from lidarpan_ops.assignment import assign
from lidarpan_ops.attention import TABLE_SHAPE, Windows, window_attention
from lidarpan_ops.bev_pool import pool_bev
from lidarpan_ops.boxes import iou_3d, iou_bev, nms, points_in_boxes
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.cluster import connected_components
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.maps import _build_kernel_map
from lidarpan_ops.norm import batch_norm
from lidarpan_ops.scatter import Groups, place_rows
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import voxelize

LOOP_PATTERN = re.compile(r"^( +)[^\n]*scf\.for [^\n]*\n(.*?)^\1}", re.MULTILINE | re.DOTALL)
MATRIX_COPY_PATTERN = re.compile(r"async_copy_global_to_local [^\n]*tensor<\d+x\d+x!tt\.ptr")
ASYNC_COPY_PATTERN = re.compile(r"cp\.async\.c[ag]\.shared\.global \[[^]]*], \[[^]]*], (\w+)")


def make_voxels(**options):
    return voxelize(torch.zeros(300, 5), (0, 0, 0), (1, 1, 1), (1440, 1440, 40), capacities=Capacities(), **options)


def exercise_voxels():
    for voxels in (make_voxels(), make_voxels(clamp=True, batch_size=64)):
        values = torch.zeros(300, 16, dtype=torch.float16)
        voxels.points.spread(voxels.points.max(values))
        voxels.points.mean(torch.zeros(300, 3))
        Groups.from_indices(voxels.points.rows, 2).max(values)
        connected_components(voxels.level)
    place_rows(values, voxels.level.keys[:300], 10)


def exercise_convolutions():
    """Launch the widest tiles of each dtype, which need the most shared memory, and odd channel counts."""
    level = make_voxels().level
    for dtype, channels in [(torch.float16, 256), (torch.bfloat16, 32), (torch.float32, 256), (torch.float32, 5)]:
        x = SparseTensor(torch.zeros(level.voxel_count, channels, dtype=dtype, requires_grad=True), level)
        submanifold = SubmanifoldConv3d(channels, channels, bias=True)
        strided = SparseConv3d(channels, channels, 3, 2, 1)
        inverse = InverseConv3d(channels, channels, 3, 2, 1)
        inverse(strided(submanifold(x)), level).features.sum().backward()
        with torch.no_grad():
            submanifold(x, residual=x.features, relu=True)
    SubmanifoldConv3d(5, 5, (5, 5, 3))(x)
    SparseConv3d(5, 5, (1, 1, 3), (1, 1, 2))(x)


def exercise_strided_weights_and_cropped_levels():
    """Launch with spconv's (out, offsets, in) weight layout, and with a shape on the device."""
    level = make_voxels().level
    layer = SubmanifoldConv3d(64, 64).half()
    layer.weight.data = layer.weight.movedim(-1, 0).contiguous().movedim(0, -1)
    features = torch.zeros(level.voxel_count, 64, dtype=torch.float16, requires_grad=True)
    layer(SparseTensor(features, level)).features.sum().backward()
    level.downsample(layer.window, level.shape, torch.tensor(level.shape))


def exercise_grouped_maps():
    level = voxelize(torch.zeros(5000, 3), (0, 0, 0), (1, 1, 1), (1440, 1440, 40), capacities=Capacities()).level
    level.get_kernel_map(InverseConv3d(1, 1, 3, 2, 1).window, "inverse", grouped=True)


def exercise_dilated_maps():
    level = make_voxels().level
    source_lookup = level.key_set.table, level.key_set.tiers, list(level.shape)
    window = [3, 3, 3, 2, 2, 2, 1, 1, 1, 2, 3, 1]
    for transposed in (False, True):
        _build_kernel_map(level.keys, list(level.shape), *source_lookup, window, transposed, False)


def exercise_norms():
    """Launch with a residual, which loads the most arrays. A float32 residual follows a layer that autocast skipped."""
    for dtype, channels, residual in [(torch.float16, 128, torch.float32), (torch.float32, 5, None)]:
        x = torch.zeros(300, channels, dtype=dtype, requires_grad=True)
        residual = torch.zeros_like(x, dtype=residual) if residual else None
        valid_count = None if residual is None else torch.tensor(200, dtype=torch.int32)
        batch_norm(torch.nn.BatchNorm1d(channels), x, residual, relu=True, valid_count=valid_count).sum().backward()


def exercise_boxes():
    for count in (1, 500, 4096):
        boxes = torch.zeros(1, count, 7)
        iou_bev(boxes, boxes[:, :16])
        iou_3d(boxes, boxes, aligned=True)
        nms(boxes, boxes[..., 0], 0.2)
        points_in_boxes(torch.zeros(count, 5), boxes)


def exercise_decoding():
    indices = torch.zeros(2, 500, dtype=torch.int64)
    decoding.ravel_cells(torch.zeros(500, 2), 180, 180)
    decoding.decode_cell_boxes(torch.zeros(2, 500, 10), torch.zeros(2, 500), indices, [0.0] * 4, 180)
    for channels in (12, 14):
        outputs = torch.zeros(2, 600, channels, dtype=torch.float16)
        decoding.decode_anchor_boxes(outputs, indices, torch.zeros(10), torch.zeros(10), torch.zeros(3, 4), [0.0] * 3)


def exercise_dense_maps():
    maps = torch.zeros(1, 8, 8, 256, dtype=torch.float16), torch.zeros(1, 4, 4, 96, dtype=torch.float16)
    dense.concatenate_subpixel_maps(maps[0], [maps[1]], [1, 2], 8, 8)
    dense.place_rows_on_background(maps[0][0, 0], torch.zeros(8, dtype=torch.int64), maps[0][0, 0, 0], 64)


def exercise_scans_and_results():
    points = torch.zeros(300, 5)
    labels = torch.zeros(300, dtype=torch.int32)
    mask = labels.bool()
    matrix = torch.zeros(3, 4)
    for width, flag in ((3, False), (5, True)):
        torch.ops.lidarpan.summarize_points(points[:, :width], 3, 1.5, [40, 512])
        scans.transform_points(points, labels, matrix, matrix, matrix[0], flag, flag)
    results.select_boxes(torch.zeros(300, 7), points[:, 0], mask, matrix[0, 0], matrix, matrix[0], 0.3, 1.0)
    results.compute_bounds_mask(points, labels, [0.0] * 6)
    results.mask_labels(labels, points, mask)
    results.renumber_instances(labels, mask)


def exercise_assignment():
    for column_count in (200, 8192):
        assign(torch.zeros(2, 50, column_count), torch.ones(2, 50))


def exercise_bev_pooling():
    for dtype, channels in [(torch.float16, 80), (torch.float32, 5)]:
        depth = torch.zeros(300, 118, requires_grad=True)
        features = torch.zeros(300, channels, dtype=dtype, requires_grad=True)
        pool_bev(depth, features, torch.zeros(300, 118, dtype=torch.int32), 100).sum().backward()


def exercise_attention():
    xyz = torch.ones(300, 3)
    batch_index = torch.zeros(300)
    for window_type, dtype in (argument.split(":") for argument in sys.argv[2:]):
        windows = getattr(Windows, window_type)(xyz, batch_index, (2, 2, 120))
        qkv = torch.zeros(300, 2, 3, 16, dtype=getattr(torch, dtype), requires_grad=True)
        window_attention(qkv, torch.zeros(2, *TABLE_SHAPE), windows).sum().backward()


def find_launched_kernels():
    """Return the qualified name of every kernel that a module of `lidarpan_ops.gpu` launches as `kernel[grid](...)`."""
    names = set()
    for module_info in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        module = import_module(module_info.name)
        for node in ast.walk(ast.parse(Path(module.__file__).read_bytes())):
            if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
                kernel = getattr(module, node.value.id, None)
                if isinstance(kernel, triton.KernelInterface):
                    names.add(get_kernel_name(kernel))
    return sorted(names)


def get_kernel_name(kernel):
    while hasattr(kernel, "fn"):  # unwrap autotuners and heuristics
        kernel = kernel.fn
    return f"{kernel.__module__}.{kernel.__name__}"


def count_spill_bytes(compiled):
    """Return the stack size of the kernel `compiled`, less the local arrays that sine and cosine declare."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    array_bytes = sum(-(-int(size) // 8) * 8 for size in re.findall(r"__local_depot\d+\[(\d+)]", compiled.asm["ptx"]))
    return max(int(re.findall(r"STACK:(\d+)", usage)[0]) - array_bytes, 0)


def inspect_kernel(kernel, arguments, compiled):
    """Return the compiler's report on `compiled`, the variant of `kernel` for the positional `arguments`."""
    named_arguments = dict(zip(kernel.arg_names, arguments, strict=False))
    loop_bodies = [match[2] for match in LOOP_PATTERN.finditer(compiled.asm["ttgir"])]
    return {
        "name": get_kernel_name(kernel),
        "dtype": str(arguments[0].dtype),
        "constants": {name: value for name, value in named_arguments.items() if name.isupper()},
        "shared_bytes": compiled.metadata.shared,
        "spill_bytes": count_spill_bytes(compiled),
        "async_copy_bytes": sorted({int(size, 0) for size in ASYNC_COPY_PATTERN.findall(compiled.asm["ptx"])}),
        "pipelined_matrix_count": max((len(MATRIX_COPY_PATTERN.findall(body)) for body in loop_bodies), default=0),
    }


def compile_all_kernels(architecture):
    """Run each `exercise_*` function for `architecture`. Returns the report of each variant of each kernel."""
    reports = {}
    original_run = triton.JITFunction.run

    def compile_kernel(kernel, *args, grid, warmup, **kwargs):
        compiled = original_run(kernel, *args, grid=grid, warmup=True, **kwargs)
        assert compiled.asm["cubin"] and f".target sm_{architecture}" in compiled.asm["ptx"]
        if compiled.hash not in reports:
            reports[compiled.hash] = inspect_kernel(kernel, args, compiled)
        return compiled

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_kernel
    registry.triton_on_cpu = True
    for name, exercise in list(globals().items()):
        if name.startswith("exercise_"):
            exercise()
    return list(reports.values())


if __name__ == "__main__":
    print(
        json.dumps(
            {"compiled": compile_all_kernels(int(sys.argv[1])), "launched": find_launched_kernels()}, default=str
        )
    )
