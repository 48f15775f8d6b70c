"""Makes a network's variants from its float32 graphs, and makes a quantised one again when a search asks for that."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.options import ExportOptions, Variant
from onnxproof.core.report import Compression
from onnxproof.core.text import Progress, some_of
from onnxproof.exporters.recipe import Recipe
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.passes.quantising.foresight import require_possible
from onnxproof.passes.quantising.samples import given_calibration, own_calibration
from onnxproof.passes.quantising.search import MARGINS, Search
from onnxproof.passes.table import PASSES, open_workbench, rewrite
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import reported_as
from onnxproof.verifier.check import Suites
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.overflows import peaks_on_cases
from onnxproof.verifier.rules.agreement import DEFAULT_LIMITS

_OLDEST_OPSET, _OLDEST_OPSETS = 7, {"int8": 11, "int8-static": 13}


class VariantMaker:
    """Makes one variant at a time. It refuses at once what the original alone shows to be impossible."""

    def __init__(self, suites: Suites, options: ExportOptions, progress: Progress) -> None:
        self._suites, self._network, self._options, self._progress = suites, suites.network, options, progress
        self._search: Search | None = None
        if any(each.storage for each in options.variants):
            with reported_as(f"Running {self._network.source}"):
                require_possible(self._network, options)
                given_calibration(self._network, self._network.description.signature, options.calibration)

    @contextmanager
    def making(self, float32: Bundle, recipe: Recipe) -> Iterator[None]:
        """Within this, `make` writes the recipe's variant. Float32 files whose names it takes wait beside it."""
        self._targets = [recipe.target.variant_path(path, recipe.variant.name) for path in float32.paths]
        self._result = float32.renamed(dict(zip(float32.paths, self._targets, strict=True)).__getitem__)
        with ExitStack() as self._stack:
            self._source = float32 if recipe.target.side_by_side else self._stack.enter_context(_set_aside(float32))
            self._search = None
            yield

    def make(self, recipe: Recipe) -> tuple[Bundle, Compression | None]:
        variant = recipe.variant
        self._progress(f"Making the {variant.name} graph")
        with reported_as(f"Making the {variant.name} graph"):
            if not variant.storage:
                return self._passed(self._source, variant.passes, recipe, self._targets), None
            search = self._search = self._search or self._start_search(recipe)
            search.plan(recipe.search_round)
            while True:
                record = search.write(recipe.search_round, dict(zip(self._source.paths, self._targets, strict=True)))
                quantised = Bundle(self._result.root, self._result.sets)
                bundle = self._passed(quantised, [variant.half] if variant.half else [], recipe, self._targets)
                if search.accepts_size(bundle.bytes):
                    return bundle, record

    def can_search_after(self, recipe: Recipe) -> bool:
        is_wanted = self._options.search and recipe.search_round < len(MARGINS)
        return is_wanted and self._search is not None and not self._search.is_exhausted

    def explained(self, checked: Checked, *, misses_limits: bool) -> Checked:
        """The check of a quantised variant, with what to try if its limits were missed to the end."""
        record = checked.check.compression
        if not (record and self._search):
            return checked
        if idle := self._search.idle_patterns:
            checked = checked.noted(f"--keep-float {some_of(idle)} matches no layer that would have been quantised.")
        if not misses_limits:
            return checked
        return checked.updated(reason=f"{checked.check.reason} {self._advice(record)}")

    def _advice(self, record: Compression) -> str:
        if not self._options.search:
            return "Leave out --no-search, and the layers that do the harm get more bits."
        moved = sum(each.values for each in record.layers if each.why == "sensitive")
        share = moved / max(sum(each.values for each in record.layers), 1)
        ways = ["raise --max-size"] if self._options.max_size else []
        ways += ["give --calibration samples that are like yours"]
        ways += ["use --dtype fp16" if record.recipe == "w8" else "use --quantize w8"]
        return (
            f"That is the search's best, with {share:.0%} of the weights in more bits. To pass, {', or '.join(ways)}."
        )

    def _start_search(self, recipe: Recipe) -> Search:
        variant, network, check = recipe.variant, self._network, self._suites.options
        assert variant.storage
        if (opset := self._source.opset) < (needed := _OLDEST_OPSETS.get(variant.storage, _OLDEST_OPSET)):
            raise OnnxproofError(
                f"--quantize {variant.quantize} needs opset {needed}, and the graph has {opset}. "
                "Export it again, or raise that with onnx.version_converter."
            )
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir=network.scratch)))
        if steps := _before_quantising(variant, self._source):
            optimised = [folder / path.name for path in self._source.paths]
            self._source = self._passed(self._source, steps, recipe, optimised)
        source = Bundle(self._source.root, self._source.sets)
        candidate = bind_candidate(self._source, recipe.signature, check.run.names)
        if not candidate.runnable:
            raise OnnxproofError(f"The float32 graph cannot be quantised: {candidate.findings[0].message}")
        signature, effort = candidate.signature, Effort(weight_bytes=self._source.bytes, slow=True)
        workbench = self._stack.enter_context(
            Child(open_workbench, source, candidate.programs[0], signature, folder, effort=effort)
        )
        given = given_calibration(network, signature, self._options.calibration)
        calibration = (lambda: given) if given else partial(own_calibration, network, signature, check.seed)
        limits: Mapping[str, float] = DEFAULT_LIMITS[variant.precision].given | check.limits.given
        return Search(workbench, variant.storage, signature, calibration, limits, self._options, self._progress)

    def _passed(self, source: Bundle, steps: Sequence[str], recipe: Recipe, targets: Sequence[Path]) -> Bundle:
        scratch = self._network.scratch
        for step in steps:
            peaks, effort = {}, Effort(weight_bytes=source.bytes, slow=True)
            if PASSES[step].measures_ranges:
                candidate = bind_candidate(source, recipe.signature, self._suites.options.run.names)
                peaks = peaks_on_cases(self._suites.start(candidate.signature), candidate, scratch)
            paths = dict(zip(source.paths, targets, strict=True))
            with Child(Path, scratch) as child:
                for before, after in paths.items():
                    child.call(rewrite, step, before, after, peaks.get(before, {}), effort=effort)
            source = Bundle(self._result.root, source.renamed(paths.__getitem__).sets)
        return source


def _before_quantising(variant: Variant, bundle: Bundle) -> list[str]:
    """A batch norm between two convolutions would keep them from running in integers, so it is folded in first."""
    nodes = (node for graph in bundle.graphs for node in all_nodes(graph.model.graph))
    needs_folding = variant.storage == "int8-static" and any(node.op_type == "BatchNormalization" for node in nodes)
    return [variant.optimize] if variant.optimize else ["O1"] * needs_folding


@contextmanager
def _set_aside(bundle: Bundle) -> Iterator[Bundle]:
    """The bundle in a folder beside its own. It comes back unless other graphs have taken its place."""
    folder = Path(tempfile.mkdtemp(dir=bundle.root))
    places = {path: folder / path.relative_to(bundle.root) for path in bundle.files}
    try:
        for path, place in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            path.rename(place)
        yield Bundle(folder, bundle.renamed(places.__getitem__).sets)
    finally:
        if not any(path.exists() for path in bundle.paths):
            for path, place in places.items():
                place.rename(path)
        shutil.rmtree(folder)
