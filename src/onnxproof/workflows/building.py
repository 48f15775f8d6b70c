"""The export of one network: build a recipe, check it, and on trouble ask the remedies for the next."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions, Precision, is_judged_by_agreement
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import LANGUAGE_MODEL_ALONE, WITH_PAST
from onnxproof.diagnosis.diagnose import diagnosed
from onnxproof.exporters.exporter import Exporter, TraceError
from onnxproof.exporters.given import GivenGraphs
from onnxproof.exporters.recipe import Recipe
from onnxproof.exporters.table import EXPORTERS
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.inspection import stored_precision
from onnxproof.graphs.wasm_limits import remarks_on_wasm
from onnxproof.processes.messages import LimitReachedError
from onnxproof.runtimes.registry import WASM
from onnxproof.sources.opening import OpenNetwork
from onnxproof.targets.discovery import find_bundle
from onnxproof.targets.table import Target
from onnxproof.verifier.check import LiveBaseline, Suites, check_bundle
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.latency import Stopwatch
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.verdict import UNVERIFIED, stopped
from onnxproof.workflows.remedies import Attempt, next_recipe, refuse_if_media_fails, refuse_if_unrolled
from onnxproof.workflows.reporting import RunRecord
from onnxproof.workflows.variants import VariantMaker


class Builder:
    """Fills a network's folder with its float32 graphs, traced or `given`, and their variants."""

    def __init__(
        self,
        network: OpenNetwork,
        folder: Path,
        options: ExportOptions,
        check: CheckOptions,
        run: RunRecord,
        given: Bundle | None,
    ) -> None:
        self._network, self._folder, self._options, self._run = network, folder, options, run
        self._progress = run.progress_of(network.network)
        # Only a verification can show that a shortcut was sound.
        self._full_trace = options.full_trace or not options.verify or not network.network.layers_may_repeat
        self._graph_cache = options.cache and not self._full_trace and not network.network.users_code
        self._given = given
        self._exporter: Exporter = (
            GivenGraphs(given)
            if given
            else EXPORTERS[network.network.backend.exporter](network, self._progress, self._graph_cache)
        )
        self.suites = Suites(network, check)
        self._stopwatch = Stopwatch(check.run, network.scratch, self._progress, has_variants=bool(options.variants))
        self._variants = VariantMaker(self.suites, options, self._progress)

    def checks(self, target: Target) -> Iterator[tuple[Checked, LiveBaseline]]:
        """The float32 graphs first. Unless the target puts them side by side, a variant then replaces their files."""
        options = self._options
        asked = Recipe(self._signature(), options.opset, options.monolith, self._full_trace, self._graph_cache, target)
        asked = replace(asked, fuse=(options.fuse or target.always_fuses) and not self._given)
        if self._network.network.options.cross_attentions and not self._given:
            _require_cached_encoder_decoder(asked.signature, self._network.source)
        if options.fuse or target.always_fuses:
            flag = f"--layout {target.name}" if target.always_fuses else "--fuse"
            _require_cached_decoder(asked.signature, self._network.source, flag)
        if target.pads_right:
            asked = replace(asked, signature=asked.signature.padded_on_the_right())
        recipe, checked = self._best(asked)
        float32 = checked.bundle
        if options.variants and checked.check.verdict not in ("pass", "unverified"):
            yield checked.noted("No variant was made, since the float32 graph did not pass."), self._baseline(recipe)
            return
        yield checked, self._baseline(recipe)
        for variant in options.variants:
            made = replace(recipe, variant=variant, notes=())
            try:
                with self._variants.making(float32, made):
                    made, checked = self._best(made)
            except LimitReachedError as error:
                checked = Checked(stopped(error), Bundle(self._folder, ())).updated(variant=variant.name)
            yield checked, self._baseline(made)

    def _signature(self) -> Signature:
        """As in Optimum, an inferred task gets a KV cache, and a named one gets it only with `-with-past`."""
        description, options, task = self._network.description, self._options, self._network.network.options.task
        signature = description.signature.for_task(task)
        if self._given:
            return signature
        if signature.media and (options.monolith or not options.dynamic_axes):
            raise OnnxproofError(
                f"{self._network.source} becomes three graphs, with free sizes and a cache. Drop "
                f"{'--monolith' if options.monolith else '--no-dynamic-axes'}, or add --task text-generation."
            )
        if (decoding := signature.decoding) and not signature.media:
            by_default = task in (None, "auto") and options.dynamic_axes and not options.monolith
            signature = replace(signature, decoding=replace(decoding, cached=decoding.asked_cached or by_default))
        if options.dynamic_axes:
            return signature
        if any(case.shapes != description.samples[0].shapes for case in description.samples):
            raise OnnxproofError(
                "The samples differ in shape, and a graph without dynamic axes takes one. Drop either."
            )
        return signature.with_fixed(signature.native_sizes)

    def _baseline(self, recipe: Recipe) -> LiveBaseline:
        return LiveBaseline(self.suites, recipe.signature, recipe.variant.precision)

    def _best(self, asked: Recipe) -> tuple[Recipe, Checked]:
        attempt = self._attempt(asked, asked)
        while recipe := next_recipe(attempt):
            attempt = self._attempt(asked, recipe)
        if attempt.error and asked.signature.media:
            raise TraceError(f"{str(attempt.error).rstrip('.')}. {LANGUAGE_MODEL_ALONE}") from attempt.error
        if attempt.error:
            raise attempt.error
        recipe, checked = attempt.recipe, attempt.checked
        assert checked
        if not self._network.network.users_code:  # its author gets the failure, with its diagnosis
            refuse_if_unrolled(attempt, self._network.source)
        refuse_if_media_fails(attempt, self._network.source)
        if checked.check.verdict == "pass" and attempt.build:
            self._exporter.remember()
        checked = self._stopwatch.timed(checked)
        if recipe.target.is_for_browsers and all(each.runtime != WASM for each in checked.check.browsers):
            checked = checked.noted(*remarks_on_wasm(checked.bundle))
        run_captured = partial(self._exporter.run_captured, recipe) if attempt.build else None
        checked = diagnosed(checked, self.suites, self._progress, run_captured)
        return recipe, self._variants.explained(checked, misses_limits=attempt.misses_limits)

    def _attempt(self, asked: Recipe, recipe: Recipe) -> Attempt:
        # The original works beside the tracers. In this process it must finish first: tracing sets global flags.
        if self._options.verify:
            self.suites.start(recipe.signature)
        build, compression = None, None
        if recipe.variant.name:
            bundle, compression = self._variants.make(recipe)
        else:
            try:
                build = self._exporter.build(recipe, self._folder / recipe.target.graph_folder)
            except TraceError as error:
                return Attempt(asked, recipe, error=error)
            bundle = find_bundle(self._folder)
        recipe.target.complete(self._folder)
        self._run.start_hashing(bundle)
        if self._options.verify:
            options = self.suites.options.run
            checked = check_bundle(bundle, self._baseline(recipe), options, self._network.scratch, self._progress)
        else:
            rule = "agreement" if is_judged_by_agreement(recipe.variant.precision) else "calibrated"
            checked = Checked(UNVERIFIED, bundle).updated(bytes=bundle.bytes, rule=rule)
        checked = checked.updated(
            variant=recipe.variant.name,
            precision=recipe.variant.precision,
            export=build.record if build else None,
            compression=compression,
        )
        notes = build.notes if build else _remarks_on_precision(bundle, recipe.variant.precision)
        return Attempt(
            asked,
            recipe,
            build,
            checked.noted(*notes, *recipe.notes),
            can_search=self._variants.can_search_after(recipe),
        )


def _require_cached_decoder(signature: Signature, source: str, flag: str) -> None:
    decoding = signature.decoding
    if decoding is None or decoding.has_encoder:
        raise OnnxproofError(
            f"{flag} is for decoders, and {source} is none. In its place use --optimize O2, which fuses its attention."
        )
    if not decoding.cached:
        raise OnnxproofError(
            f"{flag} needs the cache, and these flags export {source} without one. "
            f"Use --task {signature.task}{WITH_PAST}, with dynamic axes and no --monolith."
        )


def _require_cached_encoder_decoder(signature: Signature, source: str) -> None:
    if not (signature.decoding and signature.decoding.has_encoder and signature.decoding.cached):
        raise OnnxproofError(
            f"--cross-attentions is for an encoder-decoder with its cache, such as Whisper, and these flags export "
            f"{source} as none. Leave it out, or leave out --task, --monolith and --no-dynamic-axes."
        )


def _remarks_on_precision(bundle: Bundle, precision: Precision) -> tuple[str, ...]:
    stored = precision if bundle.fault else stored_precision(bundle.graphs).precision
    if precision in ("fp32", "approximate", stored):
        return ()
    return (f"Most weights are still {stored}, so onnxproof verify needs --precision {precision}.",)
