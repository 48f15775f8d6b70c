"""Tokenizers and chat templates are judged by what each kind of client makes of them."""

import io
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.qa_bert import VOCABULARY
from support.side_folders import (
    GENERATOR,
    added,
    assert_fault,
    changed,
    compared,
    edited_copy,
    removed,
    replaced,
    write,
)

from onnxproof.core.case import TextSample
from onnxproof.side_files.texts import shortest

WHOLE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}[S]{% endif %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    from transformers import BertTokenizer

    folder, tokens = tmp_path_factory.mktemp("bert"), [*VOCABULARY, "東", "京"]
    BertTokenizer({token: index for index, token in enumerate(tokens)}, model_max_length=128).save_pretrained(folder)
    return write(
        folder,
        {"config.json": {"model_type": "bert", "max_position_embeddings": 128}, "vocab.txt": "\n".join(tokens) + "\n"},
    )


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer

    folder, merges = tmp_path_factory.mktemp("gpt"), [("t", "h"), ("th", "e"), ("q", "z")]
    tokens = [*sorted(ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = GPT2Tokenizer(vocabulary, merges)
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    files = {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\nt h\nth e\nq z\n", "chat_template.jinja": TEMPLATE}
    return write(folder, files | {"config.json": {"model_type": "gpt2"}})


def in_whole(part, **settings):
    return changed(WHOLE, lambda value: value[part].update(settings))


def one_segment(value):
    for piece in value["post_processor"]["pair"]:
        next(iter(piece.values()))["type_id"] = 0


def with_turn(**flags):
    return changed(WHOLE, lambda value: value["added_tokens"][-1].update(flags))


@pytest.mark.parametrize(
    ("edit", "file", "words"),
    [
        # transformers rebuilds these from its config, and so hides them.
        (in_whole("normalizer", lowercase=False), WHOLE, "into ['[CLS]', '[UNK]', '[SEP]'], and the original into"),
        (in_whole("normalizer", strip_accents=False), WHOLE, "'[UNK]'"),
        (in_whole("normalizer", handle_chinese_chars=False), WHOLE, "into ['[CLS]', '[UNK]', '[SEP]']"),
        (in_whole("model", max_input_chars_per_word=20), WHOLE, "'[UNK]'"),
        (changed(WHOLE, one_segment), WHOLE, "token_type_ids"),
        (changed(WHOLE, lambda x: x.update(post_processor=None)), WHOLE, "and the original into ['[CLS]'"),
        (changed(WHOLE, lambda x: x["model"]["vocab"].update(q=22, r=21)), WHOLE, "'q' the id 22, and the original"),
        (replaced("vocab.txt", "\nq\nr\n", "\nr\nq\n"), "vocab.txt", "'q' the id 22, and the original the id 21"),
        (replaced("vocab.txt", "京\n", ""), "vocab.txt", "'京' no id"),
        (changed(SETTINGS, do_lower_case=False), SETTINGS, "Copy the original's tokenizer_config.json"),
        (changed(SETTINGS, pad_token="[MASK]"), SETTINGS, "pad_token '[MASK]' where the original has '[PAD]'"),
        (changed(SETTINGS, padding_side="left"), SETTINGS, "padding_side 'left'"),
        (changed(SETTINGS, model_max_length=16), SETTINGS, "model_max_length 16"),
        (changed(SETTINGS, model_max_length=512), SETTINGS, "over the 128 positions"),
        (added("added_tokens.json", {"night": 102}), "added_tokens.json", "Delete added_tokens.json"),
        (added(WHOLE, '{"version": "1.0", "mod'), WHOLE, "is not valid JSON"),
        (added(WHOLE, {"model": 3}), WHOLE, "cannot be loaded by the tokenizers library"),
        (added(WHOLE, "version https://git-lfs.github.com/spec/v1\n"), WHOLE, "git lfs pull"),
        (added(SETTINGS, ""), SETTINGS, "is empty"),
        (added(SETTINGS, []), SETTINGS, "should hold a JSON object"),
    ],
)
def test_a_word_piece_tokenizer_that_behaves_otherwise(bert, tmp_path, edit, file, words):
    assert_fault(bert, tmp_path, edit, file, words)


@pytest.mark.parametrize(
    ("edit", "file", "words"),
    [
        (changed(WHOLE, lambda x: x["model"]["merges"].pop()), WHOLE, "turns 'qz' into ['q', 'z']"),
        (replaced("merges.txt", "q z\n", ""), "merges.txt", "'q z'"),
        (changed("vocab.json", qz=None), "vocab.json", "'qz' no id"),
        (in_whole("pre_tokenizer", add_prefix_space=True), WHOLE, "['Ġ', "),
        (changed(WHOLE, lambda x: x.update(decoder=None)), WHOLE, "decodes"),
        (with_turn(lstrip=True), WHOLE, "turns ' <turn>' into ['<turn>']"),
        (with_turn(special=False), WHOLE, "skipping special tokens"),
        (changed(SETTINGS, eos_token="<turn>"), SETTINGS, "eos_token '<turn>'"),
        (replaced("chat_template.jinja", "[S]", ""), "chat_template.jinja", "a system and a user turn as 'system"),
        (replaced("chat_template.jinja", "assistant:", "model:"), "chat_template.jinja", "with a generation prompt"),
        (replaced("chat_template.jinja", "m.content", "m.content | trim"), "chat_template.jinja", "with spaces"),
        (replaced("chat_template.jinja", "{% endfor %}", ""), "chat_template.jinja", "fails on one user turn"),
        (changed(SETTINGS, chat_template="{{ messages[0].content }}"), SETTINGS, "original's chat_template.jinja"),
    ],
)
def test_a_byte_pair_tokenizer_or_its_template_that_behaves_otherwise(gpt, tmp_path, edit, file, words):
    assert_fault(gpt, tmp_path, edit, file, words, GENERATOR)


def with_mark(file):
    return lambda folder: (folder / file).write_text((folder / file).read_text("utf-8"), "utf-8-sig", newline="\r\n")


def stored_cutting(value):
    value["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": None}
    value["padding"] = padding | {"pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}


@pytest.mark.parametrize(
    ("edit", "note"),
    [
        (changed(WHOLE, stored_cutting), "cut texts at 8 tokens"),
        (with_mark(SETTINGS), "is not plain UTF-8"),
        (replaced("vocab.txt", "\n", "\r\n"), ""),
        (changed(SETTINGS, tokenizer_class="BertTokenizerFast", clean_up_tokenization_spaces=True), ""),
        (changed(SETTINGS, model_max_length=None), ""),
        (removed(WHOLE), ""),
        (removed(SETTINGS, "vocab.txt"), ""),
        (removed("config.json"), ""),
    ],
)
def test_harmless_differences_get_a_note_at_most(bert, tmp_path, edit, note):
    outcome = compared(bert, edited_copy(bert, tmp_path, edit))
    assert outcome.findings == []
    assert outcome.alike[0] == "the tokenizer (all 101 tokens, and 23 texts)"
    assert [note in each for each in outcome.notes] == [True] * bool(note)


def test_a_template_may_move_and_be_respelled_and_a_pad_token_may_be_added(gpt, tmp_path):
    template = "{# moved #}" + TEMPLATE.replace("m.role", "m['role']")
    edits = changed(SETTINGS, chat_template=template, pad_token="<turn>", padding_side="left")
    outcome = compared(gpt, edited_copy(gpt, tmp_path, edits, removed("chat_template.jinja")), GENERATOR)
    assert (outcome.findings, outcome.untested) == ([], [])
    assert "the chat template (by the prompts that it renders)" in outcome.alike


def test_what_is_absent_is_untested(gpt, tmp_path):
    copy = edited_copy(gpt, tmp_path, removed(WHOLE, "vocab.json", "merges.txt", "chat_template.jinja"))
    outcome = compared(gpt, copy, GENERATOR)
    assert outcome.findings == []
    assert [each.what for each in outcome.untested] == ["the tokenizer", "the chat template"]


def test_a_missing_config_that_changes_the_tokens_is_named(bert, tmp_path):
    cased = edited_copy(bert, tmp_path, changed(SETTINGS, do_lower_case=False), removed(WHOLE))
    assert_fault(cased, tmp_path, removed(SETTINGS), SETTINGS, "is missing, so the folder makes a tokenizer")


def test_the_same_bytes_load_no_tokenizer(bert, tmp_path):
    unloadable = edited_copy(bert, tmp_path, added(WHOLE, {"model": 3}))
    outcome = compared(unloadable, edited_copy(unloadable, tmp_path))
    assert (outcome.same, outcome.findings, outcome.untested) == (["the tokenizer", "the labels"], [], [])


def test_the_users_texts_are_tried(bert, tmp_path):
    def censor(value):
        swap = {"type": "Replace", "pattern": {"String": "quokka"}, "content": "cat"}
        value["normalizer"] = {"type": "Sequence", "normalizers": [value["normalizer"], swap]}

    copy = edited_copy(bert, tmp_path, changed(WHOLE, censor))
    assert compared(bert, copy).findings == []
    (finding,) = compared(bert, copy, samples=[TextSample("a.txt", 1, "I once met a quokka there.")]).findings
    assert "turns 'quokka' into" in finding.message


def test_no_code_of_the_folder_runs(gpt, tmp_path):
    mark = tmp_path / "ran"
    edits = (
        added("own.py", f"open({str(mark)!r}, 'w')"),
        changed(SETTINGS, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}),
        added("chat_template.jinja", f"{{{{ cycler.__init__.__globals__.os.mkdir({str(mark)!r}) }}}}"),
    )
    outcome = compared(gpt, edited_copy(gpt, tmp_path, *edits), GENERATOR)
    assert not mark.exists()
    assert "unsafe" in outcome.findings[-1].message


def test_a_sentence_piece_model_is_read_by_itself(bert, tmp_path):
    from sentencepiece import SentencePieceTrainer

    def with_model(**rules):
        model, lines = io.BytesIO(), iter([string.ascii_lowercase, "the night train"])
        SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, model_type="char", minloglevel=2, **rules
        )
        return lambda folder: (folder / "spiece.model").write_bytes(model.getvalue())

    original = edited_copy(bert, tmp_path, with_model())
    assert_fault(original, tmp_path, with_model(normalization_rule_name="nmt_nfkc_cf"), "spiece.model", "turns")
    assert_fault(original, tmp_path, added("spiece.model", "<html>"), "spiece.model", "is no SentencePiece model")


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.text("abc ", max_size=40), st.text("abc ", max_size=40))
def test_the_example_is_cut_down_to_what_differs(before, after):
    assert shortest((f"{before}É{after}", "b"), lambda row: "É" in row[0]) == ("É", "b")
