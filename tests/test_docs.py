"""The manual says what the code does."""

import re
import runpy
import shlex

import pytest
import typer.main
from ranks import on_ranks
from runs import ROOT

from framework import load_config
from framework.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.M | re.S)
    found = ((page, n, text) for page in pages for n, text in enumerate(pattern.findall(page.read_text()), 1))
    return [pytest.param(text, id=f"{page.stem}-{n}") for page, n, text in found]


@pytest.mark.parametrize("text", blocks("yaml"))
def test_each_config_in_the_docs_loads(text, tmp_path):
    (tmp_path / "shown.yaml").write_text(text)
    assert load_config(tmp_path / "shown.yaml").model_fields_set


@pytest.mark.parametrize("text", blocks("sh"))
def test_each_command_in_the_docs_has_real_flags_and_keys(text):
    commands = typer.main.get_command(app).commands
    for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()):
        if words and words[0].endswith("pretrain"):
            parsed = commands[words[1]].make_context(words[1], words[2:]).params
            if arguments := parsed.get("arguments"):
                recipe = arguments[0] if (ROOT / f"recipes/{arguments[0]}.yaml").exists() else "demo"
                load_config(recipe, [word for word in arguments if "=" in word])


@pytest.mark.slow
@pytest.mark.parametrize("text", blocks("python", [ROOT / "docs/python.md"]))
def test_each_example_of_the_api_trains(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_ranks(1, lambda: exec(text, {}), timeout=280)
    assert list(tmp_path.glob("runs/*/checkpoints/step-*/manifest.json"))


def test_the_configuration_page_is_the_schemas():
    generator = runpy.run_path(str(ROOT / "docs/generate_configuration.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/generate_configuration.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_troubleshooting_quotes_messages_that_exist():
    source = " ".join(path.read_text() for path in (ROOT / "framework").rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)
    quoted = re.findall(r"^\| \*(.*?)\* \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert quoted and not [part for message in quoted for part in message.split("…") if part.strip() not in source]
