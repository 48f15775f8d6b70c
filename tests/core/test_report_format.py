import json
from pathlib import Path
from typing import get_args

import pytest

from onnxproof import AtolError, OnnxproofError, Report
from onnxproof.core.report import ERRORS, EXIT_CODES, Kind

# Users keep such files. Never regenerate it: every release must open it as it is.
STORED = Path(__file__).with_name("report_version_1.json")


def test_a_stored_version_1_report_opens_and_loses_nothing():
    report = Report.load(STORED)
    assert (report.verdict, report.findings[0].output) == ("fail", "end_logits")
    assert json.loads(report.model_dump_json(exclude_unset=True)) == json.loads(STORED.read_text())
    with pytest.raises(AtolError):
        report.raise_for_verdict()


def test_fields_of_a_later_release_are_kept(tmp_path):
    path = tmp_path / "later.json"
    path.write_text(json.dumps(json.loads(STORED.read_text()) | {"novelty": [1]}))
    assert json.loads(Report.load(path).model_dump_json())["novelty"] == [1]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format_version": 2}'])
def test_what_is_no_report_is_refused_by_name(tmp_path, text):
    path = tmp_path / "other.json"
    path.write_text(text)
    with pytest.raises(OnnxproofError, match=r"other\.json is not a report"):
        Report.load(path)


def test_every_kind_has_an_error_and_every_verdict_its_exit_code():
    assert set(ERRORS) == set(get_args(Kind))
    assert EXIT_CODES == {"pass": 0, "unverified": 0, "fail": 1, "inconclusive": 3, "error": 2, "pending": 2}
