"""The manual says what the code does. Each case checks one thing that a page shows or names."""

import ast
import re
import runpy
import shlex
from functools import cache
from typing import get_args

import pytest
import typer.main
from commands import pretrain, refusal
from ranks import on_ranks
from runs import ROOT, TINY

from framework import Run, load_config
from framework.cli import app
from framework.config import Config
from framework.config.values import Section

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.M | re.S)
TAKE_A_CONFIG = ("run", "plan", "submit", "doctor", "prepare", "inspect", "sweep", "ladder", "import")
FOLDERS = "framework|tests|docs|benchmarks|examples|recipes|launch|ds_configs|accelerate_configs"


def cases(find, files=PAGES):
    """A case for each distinct thing that `find` gives for a file's text."""
    found = [(file, item) for file in files for item in dict.fromkeys(find(file.read_text()))]
    assert found, "pytest would skip a test that has no cases"
    return [pytest.param(file, item, id=f"{file.stem}: {' '.join(item.split())[:50]}") for file, item in found]


def blocks(text, language):
    return [body for name, body in FENCE.findall(text) if name == language]


def prose(text):
    return FENCE.sub("", text)


def code_spans(text, pattern):
    """The inline code that matches `pattern` from its start. It may wrap over a line's end."""
    spans = (" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text)))
    return [span for span in spans if re.match(pattern, span)]


def shell_lines(text, pattern):
    lines = (line for block in blocks(text, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if re.search(pattern, line)]


@pytest.mark.parametrize(("page", "language"), cases(lambda text: [name for name, _ in FENCE.findall(text)]))
def test_each_block_is_in_a_language_that_these_tests_read(page, language):
    assert language in ("yaml", "sh", "python", "text")


@pytest.mark.parametrize(("page", "text"), cases(lambda text: blocks(text, "yaml")))
def test_each_config_loads(page, text, tmp_path):
    (tmp_path / "shown.yaml").write_text(text)
    assert load_config(tmp_path / "shown.yaml").model_fields_set


@pytest.mark.parametrize(("page", "line"), cases(lambda text: shell_lines(text, r"(^|')pretrain ")))
def test_each_command_has_real_flags_and_keys(page, line):
    words = shlex.split(line, comments=True)
    _, name, *words = words if words[0] == "pretrain" else shlex.split(words[-1])  # As in `sbatch --wrap '...'`.
    parsed = COMMANDS[name].make_context(name, words).params
    arguments = [*(parsed.get("arguments") or ()), *(parsed.get("overrides") or ())]
    names_a_recipe = name in TAKE_A_CONFIG and not arguments[0].endswith(".yaml")
    overrides = [word for word in arguments if "=" in word]
    if parsed.get("data"):
        overrides.insert(0, "data.validation.sources=[{path: given-with-the-flag}]")
    load_config(arguments[0] if names_a_recipe else "demo", overrides)


@pytest.mark.parametrize(("page", "span"), cases(lambda text: code_spans(text, r"pretrain \w|--(?!num_gpus|token)\w")))
def test_each_command_or_flag_in_the_text_exists(page, span):
    commands = [COMMANDS[span.split()[1]]] if span.startswith("pretrain") else COMMANDS.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts}
    assert set(re.findall(r"(?<!\S)--[\w-]+", span)) <= flags


def keys_in(text):
    spans = code_spans(text, rf"'?({'|'.join(Config.model_fields)})\.(?!(yaml|json|log|safetensors|py|pt|bin)\b)\w")
    members = tuple(f"run.{name}" for name in (*Run.__dataclass_fields__, *dir(Run)))  # Of a callback's argument.
    keys = (re.match(r"'?([\w.]+)", span)[1] for span in spans)
    return [key for key in keys if ".".join(key.split(".")[:2]) not in members]


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for inner in get_args(annotation) for section in sections_in(inner)]


@pytest.mark.parametrize(("page", "key"), cases(keys_in, [page for page in PAGES if page.stem != "configuration"]))
def test_each_key_in_the_text_exists(page, key):
    sections = [Config]
    for part in re.sub(r"\.(\d+|N)\b", "", key).split("."):
        assert part in sections[0].model_fields
        sections = sections_in(sections[0].model_fields[part].annotation)
        if not sections:  # Any key may follow a free-form mapping, such as `model.overrides`.
            break


def test_the_plan_is_shown_as_it_is_printed(tmp_path):
    text = (ROOT / "docs/planning.md").read_text()
    (tmp_path / "run.yaml").write_text(blocks(text, "yaml")[0])
    printed = pretrain("plan", tmp_path / "run.yaml", f"run.dir={tmp_path / 'run'}", "--gpus=512", "--gpu-type=H100")

    def lines(plan):
        """The column `host` includes the size of this process, so it is left out."""
        plan = re.sub(r"[\d.]+ +([\d.]+ [GT]iB +[\d.]+ s  (yes|no))\b", r"\1", plan)
        return {" ".join(line.split()) for line in plan.splitlines()}

    assert lines(blocks(text, "text")[0]) <= lines(printed)


def test_the_error_for_a_broken_record_is_shown_as_it_is_printed(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n{"text": null}\n')
    printed = refusal("prepare", TINY, f"data.sources.0.path={tmp_path / 'a.jsonl'}")
    assert blocks((ROOT / "docs/data.md").read_text(), "text")[0] in printed.replace(str(tmp_path), "/data")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "text"), cases(lambda text: blocks(text, "python"), [ROOT / "docs/python.md", ROOT / "docs/tuning.md"])
)
def test_each_example_of_the_api_trains(page, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_ranks(1, lambda: exec(text, {}), timeout=280)
    assert list(tmp_path.glob("runs/*/checkpoints/step-*/manifest.json"))


def test_the_configuration_page_is_the_schemas():
    generator = runpy.run_path(str(ROOT / "docs/generate_configuration.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/generate_configuration.py"


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\) \|", PAGES[0].read_text(), re.M)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]


@pytest.mark.parametrize(("page", "link"), cases(lambda text: re.findall(r"\]\((?!http)([^)]*)\)", prose(text))))
def test_each_link_leads_to_a_file_and_a_heading(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists()
    if anchor:
        titles = re.findall(r"^#+ (.*)", prose(target.read_text()), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def paths_in(text):
    """Paths from the repository's root, and modules, which may be named from any folder down."""
    from_root = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*(?<!\.)", text)
    return [path for path in from_root + code_spans(text, r"[\w/]+\.py$") if not re.search("[A-Z]{2}", path)]


@cache
def repository_paths():
    return [path.as_posix() for folder in FOLDERS.split("|") for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]


@pytest.mark.parametrize(
    ("file", "path"),
    cases(paths_in, [*PAGES, *sorted(ROOT.glob("recipes/*.yaml")), *sorted(ROOT.glob("examples/*.py"))]),
)
def test_each_path_in_the_repository_exists(file, path):
    assert any(known.endswith(f"/{path.rstrip('/')}") for known in repository_paths())


def make_targets_in(text):
    return re.findall(r"\bmake ([\w-]+)", "\n".join(shell_lines(text, "make ") + code_spans(text, "make ")))


@pytest.mark.parametrize(("page", "target"), cases(make_targets_in))
def test_each_make_target_exists(page, target):
    assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M)


@cache
def messages():
    """The package's strings without its docstrings. A field of an f-string is written as `…`."""
    found = []
    for path in (ROOT / "framework").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                found.append("".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                found.append(re.sub("%[sd]", "…", node.value))
    return found


@pytest.mark.parametrize(
    ("page", "quoted"),
    cases(lambda text: re.findall(r"^\| \*(.*?)\* \|", text, re.M), [ROOT / "docs/troubleshooting.md"]),
)
def test_troubleshooting_quotes_messages_that_exist(page, quoted):
    assert any(quoted in message for message in messages())
