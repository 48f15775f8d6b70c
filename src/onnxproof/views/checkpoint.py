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
    return json.dumps(
        {
            "source": checkpoint.source,
            "framework": checkpoint.framework,
            "library": checkpoint.library,
            "task": checkpoint.task,
            "weights": checkpoint.weights,
            "variant": checkpoint.variant,
            "folder": str(checkpoint.folder) if checkpoint.folder else None,
            "commit": checkpoint.commit,
            "evidence": [asdict(evidence) for evidence in checkpoint.evidence],
        },
        indent=2,
    )
