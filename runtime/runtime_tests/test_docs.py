"""The reference names exactly the public surface, and the docs' links and examples work."""

import re
from pathlib import Path

import pytest
import yaml

from runtime_tests.stack import sim
from warmroute.cli.arguments import build_parser
from warmroute.frontend.openai.chat_body import ChatBody
from warmroute.frontend.openai.completion_body import CompletionBody
from warmroute.frontend.openai.tokenization import DetokenizeBody, TokenizeBody
from warmroute.frontend.openai.unsupported import UNSUPPORTED
from warmroute.spec.crd import custom_resource_definition
from warmroute.spec.validation import parse_spec
from warmroute.worker.metrics import WorkerMetrics

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def section(title):
    return (ROOT / "docs/reference.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def first_column(title):
    return {name for cell in re.findall(r"^\| (`.*?) \|", section(title), re.M) for name in re.findall("`(.*?)`", cell)}


def test_it_names_every_field():
    root = custom_resource_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    fields = {
        f"{name}.{inner}".rstrip(".")
        for name, schema in root["spec"]["properties"].items()
        for inner in schema.get("properties", [""])
    }

    assert first_column("LLMDeployment") == fields | {"Ready", "Progressing", "Degraded"}
    assert [name for name in root["status"]["properties"] if f"`{name}`" not in section("LLMDeployment")] == []


def test_it_names_every_chart_value():
    values = yaml.safe_load((ROOT / "charts/warmroute/values.yaml").read_text())
    names = {
        f"{name}.{inner}".rstrip(".")
        for name, value in values.items()
        for inner in (value if isinstance(value, dict) else [""])
    }

    assert first_column("Chart values") == names


def test_it_names_every_flag():
    # The pages of these two have their flags, and tests of their own.
    commands = [command for name, command in build_parser()[1].items() if name not in ("status", "bench")]
    flags = {flag for command in commands for flag in command.flags}

    assert {name for name in first_column("Command line") if name.startswith("--")} == flags


def test_the_api_page_names_every_parameter_that_is_served_or_refused():
    names = [name for body in (ChatBody, CompletionBody, TokenizeBody, DetokenizeBody) for name in body.model_fields]
    page = (ROOT / "docs/api.md").read_text()

    assert [name for name in (*names, *UNSUPPORTED) if f"`{name}`" not in page] == []


async def test_it_names_every_metric(stack):
    worker = await stack.add_worker(sim())
    families = [*stack.metrics.collect(), *WorkerMetrics(worker, "m").collect()]

    assert first_column("Metrics") == {family.name + "_total" * (family.type == "counter") for family in families}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_resources_are_valid(page):
    text = page.read_text()

    assert [link for link in re.findall(r"\]\(([^):#]+)[)#]", text) if not (page.parent / link).exists()] == []
    for target, anchor in re.findall(r"\]\(([^):#]*)#([^)]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for block in re.findall(r"```yaml\n(apiVersion: warmroute.*?)```", text, re.S):
        assert parse_spec(yaml.safe_load(block)["spec"]).model
