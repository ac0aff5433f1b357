import json

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from proxy.cli import main


@pytest.fixture(scope="module")
def schema():
    return jsonschema.Draft7Validator(json.loads(CliRunner().invoke(main, ["schema"]).output))


def test_it_is_a_valid_schema_with_the_defaults(schema):
    schema.check_schema(schema.schema)
    assert schema.schema["definitions"]["retry"]["properties"]["max_retries"]["default"] == 5


@pytest.mark.parametrize(
    "keys",
    [
        "retry: off, bulkhead: on, hedge: {after: p99}, rate_limit: 100/s, budget: ",
        "retry: {max_retries: '${N}', statuses: [5xx, '429', 408], idempotent_methods: get}",
        "retry: {when: {status: 403, wait: 1s}, unless: []}, backoff: {jitter: Full}",
        "timeout: {connect: 0, total: 1m30s, idle: off}",
    ],
)
def test_it_accepts_the_loose_forms_that_the_loader_does(schema, keys):
    assert schema.is_valid(yaml.safe_load(f"{{upstream: ['http://a'], defaults: {{{keys}}}}}"))


@pytest.mark.parametrize(
    "keys",
    [
        "retry: {max_retires: 1}",
        "retry: {statuses: [700]}",
        "retry: {when: [{stat: 1}]}",
        "backoff: {jitter: fll}",
        "timeout: {total: 5}",
        "timeout: 5s",
    ],
)
def test_it_rejects_what_an_editor_should_underline(schema, keys):
    assert not schema.is_valid(yaml.safe_load(f"routes: [{{{keys}}}]"))
