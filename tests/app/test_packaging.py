import re
import tomllib
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from packaging.requirements import Requirement

from proxy import __version__
from proxy.cli import main
from proxy.config import load_policy

ROOT = Path(__file__).parents[2]
KUBERNETES = ROOT / "deploy/kubernetes"
POLICIES = sorted((ROOT / "deploy").rglob("policy.yaml"))
IN_THE_IMAGE = {"RETRY_PROXY_DEFAULT_HOST": "::"}


def pod_of(file):
    return yaml.safe_load((KUBERNETES / file).read_text())["spec"]["template"]["spec"]


@pytest.mark.parametrize("policy", POLICIES, ids=lambda path: str(path.parent.relative_to(ROOT)))
def test_each_deployed_policy_passes_check(policy):
    secrets = dict.fromkeys(re.findall(r"\$\{(\w+)\}", policy.read_text()), "whsec_" + "A" * 32)
    result = CliRunner().invoke(main, ["check", str(policy)], env=IN_THE_IMAGE | secrets)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("base", ["inbound", "outbound"])
def test_the_sidecar_fits_its_policy(base):
    policy = load_policy(str(KUBERNETES / base / "policy.yaml"), environ=IN_THE_IMAGE)
    sidecar = pod_of("sidecar/sidecar.yaml")["initContainers"][0]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert str(policy.admin) == f"[::]:{sidecar[probe]['httpGet']['port']}"
    drain = policy.shutdown.delay + policy.shutdown.grace
    assert drain < pod_of(f"{base}/deployment.yaml")["terminationGracePeriodSeconds"]


def test_the_sidecar_leaves_the_apps_annotations_alone_and_names_its_port():
    patch = yaml.safe_load((KUBERNETES / "sidecar/sidecar.yaml").read_text())
    assert "metadata" not in patch["spec"]["template"]
    (port,) = pod_of("sidecar/sidecar.yaml")["initContainers"][0]["ports"]
    assert f"regex: {port['name']}," in (ROOT / "docs/kubernetes.md").read_text()


def test_the_inbound_app_outlasts_the_drain():
    shutdown = load_policy(str(KUBERNETES / "inbound/policy.yaml")).shutdown
    app = pod_of("inbound/deployment.yaml")["containers"][0]
    assert app["lifecycle"]["preStop"]["sleep"]["seconds"] >= shutdown.delay + shutdown.grace


def test_the_webhooks_service_fits_its_policy_and_stores_nothing_in_its_pod():
    pod = pod_of("webhooks/deployment.yaml")
    (proxy,) = pod["containers"]
    secrets = {each["name"] for each in proxy["env"] if "secretKeyRef" in each.get("valueFrom", {})}
    environ = IN_THE_IMAGE | dict.fromkeys(secrets, "postgresql://db/app")
    policy = load_policy(str(KUBERNETES / "webhooks/policy.yaml"), environ=environ)
    assert secrets == {"DATABASE_URL", "API_TOKEN"}
    assert policy.deliveries.endpoints and not policy.deliveries.endpoints.allow_networks
    assert str(policy.admin) == f"[::]:{proxy['ports'][0]['containerPort']}"
    assert policy.shutdown.delay + policy.shutdown.grace < pod["terminationGracePeriodSeconds"]
    assert all("configMap" in each for each in pod["volumes"])


def test_the_webhooks_compose_file_gives_its_policy_what_it_needs():
    folder = ROOT / "deploy/compose/webhooks"
    proxy = yaml.safe_load((folder / "compose.yaml").read_text())["services"]["proxy"]
    environ = {name: re.sub(r"\$\{.*?\}", "x", text) for name, text in proxy["environment"].items()}
    policy = load_policy(str(folder / "policy.yaml"), environ=IN_THE_IMAGE | environ)
    assert policy.deliveries.store.startswith("postgresql://") and "volumes" not in proxy
    assert proxy["ports"] == [f"127.0.0.1:9901:{policy.admin.port}"]
    assert (folder / proxy["build"]).resolve() == ROOT.resolve()


def test_the_manifests_name_this_version():
    texts = (file.read_text() for file in KUBERNETES.rglob("*.yaml"))
    assert set(re.findall(r"image: retry-proxy:(\S+)", "".join(texts))) == {__version__}


def test_the_image_pins_a_fitting_version_of_each_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.M))
    extras = project["optional-dependencies"]
    for line in project["dependencies"] + extras["otel"] + extras["postgres"]:
        wanted = Requirement(line)
        pin = pins.get(re.sub(r"[._]", "-", wanted.name.lower()))
        assert pin and pin in wanted.specifier, f"{line}: run `make pins`"
