"""For the precision tests: a plain scipy oracle, and loose files written without any of the product's code."""

import hashlib
import json
import struct
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax, logsumexp

from enginecompare.blocks.precision.records import read_columns
from enginecompare.blocks.precision.score_loose import LooseRows, score_loose

DTYPES = ("F32", "F16", "BF16", "F64")
_CODES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I32": "<i4", "U32": "<u4", "U8": "u1"}


def close(found, expected, tolerance=1e-10):
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=0, atol=tolerance)


# The oracle


def logp(rows):
    return log_softmax(np.asarray(rows, np.float64), axis=-1)


def kl(first, second):
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isneginf(second), np.inf, np.exp(first) * (first - second))
    return np.where(np.isneginf(first), 0, terms).sum(axis=-1)


def entropy(logprobs):
    return -(np.exp(logprobs) * np.where(np.isneginf(logprobs), 0, logprobs)).sum(axis=-1)


def ranked(rows):
    return np.argsort(-np.asarray(rows, np.float64), axis=-1, kind="stable")


def nll(rows, tokens):
    return -logp(rows)[np.arange(len(rows)), tokens]


def teacher_oracle(teacher, arm, next_tokens):
    order, choice = ranked(teacher), ranked(arm)[:, 0]
    largest = np.sort(teacher, axis=1)
    return {
        "kl": kl(logp(teacher), logp(arm)),
        "nll": nll(arm, next_tokens),
        "ref_nll": nll(teacher, next_tokens),
        "top1": order[:, 0] == choice,
        "top3": (order[:, :3] == choice[:, None]).any(axis=1),
        "agree_text": choice == next_tokens,
        "confident": np.exp(logp(teacher)).max(axis=1) >= 0.5,
        "ref_tie": largest[:, -1] == largest[:, -2],
        "entropy": entropy(logp(arm)),
        "ref_entropy": entropy(logp(teacher)),
    }


def pair_oracle(a, b, next_tokens):
    first, second = logp(a), logp(b)
    mixture = np.logaddexp(first, second) - np.log(2)
    return {
        "kl": kl(first, second),
        "kl_ba": kl(second, first),
        "js": (kl(first, mixture) + kl(second, mixture)) / 2,
        "top1": ranked(a)[:, 0] == ranked(b)[:, 0],
        "a_nll": nll(a, next_tokens),
        "b_nll": nll(b, next_tokens),
    }


def coarse(logprobs, ids):
    """One row's cells: those ids, then all the others together."""
    ids = sorted(ids)
    return np.append(logprobs[ids], logsumexp(np.delete(logprobs, ids)))


def reference_oracle(stored, arm):
    ids, choice = stored["top_ids"], ranked(arm)[:, 0]
    cells = logp(np.column_stack([stored["top_log_probs"].astype(np.float64), stored["tail_log_mass"]]))
    own = [np.append(row[held], logsumexp(np.delete(row, held))) for row, held in zip(logp(arm), ids, strict=True)]
    return {
        "kl": kl(cells, np.array(own)),
        "nll": nll(arm, stored["next_token_ids"]),
        "ref_nll": -stored["next_token_log_prob"].astype(np.float64),
        "top1": ids[:, 0] == choice,
        "top3": (ids[:, :3] == choice[:, None]).any(axis=1),
        "agree_text": choice == stored["next_token_ids"],
        "confident": np.exp(cells[:, 0]) >= 0.5,
        "entropy": entropy(logp(arm)),
        "ref_entropy": entropy(cells),
        "argmax": choice,
        "ref_argmax": ids[:, 0],
        "generated": stored["roles"] == 1,
    }


def splitmix_matrix(clusters, iters=5000, seed=20260829):
    drawn, state, mask = [], seed, 2**64 - 1
    while len(drawn) < clusters * iters:
        state = (state + 0x9E3779B97F4A7C15) & mask
        z = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & mask
        z = (z ^ z >> 27) * 0x94D049BB133111EB & mask
        if (z := z ^ z >> 31) >= (2**64 - clusters) % clusters:
            drawn.append(z % clusters)
    return np.reshape(drawn, (iters, clusters))


def replicates(values, clusters, rng="numpy", counted=None):
    ids, clusters = sorted(set(clusters)), np.array(clusters)
    counted = np.ones(len(values), bool) if counted is None else counted
    sums = np.array([np.asarray(values, float)[(clusters == id_) & counted].sum() for id_ in ids])
    counts = np.array([((clusters == id_) & counted).sum() for id_ in ids])
    if rng == "numpy":
        drawn = np.random.default_rng(20260929).integers(0, len(ids), (20_000, len(ids)))
    else:
        drawn = splitmix_matrix(len(ids))
    drawn = drawn[counts[drawn].sum(axis=1) > 0]
    return sums[drawn].sum(axis=1) / counts[drawn].sum(axis=1)


def check_stat(stat, values, clusters, rng="numpy", counted=None):
    drawn = replicates(values, clusters, rng, counted)
    close(stat.get("value", stat.get("B_minus_A")), np.mean(values if counted is None else values[counted]))
    close([*stat["ci95"], stat["boot_se"]], [*np.quantile(drawn, [0.025, 0.975]), drawn.std(ddof=1)])


def check_columns(table, expected):
    for name, values in expected.items():
        np.testing.assert_allclose(table[name].astype(float), values.astype(float), rtol=0, atol=1e-10, err_msg=name)


def joined(parts):
    parts = list(parts)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


# Files


def rounded(values, dtype):
    """The values that a file of this type holds, as float64."""
    if dtype == "BF16":
        return (np.asarray(values, "<f4").view("<u4") & 0xFFFF0000).view("<f4").astype(np.float64)
    return np.asarray(values).astype(_CODES[dtype]).astype(np.float64)


def save(path, tensors, metadata=None):
    """A safetensors file from {name: (dtype, values)}."""
    header, data = {"__metadata__": metadata or {}}, b""
    for name, (dtype, values) in tensors.items():
        if dtype == "BF16":
            raw = (np.asarray(values, "<f4").view("<u4") >> 16).astype("<u2").tobytes()
        else:
            raw = np.asarray(values).astype(_CODES[dtype]).tobytes()
        header[name] = {"dtype": dtype, "shape": np.shape(values), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def token_hash(tokens):
    return hashlib.sha256(np.asarray(tokens, "<u4").tobytes()).hexdigest()


def dump_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@dataclass
class Study:
    """Windows of tokens, each with the rows of every side, and the ways to put them on disk."""

    folder: object
    tokens: dict
    rows: dict
    values: dict = field(default_factory=dict)
    """By side and window."""

    @classmethod
    def random(cls, folder, ids=("final-0000", "final-0001", "final-0002"), vocab=200, length=25, scored=None):
        generator = np.random.default_rng(7)
        tokens = {id_: generator.permutation(vocab)[: length + index] for index, id_ in enumerate(ids)}
        rows = {id_: np.arange(len(own) - 1)[-(scored or 0) :] for id_, own in tokens.items()}
        study = cls(folder, tokens, rows, {"teacher": {}})
        for id_ in ids:
            values = generator.normal(size=(len(rows[id_]), vocab))
            values[np.arange(len(values)), study.next_tokens(id_)] += generator.uniform(2, 9, len(values))
            study.values["teacher"][id_] = rounded(values, "F32")
        return study

    def next_tokens(self, id_):
        return np.asarray(self.tokens[id_])[self.rows[id_] + 1]

    def of_rows(self, label=str):
        """The window of each row, or a label of it."""
        return np.array([label(id_) for id_, rows in self.rows.items() for _ in rows])

    def arm(self, name, noise=0.5, dtype="F32", **options):
        """Adds the teacher's rows with noise as an arm, and returns its folder."""
        generator = np.random.default_rng(list(name.encode()))
        self.values[name] = {
            id_: rounded(values + noise * generator.normal(size=values.shape), dtype)
            for id_, values in self.values["teacher"].items()
        }
        return self.write(name, dtype=dtype, **options)

    def write(self, name, layout="vllm", dtype="F32", leaves=None):
        for index, (id_, values) in enumerate(self.values[name].items()):
            path, rows, digest = self.file(name, id_), self.rows[id_], token_hash(self.tokens[id_])
            if layout == "vllm":
                tensors = {"rows": ("I32", rows), "tokens_sha256": ("U8", list(bytes.fromhex(digest)))}
                save(path, tensors | {"logprobs": (dtype, values)}, {"tokens_sha256": digest, "window_id": id_})
            elif layout == "plan":
                save(path, {"logits": (dtype, values), "positions": ("I32", rows)}, {"tokens_sha256": digest})
            elif layout == "legacy":
                path = path.with_name(f"window-{index:04d}.safetensors")
                save(path, {"logits": (dtype, values)}, {"token_ids_sha256_raw": digest})
            elif layout == "top":
                save(path, self.top_tensors(name, id_))
            elif leaves is None or id_ in leaves:
                write_dump(path.with_name(leaves[id_] if leaves else f"window-{index:03d}"), rows, values)
        return self.folder / name

    def top_tensors(self, name, id_, top_k=20):
        values = self.values[name][id_]
        ids = ranked(values)[:, :top_k][:, ::-1]  # a file's order is free
        return {
            "top_ids": ("I32", ids),
            "top_logprobs": ("F64", np.take_along_axis(logp(values), ids, 1)),
            "next_token_logprob": ("F64", -nll(values, self.next_tokens(id_))),
            "rows": ("I32", self.rows[id_]),
        }

    def file(self, name, id_):
        return self.folder / name / f"{id_}.safetensors"

    def teacher(self, dtype="F32"):
        folder, entries = self.folder / "teacher", []
        arrays = folder / "calibration/panel-v1/arrays"
        arrays.mkdir(parents=True, exist_ok=True)
        for index, (id_, values) in enumerate(self.values["teacher"].items()):
            path = f"logits/window-{index:04d}.safetensors"
            save(folder / path, {"logits": (dtype, values)})
            np.save(arrays / f"{id_}.tokens.npy", np.asarray(self.tokens[id_], ("<i4", "<i8", "<u4")[index % 3]))
            entry = {"window_id": id_, "path": path, "document_id": f"doc{index}", "domain": "general"}
            entries.append(entry | {"token_ids_sha256": sha256(arrays / f"{id_}.tokens.npy")})
        dump_json(folder / "dataset-manifest.json", {"model_revision": "r", "logit_files": entries})
        return folder

    def roles(self, id_):
        """As in the study, `legacy` and block C have no generated rows."""
        first = len(self.tokens[id_]) if id_[0] in "lc" else self.rows[id_][0] + 3
        return ["gen" if position >= first else "ctx" for position in range(len(self.tokens[id_]))]

    def reference_tensors(self, id_, top_k=32):
        values = logp(self.values["teacher"][id_])
        order = ranked(values)
        return {
            "positions": (self.rows[id_] + 1).astype("<u4"),
            "next_token_ids": self.next_tokens(id_).astype("<u4"),
            "roles": (np.array(self.roles(id_))[self.rows[id_] + 1] == "gen").astype("u1"),
            "top_ids": order[:, :top_k].astype("<u4"),
            "top_log_probs": np.take_along_axis(values, order[:, :top_k], 1).astype("<f2"),
            "tail_log_mass": logsumexp(np.take_along_axis(values, order[:, top_k:], 1), axis=1).astype("<f4"),
            "next_token_log_prob": (-nll(values, self.next_tokens(id_))).astype("<f4"),
        }

    def reference(self, bucket="0-2K", spoil=None):
        folder, files, windows = self.folder / "reference", [], []
        names = {np.dtype(code): name for name, code in _CODES.items()}
        for id_, rows in self.rows.items():
            tensors, path = self.reference_tensors(id_), folder / f"{id_}.safetensors"
            if spoil:
                spoil(tensors)
            save(path, {name: (names[values.dtype], values) for name, values in tensors.items()})
            size = {"sha256": sha256(path), "bytes": path.stat().st_size, "shape": [len(rows), 32]}
            files.append({"window": id_, "path": path.name} | size)
            labels = {"id": id_, "block": block_of(id_), "bucket": bucket, "score_from": int(rows[0]) + 1}
            windows.append(labels | {"tokens": self.tokens[id_].tolist(), "roles": self.roles(id_)})
        dump_json(folder / "windows.json", {"set_sha256": "s", "windows": windows})
        dump_json(folder / "qualification.json", {"set_sha256": "s", "qualifies": True})
        manifest = {
            "schema": "cuteafd.fidelity.dataset/1",
            "kind": "reference-top32-plus-tail",
            "top_k": 32,
            "vocab": next(iter(self.values["teacher"].values())).shape[1],
            "set_sha256": "s",
            "expect": {"top1_min": 0.93, "kl_max": 0.05, "tripwires": {"confident_top1_min": 0.96, "top3_min": 0.97}},
            "files": files,
        }
        hashes = {f"{name}_sha256": sha256(folder / f"{name}.json") for name in ("windows", "qualification")}
        dump_json(folder / "manifest.json", manifest | hashes)
        return folder

    def plan(self):
        windows = [
            {"window_id": id_, "tokens": np.asarray(tokens).tolist(), "positions": self.rows[id_].tolist()}
            for id_, tokens in self.tokens.items()
        ]
        dump_json(self.folder / "plan.json", {"windows": windows})
        return self.folder / "plan.json"

    def oracle(self, oracle, first, second):
        return joined(
            oracle(self.values[first][id_], self.values[second][id_], self.next_tokens(id_)) for id_ in self.rows
        )

    def reference_oracle(self, arm):
        return joined(reference_oracle(self.reference_tensors(id_), self.values[arm][id_]) for id_ in self.rows)

    def score(self, kind, *arms, source=None, **options):
        """What `ec score` does, in this process. The results are in `out`."""
        source = source or {"teacher": self.teacher, "reference": self.reference, "pair": self.plan}[kind]()
        loose = LooseRows(kind=kind, source=source, arms={arm: self.folder / arm for arm in arms}, **options)
        return score_loose(loose, self.out, 1)

    @property
    def out(self):
        return self.folder / "out"

    def table(self, name):
        return read_columns(self.out / f"{name}.rows.npz")


def block_of(id_):
    return "E" if id_ == "legacy" else id_[0].upper()


def write_dump(leaf, rows, values):
    lines = []
    for row, own in zip(rows.tolist(), values, strict=True):
        save(leaf / f"row-{row + 1:08d}.safetensors", {"log_probs": ("F32", own)})
        entry = {"position": row + 1, "vocab_size": len(own), "file": f"row-{row + 1:08d}.safetensors"}
        lines.append(json.dumps(entry | {"tensor": "log_probs", "dtype": "F32", "byte_order": "little"}))
    (leaf / "manifest.jsonl").write_text("\n".join(reversed(lines)) + "\n")


def arm_flags(study, *arms):
    return [f"--arm={arm}={study.folder / arm}" for arm in arms]
