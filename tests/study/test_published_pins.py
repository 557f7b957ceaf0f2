"""The built-in protocols against the study's published files. They are only ever dry-run."""

import pytest
from support import SHARED, needs_shared, read, runnable

from enginecompare.protocol.bundle import builtin_root, load_bundle

# The launch of launch-settings.json that each mode of each arm must equal.
SERVING = {
    "glm53-k325": {"V1": "V1-serve", "V2": "V1-serve", "C1": "C1-serve"},
    "glm53-k4": {"V": "K4-V-serve", "V2": "K4-V-serve", "C": "K4-C-serve"},
}
CAPTURING = {
    "glm53-k325": {"V1": "V1-capture", "V2": "V1-capture", "C1": "C1-score", "C0": "C0-score"},
    "glm53-k325-f1": {"V1": "V1-capture", "V2": "V1-capture", "C1": "C1-score"}
    | {f"F1{letter}": f"F1{letter}-score" for letter in "abcd"},
    "glm53-k4": {"V": "K4-V-serve", "V2": "K4-V-serve", "C": "K4-C-score", "C-f1c": "K4-F1c-score"},
}
for table in (SERVING, CAPTURING):
    table |= {f"{name}-r2": arms for name, arms in table.items()}
CAPTURING["glm53-k4-f1c"] = CAPTURING["glm53-k4"]
CAPTURING["glm53-k4-r2"] = {arm: launch for arm, launch in CAPTURING["glm53-k4"].items() if arm != "C-f1c"}
LAUNCHES = [
    (name, arm, flags, launch)
    for flags, table in (((), SERVING), (("--capture",), CAPTURING))
    for name, arms in table.items()
    for arm, launch in arms.items()
]


def published(name):
    return read(SHARED / "published" / f"{name}.json")


def protocol(name="glm53-k325"):
    return load_bundle(builtin_root() / "protocol" / name).protocol


def with_placeholders(settings, hf_home):
    """Our host folders, our plugin and our kernel caches differ from the study's by design."""
    folders = {"API_KEY_FILE": "<secrets>/bench-api-key", "PROBE_DUMP_ROOT": "<run>/q/dumps"}
    found = {key: folders.get(key, value.replace(str(hf_home), "<hf-home>")) for key, value in settings.items()}
    variables = [pair for pair in found.get("DEBUG_ENV", "").split() if "=/root/.cache/" not in pair]
    found["DEBUG_ENV"] = [pair.replace("glm53_capture", "ec_capture") for pair in variables[:2]]
    return found


def test_every_arm_in_use_is_listed_here():
    assert all(set(protocol(name).used_arms) == set(arms) for name, arms in CAPTURING.items())


@needs_shared
@pytest.mark.parametrize(
    ("name", "arm", "flags", "launch"), LAUNCHES, ids=[" ".join([*row[:2], *row[2]]) for row in LAUNCHES]
)
@pytest.mark.thorough
def test_a_dry_run_of_serve_gives_the_published_launch(ec, name, arm, flags, launch):
    study, home = published("launch-settings"), ec.folder / "hf"
    launch, env = study["launches"][launch], {"HF_HOME": str(home), "EC_PORT": ""}
    plan = ec("serve", arm, *flags, "--protocol", runnable(ec.folder, name), "--dry-run", "--json", env=env).json
    engine, pins = study["engines"][launch["engine"]], plan["pins"]
    assert with_placeholders(plan["plan"]["settings"], home) == with_placeholders(launch["settings"], home)
    assert (plan["engine"], plan["plan"]["container"]) == (launch["engine"], engine["container"])
    for role, key in (("model", launch["checkpoint"]), ("drafter", launch["drafter"])):
        assert pins[role] == {name: study["checkpoints"][key][name] for name in ("repo", "revision")}
    assert pins["checkout"]["url"].endswith(engine["repo"])
    assert pins["checkout"]["tag"] == engine.get("launcher", engine)["tag"]
    mounts = [mount for mount in plan["plan"].get("extra_mounts", []) if not mount.endswith(":/blobs:ro")]
    assert len(mounts) == len(launch.get("extra_mounts", []))
    assert not ec.run.exists()


@needs_shared
@pytest.mark.parametrize(
    ("name", "checkpoints"),
    [("glm53-k325", "k325-v1 k325-core-fp8"), ("glm53-k325-f1", "k325-v1 k325-core-fp8"), ("glm53-k4", "k4")],
)
def test_a_dry_run_of_fetch_gives_the_size_first_and_then_the_pins(ec, name, checkpoints):
    study = published("launch-settings")
    out = ec("fetch", "--protocol", runnable(ec.folder, name), "--dry-run", env={"HF_HOME": str(ec.folder / "hf")}).out
    cuteafd, fork = study["engines"]["cuteafd"], study["engines"]["vllm-fork"]
    pins = [
        study["checkpoints"][key][part] for key in [*checkpoints.split(), "dflash2"] for part in ("repo", "revision")
    ]
    pins += [engine["image"][part] for engine in (cuteafd, fork) for part in ("name", "digest")]
    pins += [cuteafd["tag"], cuteafd["commit_prefix"], cuteafd["fidelity_cli"]["dataset_revision"], "tag = v0.9.0"]
    assert out.startswith("About ") and [pin for pin in pins if pin not in out] == []


@needs_shared
def test_what_v1_should_resolve_to_is_what_the_study_recorded():
    study = published("launch-settings")
    resolved = study["launches"]["V1-serve"]["resolved"]
    expected = resolved["serve_args"] | {f"env.{key}": value for key, value in resolved["container_env"].items()}
    expected |= {f"docker.{key}": resolved["docker"][key] for key in ("restart", "init", "ipc")}
    assert protocol().arms["V1"].expect == expected
    launcher = study["engines"]["vllm-fork"]["launcher"]
    assert protocol().sources["vllm-launcher"].sha256 == {"start.sh": launcher["start_sh_sha256"]}


@needs_shared
def test_the_teacher_is_the_published_one():
    own, provenance = protocol(), published("pa-provenance")
    dataset, windows, files = provenance["dataset"], provenance["windows"], own.sources["teacher-files"]
    paths = dataset["files_in_repo"]
    hashes = {paths["mask"]: dataset["causal-mask-2048.npy sha256"]}
    for index, window in enumerate(windows):
        hashes |= {
            paths["teacher"] % index: window["teacher_sha256"],
            paths["tokens"] % index: window["tokens_npy_sha256"],
        }
    assert (files.repo, files.revision, files.sha256) == (dataset["repo_id"], dataset["revision"], hashes)
    assert own.panels["pa"].tokens_sha256 == {window["window_id"]: window["tokens_u32_sha256"] for window in windows}
    assert [(window.id, window.document, window.domain) for window in own.sources["teacher"].windows] == [
        (window["window_id"], window["document_id"], window["domain"]) for window in windows
    ]


@needs_shared
@pytest.mark.parametrize("key", ["pg19", "longwriter", "math500", "humanevalplus", "mbppplus"])
def test_the_texts_are_the_published_ones(key):
    source = published("sources")["sources"][key]
    assert protocol().sources[key].sha256 == {name: source["files"][name] for name in source["build_reads"]}


@needs_shared
def test_the_windows_of_q2_are_the_published_ones():
    windows = published("q2-windows")["windows"]
    assert protocol().panels["q2"].tokens_sha256 == {window["window_id"]: window["tokens_sha256"] for window in windows}


@needs_shared
def test_every_other_hash_occurs_in_the_published_files():
    own = protocol()
    text = "".join(path.read_text() for path in [*SHARED.glob("published/*.json"), *SHARED.glob("spec/*.md")])
    hashes = own.sources["cuteafd-fidelity"].sha256 | own.sources["tokenizer"].sha256
    for panel in own.panels.values():
        hashes |= panel.file_sha256
    hashes["pool"] = own.pools["vllm"].list_sha256
    assert [name for name, value in hashes.items() if value not in text] == []


def test_block_l_plans_100_requests_with_the_studys_seeds(ec):
    plan = ec("block-l", "V1", "--protocol", runnable(ec.folder, "glm53-k325"), "--dry-run", "--json").json
    shapes = [(4, (0, 1))] * 3 + [(1, (9,))]
    expected = [
        740_000_000 + 10**6 * stage + 10**5 * content + 1000 * prompt + replicate
        for stage, (prompts, replicates) in enumerate(shapes)
        for content in range(4)
        for prompt in range(prompts)
        for replicate in replicates
    ]
    seeds = [request["seed"] for stage in plan["stages"] for request in stage["requests"]]
    assert len(seeds) == 100 and sorted(seeds) == expected


def test_a_dry_run_lists_the_captures_launch_by_launch(ec):
    captures = ec("run", "--protocol", runnable(ec.folder, "glm53-k325"), "--dry-run", "--json").json["captures"]
    assert [capture["arm"] for capture in captures] == ["C1"] * 3 + ["C0"] + ["V1"] * 3 + ["V2"] * 2


def test_k4_plans_the_studys_requests(ec):
    def plan(*words):
        return ec(*words, "--protocol", "glm53-k4-r2", "--dry-run", "--json").json

    for arm in "VC":
        grid, drift = plan("block-t", arm), plan("block-t", arm, "--drift-at-once")
        assert (grid["requests"], grid["plan_requests"]) == (272, {"warmup": 4, "measured": 264, "cached": 4})
        assert drift["plan_requests"]["measured"] == 64 and drift["plan"][1]["seeds"][0] == 760_000_000
    stages = plan("block-l", "C")["stages"]
    assert [(stage["cap"], stage["workers"], len(stage["requests"])) for stage in stages] == [
        (8192, 2, 32), (32768, 2, 32), (130_048, 2, 32), (130_048, 1, 4),
    ]  # fmt: skip
    assert stages[0]["requests"][0]["seed"] == 840_000_000 and stages[0]["gates"] == ["errors", "log", "host"]
    order = ["V", "V --drift-at-once", "C", "C --drift-at-once", "V --drift"]
    assert plan("run")["serving"] == [*(f"block-t {turn}" for turn in order), "block-l V", "block-l C"]


def test_a_capture_is_planned_without_its_teacher(ec):
    result = ec("capture", "V", "--protocol", runnable(ec.folder, "glm53-k4"), "--dry-run")
    assert "pb, Vr" in result.out
