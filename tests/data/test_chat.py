"""Each answer and whatever ends it are targets under any template, and tools reach the template."""

import csv
import json
from itertools import groupby

import pyarrow.parquet
import pytest
from corpora import corpus_of, stored, tokenizer, write_jsonl

from framework import UserError

TOKENS = ["<|go|>", "<|kind|>", "<|body|>", "<|next|>", "<|done|>", "<|user|>", "<|bot|>", "<call>", "</call>"]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Lamp?"},
    {"role": "assistant", "content": "Green."},
    {"role": "user", "content": "Green."},
    {"role": "assistant", "content": "<b>Red</b>"},
    {"role": "user", "content": "Kettle?"},
    {"role": "assistant", "content": "Red."},
]
TOOLS = [{"name": "boil", "description": "Heats<|next|>"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "boil", "arguments": {"cups": 2}}}]}
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
WITH_TOOLS = "{% if tools %}<|go|>tools {{ tools | tojson }}<|next|>{% endif %}"


def template(turn, prompt, after=""):
    ending = f"{{% if add_generation_prompt %}}{prompt}{{% else %}}{after}{{% endif %}}"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{ending}"


PLAIN = WITH_TOOLS + template("<|go|>{{ m.role }} {{ m.content }}" + CALLS + "<|next|>", "<|go|>assistant ")
LAST = "loop.last and m.role == 'assistant'"
TEMPLATES = {
    "another closer for the last": (
        template(
            "<|go|>{{ m.role }}{{ '<|kind|>reply' if m.role == 'assistant' }}<|body|>{{ m.content }}"
            f"{{{{ '<|done|>' if {LAST} else '<|next|>' }}}}",
            "<|go|>assistant",
        ),
        [
            "<|kind|>reply<|body|>Green.<|next|>",
            "<|kind|>reply<|body|><b>Red</b><|next|>",
            "<|kind|>reply<|body|>Red.<|done|>",
        ],
    ),
    "the system prompt moves to the last question": (
        template(
            "{% if m.role == 'user' %}<|user|>{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}<|bot|>"
            "{% elif m.role == 'assistant' %}{{ m.content }}<|next|>{% endif %}",
            "",
        ),
        ["Green.<|next|>", "<b>Red</b><|next|>", "Red.<|next|>"],
    ),
    "the prompt opens a thought that no answer has": (
        template("<|go|>{{ m.role }} {{ m.content }}<|next|>\n", "<|go|>assistant <think>"),
        ["Green.<|next|>", "<b>Red</b><|next|>", "Red.<|next|>"],
    ),
    "the next turn's opening ends an answer": (
        template("{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}", "<|bot|>"),
        ["Green.<|user|>", "<b>Red</b><|user|>", "Red.</s>"],
    ),
    "an end token follows the whole chat": (
        template("<|go|>{{ m.role }} {{ m.content }}<|next|> ", "<|go|>assistant ", "</s>"),
        ["Green.<|next|>", "<b>Red</b><|next|>", "Red.<|next|> </s>"],
    ),
    "closers that are plain text": (
        template(f"[{{{{ m.role }}}}]{{{{ m.content }}}}{{{{ ' END' if {LAST} else ' MORE' }}}}", "[assistant]"),
        ["Green. MORE", "<b>Red</b> MORE", "Red. END</s>"],
    ),
}


def chat_tokenizer(text):
    tok = tokenizer()
    tok.add_tokens(TOKENS, special_tokens=True)
    tok.chat_template = text
    return tok


def prepared(folder, path, text):
    return corpus_of(folder, {"path": path, "messages": "messages"}, tok=chat_tokenizer(text), seq_len=512)


def parts(folder, record, text):
    """The whole text of one chat, and each stretch of it that is learnt."""
    corpus = prepared(folder, write_jsonl(folder / "chat.jsonl", [record]), text)
    store, decode = corpus.training["source0"].store, corpus.encoder.tokenizer.decode
    ids = store.read(0, store.tokens).tolist()
    runs = groupby(zip(ids, store.targets(0, store.tokens), strict=True), lambda pair: pair[1])
    return decode(ids), [decode([id for id, _ in run]) for learnt, run in runs if learnt]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_and_what_ends_it_are_the_targets(tmp_path, name):
    text, learnt = parts(tmp_path, {"messages": CHAT}, TEMPLATES[name][0])
    assert learnt == TEMPLATES[name][1]
    written = chat_tokenizer(TEMPLATES[name][0]).apply_chat_template(CHAT, tokenize=False)
    assert text.removesuffix("</s>").rstrip() == written.removesuffix("</s>").rstrip()


def test_thoughts_are_learnt_only_where_the_template_keeps_them(tmp_path):
    turn = "<|go|>{{ m.role }} {{ m.content if loop.last else m.content.split('</think>')[-1] }}<|next|>"
    chat = [
        turn | {"content": f"<think>hm</think>{turn['content']}"} if turn["role"] == "assistant" else turn
        for turn in CHAT
    ]
    _, learnt = parts(tmp_path, {"messages": chat}, template(turn, "<|go|>assistant "))
    assert learnt == ["Green.<|next|>", "<b>Red</b><|next|>", "<think>hm</think>Red.<|next|>"]


@pytest.mark.parametrize("closer", ["'<|next|>'", f"'<|done|>' if {LAST} else '<|next|>'"])
def test_tools_reach_the_template_and_a_call_is_learnt_with_its_closer(tmp_path, closer):
    chat = [CHAT[1], CALL, {"role": "tool", "content": "hot"}, CHAT[2]]
    written = PLAIN.replace(CALLS + "<|next|>", f"{CALLS}{{{{ {closer} }}}}")
    text, learnt = parts(tmp_path, {"tools": TOOLS, "messages": chat}, written)
    assert text == chat_tokenizer(written).apply_chat_template(chat, TOOLS, tokenize=False) and "Heats" in text
    assert learnt[0] == '<call>{"name": "boil", "arguments": {"cups": 2}}</call><|next|>' and len(learnt) == 2


def test_a_special_tokens_spelling_in_a_tool_is_text(tmp_path):
    corpus = prepared(tmp_path, write_jsonl(tmp_path / "a.jsonl", [{"tools": TOOLS, "messages": CHAT[1:3]}]), PLAIN)
    assert stored(corpus)[0].count(corpus.encoder.special["<|next|>"]) == 3


def test_what_a_template_leaves_out_is_counted_and_no_empty_turn_is_learnt(tmp_path, caplog):
    deaf = template("<|go|>{{ m.role }} {{ m.content }}<|next|>", "<|go|>assistant ")
    _, learnt = parts(tmp_path, {"tools": TOOLS, "messages": [CHAT[1], CALL, *CHAT[1:3]]}, deaf)
    assert learnt == ["Green.<|next|>"]
    assert "Chats whose tools the template leaves out: 1; tool calls that the template leaves out: 1" in caplog.text


def test_a_chat_gives_the_same_tokens_in_every_format(tmp_path):
    other = CALL | {"tool_calls": [{"function": {"name": "pour", "arguments": {"into": "mug"}}}]}
    records = [
        {"tools": TOOLS, "messages": [CHAT[1], CALL]},
        {"tools": [{"name": "pour", "strict": True}], "messages": [CHAT[1], other, *CHAT[1:3]]},
        {"tools": None, "messages": CHAT},
    ]
    pyarrow.parquet.write_table(table := pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        rows = [
            [json.dumps(record["tools"]) if record["tools"] else "", json.dumps(record["messages"])]
            for record in records
        ]
        csv.writer(file).writerows([["Tools", "messages"], *rows])
    expected = stored(prepared(tmp_path, write_jsonl(tmp_path / "a.jsonl", records), PLAIN))
    assert "pour" in chat_tokenizer(PLAIN).decode(expected[1]).partition("<|next|>")[0]
    for path in (tmp_path / "a.parquet", tmp_path / "a.csv", write_jsonl(tmp_path / "b.jsonl", table.to_pylist())):
        assert stored(prepared(tmp_path, path, PLAIN)) == expected


@pytest.mark.parametrize("tools", ["hammer", ["saw", "drill"], 3])
def test_tools_that_are_no_definitions_are_counted_and_the_chat_is_learnt(tmp_path, caplog, tools):
    record = {"messages": CHAT}
    assert parts(tmp_path, record | {"tools": tools}, WITH_TOOLS + PLAIN) == parts(tmp_path, record, PLAIN)
    assert "'tools' is no list of definitions, and is not used: 1" in caplog.text


SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
OTHER_FORMS = {
    "ShareGPT": [{"from": SPEAKERS[turn["role"]], "value": turn["content"], "weight": None} for turn in CHAT],
    "parts": [
        turn
        | {"content": [{"type": "text", "text": turn["content"][:2]}, {"type": "text", "text": turn["content"][2:]}]}
        for turn in CHAT
    ],
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_a_chat_in_another_form_gives_the_same_tokens_and_targets(tmp_path, form):
    assert parts(tmp_path, {"messages": OTHER_FORMS[form]}, PLAIN) == parts(tmp_path, {"messages": CHAT}, PLAIN)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"from": "narrator", "value": "Dusk."}, "a turn is from 'narrator', and not from system, human"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "part of the type 'image_url'"),
    ],
)
def test_a_turn_that_cannot_be_read_as_text_is_named(tmp_path, turn, message):
    with pytest.raises(UserError, match=message):
        parts(tmp_path, {"messages": [turn, CHAT[2]]}, PLAIN)
