"""The input values that a graph compares with: in comparisons, as the bounds of clips, and as the splits of trees."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import onnx

from onnxproof.core.case import Array
from onnxproof.core.graph_walk import all_nodes
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.origins import FOLLOWED, MOST_ELEMENTS, Origins, attributes

_STEPS = {"Binarizer", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "ThresholdedRelu"}
_BENDS = {"Abs", "Clip", "LeakyRelu", "Max", "Min", "Relu"}
_TREES = {"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"}
_AT_ZERO = {"Abs", "LeakyRelu", "Relu", "Sign"}
_BY_ATTRIBUTE = {"Binarizer": ("threshold", 0.0), "ThresholdedRelu": ("alpha", 1.0)}
# Whether a value below, at and above a split takes its true branch. TreeEnsemble numbers the modes in this order.
_MODES = {"LEQ": (1, 1, 0), "LT": (1, 0, 0), "GTE": (0, 1, 1), "GT": (0, 0, 1), "EQ": (0, 1, 0), "NEQ": (1, 0, 1)}
_MEMBER = len(_MODES)
_MOST_FOLLOWED = 4096
_MARGIN = 32 * float(np.finfo(np.float32).eps)
_LARGEST = 1e12  # beyond this a bound stands for infinity, and sums of squares would overflow

# `element` of the inputs meets a comparison at `value`. Rounding cannot carry it across from `margin` away, nor from
# any nearer value if the comparison is `exact`.
THRESHOLD = np.dtype([("element", "i8"), ("value", "f8"), ("margin", "f8"), ("exact", "?"), ("equality", "?")])


@dataclass(frozen=True)
class Forest:
    """A threshold for each split, and the splits that values below, at and above it go on to: -1 for a leaf."""

    thresholds: Array
    children: Array
    roots: Sequence[int]


@dataclass
class Thresholds:
    """At `steps` a result may jump, and at `bends` it turns. `inner` are the bounds of values that are computed."""

    steps: list[Array] = field(default_factory=list)
    bends: list[Array] = field(default_factory=list)
    forests: list[Forest] = field(default_factory=list)
    inner: set[float] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.steps or self.bends or self.forests or self.inner)


def read_thresholds(graph: GraphFile, inputs: Mapping[str, Array], varied: Collection[str]) -> Thresholds:
    """`inputs` has the origin of each input, of which those in `varied` hold plain numbers."""
    found, nodes = Thresholds(), list(all_nodes(graph.model.graph))
    comparing, needed, wanted = _comparing_nodes(nodes, set(varied))
    origins = Origins(graph, inputs, wanted)
    for index in sorted(needed)[:_MOST_FOLLOWED]:
        origins.follow(nodes[index])
    for node in comparing:
        # The runtime will say what is wrong with a malformed node.
        with suppress(ValueError, KeyError, IndexError, TypeError, StopIteration), np.errstate(all="ignore"):
            _add(found, node, origins)
    return found


def _comparing_nodes(
    nodes: Sequence[onnx.NodeProto], varied: set[str]
) -> tuple[list[onnx.NodeProto], set[int], set[str]]:
    """The nodes that compare what depends on the `varied` inputs, and the nodes and values that their operands need."""
    comparing, computed = [], set[str]()
    for node in nodes:
        reads = set(node.input)
        if reads & varied and node.op_type not in ("Shape", "Size"):
            varied.update(node.output)
            if node.op_type in _STEPS | _BENDS | _TREES:
                comparing.append(node)
            if node.op_type not in FOLLOWED or reads & computed:
                computed.update(node.output)
    wanted, needed = {name for node in comparing for name in node.input} - computed, set()
    for index, node in reversed(list(enumerate(nodes))):
        if wanted.intersection(node.output):
            needed.add(index)
            wanted |= set(node.input) - computed
    return comparing, needed, wanted


def _add(found: Thresholds, node: onnx.NodeProto, origins: Origins) -> None:
    origin = next((origins.found[name] for name in node.input if name in origins.found), None)
    if node.op_type in _TREES:
        features, values, children, roots = _splits(attributes(node))
        if origin is None:
            found.inner.update(values.tolist())
            return
        first_row = origin.reshape(-1, *origin.shape[-2:])[0]
        thresholds = _thresholds(first_row[features], values, children[:, 0] == children[:, 2])
        children = np.where(first_row[features, 1:2] < 0, children[:, ::-1], children)
        found.forests.append(Forest(thresholds, np.maximum(children, -1), roots))
        return
    for bound in _bounds(node, origins.constants):
        if origin is None:
            found.inner.update(bound.ravel().tolist() if bound.dtype.kind == "f" else ())
        elif np.broadcast(origin[..., 0], bound).size <= MOST_ELEMENTS:
            direct = _thresholds(origin, bound, node.op_type == "Equal")
            mirrored = direct.copy()
            mirrored["value"], mirrored["exact"] = (
                2 * origin[..., 3] - direct["value"],
                direct["exact"] & (origin[..., 3] == 0),
            )
            both = np.concatenate([direct.ravel(), mirrored.ravel()])
            if len(kept := both[(both["element"] >= 0) & np.isfinite(both["value"])]):
                (found.steps if node.op_type in _STEPS else found.bends).append(kept)


def _bounds(node: onnx.NodeProto, constants: Mapping[str, Array]) -> Iterator[Array]:
    if node.op_type in _AT_ZERO:
        yield np.zeros(())
    elif node.op_type in _BY_ATTRIBUTE:
        yield np.array(attributes(node).get(*_BY_ATTRIBUTE[node.op_type]))
    else:
        yield from (constants[name] for name in node.input if name in constants)
        yield from map(np.array, attributes(node).values())  # the bounds of an old Clip


def _thresholds(origin: Array, bounds: Array, equality: Array | bool) -> Array:
    element, scale, offset, _ = np.moveaxis(origin, -1, 0)
    values = (bounds.astype(np.float64) - offset) / scale
    found = np.empty(values.shape, THRESHOLD)
    reach = abs(values) + abs(offset / scale)
    is_usable = reach <= _LARGEST
    found["element"], found["value"] = np.where(is_usable, element, -1), np.where(is_usable, values, 0)
    found["margin"], found["equality"] = _MARGIN * np.where(is_usable & (reach > 1e-30), reach, 1), equality
    found["exact"] = (offset == 0) & (abs(np.frexp(scale)[0]) == 0.5)
    return found


def _splits(given: dict[str, Any]) -> tuple[Array, Array, Array, list[int]]:
    """Each split's feature, value and three children, and the roots. Leaves are negative, and differ by branch."""
    if "tree_roots" in given:
        modes, values, roots = (
            given["nodes_modes"].astype(int),
            given["nodes_splits"].astype(float),
            given["tree_roots"],
        )
        sets = groupby(np.ravel(given.get("membership_values", ())), np.isnan)
        values[modes == _MEMBER] = [next(members) for is_gap, members in sets if not is_gap]
        modes, features = np.where(modes == _MEMBER, list(_MODES).index("EQ"), modes), given["nodes_featureids"]
        true, false = (
            np.where(given[f"nodes_{side}leafs"], leaf, given[f"nodes_{side}nodeids"])
            for side, leaf in (("true", -1), ("false", -2))
        )
    else:
        numbers = {f"BRANCH_{name}".encode(): number for number, name in enumerate(_MODES)}
        kept = [index for index, mode in enumerate(given["nodes_modes"]) if mode != b"LEAF"]
        trees, ids = given["nodes_treeids"], given["nodes_nodeids"]
        places = {(trees[index], ids[index]): place for place, index in enumerate(kept)}
        true, false = (
            np.array([places.get((trees[index], children[index]), leaf) for index in kept], int)
            for children, leaf in ((given["nodes_truenodeids"], -1), (given["nodes_falsenodeids"], -2))
        )
        modes = np.array([numbers[given["nodes_modes"][index]] for index in kept], int)
        features, values = (np.array(given[name])[kept] for name in ("nodes_featureids", "nodes_values"))
        roots = sorted(set(range(len(kept))).difference(true.tolist(), false.tolist()))
    children = np.where(np.array(list(_MODES.values()), bool)[modes], true[:, None], false[:, None])
    if max(children.max(initial=0), *roots, 0) >= len(children):
        raise IndexError("a split that does not exist")
    return np.array(features, int), values, children, [root for root in roots if root >= 0]
