"""Kernel lists, as editors save them and as people get them wrong."""

import json

import pytest

from torch_hopper.aot import kernel_list, store
from torch_hopper.migrations import kernel_lists as migrations
from torch_hopper.specs.attention.kernels import AttentionMerge
from torch_hopper.specs.gemm.compositions import dense
from torch_hopper.specs.gemm.kernels import SplitSum
from torch_hopper.specs.norm.kernels import NormForward

SPEC, NORM = SplitSum("float16"), NormForward("bfloat16", "bfloat16")
FIRST = '{"version": 1, "kind": "fmha_merge", "dtype": "float16"}'
SECOND = FIRST.replace("float16", "bfloat16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\n \r\n", ""], ids=repr)
def test_lists_read_and_grow_however_they_were_saved(tmp_path, monkeypatch, encoding, mark, end):
    path, saved = tmp_path / "list", f"{mark}{FIRST}{end}{mark}{SECOND}{end}"
    path.write_bytes(saved.encode(encoding))
    specs = [AttentionMerge("float16"), AttentionMerge("bfloat16")]
    assert kernel_list.read(path) == specs
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(path))
    kernel_list.record(SPEC)
    kernel_list.record(NORM)
    assert kernel_list.read(path) == [*specs, SPEC, NORM]
    text = path.read_bytes().decode(encoding)
    assert text.startswith(saved)
    assert [kernel_list.decode(json.loads(x)) for x in text.splitlines()[-2:]] == [[SPEC], [NORM]]


GEMM = kernel_list.encode(dense("float16", "float16"))
OLD_GEMM = {"version": 1, "kind": "gemm"} | dict.fromkeys(
    ("a_dtype", "b_dtype", "out_dtype"), "float16"
)
MERGE = json.loads(FIRST)


def attention(**change):
    sizes = {"dtype": "float16", "head_dim": 64, "value_dim": 64}
    return {"version": 2, "kind": "fmha_forward", **sizes, "score_changes": [change]}


def scored(program):
    return attention(part="ScoreFunction", program=program)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "must be one JSON object.*column 2"),
        ("# a title", "must be one JSON object.*# a title"),
        ([MERGE], "must be a JSON object, and not list"),
        (MERGE | {"version": 3}, "version is 3"),
        (MERGE | {"kind": "fft"}, "kind is 'fft'"),
        (MERGE | {"kind": ["gemm"]}, r"kind is \['gemm'\]"),
        (MERGE | {"dtype": "int8"}, "dtype is 'int8'"),
        (MERGE | {"colour": 1}, "field of AttentionMerge is 'colour'"),
        (MERGE | {"splits": 2}, "field of AttentionMerge is 'splits'"),
        ({"version": 2, "kind": "fmha_merge"}, "needs the field 'dtype'"),
        (GEMM | {"a": {"part": "Magic"}}, "part is 'Magic'"),
        (GEMM | {"epilogue": 3}, r"epilogue is 3, but must be of type tuple\[Step"),
        (GEMM | {"tile": "1x1"}, "its tile must be one of"),
        (OLD_GEMM | {"grouping": "all"}, "grouping is 'all'"),
        (OLD_GEMM | {"activation": []}, r"name is \(?\[\]"),
        (scored(""), "'' is no operation"),
        (scored("float score;"), "'' is no operation"),
        (scored("float score; float neg x"), "float neg x"),
        (scored("float score; float load=x.float32"), "float load=x.float32"),
        (scored("float score; float constant=x; float add 0 1"), "float constant=x"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    (tmp_path / "list").write_text(
        f"{FIRST}\n{line if isinstance(line, str) else json.dumps(line)}"
    )
    with pytest.raises(store.KernelError, match=f"list, line 2: .*{cause}"):
        kernel_list.read(tmp_path / "list")


@pytest.mark.parametrize("data", [b"", b" \n", "".encode("utf-16")], ids=repr)
def test_an_empty_list_is_reported_and_can_grow(tmp_path, monkeypatch, data):
    path = tmp_path / "list"
    path.write_bytes(data)
    with pytest.raises(store.KernelError, match="lists no kernels"):
        kernel_list.read(path)
    monkeypatch.setenv("TORCH_HOPPER_RECORD", str(path))
    kernel_list.record(SPEC)
    assert kernel_list.read(path) == [SPEC]


def test_a_renamed_part_or_field_is_read_by_its_old_name(monkeypatch):
    monkeypatch.setitem(migrations.RENAMED_PARTS, ("gemm", "Keep"), "Store")
    monkeypatch.setitem(migrations.RENAMED_FIELDS, ("Store", "format"), "dtype")
    epilogue = [*GEMM["epilogue"][:-1], {"part": "Keep", "format": "float16"}]
    assert kernel_list.decode(GEMM | {"epilogue": epilogue}) == [dense("float16", "float16")]
