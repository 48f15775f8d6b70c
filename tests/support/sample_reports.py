"""Reports built by hand, for the tests of how they are shown."""

from itertools import product

from onnxproof import Report
from onnxproof.core.report import Check

LIMIT = 1e-5
CULPRIT = "encoder.layer.3"
AWKWARD_TEXTS = (
    "</title></style></pre></svg><script>document.title='ran'</script>",
    "\"'><img src=x onerror=alert(1)>",
    "]]> <!-- &amp; {{ 7 * 7 }}",
    "a | b \\| c",
    "`one` ``` two",
    "[link](page.html) ![image](x.png) <https://example.invalid> www.example.invalid",
    "# *bold* _it_ ~~gone~~ $x$",
    "- item",
    "1. item",
    "new\n\nline \x00 \x1b[2J \u202e \uffff",
    "stray \udcff and \ud800",
)


def measurement(ratio, output="logits", route="model.onnx", runtime="onnxruntime"):
    place = {"output": output, "route": route, "runtime": runtime}
    return place | {"rule": "calibrated", "agrees": ratio <= 1, "error": ratio * LIMIT, "limit": LIMIT}


def case(name, *measurements, **fields):
    status = "agreed" if all(each["agrees"] for each in measurements) else "differed"
    return {"name": name, "shapes": {"input_ids": (2, 16)}, "status": status, "measurements": measurements} | fields


def report(verdict="pass", **fields):
    model = {"source": "acme/model", "framework": "pt", "library": "transformers", "task": "fill-mask"}
    return Report(**{"verdict": verdict, "reason": f"The reason for {verdict}.", "model": model} | fields)


def diagnosed_failure(cases=6, modules=8, outputs=("logits",), routes=("model.onnx",), runtimes=("onnxruntime",)):
    """Every third case differs, from the third on, and so does every module from the culprit on."""
    series = list(product(outputs, routes, runtimes))
    finding = {
        "kind": "tolerance",
        "message": "logits differs.",
        "module": CULPRIT,
        "nodes": [f"node_{index}" for index in range(9)],
        "stage": "translation",
        "cause": "a weight differs from the checkpoint's",
        "condition": "differs from sequence_length 129",
        "smallest_case": "input_ids [1, 129]",
    }
    return report(
        "fail",
        reason=finding["message"],
        findings=[finding],
        cases=[
            case(
                f"sequence_length={index}",
                *(measurement((40 * index if index % 3 == 2 else 0.1) / (1 + n), *s) for n, s in enumerate(series)),
            )
            for index in range(cases)
        ],
        depth=[
            {
                "module": f"encoder.layer.{index}",
                "error": 1e-2 if index >= 3 else 1e-6,
                "own_error": 1e-2 if index == 3 else 1e-7 * (1 + index % 5),
                "limit": LIMIT,
            }
            for index in range(modules)
        ],
        untested=[{"what": ", ".join(f"batch_size={size}" for size in range(10)), "why": "over the budget"}],
        files=[{"path": "model.onnx", "bytes": 1234567, "sha256": "0f" * 32}],
        environment={"python": "3.11.7"},
        command="onnxproof verify acme/model out",
    )


def check(verdict="pass", **fields):
    return Check(**{"verdict": verdict, "reason": f"The check's reason for {verdict}."} | fields)


def pooled(metric, value, limit):
    agrees = value <= limit if metric in ("kl", "error") else value >= limit
    figure = {"metric": metric, "value": value, "limit": limit, "agrees": agrees}
    return {"output": "logits", "route": "model.onnx", "rows": 64} | figure


def quantised(top1=0.99, kl=0.01, **fields):
    """Two samples within the limit on the error, and three cases whose values were not compared."""
    agreement = [pooled("top1", top1, 0.95), pooled("kl", kl, 0.05)]
    sample = measurement(0.1) | {"rule": "agreement", "error": 0.03, "limit": 0.3}
    cases = [*(case(f"batch_size={size}") for size in (1, 2, 3)), case("texts:1", sample), case("texts:2", sample)]
    fields = {
        "variant": "int8",
        "precision": "int8",
        "rule": "agreement",
        "agreement": agreement,
        "cases": cases,
    } | fields
    if all(each["agrees"] for each in agreement):
        return check(**fields)
    finding = {"kind": "tolerance", "message": "logits misses a limit on the samples.", "output": "logits"}
    return check("fail", reason=finding["message"], findings=[finding], **fields)


def report_of(*checks, **fields):
    """The checks, summed up in the report's own fields."""
    findings = [
        finding.model_copy(update={"message": f"{each.name}: {finding.message}"})
        for each in checks
        for finding in each.findings
    ]
    if findings:
        return report("fail", checks=checks, findings=findings, reason=findings[0].message, **fields)
    return report(checks=checks, **fields)


def pipeline(failing=False):
    """Four networks in three variants. If `failing`, unet/fp16 has a diagnosed fault and unet/int8 misses its top-1."""
    networks = ("text_encoder", "unet", "vae_encoder", "vae_decoder")
    cases = [case(f"batch_size={size}", measurement(0.1 * size)) for size in range(1, 5)]
    checks = []
    for network in networks:
        shared, fails = {"network": network, "bytes": 250_000_000, "latency_ms": 12.5}, failing and network == "unet"
        half = diagnosed_failure().checks[0] if fails else check(cases=cases)
        checks += [
            check(cases=cases, **shared),
            half.model_copy(update=shared | {"variant": "fp16", "precision": "fp16"}),
            quantised(top1=0.8 if fails else 0.99, **shared),
        ]
    untested = [{"what": f"{each.name}: batch_size=64", "why": "over the budget"} for each in checks]
    return report_of(*checks, untested=untested)


def report_full_of(text, several=False):
    """`text` in every field that a user's names, paths or messages can reach, in one check or in `several`."""

    def filled(names):
        return dict.fromkeys(names.split(), text)

    words = filled("message case output module route runtime cause condition smallest_case")
    result = report(
        "fail",
        model=filled("source framework library task commit reference"),
        export={"route": "full_trace", "opset": 18, "repeated": [text], "dynamic_axes": [text]},
        findings=[{"kind": "tolerance", "cases": [text], "nodes": [text], **words}],
        cases=[case(text, measurement(5, text, text, text), measurement(0.5), shapes={text: (1,)}, detail=text)],
        depth=[{"module": text, "error": 1, "own_error": 1, "limit": LIMIT}],
        untested=[filled("what why")],
        notes=[text],
        files=[{"bytes": 1, **filled("path sha256")}],
        options={text: [{text: text}]},
        environment={text: text},
        agreement=[pooled("top1", 0.5, 0.9) | filled("output route")],
        **filled("reason folder command"),
    )
    if not several:
        return result
    named = result.checks[0].model_copy(update=filled("network variant"))
    return result.model_copy(update={"checks": (named, named), "findings": result.findings * 2})
