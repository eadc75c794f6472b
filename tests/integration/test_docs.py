"""The code and the commands that the docs show. docs/development.md says how a page must write them."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import click
import msgspec
import pytest

from windward import testing
from windward.cli import windward as cli
from windward.compat.names import exported_by_windward
from windward.runner.dagbag import DagBag
from windward.settings.schema import Settings

from support.instance import ROOT, WindwardInstance

PAGES = {
    str(path.relative_to(ROOT)): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
#: Followed from top to bottom, as a reader would.
WALKS = ["README.md", "docs/tutorial.md"]
#: Their DAGs need nothing from outside.
RUNNABLE = ["docs/authoring.md", "docs/values.md"]
#: Their code is run by a test of its own. That of dbt.md needs Cosmos, and is in tests/system/dbt.
TESTED_ELSEWHERE = ["docs/testing.md", "docs/dbt.md"]
#: Has the `windward` command first.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
#: What these print changes while the server works, and they can be repeated.
READS = re.compile(r"windward (why|tasks logs|dags (state|list-runs)) ")


def blocks(page, *languages):
    return [body for language, body in BLOCK.findall(PAGES[page]) if language in languages]


def python_of(pages):
    return [pytest.param(body, id=f"{page}-{n}") for page in pages for n, body in enumerate(blocks(page, "python"))]


def steps(console):
    """Each command, with the lines that are shown below it."""
    return [(lines[0], lines[1:]) for step in re.split(r"(?m)^\$ ", console)[1:] if (lines := step.splitlines())]


def shows(output, lines):
    """Whether it has these lines in this order, however they are spaced."""
    printed = (" ".join(line.split()) for line in output.splitlines())
    patterns = [" ".join(line.split()).split("...") for line in lines]
    patterns = [".*".join(re.escape(part.strip()) for part in parts) for parts in patterns]
    return all(any(re.fullmatch(pattern, line) for line in printed) for pattern in patterns)


def type_in(windward, command, lines):
    if command.startswith("windward standalone"):
        assert command == f"windward standalone {windward.folder.name}"
        output = windward.start().wait_for_output("(?s).*To start one")[0]
    else:
        if READS.match(command):
            windward.wait(lambda: shows(shell(windward, f"{command} || true"), lines), f"for {command} to show {lines}")
        output = shell(windward, command)
    assert shows(output, lines), f"$ {command}\n{output}"


def shell(windward, command):
    return windward.run("-c", f"exec 2>&1; {command}", command=["sh"]).stdout


def save(windward, source):
    file = windward.root / re.match(r"# (\S+\.py)\n", source)[1]
    file.parent.mkdir(exist_ok=True)
    file.write_text(source, "utf-8")
    if windward.server:
        windward.wait(lambda: file.stem in [row["dag_id"] for row in windward.rows("dags", "list")], f"for {file}")


@pytest.mark.parametrize("page", WALKS)
def test_a_reader_who_follows_the_page_sees_what_it_shows(page, tmp_path):
    with WindwardInstance(tmp_path, folder=tmp_path / "dags", PATH=PATH) as windward:
        del windward.environment["WINDWARD__CORE__DAGS_ARE_PAUSED_AT_CREATION"]
        for language, body in BLOCK.findall(PAGES[page]):
            if language == "python":
                save(windward, body)
            elif language == "console":
                for command, lines in steps(body):
                    type_in(windward, command, lines)
        assert windward.server


def test_the_simulation_prints_what_is_shown(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    [[(command, lines)]] = map(steps, blocks("docs/testing.md", "console"))

    type_in(WindwardInstance(tmp_path, PATH=PATH, COLUMNS="250"), command, lines)


def load(source, folder):
    (folder / "example.py").write_text(source, "utf-8")
    bag = DagBag(folder / "example.py", safe_mode=False)
    assert bag.import_errors == {}
    return bag.dags.values()


@pytest.mark.parametrize("source", python_of(RUNNABLE))
def test_each_dag_that_needs_nothing_runs(empty_home, tmp_path, source):
    assert [dag.test().state for dag in load(source, tmp_path)] == ["success"]


@pytest.mark.parametrize("source", python_of(sorted(PAGES.keys() - {*WALKS, *RUNNABLE, *TESTED_ELSEWHERE})))
def test_each_other_dag_loads(empty_home, tmp_path, source):
    assert load(source, tmp_path)


@pytest.mark.parametrize("source", python_of(["docs/testing.md"]))
def test_the_tests_that_are_shown_pass(empty_home, dag_kit, tmp_path, monkeypatch, source):
    (tmp_path / "shown.py").write_text(source, "utf-8")
    monkeypatch.chdir(ROOT)

    tests = [each for name, each in runpy.run_path(tmp_path / "shown.py").items() if name.startswith("test_")]

    assert tests
    for test in tests:
        test(dag_kit)


def verbs(group):
    return {name: group.get_command(None, name) for name in group.list_commands(None)}


def commands_in(page):
    """The words after `windward`, which running text may leave out before a verb that has more words."""
    code = "\n".join(blocks(page, "sh", "console", "text", "")).replace("\\\n", " ")
    found = re.findall(r"(?m)(?:^ *|\$ |\$\()windward ([^\n)|>]+)", code)
    for span in re.findall(r"`([^`]+)`", BLOCK.sub("", PAGES[page])):
        first, _, rest = span.replace("\n", " ").partition(" ")
        if rest and (first == "windward" or (first in cli.list_commands(None) and not rest.startswith("="))):
            found.append(rest if first == "windward" else span)
    return [shlex.split(each, comments=True) for each in found]


def is_understood(words):
    command, words = cli, list(words)
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        if not (command := command.get_command(None, words.pop(0))):
            return False
    options = {name for each in command.params for name in (*each.opts, *each.secondary_opts)} | {"--help"}
    return all(word.partition("=")[0] in options for word in words if re.match(r"--?[A-Za-z]", word))


def test_every_command_that_is_shown_has_its_name_and_its_options():
    shown = [(page, words) for page in PAGES for words in commands_in(page)]

    assert len(shown) > 100
    assert not any(map(is_understood, [["dog"], ["dags", "lost"], ["dags", "list", "--lost"]]))
    assert [(page, words) for page, words in shown if not is_understood(words)] == []


def test_every_command_is_in_the_reference():
    cells = re.findall(r"(?m)^\| (`.*?) \|", PAGES["docs/cli.md"])
    for name, command in verbs(cli).items():
        listed = " ".join(cell for cell in cells if re.match(rf"`{name}\b", cell))
        assert listed, name
        for verb in verbs(command) if isinstance(command, click.Group) else ():
            assert re.search(rf"`({name} )?{verb}[ `]", listed), f"{name} {verb}"


@pytest.mark.parametrize(
    ("module", "names"), [("windward", exported_by_windward()), ("windward.testing", testing.__all__)]
)
def test_every_exported_name_is_in_the_python_reference(module, names):
    section = PAGES["docs/python.md"].partition(f"\n## `{module}`\n")[2].partition("\n## ")[0]

    assert names
    assert [name for name in names if f"`{name}`" not in section] == []


def test_every_setting_is_in_the_reference_with_its_default():
    listed, section = {}, None
    table = PAGES["docs/settings.md"].partition("| Section |")[2].partition("\n\n")[0]
    for row in table.splitlines()[2:]:
        first, keys, default = (cell.strip() for cell in row.split("|")[1:4])
        section = first.strip("`") or section
        listed |= {(section, key): default for key in re.findall(r"`(\w+)`", keys)}

    for section in msgspec.structs.fields(Settings)[1:]:
        for key, default in msgspec.structs.asdict(section.default).items():
            shown = listed[section.name, key]
            if default not in (None, "") and re.fullmatch(r"(`[^`]+`(, )?)+", shown):
                assert f"`{default}`" in shown, key


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.+)", BLOCK.sub("", path.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page, text in PAGES.items():
        for link, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', text):
            target = (ROOT / page).parent / link if link else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, link, anchor))
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]


def test_every_source_path_in_the_docs_exists():
    paths = {path for text in PAGES.values() for path in re.findall(r"`((?:src|tests)/[\w./]+\.\w+)`", text)}

    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_test_in_the_list_of_faults_exists():
    folder = ROOT / "tests/system/faults"
    listed = re.findall(r"`(?:([\w./]+\.py)::)?(test_\w+)`", (folder / "README.md").read_text("utf-8"))
    missing, source = [], ""
    for file, name in listed:
        if file:
            source = (folder / file).read_text("utf-8")
        if f"def {name}(" not in source:
            missing.append(name)

    assert listed
    assert missing == []
