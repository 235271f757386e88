"""Programs written against a release keep working, and what it stored opens whole."""

import importlib
import json
from importlib import metadata
from itertools import product
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from packaging.version import Version

import torch_hopper
from tests.released import models
from tests.released.snapshot import parameters, run_samples, schemas
from torch_hopper.aot import kernel_list

HERE = Path(__file__).parent
FIRST, SECOND = RELEASES = HERE / "d71064b", HERE / "c854ed2"


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def each_stored(*patterns):
    return each(
        sorted(x for folder, name in product(RELEASES, patterns) for x in folder.glob(name))
    )


def transformers_version():
    """Of the pickles: the newest that is not newer than the one installed."""
    pinned = [Version(path.name) for path in SECOND.glob("pickles/*") if path.is_dir()]
    return max(filter(Version(metadata.version("transformers")).__ge__, pinned))


def assert_same_to_rounding(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].shape == value.shape, name
        assert (found[name].double() - value.double()).norm() <= 0.02 * value.double().norm(), name


@pytest.mark.parametrize(
    ("path", "then"),
    [
        pytest.param(path, then, id=f"{release.name}-{path}")
        for release in RELEASES
        for path, then in json.loads((release / "interface.json").read_text()).items()
    ],
)
def test_a_name_takes_what_it_took(path, then):
    module, name = path.split(":")
    now = parameters(attrgetter(name)(importlib.import_module(module))) or []
    named = [entry for entry in then or [] if not entry[1].startswith("VAR_")]
    positional = [entry for entry in named if entry[1] != "KEYWORD_ONLY"]
    assert now[: len(positional)] == positional
    defaults = {name: default for name, _, default in now}
    assert all(defaults[name] == default for name, _, default in named)
    if len(named) == len(then or []):
        assert all(entry[2] is not None for entry in now if entry[0] not in [n for n, *_ in named])


@each_stored("schemas.txt")
def test_every_op_takes_what_it_took(path):
    now, then = schemas(), map(torch._C.parse_schema, path.read_text().splitlines())
    broken = [
        str(schema)
        for schema in then
        if not (schema.name in now and now[schema.name].is_backward_compatible_with(schema))
    ]
    assert broken == []


@pytest.mark.parametrize("stored", ["model.pt", "program.pt2", "decomposed.pt2"])
def test_a_stored_model_gives_its_result(stored):
    saved = torch.load(FIRST / "model.pt")
    model = models.Model() if stored == "model.pt" else torch.export.load(FIRST / stored).module()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["x"]), saved["out"])


@each_stored("pickles/*.pt", f"pickles/{transformers_version()}/*.pt")
def test_a_pickled_model_trains_and_infers_as_it_did(path):
    importlib.import_module("torch_hopper.integrations.transformers").register()
    stored = torch.load(path, weights_only=False)
    assert_same_to_rounding(models.results(stored["model"], stored["tokens"]), stored["results"])


@each_stored("programs/*.pt2")
def test_an_exported_model_gives_its_loss_and_logits(path):
    stored = torch.load(path.with_name("results.pt"))
    found = torch.export.load(path).module()(stored["tokens"])
    assert_same_to_rounding(dict(enumerate(found)), dict(enumerate(stored["results"][path.stem])))


@pytest.mark.parametrize("form", ["state", "optimizer"])
def test_muon_resumes(form):
    stored = torch.load(SECOND / "muon.pt", weights_only=False)
    weights, optimizer = stored["weights"], stored["optimizer"]
    if form == "state":
        optimizer = torch_hopper.optim.Muon([{"params": [weight]} for weight in weights])
        optimizer.load_state_dict(stored["state"])
    for weight, gradient in zip(weights, stored["gradients"], strict=True):
        weight.grad = gradient
    optimizer.step()
    torch.testing.assert_close(weights, torch.load(SECOND / "muon_stepped.pt"))


@each(RELEASES)
def test_a_kernel_list_still_builds_all_that_its_run_needs(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(tmp_path / "list"))
    run_samples(path)
    listed = kernel_list.read(path / "kernels.jsonl")
    built = {variant for spec in listed for variant in spec.variants()}
    assert set(kernel_list.read(tmp_path / "list")) - built == set()


@each_stored("every_part.jsonl")
def test_every_kind_and_part_of_a_kernel_list_is_read(path):
    """Entries that differ only in their tile may become one."""
    entries = {repr(json.loads(line) | {"tile": None}) for line in path.read_text().splitlines()}
    assert len(kernel_list.read(path)) >= len(entries)
