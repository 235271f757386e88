"""Programs written against the release keep working, and what it stored opens whole."""

import importlib
import json

import pytest
import torch

from tests.released.snapshot import FOLDER, Model, parameters, run_samples, schemas
from torch_hopper.aot import kernel_list

INTERFACE = json.loads((FOLDER / "interface.json").read_text())
SCHEMAS = list(map(torch._C.parse_schema, (FOLDER / "schemas.txt").read_text().splitlines()))


@pytest.mark.parametrize("path", INTERFACE)
def test_a_name_takes_what_it_took(path):
    module, name = path.split(":")
    now = parameters(getattr(importlib.import_module(module), name)) or []
    named = [entry for entry in INTERFACE[path] or [] if not entry[1].startswith("VAR_")]
    positional = [entry for entry in named if entry[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    assert all(defaults[name] == default for name, _, default in named)
    if len(named) == len(INTERFACE[path] or []):
        assert all(entry[2] is not None for entry in now if entry[0] not in [n for n, *_ in named])


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.name)
def test_an_op_takes_what_it_took(schema):
    assert schemas()[schema.name].is_backward_compatible_with(schema)


@pytest.mark.parametrize("stored", ["model.pt", "program.pt2", "decomposed.pt2"])
def test_a_stored_model_gives_its_result(stored):
    saved = torch.load(FOLDER / "model.pt")
    model = Model() if stored == "model.pt" else torch.export.load(FOLDER / stored).module()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["x"]), saved["out"])


def test_a_kernel_list_still_builds_all_that_its_run_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    run_samples()
    listed = kernel_list.read(FOLDER / "kernels.jsonl")
    built = {relative for spec in listed for relative in spec.variants()}
    assert set(kernel_list.read(tmp_path / "list")) - built == set()
