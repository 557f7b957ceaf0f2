import codecs

import pytest
from support import TOY_BASE, TOY_BLOCK_T, TOY_PANEL, edit, read, toy_study

from enginecompare.base.errors import InputError
from enginecompare.protocol.bundle import builtin_names, find_protocol, load_bundle
from enginecompare.protocol.freeze import Freeze
from enginecompare.runs.settings import load_settings

CLEAN = TOY_BASE + TOY_PANEL + TOY_BLOCK_T


def load(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "protocol.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_bundle(folder)


@pytest.mark.parametrize("name", builtin_names())
def test_each_built_in_protocol_matches_its_freeze(name):
    folder = find_protocol(name)
    freeze = Freeze.in_folder(folder)
    assert freeze.differences(load_bundle(folder)) == [] and freeze.amendments == []
    assert (folder / "PROTOCOL.md").is_file()


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("[256]", '["256"]'),
    ],
    ids=["bom", "crlf", "utf-16", "quoted number"],
)
def test_a_protocol_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert load(tmp_path / "é saved", saved).protocol == load(tmp_path / "clean", CLEAN).protocol


def test_sizes_may_have_a_suffix(tmp_path):
    assert load(tmp_path, CLEAN.replace("[48]", '["8k", "1 K"]')).protocol.panels["pa"].lengths == (8192, 1024)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates = 2", "replicats = 2", "Unknown key 'replicats'. Did you mean 'replicates'?"),
        ("replicates = 2", "Replicates = 2", "Did you mean 'replicates'?"),
        ('teacher = "exact"', 'teacher = "exakt"', "Unknown arm 'exakt'. Did you mean 'exact'?"),
        ('kind = "teacher"', 'kind = "techer"', "Did you mean 'teacher'?"),
        ('path = "texts"', 'paht = "texts"', "Did you mean 'path'?"),
        ('kind = "local", path = "texts"', 'kind = "locl"', "Did you mean 'local'?"),
        ("level = 2", "levl = 2", "Did you mean 'level'?"),
        ("lengths = [48]", "lengths = 48", "Expected a list"),
        ("lengths = [48]", "lengths = [8k]", 'needs quotes, as in "8k"'),
        ("max_tokens = 8", "max_tokens = 0", "greater than or equal to 1"),
        ("max_tokens = 8", "max_tokens = true", "not true or false"),
        ("levels = [1, 4]", "levels = [4, 4]", "listed twice"),
        ("format = 1", "format = 3", "needs a later ec"),
        ('title = "A toy study"', "title = \u201cA toy study\u201d", "typographic quotes"),
        ("stage0/small/throughput.toml", "../secret.toml", "There is no ../secret.toml"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, old, new, message):
    line = CLEAN[: CLEAN.index(old)].count("\n") + 1
    with pytest.raises(InputError) as raised:
        load(tmp_path, CLEAN.replace(old, new, 1))
    text = str(raised.value)
    assert message in text and f"line {line}" in text and str(tmp_path / "protocol.toml") in text


def test_an_extension_merges_tables_replaces_lists_and_drops_what_it_names(tmp_path):
    load(tmp_path / "base", CLEAN)
    child = """
        extends = "../base"
        without = ["block_t"]
        arms.rough.settings.noise = 0.3
        arms.third = { like = "rough", settings = { seed = 9 } }
        panels.pa.arms = ["third"]
    """
    bundle = load(tmp_path / "child", child)
    assert bundle.protocol.arms["third"].settings == {"noise": 0.3, "seed": 9, "gap_s": 0.002}
    assert (bundle.protocol.block_t, bundle.protocol.panels["pa"].arms) == (None, ("third",))
    assert set(bundle.files) == {"protocol.toml", "extends/protocol.toml"}


def test_a_protocol_cannot_extend_itself(tmp_path):
    with pytest.raises(InputError, match="extends itself"):
        load(tmp_path, 'extends = "."')


def test_freezing_refuses_a_change_until_it_is_an_amendment(ec):
    protocol = toy_study(ec, TOY_PANEL)
    assert [ec("freeze", "study", "--json").json["action"] for _ in range(2)] == ["frozen", "unchanged"]
    edit(protocol, "[48]", "[40]")
    assert "protocol.toml has changed" in ec("freeze", "study", status=2).err
    amended = ec("freeze", "study", "--amend", "shorter windows", "--json").json
    [amendment] = read(protocol.with_name("FROZEN.json"))["amendments"]
    assert (amendment["reason"], amendment["protocol_sha256"]) == ("shorter windows", amended["sha256"])


def test_converted_line_ends_are_diagnosed_as_that(ec):
    protocol = toy_study(ec, TOY_PANEL)
    ec("freeze", "study")
    protocol.write_bytes(protocol.read_bytes().replace(b"\n", b"\r\n"))
    assert "line ends were converted" in ec("fetch", "--protocol", "study", status=2).err


def test_a_run_refuses_another_protocol(ec):
    protocol = toy_study(ec, TOY_PANEL)
    ec("fetch", "--protocol", protocol)
    assert "neither that nor an amendment" in ec("fetch", "--protocol", "cpu-demo", status=2).err


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        ('engine = "transformer"', "Did you mean 'transformers'?"),
        ('engine = "transformers", settings.dtyp = 1', "Did you mean 'dtype'?"),
    ],
)
def test_a_wrong_engine_or_setting_is_found_before_anything_is_frozen(ec, arm, message):
    protocol = toy_study(ec, TOY_PANEL)
    edit(protocol, 'arms.exact = { engine = "toy" }', f"arms.exact = {{ {arm} }}")
    assert message in ec("run", "--protocol", protocol, status=2).err
    assert not protocol.with_name("FROZEN.json").exists() and not ec.run.exists()


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("EC_PORT", "EC_DATA_DIR", "EC_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "ec.toml").write_text('port = 9001\ndata_dir = "~/bulk"\ncache_dir = "my cache"')
    settings = load_settings()
    assert (settings.port, settings.data_dir, settings.cache_dir) == (
        9001,
        tmp_path / "home/bulk",
        tmp_path / "my cache",
    )
    monkeypatch.setenv("EC_PORT", "9002")
    assert (load_settings().port, load_settings({"port": 9003}).port) == (9002, 9003)
