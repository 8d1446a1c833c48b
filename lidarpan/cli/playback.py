"""The part of `view` that plays a sequence in Rerun."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lidarpan.cli.terminal import print_written_paths
from lidarpan.errors import InputError
from lidarpan.utils.outputs import check_replaceable, write_with_receipt

if TYPE_CHECKING:
    from lidarpan.inference.sequence.inputs import InputFile
    from lidarpan.inference.sequence.reading import Frame, ReadOptions
    from lidarpan.viz.playback import PlaybackFrame


def list_sequence_inputs(arguments: Sequence[str]) -> list["InputFile"]:
    """Return the scan files or bag parts of `arguments`, which must form one sequence."""
    from lidarpan.inference.sequence.inputs import assign_result_names, expand_argument, group_into_sequences

    paths = [path for argument in arguments for path in expand_argument(argument)]
    sequences = group_into_sequences(assign_result_names(paths), sort_by_name=True)
    if len(sequences) != 1:
        raise InputError(f"the inputs form {len(sequences)} sequences. Give one directory of scans, or one bag.")
    return sequences[0]


def read_sequence(inputs: list["InputFile"], options: "ReadOptions") -> Iterator["Frame | InputError"]:
    """Yield the frames, or read errors, of the sequence `inputs`, read with `options`."""
    from lidarpan.inference.sequence.pipeline import validate_inputs
    from lidarpan.inference.sequence.reading import read_bag_frames, read_file_frames
    from lidarpan.io.bags.dependencies import check_bag_dependencies

    validate_inputs([inputs], options)
    if not inputs[0].is_bag:
        yield from read_file_frames(inputs, options, sweep_count=1)
        return
    path, *later_parts = (part.path for part in inputs)
    check_bag_dependencies(path)
    from lidarpan.io.bags.reader import Bag

    with Bag(path, options.topic, options.intensity_max, later_parts, options.feature_names) as bag:
        yield from read_bag_frames(bag, inputs, options, sweep_count=1, is_tracking=True)


def check_playback_output(
    output_path: Path | None, inputs: list["InputFile"], other_inputs: list[str | Path | None], overwrite: bool
) -> None:
    """Raise `InputError` if Rerun is missing or, given `overwrite`, `output_path` may not be written.

    It never replaces one of `inputs` or `other_inputs`.
    """
    from lidarpan.inference.sequence.inputs import list_input_files
    from lidarpan.viz.playback import import_rerun

    if output_path is not None:
        if output_path.suffix.lower() != ".rrd":
            raise InputError("a sequence is saved for Rerun. Give --out a name that ends in .rrd, or give one scan.")
        input_paths = [*list_input_files(inputs, None), *other_inputs]
        check_replaceable(output_path, input_paths=input_paths, overwrite=overwrite)
    import_rerun()


def play_or_save(frames: Iterable["PlaybackFrame"], max_points: int, output_path: Path | None, overwrite: bool) -> None:
    """Show `frames` with up to `max_points` each, or save them to `output_path`, replacing any file if `overwrite`."""
    from lidarpan.viz.playback import play_frames

    if output_path is None:
        play_frames(frames, max_points)
        return
    with write_with_receipt(output_path, overwrite=overwrite) as staged_path:
        play_frames(frames, max_points, staged_path)
    print_written_paths([output_path])
