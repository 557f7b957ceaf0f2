"""How the audit of a sampler decides, on tokens that are drawn from real rows with no server.

python tools/simulate_sampler.py F16.gguf Q8_0.gguf Q4_K_M.gguf

The first file is the teacher. It answers ec's own prompts, and every file then reads those replies. A trial takes
replies at random, draws each token anew from an arm's row, and stops at the planned looks. It needs llama-cpp-python.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import tomlkit
from llama_cpp import Llama
from scipy.special import log_softmax

from enginecompare.blocks.generated.plan import FIRST_LOOK, reply_tokens
from enginecompare.blocks.generated.records import ALONE, SAMPLED, WARM, Draws, TeacherPass
from enginecompare.blocks.generated.sampler import draws_of, sampler_checks, temperature_used
from enginecompare.compare.decision import outcome_of
from enginecompare.compare.intervals import LEVEL, level_at, looks
from enginecompare.protocol.bundle import builtin_root
from enginecompare.protocol.model import Margins

PROMPTS, TOKENS, TOP = 64, 64, 128
FAULTS: dict[str, dict[str, float]] = {
    "none": {},
    "temperature 1.0 for 0.7": {"least": 1.0},
    "top-k 40": {"top_k": 40},
    "min-p 0.05": {"min_p": 0.05},
    "top-p ignored": {"top_p": 1.0},
    "penalty of 0.6 nats": {"penalty": 0.6},
}


def replies(teacher: Llama, count: int) -> list[tuple[list[int], list[int]]]:
    tasks = tomlkit.loads((builtin_root() / "stage0/varied/prompts.toml").read_text())
    texts = [task["text"] for task in tasks["record"]]
    found = []
    for seed, text in enumerate(texts[:count]):
        chat = [{"role": "user", "content": text}]
        usage = teacher.create_chat_completion(chat, temperature=0.8, seed=seed, max_tokens=TOKENS)["usage"]
        tokens = teacher.input_ids[: teacher.n_tokens].tolist()
        found.append((tokens[: usage["prompt_tokens"]], tokens[usage["prompt_tokens"] :]))
    return found


def rows(model: Llama, prompt: list[int], reply: list[int]) -> np.ndarray:
    model.reset()
    model.eval(prompt + reply)
    return log_softmax(model.scores[len(prompt) - 1 : len(prompt) + len(reply)], axis=1)


class Reply:
    """An arm's rows along one reply, each in its own order, and the teacher's."""

    def __init__(self, prompt: list[int], exact: np.ndarray, own: np.ndarray) -> None:
        self.prompt, self.top = prompt, np.argsort(-exact, axis=1)[:, :TOP]
        self.top_logprobs = np.take_along_axis(exact, self.top, axis=1)
        self.order = np.argsort(-own, axis=1)
        self.own = np.take_along_axis(own, self.order, axis=1).astype(np.float64)

    def draws(self, way: str, fault: dict[str, float], copies: int, rng: np.random.Generator) -> list[Draws]:
        temperature, top_p = SAMPLED.get(way, (0, 1))
        own, size = self.own[: reply_tokens(way, TOKENS)], self.own.shape[1]
        chances = np.exp(own)
        is_kept = (np.cumsum(chances, axis=1) - chances < fault.get("top_p", top_p) + 1e-6) & (
            np.arange(size) < fault.get("top_k", size)
        )
        is_kept &= chances >= fault.get("min_p", 0) * chances[:, :1]
        temperature = max(temperature, fault.get("least", 0)) if temperature else 1e-6
        sums = np.cumsum(np.exp((own - own[:, :1]) / temperature) * is_kept, axis=1)
        lowered, found = np.exp(-fault.get("penalty", 0) / temperature) if way != ALONE else 1, []
        for _ in range(copies):
            text = list(self.prompt)
            for order, row in zip(self.order, sums, strict=False):
                while True:  # to reject a token is to make it less likely
                    token = int(order[np.searchsorted(row, rng.random() * row[-1])])
                    if token not in text[-64:] or rng.random() < lowered:
                        break
                text.append(token)
            sent = text[len(self.prompt) :]
            teacher = TeacherPass.model_construct(
                tokens=sent, top_ids=self.top[: len(sent)], top_logprobs=self.top_logprobs[: len(sent)]
            )
            found.append(draws_of(self.prompt, teacher, ()))
        return found


def trial(pools: dict[str, list[Draws]], rng: np.random.Generator) -> tuple[dict[str, str], int, float]:
    """The outcomes, the prompts that they took, and the temperature that 2,048 tokens show."""
    taken = {way: [pool[at] for at in rng.integers(len(pool), size=PROMPTS)] for way, pool in pools.items()}
    sizes = looks(PROMPTS, FIRST_LOOK)
    for size in sizes:
        drawn, level = {way: draws[:size] for way, draws in taken.items()}, level_at(size, sizes)
        checks = sampler_checks(Margins())
        outcomes = {one.measure.metric: outcome_of(one.measure, one.difference(drawn, level)) for one in checks}
        if "differs" in outcomes.values() or "undecided" not in outcomes.values():
            break
    return outcomes, size, temperature_used({way: draws[:32] for way, draws in taken.items()}, WARM, LEVEL).estimate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--replies", type=int, default=16)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    teacher, *arms = (Llama(str(file), n_ctx=1024, logits_all=True, verbose=False) for file in options.files)
    texts = replies(teacher, options.replies)
    print("| Arm | Fault | Passes | Fails | Named as | Prompts, median | Temperature | Within 0.1 |")
    print("|---|---|--:|--:|---|--:|--:|--:|")
    for file, arm in zip(options.files[1:], arms, strict=True):
        read = [Reply(prompt, rows(teacher, prompt, reply), rows(arm, prompt, reply)) for prompt, reply in texts]
        for name, fault in FAULTS.items():
            pools = {
                way: [one for reply in read for one in reply.draws(way, fault, 40, rng)] for way in (ALONE, *SAMPLED)
            }
            outcomes, sizes, found = zip(*(trial(pools, rng) for _ in range(options.trials)), strict=True)
            named = Counter(metric for one in outcomes for metric, outcome in one.items() if outcome == "differs")
            passes = np.mean([set(one.values()) == {"within margin"} for one in outcomes])
            fails, truth = np.mean(["differs" in one.values() for one in outcomes]), fault.get("least", 0.7)
            names = ", ".join(f"{metric} {count / options.trials:.0%}" for metric, count in named.most_common())
            near = np.mean(np.abs(np.array(found) - truth) < 0.1)
            figures = (
                f"{passes:.1%} | {fails:.1%} | {names} | {np.median(sizes):.0f} | {np.mean(found):.2f} | {near:.1%}"
            )
            print(f"| {file.stem.rpartition('-')[2]} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
