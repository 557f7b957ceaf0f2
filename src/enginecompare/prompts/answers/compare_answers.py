"""Reads a JSON pair [gold, answer] from each line and writes true or false. The argument is CPU seconds a pair."""

import cmath
import json
import re
import resource
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

_MEMORY_BYTES = 2 * 1024**3
_DECORATION = re.compile(r"\\(?:left|right)(?![a-z])|(?<!\\)\\[!,; ]|\^\{\\circ\}|\^\\circ|°|\\?[$%]")
_TEXT = re.compile(r"\\(?:text|textbf|mbox|mathrm)\{([^{}]*)\}")
_UNIT = re.compile(r"(?:(?<=[\d}])|(?<=pi)) ?\\(?:text|mbox)\{[A-Za-z ./]*\}(?:\^\{?\d\}?)?$")
# The spellings of one unit, in the singular. Two answers in different ones differ; any other word is not compared.
_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
    in inch inche, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, oz ounce, lb pound,
    ml milliliter millilitre, l liter litre, sec second, min minute, h hr hour, day, week, month, year, cent, dollar
"""
_UNITS = {word: unit.split()[0] for unit in _SPELLINGS.split(",") for word in unit.split()}
_BASE = re.compile(r"\d_\{?(\d+)")
_THOUSANDS = re.compile(r"-?\d{1,3}(?:[, ]\d{3})+(?:\.\d+)?")
_DECIMAL = re.compile(r"-?(?:\d+\.?\d*|\.\d+)")
_SCIENTIFIC = re.compile(r"(-?[\d.]+(?:\\times|\\cdot|\*|\u00d7)|-?)10\^\{?(-?\d{1,3})\}?|(-?[\d.]+)[eE]([-+]?\d{1,3})")
_FRACTION = re.compile(r"(-?)(?:\\frac\{(-?\d+)\}\{(-?\d+)\}|(\d+)/(\d+))")


def _tidy(latex: str) -> str:
    """Without what only changes the looks, and with the braces that LaTeX lets a writer leave out."""
    latex = _DECORATION.sub("", " ".join(latex.split())).replace("{,}", ",")
    latex = re.sub(r"\\[dt]frac", r"\\frac", latex)
    latex = re.sub(r"\\sqrt ?(\w)", r"\\sqrt{\1}", latex)
    latex = re.sub(r"\\frac ?(\w)", r"\\frac{\1}", latex)
    return re.sub(r"(\\frac\{\w+\}) ?(\w)", r"\1{\2}", latex).strip().removesuffix(".")


def _spelling(latex: str) -> str:
    if _THOUSANDS.fullmatch(latex):
        return re.sub("[, ]", "", latex)
    # A space between digits has a meaning: 1 1/2 is not 11/2.
    return re.sub(r"(?<!\d) | (?!\d)", "", _TEXT.sub(r"\1", latex))


def _rational(text: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if _DECIMAL.fullmatch(text):
            return Fraction(text)
        if match := _SCIENTIFIC.fullmatch(text):
            factor = re.sub(r"[^-\d.]", "", match[3] or match[1])
            return Fraction(factor if factor.strip("-") else f"{factor}1") * Fraction(10) ** int(match[2] or match[4])
        if match := _FRACTION.fullmatch(text):
            return Fraction(int(match[2] or match[4]), int(match[3] or match[5])) * (-1 if match[1] else 1)
    return None


def _parsed(latex: str) -> Any:
    # Only the whole box counts: by default, a box that does not parse is searched for any number.
    # math-verify's units include single letters, which would make 2t equal 2.
    literal = replace(LatexExtractionConfig().normalization_config, units=False)
    config = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=literal)]
    return parse(f"$\\boxed{{{latex}}}$", config, extraction_mode="first_match", parsing_timeout=None)


def _differ_in_size(gold: Any, answer: Any) -> bool:
    """math-verify takes any two numbers that lie close to zero for equal."""
    with suppress(TypeError, IndexError, OverflowError):
        return not cmath.isclose(complex(gold[0]), complex(answer[0]), rel_tol=1e-4, abs_tol=1e-300)
    return False


def equal(gold: str, answer: str) -> bool:
    gold, answer = _tidy(gold), _tidy(answer)
    if _spelling(gold) == _spelling(answer):
        return bool(answer)
    units = [_UNITS.get(_spelling(unit[0]).lower().rstrip("s.")) for unit in map(_UNIT.search, (gold, answer)) if unit]
    if len(set(units)) > 1 and None not in units:
        return False
    gold, answer = _UNIT.sub("", gold), _UNIT.sub("", answer)
    if _BASE.findall(gold) != _BASE.findall(answer):  # math-verify drops the base of 52_8
        return False
    # math-verify rounds decimals to six places, which would make 0.0000001 equal 0.0000002.
    numbers = _rational(_spelling(gold)), _rational(_spelling(answer))
    if None not in numbers:
        return numbers[0] == numbers[1]
    both = _parsed(gold), _parsed(answer)
    return bool(verify(*both, timeout_seconds=None)) and not _differ_in_size(*both)


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    if not equal("x+1", "1+x"):
        return
    with suppress(ValueError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        # SIGPROF ends the process. It counts CPU time, so a busy machine gives the same verdicts.
        signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
        print(json.dumps(equal(*json.loads(line))), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
