"""What detection found, as text and as JSON."""

import json
from dataclasses import asdict

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.text import printable, some_of

_WEIGHTS_SHOWN = 4


def checkpoint_text(checkpoint: Checkpoint) -> str:
    """Plain lines: each fact, then the reason for it."""
    reasons = {evidence.about: printable(evidence.reason) for evidence in checkpoint.evidence}
    facts = {"framework": checkpoint.framework, "library": checkpoint.library, "task": checkpoint.task or "unknown"}
    width = max(map(len, facts.values()))
    rows = {
        "source": reasons.get("source", printable(checkpoint.source)),
        **{about: f"{value:<{width}}  {reasons.get(about, '')}" for about, value in facts.items()},
        "weights": printable(some_of(checkpoint.weights, _WEIGHTS_SHOWN)) or "none found",
    }
    return "\n".join(f"{about:<10} {text}".rstrip() for about, text in rows.items())


def checkpoint_json(checkpoint: Checkpoint) -> str:
    names = ("source", "framework", "library", "task", "weights", "variant", "folder", "commit", "evidence")
    values = asdict(checkpoint)
    return json.dumps({name: values[name] for name in names}, indent=2, default=str)
