"""The export of one network: build a recipe, check it, and on trouble ask the remedies for the next."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions, Precision, is_judged_by_agreement
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import LANGUAGE_MODEL_ALONE, WITH_PAST
from onnxproof.diagnosis.diagnose import diagnosed
from onnxproof.exporters.exporter import Exporter
from onnxproof.exporters.faults import Fault, TraceError
from onnxproof.exporters.given import GivenGraphs
from onnxproof.exporters.recipe import Recipe, Tracing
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
from onnxproof.workflows import advice
from onnxproof.workflows.attempt import Attempt, Freedom
from onnxproof.workflows.remedies import next_remedy, refuse_if_media_fails, refuse_if_unrolled
from onnxproof.workflows.reporting import RunRecord
from onnxproof.workflows.set_aside import SetAside, discard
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
        is_traced = network.network.backend.has_tracers and not given
        can_retrace = is_traced and options.verify
        self._free = Freedom(is_traced and not options.opset_is_named, can_retrace, options.tracer == "auto")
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
        if not self._given and self._needs_torchscript(asked):
            asked = replace(asked, tracing=Tracing("torchscript", branches=True), full_trace=True, graph_cache=False)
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
        if not self._has_one_shape:
            raise OnnxproofError(
                "The samples differ in shape, and a graph without dynamic axes takes one. Drop either."
            )
        return signature.with_fixed(signature.native_sizes)

    def _needs_torchscript(self, asked: Recipe) -> bool:
        tracer, source = self._options.tracer, self._network.source
        if tracer != "auto" and not self._network.network.backend.has_tracers:
            raise OnnxproofError(f"--tracer is for PyTorch models, and {source} is none. Drop it.")
        if tracer == "torchscript" and asked.signature.decoding:
            raise OnnxproofError(f"--tracer torchscript is not for models that generate, as {source} does. Drop it.")
        if tracer == "export" and self._network.description.is_torchscript:
            raise OnnxproofError(f"{source} holds TorchScript, which torch.export cannot trace. Drop --tracer.")
        return tracer == "torchscript" or self._network.description.is_torchscript

    def _baseline(self, recipe: Recipe) -> LiveBaseline:
        return LiveBaseline(self.suites, recipe.signature, recipe.variant.precision)

    def _best(self, asked: Recipe) -> tuple[Recipe, Checked]:
        attempt, remedies, fixing = self._most_useful(asked)
        recipe, checked, in_vain = attempt.recipe, attempt.checked, advice.on_remedies(remedies)
        if attempt.error:
            way_out = LANGUAGE_MODEL_ALONE if asked.signature.media else fixing
            attempt.error.args = (" ".join(filter(None, (str(attempt.error), in_vain, way_out))),)
            raise attempt.error
        assert checked
        if not self._network.network.users_code:  # its author gets the failure, with its diagnosis
            refuse_if_unrolled(attempt, self._network.source, fixing)
        refuse_if_media_fails(attempt, self._network.source)
        if record := checked.check.export:
            checked = checked.updated(export=record.model_copy(update={"remedies": tuple(remedies)}))
        if checked.check.verdict == "pass" and attempt.build:
            self._exporter.remember()
        checked = self._stopwatch.timed(checked)
        if recipe.target.is_for_browsers and all(each.runtime != WASM for each in checked.check.browsers):
            checked = checked.noted(*remarks_on_wasm(checked.bundle))
        run_captured = partial(self._exporter.run_captured, recipe) if attempt.build else None
        checked = diagnosed(checked, self.suites, self._progress, run_captured)
        if attempt.failure and attempt.build and attempt.build.is_traced:
            cause = advice.on_cause(attempt)
            checked = advice.advised(checked, f"{cause} {fixing}".strip()).noted(*filter(None, [in_vain]))
        return recipe, self._variants.explained(checked, misses_limits=attempt.misses_limits)

    def _most_useful(self, asked: Recipe) -> tuple[Attempt, list[str], str]:
        """The attempt that passed or says most, with its files in place; the remedies; and advice on fixing sizes."""
        best = attempt = self._attempt(asked, asked)
        aside, remedies, suite, fixing = SetAside(self._network.scratch), [], self.suites.latest, ""

        def another(recipe: Recipe) -> Attempt:
            if attempt.build and attempt.checked:
                (aside.keep if attempt is best else discard)(attempt.checked.bundle)
            return replace(self._attempt(asked, recipe), earlier=(*attempt.earlier, attempt))

        try:
            while remedy := next_remedy(attempt):
                remedies.append(remedy[0])
                self._progress(f"Remedy {len(remedies)}: {advice.in_words(remedy[0])}")
                attempt = another(remedy[1])
                if attempt.says_more_than(best):
                    best, suite = attempt, self.suites.latest
            users_code = self._network.network.users_code
            if best.failure and self._has_one_shape and (fixed := advice.with_fixed_sizes(best, users_code)):
                self._progress("Trying fixed sizes")
                attempt = another(fixed)
                if attempt.checked and attempt.checked.check.verdict == "pass":
                    fixing = advice.on_fixing(best, fixed, users_code, self._options.command)
        except LimitReachedError as error:
            if not best.is_final:
                raise
            attempt, fixing = Attempt(asked, asked), f"The last remedy was cut short. {error}"
        if attempt is not best and best.checked:
            if attempt.checked:
                discard(attempt.checked.bundle)
            aside.put_back()
            best.recipe.target.complete(self._folder)
            self._run.start_hashing(best.checked.bundle)
            self.suites.latest = suite
        return best, remedies, fixing

    @property
    def _has_one_shape(self) -> bool:
        samples = self._network.description.samples
        return all(case.shapes == samples[0].shapes for case in samples)

    def _mistranslated(self, recipe: Recipe, checked: Checked) -> Fault | None:
        names = {each.case for each in checked.check.findings if each.kind != "crash"}
        case = next((case for case in checked.ran.cases if case.name in names), None) if checked.ran else None
        return self._exporter.mistranslated(recipe, case) if case else None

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
                return Attempt(asked, recipe, error=error, free=self._free)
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
            checked.noted(*notes, *recipe.notes).with_untested(*(build.untested if build else ())),
            free=self._free,
            mistranslated=cache(partial(self._mistranslated, recipe, checked)),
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
