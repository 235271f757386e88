"""The kernels compile, and the core set keeps its main loops in registers."""

import pytest

from tests.kernels import spills
from torch_hopper.aot import resources, store, toolchain
from torch_hopper.specs.gemm.compositions import activated, dense
from torch_hopper.specs.gemm.kernels import SplitSum


@pytest.mark.compiler
def test_nothing_spills():
    """It compiles the kernels that changed. `python -m tests.kernels.spills` renews the record."""
    assert spills.over_their_limit(spills.unrecorded(spills.limits())) == {}


@pytest.mark.compiler
def test_only_a_kernel_that_passed_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr(spills, "RECORD", tmp_path / "record")
    monkeypatch.setattr(resources, "read", lambda _: resources.Resources(32, spilled_bytes=8))
    passing, failing = SplitSum("float16"), SplitSum("bfloat16")
    limits = {passing: 8, failing: 0}
    assert spills.renew(limits) == {failing: 8}
    assert spills.unrecorded(limits) == {failing: 0}
    assert spills.unrecorded({passing: 4}) == {passing: 4}
    monkeypatch.setattr(toolchain, "installed_compiler_version", lambda: "5.0")
    assert spills.unrecorded(limits) == limits


def test_a_digest_follows_the_code_that_a_kernel_reaches(monkeypatch):
    plain, gated = dense("bfloat16", "bfloat16"), activated("bfloat16", "swiglu")
    limits = dict.fromkeys([plain, gated, SplitSum("float16")], 0)
    before, code_digest = spills.digests(limits), spills.code_digest

    def changed_by(source):
        edited = store.PACKAGE / source
        assert edited.exists()
        monkeypatch.setattr(spills, "code_digest", lambda x: "" if x == edited else code_digest(x))
        return [digest != before[spec] for spec, digest in spills.digests(limits).items()]

    assert changed_by("kernels/gemm/steps/activation.py") == [False, True, False]
    assert changed_by("kernels/gemm/gemm.py") == [True, True, False]
    assert changed_by("kernels/common/ptx.py") == changed_by("aot/worker.py") == [True] * 3
    assert changed_by("specs/gemm/tilings.py") == [True] * 3
    assert changed_by("specs/gemm/rules.py") == changed_by("kernels/norm/rows.py") == [False] * 3


def test_a_digest_ignores_comments_and_docstrings_alone(tmp_path):
    def digest_of(code):
        (tmp_path / "a.py").write_text(code)
        return spills.code_digest.__wrapped__(tmp_path / "a.py")

    assert digest_of('"""One."""\nx = f"{1:>{y}}"  # two\n"three"') == digest_of("x=f'{1:>{y}}'")
    values = "0", "0.0", "False", "None", "''", "[]", "[[], 1]", "[[1]]", "a[1:]", "a[:1]"
    assert len({digest_of(f"x = {value}") for value in values}) == len(values)
