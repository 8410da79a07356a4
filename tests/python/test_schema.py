"""`recipe schema` accepts the recipes that the compiler does, and refuses their mistakes."""

import json
from pathlib import Path

import jsonschema
import pytest
import tomllib
from recipe_optim import _native

ROOT = Path(__file__).parents[2]
ADAMW = '[optimizer]\nrule = "adamw"\n'


@pytest.fixture
def command(capfd):
    def run(*arguments):
        code = _native.main(["recipe", *map(str, arguments)], None)
        return json.loads(capfd.readouterr().out) if code == 0 else None

    return run


@pytest.fixture
def validator(command):
    schema = command("schema")
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_recipes_fit_as_written_and_with_all_their_defaults(command, validator):
    paths = list(ROOT.glob("recipes/*.toml"))
    assert len(paths) > 10
    for path in paths:
        validator.validate(tomllib.loads(path.read_text()))
        validator.validate(command("check", path, "--json")["recipe"])


def test_a_rule_of_ones_own_may_have_any_keys(validator):
    validator.validate({"optimizer": {"rule": "mine.rule", "gamma": 2}, "clip": {"source": "clip ...", "at": "1/3"}})


def test_its_defaults_are_the_compilers(command, validator, tmp_path):
    (path := tmp_path / "plain.toml").write_text("scaler = true\n" + ADAMW)
    resolved = command("check", path, "--json")["recipe"]
    # It shows only when it is off.
    resolved["precision"].setdefault("casts", True)
    for table in ("precision", "scaler", "step"):
        keys = validator.schema["properties"][table]["properties"]
        named = {key: validator.schema["definitions"][key] if "$ref" in own else own for key, own in keys.items()}
        assert {key: own["default"] for key, own in named.items()} == resolved[table]


@pytest.mark.parametrize(
    "text",
    [
        "[scaler]",
        '[optimizer]\nrule = "adamv"',
        ADAMW + "momentum = 0.9",
        ADAMW + "beta2 = 1",
        ADAMW + "betas = [0.9, 1.5]",
        ADAMW + "betas = [0.9, 0.9, 0.9]",
        ADAMW + "eps = 0",
        ADAMW + '[clip]\nrule = "cosine"',
        ADAMW + '[precision]\nstate = "int2"',
        ADAMW + "[scaler]\nbackoff = 2",
        ADAMW + "[scaler]\ngrowth_interval = 0.5",
        ADAMW + "[scalar]",
        ADAMW + "[[group]]\nlr_scale = 2",
    ],
)
def test_both_refuse_a_mistake(command, validator, tmp_path, text):
    (path := tmp_path / "wrong.toml").write_text(text)
    assert command("check", path, "--json") is None
    assert not validator.is_valid(tomllib.loads(text))
