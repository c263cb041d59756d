"""On every page, the links lead somewhere, and the examples and the names are ones that the product takes."""

import ast
import re
import shlex
from textwrap import dedent

import pytest
import yaml

from runtime_tests.support.manual import PAGES, ROOT, rows_by_name
from runtime_tests.support.source import syntax_nodes
from warmroute.cli.arguments import parse_arguments
from warmroute.spec.validation import parse_gateway_spec, parse_spec

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return [dedent(block) for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", page.read_text(), flags=re.S), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@every_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text())
    places = [(page.parent / (target or page.name), anchor) for target, anchor in links]

    assert [path for path, _ in places if not path.exists()] == []
    assert [f"{path.name}#{anchor}" for path, anchor in places if anchor and anchor not in anchors(path)] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / target for target in re.findall(r"\]\(([^):#]+)", index.read_text())}

    assert set(index.parent.rglob("*.md")) - listed == {index}


@every_page
def test_yaml_is_a_valid_resource_or_a_true_copy_of_the_example_that_it_names(page):
    for block in blocks(page, "yaml"):
        resource = yaml.safe_load(block)
        if named := re.match(r"# (examples/\S+)\n", block):
            assert resource == yaml.safe_load((ROOT / named[1]).read_text())
            continue
        is_gateway = resource.get("kind") == "LLMGateway"
        assert parse_gateway_spec(resource["spec"]) if is_gateway else parse_spec({"model": "m"} | resource["spec"])


@every_page
def test_commands_parse_and_their_examples_exist(page):
    shell = "".join(blocks(page, "sh")).replace("\\\n", "")

    for arguments in re.findall(r"(?:^|\| )warmroute (.*?)(?: > .*)?$", shell, re.M):
        parse_arguments(shlex.split(arguments, comments=True))
    assert [path for path in re.findall(r"\bexamples/[\w./-]*\w", page.read_text()) if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("examples/scalers/*"))], ids=lambda page: page.name)
def test_metrics_are_those_of_the_reference(page):
    # The last two are a target label and a package.
    known = {*rows_by_name("reference.md", "Metrics", "Series"), "warmroute_dev_deployment", "warmroute_operator"}
    for title in ("The gateway's metrics", "The operator's metrics"):
        known |= {*rows_by_name("reference.md", title, "Series")}

    assert set(re.findall(r"\bwarmroute_\w+", page.read_text())) - known == set()


def test_every_class_of_the_source_says_what_it_is():
    nodes = syntax_nodes("runtime/warmroute", "operator/warmroute_operator")

    assert [node.name for node in nodes if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)] == []
