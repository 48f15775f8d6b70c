"""Chat templates, by the prompts that they render. transformers renders them, in its sandbox."""

import re
from itertools import product
from typing import Any

from onnxproof.side_files.comparison import Comparison, Failure, NotComparableError, Subject, around_difference, attempt
from onnxproof.side_files.folder import SideFolder
from onnxproof.side_files.stages import TOKENIZER_CONFIG
from onnxproof.side_files.texts import users_rows

_DEFAULT, _OWN_FILE = "default", "chat_template.jinja"
_NAMED = re.compile(r"additional_chat_templates/([^/]+)\.jinja")
# A tokenizer prefers a file of its own to its config. transformers.js may read the config alone.
_CONFIGS = (TOKENIZER_CONFIG, "chat_template.json")
_FILES = re.compile(rf"chat_template\.(jinja|json)|tokenizer_config\.json|{_NAMED.pattern}")
_MOST_USERS_TEXTS = 8
_CALL = {"type": "function", "id": "call00001", "function": {"name": "tide", "arguments": {"port": "Brest"}}}
_PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port."}}}
_TOOL = {"type": "function", "function": {"name": "tide", "description": "Next high tide.", "parameters": _PARAMETERS}}


def _turns(*turns: tuple[str, object]) -> list[dict[str, Any]]:
    return [{"role": role, "content": content} for role, content in turns]


_TALK = (("user", "Hi"), ("assistant", "Hello."), ("user", "Why?"))
_CONVERSATIONS: dict[str, tuple[list[dict[str, Any]], dict[str, Any]]] = {
    "one user turn": (_turns(_TALK[0]), {}),
    "a system and a user turn": (_turns(("system", "Be brief."), _TALK[0]), {}),
    "a question and its answer": (_turns(*_TALK[:2]), {}),
    "three turns": (_turns(*_TALK), {}),
    "six turns": (_turns(("system", "Be brief."), *_TALK, ("assistant", "<think>\nHm.\n</think>\nSo."), _TALK[0]), {}),
    "turns with spaces and markup": (_turns(("user", ' Größe <b> & "東京"\n\n'), ("assistant", "\n{{ x }} ")), {}),
    "a turn with tools": (_turns(_TALK[0]), {"tools": [_TOOL]}),
    "a tool call and its result": (
        [
            *_turns(_TALK[0]),
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "name": "tide", "tool_call_id": _CALL["id"], "content": "14:05"},
        ],
        {"tools": [_TOOL]},
    ),
    "a turn without thinking": (_turns(_TALK[0]), {"enable_thinking": False}),
}
_QUESTION = {"type": "text", "text": "What is this?"}
_WITH_MEDIA = {"an image": ["image"], "two images": ["image", "image"], "audio": ["audio"]}


def _templates(folder: SideFolder) -> dict[tuple[str, str], Any]:
    """Each template by its file and its name, in the order in which transformers prefers them."""
    files = {_OWN_FILE: _DEFAULT} if _OWN_FILE in folder else {}
    files |= {file: _NAMED.sub(r"\1", file) for file in folder.named(_NAMED)}
    found = {(file, name): folder.paths[file].read_text("utf-8", errors="replace") for file, name in files.items()}
    for file in _CONFIGS:
        stated = folder.json(file).get("chat_template")
        if isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        named = stated if isinstance(stated, dict) else {_DEFAULT: stated}
        found |= {(file, name): template for name, template in named.items() if template is not None}
    return found


def _problem(comparison: Comparison, expected: str, actual: object) -> str | None:
    # The original's tokenizer serves both, since the special tokens are compared with the tokenizer.
    tokenizer = comparison.expected(lambda folder: folder.loaded("tokenizer"))

    def render(template: object, turns: object, keywords: dict[str, Any]) -> str:
        return str(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **keywords))

    users = [row[0] for row in users_rows(comparison.samples)[:_MOST_USERS_TEXTS]]
    conversations = dict(_CONVERSATIONS)
    conversations |= {f"your text {n}": (_turns(("user", x)), {}) for n, x in enumerate(users, 1)}
    for what, kinds in _WITH_MEDIA.items():
        if kinds[0] in expected:
            conversations[f"a turn with {what}"] = _turns(("user", [*({"type": x} for x in kinds), _QUESTION])), {}
    has_rendered = False
    for (name, (turns, keywords)), prompts in product(conversations.items(), (False, True)):
        keywords = keywords | {"add_generation_prompt": prompts}
        if isinstance(wanted := attempt(render, expected, turns, keywords), Failure):
            continue
        has_rendered, found = True, attempt(render, actual, turns, keywords)
        name += " with a generation prompt" if prompts else ""
        if isinstance(found, Failure):
            return f"fails on {name}: {found.cause}"
        if found != wanted:
            wanted, found = around_difference(wanted, found, 30)
            return f"renders {name} as {found}, and the original as {wanted}"
    if not has_rendered:
        raise NotComparableError("the original's renders none of the conversations")
    return None


def _compare(comparison: Comparison) -> str:
    expected, actual = comparison.both(TOKENIZER_CONFIG, _templates)
    preferred = {name: (file, template) for (file, name), template in reversed(expected.items())}
    in_use = {name: file for file, name in reversed(actual)}
    for (file, name), template in actual.items():
        if name not in preferred:
            comparison.leave_out(f"the chat template {name}", "the original has none")
            continue
        source, wanted = preferred[name]
        is_shadowed_as_in_original = in_use[name] != file and template == expected.get((file, name))
        if (
            template != wanted
            and not is_shadowed_as_in_original
            and (problem := _problem(comparison, wanted, template))
        ):
            advice = "" if source == file else f"Put the template of the original's {source} in its place."
            comparison.fault(file, f"has a chat template that {problem}", advice)
    for name in preferred.keys() - in_use.keys():
        comparison.leave_out(f"the chat template {name}", "the folder has none")
    return "by the prompts that it renders"


CHAT_TEMPLATE = Subject("the chat template", _FILES, lambda folder: bool(attempt(_templates, folder)), _compare)
