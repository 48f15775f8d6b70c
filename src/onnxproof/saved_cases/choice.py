"""Which of a suite's cases are saved."""

from collections.abc import Iterator, Sequence

from onnxproof.core.case import Case
from onnxproof.core.report import Finding
from onnxproof.saved_cases.writing import Material
from onnxproof.verifier.rules.agreement import AgreementRule
from onnxproof.verifier.suite import Suite

MOST_FAILING_CASES = 8
MOST_BYTES = 256 << 20


def all_cases(material: Material) -> list[Case]:
    """A case that the original rejects is kept only where it counts towards the verdict."""
    suite = material.suite
    essential = {case.name for case in (*suite.essential, suite.repetition)}
    return [case for case in material.cases if case.name in essential or suite.expected.accepts(case)]


def failing_cases(material: Material, findings: Sequence[Finding]) -> list[Case]:
    """A few that show the findings, and the cheapest others without which a fixed graph could not pass.

    It is empty if the cases that show the worst finding do not fit.
    """
    suite = material.suite
    sizes = {case.name: _bytes(suite, case) for case in material.cases if suite.expected.accepts(case)}
    cases = {case.name: case for case in material.cases if case.name in sizes}
    chosen = {suite.repeated.name, suite.repetition.name}
    if isinstance(material.rule, AgreementRule):  # its limits hold for all the samples together
        chosen |= set(material.rule.samples) & set(sizes)
    if not chosen <= set(sizes):
        return []

    def fits(name: str) -> bool:
        return sum(sizes[each] for each in {*chosen, name}) <= MOST_BYTES

    showing = [[name for name in _showing(finding, material) if name in sizes] for finding in findings]
    # Each finding gets one case before any gets a second.
    ranked = sorted((rank, index, name) for index, names in enumerate(showing) for rank, name in enumerate(names))
    for name in list(dict.fromkeys(name for _, _, name in ranked))[:MOST_FAILING_CASES]:
        if fits(name):
            chosen.add(name)
    if not fits(suite.repeated.name) or (showing[0] and chosen.isdisjoint(showing[0])):
        return []
    covered = {feature for name in chosen for feature in _coverage(suite, cases[name])}
    for name in sorted(sizes, key=sizes.__getitem__):
        if (new := _coverage(suite, cases[name]) - covered) and fits(name):
            chosen.add(name)
            covered |= new
    return [case for name, case in cases.items() if name in chosen]


def _showing(finding: Finding, material: Material) -> Iterator[str]:
    """The earliest is among them because only the first faults of an output are held to every noise estimate."""
    earliest = next((case.name for case in material.cases if case.name in finding.cases), None)
    yield from dict.fromkeys(filter(None, (finding.smallest_case, finding.case, earliest)))


def _coverage(suite: Suite, case: Case) -> set[str]:
    """The dynamic axes on which it differs from a case that is always saved, and whether it steps on a cache."""
    signature = suite.signature
    own, base = signature.sizes_of(case.shapes), signature.sizes_of(suite.repeated.shapes)
    varied = {f"axis {name}" for name in signature.dynamic_axes if own.get(name) != base.get(name)}
    return varied | ({"cache"} if len(case.steps) > 1 else set())


def _bytes(suite: Suite, case: Case) -> int:
    result = suite.expected.result(case)
    outputs = [array for output in suite.signature.outputs for array in result.output(output.name)]
    return sum(array.nbytes for array in (*case.inputs.values(), *outputs))
