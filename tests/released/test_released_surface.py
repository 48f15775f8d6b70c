"""A program or a command line that was written against a release keeps working."""

import json
from pathlib import Path

import pytest
from released.surface import surface

RELEASED = json.loads((Path(__file__).parent / "0.1.0" / "surface.json").read_text())


@pytest.fixture(scope="module")
def today():
    return surface()


def breaks(old, new, place):
    """What `new` lacks of `old` or has changed, and the parameters that it newly requires."""
    if not isinstance(old, dict):
        return [] if old == new else [f"{place} was {old}, and is {new}"]
    found = [f"{place}.{key} is gone" for key in old.keys() - new.keys()]
    for key in old.keys() & new.keys():
        found += breaks(old[key], new[key], f"{place}.{key}")
    for name, added in new.get("parameters", {}).items():
        is_required = added.get("required") or not ("default" in added or added["kind"].startswith("VAR_"))
        if is_required and name not in old.get("parameters", {}):
            found.append(f"{place} newly requires {name}")
    return found


@pytest.mark.parametrize("group", RELEASED)
def test_today_is_a_superset(today, group):
    assert breaks(RELEASED[group], today[group], group) == []


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, ["f.parameters.seed is gone"]),
        ({"seed": {"default": "1"}}, ["f.parameters.seed.default was 0, and is 1"]),
        ({"seed": {"default": "0"}, "more": {"kind": "KEYWORD_ONLY"}}, ["f newly requires more"]),
        ({"seed": {"default": "0"}, "more": {"default": "None"}}, []),
    ],
)
def test_only_additions_are_allowed(parameters, expected):
    assert breaks({"parameters": {"seed": {"default": "0"}}}, {"parameters": parameters}, "f") == expected
