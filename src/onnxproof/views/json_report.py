"""A report as strict JSON."""

from typing import Any

from onnxproof.core.report import Report


def json_text(report: Report) -> str:
    return Report.model_validate(_encodable(report.model_dump())).model_dump_json(indent=1) + "\n"


def _encodable(value: Any) -> Any:
    """A file name that is not UTF-8 holds lone surrogates, which JSON readers refuse. They are spelled out."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(each) for each in value]
    return value
