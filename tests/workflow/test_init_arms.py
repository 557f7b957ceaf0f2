"""`ec init` with GGUF files, adapters and pinned builds, and `ec add-arm`."""

import pytest
from gguf_support import write_gguf
from support import STANDINS, TOY_PANEL, read, toy_study

from enginecompare.base.errors import InputError
from enginecompare.changes.arms import EVERYTHING, run_changes
from enginecompare.drafts import builds, drafter
from enginecompare.drafts.arm_forms import parse_arms, settings_of
from enginecompare.drafts.drafter import Wishes
from enginecompare.protocol.bundle import load_bundle
from enginecompare.protocol.sources import CondaSource, this_platform
from enginecompare.workflow.init import init


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """It has no engine on PATH, and conda-forge is not asked."""

    def lock_package(package, version, cache_dir):
        line = f"{package}-{version or 9222}-cpu_0.conda 1000 {'0' * 64}"
        return CondaSource(kind="conda", package=package, version=version or "9222", lock={this_platform(): (line,)})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.syspath_prepend(STANDINS)
    monkeypatch.setattr(builds, "lock_package", lock_package)
    monkeypatch.setattr(builds, "install_build", lambda *_: ())
    for name, weights in {"F16": 512, "quants/Tiny-1B-Q4_0": 64, "quants/Tiny-1B-Q8_0": 128}.items():
        write_gguf(tmp_path / f"{name}.gguf", weights)


def written(tmp_path, *arms, **wishes):
    init(tmp_path / "study", Wishes(arms=parse_arms(list(arms)), **wishes))
    return load_bundle(tmp_path / "study").protocol


def pairs(protocol):
    return [comparison.pair for comparison in protocol.comparisons]


def test_a_pattern_gives_a_card_of_every_file_against_the_model(tmp_path, capsys):
    write_gguf(tmp_path / "quants/mmproj.gguf", vocab=0)
    protocol = written(tmp_path, "quants/*.gguf", model="F16.gguf")
    assert list(protocol.arms) == ["F16", "Q8_0", "Q4_0"] and pairs(protocol) == []
    assert {(arm.engine, arm.build) for arm in protocol.arms.values()} == {("llama-server", "llama.cpp-9222")}
    assert (protocol.tokenizer, protocol.llama_cpp, protocol.arms["F16"].model) == ("model", "llama.cpp-9222", "model")
    assert protocol.block_t is None and "mmproj.gguf is left out" in capsys.readouterr().err


def test_the_model_among_the_files_is_the_teacher_and_no_second_arm(tmp_path):
    protocol = written(tmp_path, "**/*.gguf", model="F16.gguf")
    assert len(protocol.arms) == 3 and len(protocol.panels["pa"].arms) == 2


def test_arms_of_one_file_differ_in_their_settings_or_their_build(tmp_path):
    file = "quants/Tiny-1B-Q8_0.gguf"
    arms = f"base=llama-server@7880:{file}", f"q4=llama-server@9222:{file} --cache-type-k q4_0 --flash-attn on -t 1"
    protocol = written(tmp_path, *arms, model="F16.gguf", blocks=("q", "t"))
    base, q4 = protocol.arms["base"], protocol.arms["q4"]
    assert q4.settings == {"cache-type-k": "q4_0", "flash-attn": "on", "-t": 1} and base.model == q4.model
    assert (base.build, q4.build) == ("llama.cpp-7880", "llama.cpp-9222") and pairs(protocol) == [("base", "q4")]
    assert protocol.block_t.arms == ("base", "q4")


@pytest.mark.parametrize("teacher", [None, "Q8_0"])
def test_files_need_no_model(tmp_path, teacher):
    (panel,) = written(tmp_path, "quants/*.gguf", teacher=teacher).panels.values()
    assert (panel.teacher, panel.teacher_is_right, panel.sketch, panel.cut) == ("Q8_0", bool(teacher), True, "random")


def test_a_margin_holds_every_file_against_the_model_and_top_1_decides_only_if_asked(tmp_path):
    protocol = written(tmp_path, "quants/*.gguf", model="F16.gguf", margins={"kl": 0.05})
    assert pairs(protocol) == [("F16", "Q8_0"), ("F16", "Q4_0")] and protocol.margins.kl == 0.05
    assert {one.measures for one in protocol.comparisons} == {("pa.kl",)}


def test_a_teacher_with_fewer_bits_than_an_arm_is_refused(tmp_path):
    write_gguf(tmp_path / "narrow.gguf", dtype="float16")
    with pytest.raises(InputError, match=r"Q8_0 has 32\.0 bits per weight, and the teacher narrow only 16"):
        written(tmp_path, "quants/*.gguf", model="narrow.gguf")


@pytest.mark.parametrize(
    ("files", "kinds"),
    [
        (["code/a.py", "prose/b.txt", "c.txt"], {"code", "prose", "other"}),
        (["a.py", "b.txt", "c.txt"], {"py", "txt"}),
        (["a.py", "README"], {"prose"}),
        (["ann@example.org/a.txt", "b/b.txt"], {"prose"}),
    ],
)
def test_the_kinds_of_a_text_are_its_folders_or_else_its_endings(tmp_path, files, kinds):
    for name in files:
        (path := tmp_path / "text" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Some words.")
    protocol = written(tmp_path, "quants/*.gguf", model="F16.gguf", text=tmp_path / "text")
    assert {one.kind for one in protocol.documents.values()} == kinds


@pytest.mark.parametrize(
    "flags",
    [
        "--windows 0",
        "--max-size 100",
        "--margin kl",
        "--margin kl=5%",
        "--margin top1=2",
        "--margin lk=1",
        "--margin kl=0",
    ],
)
def test_a_limit_that_could_be_misread_is_refused(ec, flags):
    ec(
        "init",
        "study",
        "--model",
        "F16.gguf",
        "--arm",
        "toy:quants/*.gguf",
        "--teacher",
        "toy:",
        *flags.split(),
        status=2,
    )
    assert not (ec.folder / "study").exists()


def test_quantisations_are_made_from_a_gguf(tmp_path):
    source = written(tmp_path, "Q5_0", model="F16.gguf").sources["gguf-Q5_0"]
    assert (source.of, source.quantisation) == ("model", "Q5_0")


def test_any_adapter_of_the_registry_can_be_named(tmp_path):
    arms = "exact=toy:", "rough=toy: --noise 0.4", "ollama:quants/Tiny-1B-Q8_0.gguf"
    protocol = written(tmp_path, *arms, model="F16.gguf", teacher="exact")
    assert protocol.arms["rough"].settings == {"noise": 0.4} and protocol.panels["pa"].arms[0] == "rough"
    assert protocol.arms["Tiny-1B-Q8_0"].build == "ollama-9222" and "Tiny-1B-Q8_0" in protocol.block_t.arms


@pytest.mark.parametrize(
    ("arms", "has_gpu", "planned"),
    [
        (["localhost:1", "localhost:2"], False, ((256,), (1, 2), 32)),
        (["https://a.example/v1", "b=https://b.example/v1"], False, ((1024,), (1, 8), 256)),
        (["a=toy:", "b=toy:"], True, ((512,), (1, 8), 256)),
    ],
)
def test_block_t_is_like_real_use_where_engines_are_quick(tmp_path, monkeypatch, arms, has_gpu, planned):
    monkeypatch.setattr(drafter, "has_gpu", lambda: has_gpu)
    grid = written(tmp_path, *arms, blocks=("t",), model="F16.gguf" if has_gpu else None).block_t
    assert (grid.lengths, grid.levels, grid.max_tokens) == planned


def test_a_running_server_of_a_known_engine_may_differ_in_anything_and_needs_no_build(tmp_path):
    urls = (f"{name}=llama-server:http://10.0.0.{host}:8000" for name, host in (("a", 1), ("b", 2)))
    protocol = written(tmp_path, *urls, model="F16.gguf", blocks=("q",))
    assert list(run_changes(protocol.arms["a"], protocol.arms["b"])) == [EVERYTHING] and not protocol.arms["a"].build
    assert {"load", "sampling"} <= set(protocol.generated.conditions)


def test_a_build_of_ones_own_is_named_after_its_arm(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "llama-server").write_text("#!/bin/sh\n")
        (tmp_path / name / "llama-server").chmod(0o755)
    arms = (f"{name}=llama-server@{name}:quants/Tiny-1B-Q8_0.gguf" for name in ("old", "new"))
    protocol = written(tmp_path, "first=llama-server@old:F16.gguf", *arms, blocks=("t",))
    assert [arm.build for arm in protocol.arms.values()] == ["build-old", "build-old", "build-new"]


def test_commands_are_launched_one_at_a_time(tmp_path):
    assert not written(tmp_path, "a=command:serve {port}", "b=command:other {port}").block_t.rounds.side_by_side


def test_settings_are_read_as_a_program_reads_its_flags():
    words = "--a 1 --b=-2 --off false --bare -c -0.5 --id 007 --v 1.10".split()  # noqa: SIM905
    assert settings_of(words) == {"a": 1, "b": -2, "off": False, "bare": True, "-c": -0.5, "id": "007", "v": "1.10"}


@pytest.mark.parametrize(
    ("arm", "wishes", "message"),
    [
        ("lama-server:F16.gguf", {}, "Did you mean 'llama-server'?"),
        ("ollama:F16.gguf --a 1 2", {}, "belongs to no setting"),
        ("llama-server@nowhere/bin:F16.gguf", {}, "neither a version nor the folder"),
        ("llama-server@quants:F16.gguf", {}, "there is no llama-server in"),
        ("ollama:F16.gguf --a 1 --a 2", {}, "given twice"),
        ("llama-cpp-python:F16.gguf --n_contex 1", {}, "Did you mean 'n_ctx'?"),
        ("llama-cpp-python@1:F16.gguf", {}, "cannot fetch a version"),
        ("transformers:F16.gguf", {}, "and not a GGUF"),
        ("http://localhost:1/v1 --cache-type-k q4_0", {}, "is already running"),
        ("localhost:1#model -c 8", {}, "is already running"),
        ("url:localhost:1 --top-k 1", {}, "is already running"),
        ("sglang:http://localhost:1 --kv-cache-dtype fp8_e5m2", {}, "is already running"),
        ("llama-server:localhost:1 --cache-type-k q4_0", {}, "is already running"),
        ("llama-server@9222:localhost:1", {}, "is already running"),
        ("nowhere/*.gguf", {}, "No model matches"),
        ("other.gguf", {}, "different models"),
        ("Q4_0", {"teacher": "nobody"}, "--teacher takes one of the arms (Q4_0)"),
        ("Q4_0", {"teacher": "localhost:1"}, "cannot be the teacher"),
        ("Q4_0", {"window_tokens": 2048}, "the model's context 1,024"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, arm, wishes, message):
    write_gguf(tmp_path / "other.gguf", vocab=9)
    with pytest.raises(InputError) as raised:
        written(tmp_path, arm, model="F16.gguf", **wishes)
    assert message in str(raised.value) and not (tmp_path / "study").exists()


@pytest.mark.thorough
def test_one_command_adds_an_arm_and_measures_only_that(ec, tmp_path):
    comparison = '[[comparisons]]\nbaseline = "exact"\ncandidate = "fine"\nmeasures = ["pa.kl"]\n'
    protocol = toy_study(ec, TOY_PANEL, comparison)
    ec("run", "--protocol", protocol)
    before = protocol.read_text()
    assert "There is an arm fine" in ec("add-arm", "fine=toy:F16.gguf", status=2).err
    assert "can do none" in ec("add-arm", "localhost:1", status=2).err and protocol.read_text() == before

    said = ec("add-arm", "third=toy:F16.gguf --noise 0.1", env={"TOY_LOG": str(tmp_path / "log")}).out
    assert {line.split()[1] for line in (tmp_path / "log").read_text().splitlines()} == {"third"}
    assert "Against exact, fine and third are within the margin in precision." in said
    assert read(protocol.with_name("FROZEN.json"))["amendments"][0]["reason"] == "Added third."
    ec("verify")
