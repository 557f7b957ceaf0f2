"""Seeded replies whose answer is known: model-written generators of loops, and of repetition that is none."""

import json
import random

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
COMMON = "the of and to a in is that it for".split()  # noqa: SIM905


def word(rng):
    return rng.choice(COMMON) if rng.random() < 0.35 else "".join(rng.choices(SYLLABLES, k=2))


def sentence(rng, words=None):
    return " ".join(word(rng) for _ in range(words or rng.randint(6, 16))).capitalize() + ". "


def prose(rng, sentences):
    return "".join(sentence(rng) for _ in range(sentences))


def cut(rng, text):
    return text[: -rng.randint(1, 30)]


def code(rng, functions):
    def function():
        name, first, second = ("".join(rng.choices(SYLLABLES, k=2)) for _ in range(3))
        return (
            f'def {name}({first}, {second}):\n    """{sentence(rng, 5)}"""\n    if not {first}:\n        raise'
            f' ValueError("{word(rng)}")\n    return {first} + {second} * {rng.randint(2, 99)}\n\n'
        )

    return "".join(function() for _ in range(functions))


def records(rng, count):
    return [
        {"id": index, "sku": f"AB-{index:05d}", "name": word(rng), "category": rng.choice("abc"), "in_stock": True}
        for index in range(1, count + 1)
    ]


def with_slips(rng, text, share):
    return " ".join(word(rng) if rng.random() < share else piece for piece in text.split(" "))


def counted_steps(rng):
    step = sentence(rng, 10)
    return "", prose(rng, 20) + "".join(f"Step {number}: {step}\n" for number in range(1, 80))


def shuffled_sentences(rng):
    few = [sentence(rng) for _ in range(4)]
    return "", cut(rng, prose(rng, 20) + "".join(rng.choices(few, k=90)))


def restated(rng, make):
    answer = make()
    return prose(rng, 20) + answer + prose(rng, 2), answer


def refrain(rng):
    chorus = sentence(rng)
    return "", "".join(prose(rng, 4) + chorus + "\n" for _ in range(60))


# Each gives (reasoning, content).
LOOPS = {
    "one word": lambda rng: ("", prose(rng, 30) + f"{word(rng)} " * 150),
    "short loop": lambda rng: ("", cut(rng, prose(rng, 60) + sentence(rng, 8) * 12)),
    "long loop": lambda rng: ("", cut(rng, prose(rng, 60) + prose(rng, 8) * 60)),
    "loop in reasoning": lambda rng: (cut(rng, prose(rng, 60) + prose(rng, 3) * 10), ""),
    "counted steps": counted_steps,
    "copies with slips": lambda rng: ("", prose(rng, 20) + with_slips(rng, prose(rng, 3) * 30, 0.04)),
    "shuffled sentences": shuffled_sentences,
    "one record again": lambda rng: ("", cut(rng, json.dumps(records(rng, 20) + records(rng, 1) * 30))),
}
NOT_LOOPS = {
    "fresh prose": lambda rng: ("", cut(rng, prose(rng, 400))),
    "restated code": lambda rng: restated(rng, lambda: code(rng, 90)),
    "restated prose": lambda rng: restated(rng, lambda: prose(rng, 250)),
    "JSON array": lambda rng: ("", cut(rng, json.dumps(records(rng, 300), indent=rng.choice([None, 2])))),
    "table": lambda rng: ("", "".join(f"| {n} | item {n} | {n * n} | yes |\n" for n in range(rng.randint(300, 500)))),
    "code": lambda rng: ("", cut(rng, code(rng, 100))),
    "refrain": refrain,
    "recovered": lambda rng: (prose(rng, 10) + sentence(rng) * 40 + prose(rng, 5), prose(rng, 20)),
}


def examples(make, count):
    return [make(random.Random(seed)) for seed in range(count)]
