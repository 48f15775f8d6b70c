"""From what the user named as ONNX, here or on the Hub, to a bundle on this machine."""

import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import GraphError
from onnxproof.core.progress import Progress
from onnxproof.detection.detect import list_hub_graphs
from onnxproof.detection.listing import Listing
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.graph_file import external_locations
from onnxproof.targets.discovery import bundle_among, bundle_around, find_bundle


def obtain_bundle(model: object, onnx: str | os.PathLike[str], hub: HubOptions, progress: Progress) -> Bundle:
    # Against one ONNX file, one file is meant, even if it belongs to a set.
    with_companions = not (isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".onnx"))
    # --revision and --subfolder say where the original is.
    hub = hub if isinstance(model, str) and model == onnx else replace(hub, revision=None, subfolder="")
    listing = list_hub_graphs(onnx, hub)
    if listing is None:
        # Path.expanduser raises for an unknown user.
        return find_bundle(Path(os.path.expanduser(onnx)), with_companions=with_companions)  # noqa: PTH111
    return _download(listing, hub, progress, with_companions)


def _download(listing: Listing, hub: HubOptions, progress: Progress, with_companions: bool) -> Bundle:
    """Only the graphs that are taken, and the data files that they name."""
    from onnxproof.detection.hub import Snapshot

    assert listing.location
    assert listing.commit
    snapshot = Snapshot(listing.location, listing.commit, hub)
    if listing.chosen:
        bundle = bundle_around(snapshot.folder, listing.files if with_companions else (), listing.chosen)
    else:
        bundle = bundle_among(snapshot.folder, listing.files, listing.name)
    for path in bundle.paths:
        graph = path.relative_to(bundle.root).as_posix()
        snapshot.download([graph], progress)
        with suppress(GraphError):  # reading the graph for the check gives the verdict on it
            named = [posixpath.normpath(posixpath.join(graph, "..", each)) for each in external_locations(path)]
            snapshot.download([file for file in named if file in listing.files], progress)
    snapshot.remember_revision()
    return replace(bundle, notes=(f"The graphs are from {listing.evidence[0].reason}.", *bundle.notes))
