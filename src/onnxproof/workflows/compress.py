"""Compress: an export's variants, made from graphs that exist already."""

import os
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import folders_holding, real_path
from onnxproof.core.options import ExportOptions, LoadOptions
from onnxproof.core.report import Report
from onnxproof.core.text import Progress
from onnxproof.graphs.inspection import stored_precision
from onnxproof.targets.side_files import client_files, side_file_places
from onnxproof.targets.table import target_named
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.export import Origin, build_and_publish
from onnxproof.workflows.verify import find_graphs


def compress_graphs(
    onnx: str | os.PathLike[str],
    output: Path,
    original: object,
    options: ExportOptions,
    load: LoadOptions,
    check: CheckOptions,
    progress: Progress,
) -> Report:
    """Without an `original`, the graphs themselves are what their variants are held against."""
    if not options.variants:
        raise OnnxproofError("Say how to compress: give --quantize, --dtype or --optimize, as in --quantize int8.")

    def origin() -> Origin:
        source, root, bundles = find_graphs(onnx if original is None else original, onnx, load, check, progress)
        for bundle in bundles.values():
            if bundle.fault:
                raise OnnxproofError(str(bundle.fault))
            if (stored := stored_precision(bundle.graphs)).precision != "fp32":
                raise OnnxproofError(
                    f"{bundle.paths[0]} is stored as {stored.stored_as} already. "
                    "Give the float32 graph that it was made from."
                )
            is_in_output = real_path(output) in {real_path(root), *folders_holding(bundle.paths)}
            if is_in_output and not target_named(options.layout).side_by_side:
                raise OnnxproofError(
                    f"The result would replace the float32 graphs in {output}. "
                    "Give another OUTPUT, or add --layout hub."
                )
        place = root if source.has_several_networks else side_file_places(bundles[""])[0]
        side_files = client_files(place, with_code=load.hub.trust_remote_code)
        return Origin(source, bundles, target_named(options.layout).carried_over(side_files))

    return build_and_publish(origin, output, options, check, progress)
