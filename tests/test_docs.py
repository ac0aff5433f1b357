"""The docs, the example policies and the schema say what the code does.

A ```yaml block is a policy unless it is a Kubernetes, Compose or Prometheus file, which its
top-level keys give away. A fragment is a policy without an upstream, or only the keys of
`defaults`. A block that is meant to be faulty, or is none of these, needs another fence.
"""

import json
import re
import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml

from proxy.config import keys, load_policy, parse_policy
from proxy.config.display import as_data, field_of, one_line
from proxy.config.schema import policy_schema
from proxy.config.shapes import Block
from proxy.policy import settings

ROOT = Path(__file__).parent.parent
REFERENCE = (ROOT / "docs/policy.md").read_text()
POLICY_FILES = sorted((ROOT / "config").rglob("*.yaml"))
FOREIGN_KEYS = {
    *("apiVersion", "kind", "metadata", "spec", "containers", "initContainers", "volumes", "env"),
    *("groups", "scrape_configs"),
}
SCHEMA = jsonschema.Draft7Validator(policy_schema())


def examples():
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        text = page.read_text()
        for block in re.finditer(r"^ *```ya?ml\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
            example = textwrap.dedent(block[1])
            top_level = set(re.findall(r"^(\w+):", example, re.MULTILINE))
            if top_level & FOREIGN_KEYS or re.search(r"^ +(image|build):", example, re.MULTILINE):
                continue
            if top_level <= keys.POLICY.keys.keys():
                example = "defaults:\n" + textwrap.indent(example, "  ")
                example += "deliveries: {store: deliveries.db}\n"
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(example, id=f"{page.name}:{line}")


def environment_for(text):
    """A value for each variable that has no default. This one also passes as a signing secret."""
    names = re.findall(r"\$\{(\w+)\}", text)
    values = {name: "http://app" if "URL" in name else "whsec_c2VjcmV0" for name in names}
    return values | {"DATABASE_URL": "postgresql://db/app"}


@pytest.mark.parametrize("example", list(examples()))
def test_every_example_in_the_docs_loads(example, tmp_path):
    example, tls_files = re.subn(
        r"\b((?:ca|client_ca|cert|key)_file): [^\s,}]+", r"\1: tls.pem", example
    )
    if tls_files:
        (tmp_path / "tls.pem").touch()
    loaded = parse_policy(
        example.encode(),
        str(tmp_path / "example.yaml"),
        environ=environment_for(example),
        assumed_upstream="http://app",
    )
    assert loaded.routes or loaded.tcp or loaded.deliveries.endpoints
    SCHEMA.validate(yaml.safe_load(example))


@pytest.mark.parametrize("path", POLICY_FILES, ids=lambda path: path.name)
def test_every_policy_in_config_loads_and_fits_the_schema(path):
    assert load_policy(str(path), environ=environment_for(path.read_text())).routes
    SCHEMA.validate(yaml.safe_load(path.read_text()))


def test_the_schema_file_is_what_the_schema_command_prints():
    written = json.loads((ROOT / "config/policy.schema.json").read_text())
    assert written == policy_schema(), "run: retry-proxy schema > config/policy.schema.json"


def defaults_of(block, owner, parents="", skipped=()):
    """Each key that is not just a block of further keys, with its default as the docs write it."""
    for name, key in block.keys.items():
        value = field_of(name, key, owner)
        if name in skipped:
            continue
        if isinstance(key.shape, Block) and key.shape not in (keys.UPSTREAM, keys.POLICY):
            if key.shape is keys.LISTEN:
                yield name, str(value)
            elif key.shape.shorthand:
                yield parents + name, ""
            inner = settings.FixedFallback() if name == "fallback" else value or key.shape.default
            yield from defaults_of(key.shape, inner, f"{parents}{name}.")
        elif name in ("url", "routes", "name") or value in (b"", ""):
            yield parents + name, ""
        else:
            data = as_data(key.shape, value)
            yield parents + name, "" if data in (None, {}) else one_line(data)


@pytest.mark.parametrize(
    ("heading", "block", "owner", "skipped"),
    [
        ("Top level", keys.FILE, settings.Settings((), ()), ()),
        ("Upstreams", keys.UPSTREAM, settings.Upstream("", ()), ()),
        ("Services", keys.SERVICE, None, keys.UPSTREAM.keys),
        ("Routes", keys.ROUTE, settings.Route(""), keys.POLICY.keys),
        ("Policy keys", keys.POLICY, settings.Policy(), ()),
        ("TCP services", keys.TCP, settings.TcpService(None, None), ()),
        ("Conditions", keys.WHEN, settings.Condition(), ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_reference_lists_every_key_with_its_default(heading, block, owner, skipped):
    section = REFERENCE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    listed = dict(re.findall(r"^\| `([\w.]+)` \| (?:`(.*?)` )?\|", section, re.MULTILINE))
    assert listed == dict(defaults_of(block, owner, skipped=skipped))


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\(([^:#)]*)#?([^:)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
