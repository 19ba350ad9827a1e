"""The manual says nothing that the product would refuse."""

import json
import re
import shlex
from contextlib import nullcontext

import pytest
import typer
import yaml

from gpuslice.cli.main import app
from gpuslice.sandbox import chart
from tests.docs.pages import OFFLINE, PAGES, TOP, Page

each_page = pytest.mark.parametrize("page", PAGES, ids=str)


def commands_of(page, program):
    """The words after `program`, in the page's shell blocks, run or not, and in its code spans."""
    text = "".join(each.commands for each in page.blocks("sh", "console"))
    lines = text.replace("\\\n", " ").splitlines()
    for line in [*lines, *re.findall(r"`([^`\n]+)`", page.prose)]:
        for found in re.findall(rf"(?:^|sudo |kubectl |bin/|[;|&(] ?){program} ([^;|&)<>]*)", line.strip()):
            lexer = shlex.shlex(found, posix=False)
            lexer.whitespace_split, lexer.quotes = True, ""
            yield list(lexer)


def slips_in(words):
    command = typer.main.get_command(app)
    known = {"--help"}
    for word in words:
        known |= {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
        if word == "--":
            return
        if word.startswith("-") and word != "-":
            if word.partition("=")[0] not in known:
                yield word
        elif hasattr(command, "list_commands") and re.fullmatch("[a-z]+", word):
            command = command.get_command(None, word)
            if command is None:
                yield word
                return


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", Page(path).prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def leads_somewhere(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_a_misspelt_command_or_flag_would_be_found():
    assert list(slips_in(["simulate", "pak"])) == ["pak"]
    assert list(slips_in(["simulate", "pack", "--load", "1", "--lode=1"])) == ["--lode=1"]


@each_page
def test_its_commands_flags_and_make_targets_exist(page):
    assert [(words, slip) for words in commands_of(page, "gpuslice") for slip in slips_in(words)] == []
    targets = re.findall(r"^([\w-]+):", (TOP / "Makefile").read_text(), re.MULTILINE)
    assert {words[0] for words in commands_of(page, "make") if "=" not in words[0]} <= set(targets)


@each_page
def test_the_helm_values_that_it_sets_exist(page):
    schema = json.loads((chart.chart_directory() / "values.schema.json").read_text())
    for words in commands_of(page, "helm"):
        if any("helm/gpuslice" in word for word in words):
            for name in re.findall(r"--set(?:-\w+)?[ =]['\"]?([\w.]+)=", " ".join(words)):
                part = schema
                for key in name.split("."):
                    assert key in part.get("properties", [key]), name
                    part = part.get("properties", {}).get(key, {})


@each_page
def test_its_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", page.prose))
    assert [link for link in links if not leads_somewhere(link, page.path)] == []


def test_the_pages_that_code_and_chart_name_exist():
    folders = ("driver", "deploy", "claims", "deviceclasses", "benchmarks")
    suffixes = {".py", ".c", ".h", ".yaml", ".json", ".tpl", ".txt"}
    files = [path for each in folders for path in (TOP / each).rglob("*") if path.suffix in suffixes]
    named = {link for path in files for link in re.findall(r"docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text())}
    assert named
    assert [link for link in sorted(named) if not leads_somewhere(link, TOP / "README.md")] == []


@pytest.mark.parametrize("page", [each for each in PAGES if each.path.parent.name == "guides"], ids=str)
def test_a_guide_is_run_and_its_output_is_checked(page):
    assert any(block.script for block in page.blocks("console"))


@pytest.mark.parametrize(
    ("block", "passes"),
    [
        ("$ printf 'a (1)   b\\nc'\na (1) b\nc\n", True),
        ("$ echo pod-x7k2p Running\npod-… Running\n", True),
        ("$ echo no; false  # exits with 1\nno\n", True),
        ("$ echo pod-x7k2p Pending\npod-… Running\n", False),
        ("$ echo 1x5\n1.5\n", False),
        ("$ echo one; echo two\none\n", False),
        ("$ echo one\none\n$ echo two\nthree\n", False),
        ("$ echo no; false\nno\n", False),
    ],
)
def test_a_page_passes_only_if_its_commands_print_what_it_shows(block, passes, tmp_path):
    page = Page(tmp_path / "page.md")
    page.path.write_text(f"```console\n{block}```\n")
    with nullcontext() if passes else pytest.raises(AssertionError, match="failed"):
        page.run(tmp_path, PATIENCE="0")


def test_the_readme_lists_every_page():
    readme = (TOP / "README.md").read_text()
    assert [page for page in TOP.glob("docs/**/*.md") if f"({page.relative_to(TOP)})" not in readme] == []


@pytest.mark.cluster
def test_the_api_server_takes_their_manifests(start_plane):
    plane = start_plane(scheduler=False)
    texts = [block.text for page in PAGES for block in page.blocks("yaml")]
    documents = [each for text in texts if "apiVersion:" in text for each in yaml.safe_load_all(text)]
    objects = [each for each in documents if {"apiVersion", "kind", "metadata"} <= set(each)]
    assert objects
    for namespace in {"default", *(each["metadata"].get("namespace", "default") for each in objects)}:
        plane.create_namespace(namespace)
    stream = yaml.safe_dump_all(objects)
    with chart.local_controller(plane):  # Its webhook checks slice annotations.
        plane.kubectl("wait", "--for=condition=Established", "crd", "--all")
        plane.kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", stdin=stream)


@pytest.mark.slow
@pytest.mark.parametrize("page", [each for each in PAGES if str(each) in OFFLINE], ids=str)
def test_its_commands_work_without_a_cluster(page, tmp_path):
    assert page.script
    page.run(tmp_path)
