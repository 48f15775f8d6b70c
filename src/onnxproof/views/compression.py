"""How a quantised variant was made, in words."""

from collections import Counter

from onnxproof.core.options import Storage
from onnxproof.core.report import Check, LayerChoice
from onnxproof.core.text import some_of

STORAGES: dict[Storage, str] = {
    "q4": "4 bits",
    "q8": "8 bits in blocks",
    "int8": "int8",
    "int8-static": "static int8",
    "w8": "8-bit weights",
    "float32": "float32",
}
_REASONS = {"sensitive": "since they did the most harm", "asked": "as --keep-float asks"}
_NAMES_SHOWN = 4


def compression_lines(check: Check) -> list[str]:
    """What share of the weights is stored in which way, which layers were spared and why, and what the search took."""
    record = check.compression
    if record is None or not record.layers:
        return []
    values: Counter[Storage] = Counter()
    spared: dict[tuple[str, Storage], list[LayerChoice]] = {}
    for layer in sorted(record.layers, key=lambda each: -(each.sensitivity or 0)):
        values[layer.stored] += layer.values
        if layer.why in _REASONS:
            spared.setdefault((layer.why, layer.stored), []).append(layer)
    shares = ", ".join(f"{count / values.total():.1%} as {STORAGES[stored]}" for stored, count in values.most_common())
    lines = [f"Of the weights of {len(record.layers)} layers: {shares}."]
    for (why, stored), layers in spared.items():
        names = some_of((each.name for each in layers), _NAMES_SHOWN)
        lines.append(f"Kept as {STORAGES[stored]}, {_REASONS[why]}: {names}.")
    if record.rounds:
        rounds = f"{record.rounds} round{'s' * (record.rounds > 1)}"
        lines.append(f"The search took {rounds} and {record.work_gflop:,} GFLOP, on {record.calibration}.")
    elif record.calibration:
        lines.append(f"Calibrated on {record.calibration}.")
    return lines
