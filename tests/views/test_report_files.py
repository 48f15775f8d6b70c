"""JSON, JUnit and Markdown, as their readers parse them."""

import errno
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.sample_reports import (
    AWKWARD_TEXTS,
    CULPRIT,
    case,
    diagnosed_failure,
    measurement,
    pipeline,
    report,
    report_full_of,
)

from onnxproof import OnnxproofError, Report
from onnxproof.core.text import printable
from onnxproof.views.markdown import markdown_text
from onnxproof.views.report_files import check_report_paths, junit_text, write_reports


def junit_results(result):
    tests = ElementTree.fromstring(junit_text(result).encode()).iter("testcase")
    return {test.get("name"): test[0].tag.replace("system-out", "passed") for test in tests}


def parsed_markdown(result):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown_text(result))


@pytest.mark.parametrize("result", [diagnosed_failure(), report("unverified"), report_full_of("".join(AWKWARD_TEXTS))])
def test_the_extension_picks_the_format(result, tmp_path):
    starts = {"r.json": "{", "r.HTML": "<!doctype html>", "new/r.xml": "<?xml", "r.md": "## ONNX verification: "}
    write_reports(result, check_report_paths([tmp_path / name for name in starts]))
    for name, start in starts.items():
        assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


@pytest.mark.parametrize("ending", ["json", "html", "xml", "md"])
def test_only_a_report_or_an_empty_file_is_replaced(tmp_path, ending):
    path = tmp_path / f"r.{ending}"
    for earlier in (b"", (Path(__file__).parent / "version_1" / f"report.{ending}").read_bytes()):
        path.write_bytes(earlier)
        for result in (report_full_of("".join(AWKWARD_TEXTS)), report(reason="The latest")):
            write_reports(result, check_report_paths(path))
        assert "The latest" in path.read_text(encoding="utf-8")
    path.write_text('{"model_type": "bert"}')
    with pytest.raises(OnnxproofError, match="is not an onnxproof report"):
        check_report_paths(path)


def test_a_file_that_appears_meanwhile_is_kept_and_stops_no_other_report(tmp_path):
    paths = check_report_paths([tmp_path / "a.md", tmp_path / "b.json"])
    paths[0].write_text("mine")
    with pytest.raises(OnnxproofError, match=r"a\.md exists.*The verdict is pass"):
        write_reports(report("pass"), paths)
    assert paths[0].read_text() == "mine" and Report.load(paths[1])


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    def write_half(path, text, **options):
        path.write_bytes(text[:50].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    write_reports(report("pass"), [tmp_path / "r.json"])
    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(OnnxproofError, match="No space left"):
        write_reports(report("fail"), [tmp_path / "r.json"])
    assert [Report.load(path).verdict for path in tmp_path.iterdir()] == ["pass"]


def test_an_unknown_extension_is_refused_with_the_known_ones():
    with pytest.raises(OnnxproofError, match=r"\.json, \.html, \.xml, \.md"):
        check_report_paths("report.pdf")


@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=ascii)
def test_json_reads_back_whatever_the_text(text, tmp_path):
    write_reports(report_full_of(text), [tmp_path / "r.json"])
    assert Report.load(tmp_path / "r.json") == report_full_of(text.encode(errors="backslashreplace").decode())


def test_json_has_no_bare_nan(tmp_path):
    write_reports(report(depth=[{"module": "m", "error": float("nan")}]), [tmp_path / "r.json"])
    assert json.loads((tmp_path / "r.json").read_text())["depth"][0]["error"] is None


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [("pass", "passed"), ("fail", "failure"), ("inconclusive", "error"), ("unverified", "skipped")],
)
def test_junit_shows_the_verdict_though_every_case_agrees(verdict, expected):
    result = report(verdict, cases=[case("usual", measurement(0.1))])
    assert junit_results(result) == {"verdict": expected, "usual": "passed"}


def test_junit_has_a_test_for_each_case_and_counts_them():
    statuses = ("agreed", "differed", "crashed", "rejected", "no_evidence")
    result = report(
        "fail",
        cases=[case(status, status=status) for status in statuses],
        untested=[{"what": "long inputs", "why": "too costly"}],
        findings=[{"kind": "frozen_axis", "message": "batch_size is fixed."}],
    )
    assert list(junit_results(result).values()) == ["failure", "passed", "failure", "failure", *["skipped"] * 3]
    suite = ElementTree.fromstring(junit_text(result).encode())[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["7", "3", "0", "3"]
    assert "frozen_axis: batch_size is fixed." in suite.find("testcase/failure").text


def test_junit_has_a_suite_for_each_check_with_its_own_failures():
    result = pipeline(failing=True)
    root = ElementTree.fromstring(junit_text(result).encode())
    suites = {suite.get("name").removeprefix("acme/model."): suite for suite in root[1:]}
    assert list(suites) == [each.name for each in result.checks]

    def named(suite, tag):
        return [test.get("name") for test in suites[suite].findall(f"testcase[{tag}]")]

    assert named("unet/fp32", "failure") == named("vae_decoder/int8", "failure") == []
    assert named("unet/fp16", "failure") == ["verdict", "sequence_length=2", "sequence_length=5"]
    assert named("unet/int8", "failure") == ["verdict", "texts:1", "texts:2"]
    assert named("vae_decoder/int8", "skipped") == ["batch_size=1", "batch_size=2", "batch_size=3"]
    assert int(root.get("failures")) == sum(int(suite.get("failures")) for suite in root) == 7
    tests = [(test.get("classname"), test.get("name")) for test in root.iter("testcase")]
    assert len(set(tests)) == int(root.get("tests"))


def test_markdown_has_an_overview_and_each_check_s_evidence():
    text = markdown_text(pipeline(failing=True))
    assert "| `unet/int8` | fail | agreement | top-1 | 0.8 | 0.95 | 2 pooled | 250.0 MB | 12.5 ms |" in text
    half = text.partition("### `unet/fp16`: FAIL")[2].partition("### `unet/int8`")[0]
    assert f"Where: {CULPRIT}" in half
    assert "| 4/6 |" in half


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=ascii)
def test_junit_keeps_text_as_text(text, several):
    root = ElementTree.fromstring(junit_text(report_full_of(text, several)).encode())
    plain = ElementTree.fromstring(junit_text(report_full_of("plain", several)).encode())
    assert [each.tag for each in root.iter()] == [each.tag for each in plain.iter()]
    assert root.find(".//failure").get("message") == printable(text).replace("\uffff", r"\uffff")


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("text", AWKWARD_TEXTS, ids=ascii)
def test_markdown_keeps_text_as_text(text, several):
    def structure(tokens):
        inline = [child.type for token in tokens for child in token.children or ()]
        return [token.type for token in tokens], [kind for kind in inline if kind not in ("text", "code_inline")]

    def lines(tokens):
        return ["".join(each.content for each in token.children or [token]) for token in tokens]

    tokens, plain = (parsed_markdown(report_full_of(each, several)) for each in (text, "SAMPLE"))
    assert structure(tokens) == structure(plain)
    assert lines(tokens) == [line.replace("SAMPLE", printable(text)) for line in lines(plain)]


def test_markdown_puts_what_github_would_link_into_code():
    text = markdown_text(report(notes=["see https://example.invalid or @someone in #12"]))
    assert "- see `https://example.invalid` or `@someone` in `#12`" in text


@pytest.mark.parametrize("render", [junit_text, markdown_text])
def test_the_diagnosis_and_the_command_are_told(render):
    text = render(diagnosed_failure())
    for part in (f"Where: {CULPRIT}", "Stage: translation", "When: differs from", "onnxproof verify acme/model out"):
        assert part in text
