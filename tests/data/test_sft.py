"""Prompts with completions, and chats."""

import random

import pytest
from corpora import CHAT_TEMPLATE, corpus_of, documents, epoch, flat, targets, tokenizer, write_jsonl
from transformers import ByT5Tokenizer

from framework.data.batch import IGNORE
from framework.system.errors import UserError


def pairs(folder, records, **source):
    records = [record if isinstance(record, dict) else dict(zip("qa", record, strict=True)) for record in records]
    return {"path": write_jsonl(folder / "pairs.jsonl", records), "prompt": "q", "completion": "a", **source}


def chats(folder, *chats):
    records = [{"chat": [{"role": role, "content": content} for role, content in turns]} for turns in chats]
    return {"path": write_jsonl(folder / "chats.jsonl", records), "messages": "chat"}


def chat_tokenizer(template=CHAT_TEMPLATE):
    tok = tokenizer()
    tok.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
    tok.chat_template = template
    return tok


def shown(folder, source, tok=None, seq_len=128):
    """For each example, all of its text and the text that is learnt."""
    tok = tok or tokenizer()
    batch = epoch(corpus_of(folder, source, tok=tok, seq_len=seq_len, isolated=False))
    ends = [max(at for at, label in enumerate(labels) if label != IGNORE) for labels in batch.labels]
    whole = [
        [*ids[: end + 1], labels[end]] for ids, labels, end in zip(batch.input_ids, batch.labels, ends, strict=True)
    ]
    return sorted(zip(map(tok.decode, whole), map(tok.decode, targets(batch)), strict=True))


@pytest.mark.parametrize("make", [tokenizer, ByT5Tokenizer])
def test_only_the_completion_and_its_end_token_are_targets(tmp_path, make):
    assert shown(tmp_path, pairs(tmp_path, [("the river", "a stone")]), make()) == [
        ("the river\na stone</s>", "a stone</s>")
    ]


def test_an_example_opens_as_the_tokenizer_opens_a_text(tmp_path):
    tok = tokenizer("llama")
    batch = epoch(corpus_of(tmp_path, pairs(tmp_path, [("the river", "a stone")]), tok=tok, seq_len=32))
    assert batch.input_ids[0, : batch.tokens].tolist() == tok.encode("the river\na stone")


def test_a_template_joins_any_columns_and_only_its_own_special_tokens_count(tmp_path):
    source = pairs(tmp_path, [{"q": "a</s>{x}", "a": "b</s>c", "n": 7}], template="{{{n}}} {prompt}</s>A:{completion}")
    assert shown(tmp_path, source) == [("{7} a</s>{x}</s>A:b</s>c</s>", "b</s>c</s>")]
    batch = epoch(corpus_of(tmp_path, source, seq_len=128))
    assert (batch.input_ids[0, : batch.tokens].tolist().count(0), targets(batch)[0].count(0)) == (1, 1)


@pytest.mark.parametrize(("part", "kept"), [("start", "WXYZ"), ("middle", "ABYZ"), ("end", "ABCD")])
def test_truncation_cuts_the_prompt_and_keeps_the_template_and_the_completion(tmp_path, part, kept, caplog):
    source = pairs(
        tmp_path,
        [("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "zz"), ("A", "z")],
        template="Q:{prompt}|{completion}",
        truncate_prompt=part,
    )
    assert shown(tmp_path, source, seq_len=9) == sorted([(f"Q:{kept}|zz</s>", "zz</s>"), ("Q:A|z</s>", "z</s>")])
    assert "Prompts cut to fit: 1; prompts longer than the context: 1." in caplog.text


def test_a_completion_is_cut_last_and_gets_no_false_end(tmp_path, caplog):
    assert shown(tmp_path, pairs(tmp_path, [("AB", "CDEFGHIJKL")]), seq_len=4) == [("\nCDEF", "CDEF")]
    assert "Completions cut to fit: 1" in caplog.text


def test_it_is_an_error_if_every_prompt_is_longer_than_the_context(tmp_path):
    with pytest.raises(UserError, match=r"all 2 prompts are longer than the context of 8 tokens\. Raise data\.seq_len"):
        corpus_of(tmp_path, pairs(tmp_path, [("A" * 9, "z"), ("B" * 30, "z")]))


def test_empty_completions_are_counted_and_null_ones_are_named(tmp_path, caplog):
    assert shown(tmp_path, pairs(tmp_path, [("A", ""), ("", "z")], template="{prompt}{completion}")) == [
        ("</s>z</s>", "z</s>")
    ]
    assert "nothing to learn left out: 1" in caplog.text
    with pytest.raises(UserError, match="line 2: 'a' is null"):
        corpus_of(tmp_path, pairs(tmp_path, [("A", "z"), ("B", None)]))


@pytest.mark.parametrize("seed", range(6))
def test_whole_examples_share_rows_only_where_they_are_isolated(tmp_path, seed):
    seq_len = random.Random(seed).randint(10, 200)
    source = pairs(tmp_path, list(zip(documents(80, seed, 9), documents(80, seed + 9, 5), strict=True)))
    found = {}
    for isolated in (True, False):
        corpus = corpus_of(tmp_path, source, seq_len=seq_len, isolated=isolated, validation={"fraction": 0.1})
        training, examples = epoch(corpus), []
        for batch in (training, corpus.validation["source0"].batch(0, 80)):
            assert all(targets(batch))
            for ids, labels, positions in zip(batch.input_ids, batch.labels, batch.position_ids, strict=True):
                for at in range(seq_len):
                    if labels[at] != IGNORE:
                        examples.append((*ids[at - positions[at] : at + 1].tolist(), int(labels[at])))
        found[isolated] = sorted(examples), len(training.labels)
    assert found[True][0] == found[False][0]
    assert found[False][1] == 80 - len(corpus.validation["source0"])
    assert found[True][1] < found[False][1] or seq_len < 50


TURNS = [
    ("system", "be"),
    ("user", "a<|end|>"),
    ("assistant", "a"),
    ("user", "B"),
    ("assistant", "the river"),
    ("user", "C"),
]


def test_a_chat_is_its_template_and_only_the_assistants_turns_are_learnt(tmp_path):
    tok = chat_tokenizer()
    rendered = tok.apply_chat_template([{"role": role, "content": text} for role, text in TURNS[:-1]], tokenize=False)
    assert shown(tmp_path, chats(tmp_path, TURNS), tok) == [(rendered.rstrip(), "a<|end|>the river<|end|>")]
    batch = epoch(corpus_of(tmp_path, chats(tmp_path, TURNS), tok=tok, seq_len=128))
    assert flat(batch.input_ids.tolist()).count(tok.convert_tokens_to_ids("<|end|>")) == 4


def test_a_template_that_writes_the_last_turn_differently_or_has_no_end_token_works(tmp_path):
    thinking = CHAT_TEMPLATE.replace(
        "{{ turn.content }}", "{{ '(hm)' if loop.last and turn.role == 'assistant' }}{{ turn.content }}"
    )
    ((_, learnt),) = shown(tmp_path, chats(tmp_path, TURNS[:-1]), chat_tokenizer(thinking))
    assert learnt == "a<|end|>(hm)the river<|end|>"
    bare = "{% for turn in messages %}{{ turn.role }}:{{ turn.content }};{% endfor %}"
    bare += "{{ 'assistant:' if add_generation_prompt }}"
    ((_, learnt),) = shown(tmp_path, chats(tmp_path, TURNS[:-1]), chat_tokenizer(bare))
    assert learnt == "a;the river;</s>"


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    ((text, _),) = shown(tmp_path, chats(tmp_path, TURNS), chat_tokenizer("{{ strftime_now('%Y') }}" + CHAT_TEMPLATE))
    assert text.startswith("2024<|start|>")


def test_a_long_chat_loses_its_last_turns_before_its_prompt(tmp_path, caplog):
    turns = [("user", "ABC"), ("assistant", "D"), ("user", "E" * 50), ("assistant", "F")]
    assert shown(tmp_path, chats(tmp_path, turns), chat_tokenizer(), 40) == [
        ("<|start|>user\nABC<|end|>\n<|start|>assistant\nD<|end|>", "D<|end|>")
    ]
    assert "Chats that lost their last turns: 1" in caplog.text


def test_chats_that_cannot_be_used_are_clear_errors(tmp_path):
    with pytest.raises(UserError, match=r"set tokenizer\.chat_template"):
        corpus_of(tmp_path, chats(tmp_path, TURNS))
    with pytest.raises(UserError, match=r"line 1: the chat template refuses this chat \(no system"):
        corpus_of(tmp_path, chats(tmp_path, TURNS), tok=chat_tokenizer("{{ raise_exception('no system') }}"))
    with pytest.raises(UserError, match="nothing to learn left out: 1"):
        corpus_of(tmp_path, chats(tmp_path, [("user", "a"), ("user", "b")]), tok=chat_tokenizer())
    source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"chat": [{"speaker": "human"}]}]), "messages": "chat"}
    with pytest.raises(UserError, match=r"line 1: .*a role and a content"):
        corpus_of(tmp_path, source, tok=chat_tokenizer())


def chat_of(folder, *turns):
    return {"path": write_jsonl(folder / "chats.jsonl", [{"chat": turns}]), "messages": "chat"}


ONLY_KNOWN_ROLES = CHAT_TEMPLATE.replace("in messages", "in messages if turn.role in ('user', 'assistant')")


@pytest.mark.parametrize("roles", [("User", "Assistant"), ("human", "gpt"), ("USER ", "model")])
def test_roles_are_read_as_they_are_meant(tmp_path, roles):
    source = chats(tmp_path, list(zip(roles, "QA", strict=True)))
    expected = "<|start|>user\nQ<|end|>\n<|start|>assistant\nA<|end|>", "A<|end|>"
    assert shown(tmp_path, source, chat_tokenizer(ONLY_KNOWN_ROLES)) == [expected]


def test_a_question_that_the_template_would_drop_is_refused(tmp_path):
    with pytest.raises(UserError, match="leaves out the turns of the role 'customer'"):
        shown(tmp_path, chats(tmp_path, [("customer", "Q"), ("assistant", "A")]), chat_tokenizer(ONLY_KNOWN_ROLES))


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}, {"weight": 0.0, "training": True}]
)
def test_a_turn_that_says_so_is_no_target(tmp_path, flag):
    turns = [{"role": role, "content": content} for role, content in TURNS[:-1]]
    ((text, learnt),) = shown(tmp_path, chat_of(tmp_path, *turns[:2], turns[2] | flag, *turns[3:]), chat_tokenizer())
    assert learnt == "the river<|end|>" and "assistant\na<|end|>" in text
    with pytest.raises(UserError, match=r"weight is 0\.5"):
        shown(tmp_path, chat_of(tmp_path, *turns[:2], turns[2] | {"weight": 0.5}), chat_tokenizer())


@pytest.mark.parametrize(
    ("content", "is_linear"),
    [
        ("{{ turn.content }}", True),
        ("{{ '(hm)' if loop.last and turn.role == 'assistant' }}{{ turn.content }}", True),
        ("{{ turn.content }}{{ loop.index if turn.role == 'user' }}", False),
    ],
)
def test_a_long_chat_has_all_its_answers_as_targets_and_is_rendered_in_linear_work(
    tmp_path, monkeypatch, content, is_linear
):
    tok, rendered = chat_tokenizer(CHAT_TEMPLATE.replace("{{ turn.content }}", content)), []
    apply = type(tok).apply_chat_template

    def counting(self, turns, *arguments, **options):
        rendered.append(len(turns))
        return apply(self, turns, *arguments, **options)

    monkeypatch.setattr(type(tok), "apply_chat_template", counting)

    def turns_rendered(exchanges):
        rendered.clear()
        turns = [turn for at in range(exchanges) for turn in (("user", f"a{at % 3}"), ("assistant", f"a{at % 5}"))]
        ((_, learnt),) = shown(tmp_path, chats(tmp_path, [("system", "be"), *turns]), tok, 64 * exchanges)
        assert learnt.replace("(hm)", "") == "".join(f"a{at % 5}<|end|>" for at in range(exchanges))
        return sum(rendered)

    assert (turns_rendered(120) < 6 * turns_rendered(30)) == is_linear


@pytest.mark.parametrize(
    ("role", "template"), [("human", ONLY_KNOWN_ROLES.replace("'user'", "'human'")), ("Alice", CHAT_TEMPLATE)]
)
def test_a_role_that_the_template_knows_or_that_we_do_not_stays_as_it_is(tmp_path, role, template):
    ((text, _),) = shown(tmp_path, chats(tmp_path, [(role, "Q"), ("assistant", "A")]), chat_tokenizer(template))
    assert text.startswith(f"<|start|>{role}\nQ")
