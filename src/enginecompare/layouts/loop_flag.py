"""The study's loop detector, as it defined it, kept so that results can be laid beside the published ones."""

import numpy as np

from enginecompare.base.repeats import longest_repeat, run_names, times_seen_before, window_means
from enginecompare.base.stored import Stored
from enginecompare.base.windows import Array
from enginecompare.protocol.stages import AnalysisSizes

_MATCH = 0.8
_MAX_LAG = 65_536
_CANDIDATES = 40
_SCREENS = 3


class LoopFlag(Stored):
    """What the published study's detector says of a reply, under that study's names."""

    assessed: bool
    """False if the reply is shorter than the detector's window."""
    R_final: float | None = None
    R_max: float | None = None
    onset: int | None
    """The token from which it is flagged, if it is."""
    onset_in: str | None = None
    sensitivity: dict[str, int | None] = {}
    lrs_full: dict[str, int] = {}
    lag_last32k_before_onset_or_end: dict[str, object] | None = None
    restated: bool
    """Whether it is flagged only because the answer restates the reasoning."""
    lag_post_onset: dict[str, object] = {}
    lag_last_window: dict[str, object] = {}
    lrs_post_onset: dict[str, int] = {}


def repeated_shares(ids: Array, sizes: AnalysisSizes) -> Array | None:
    """For each window, the share of runs that have occurred before. None if the reply is too short to assess."""
    if len(ids) < sizes.window + sizes.ngram:
        return None
    return window_means(times_seen_before(run_names(ids, sizes.ngram)) > 0, sizes.window)


def onset_of(shares: Array | None, threshold: float = 0.5) -> int | None:
    if shares is None or shares[-1] < threshold:
        return None
    below = np.flatnonzero(shares < threshold)
    return int(below[-1]) + 1 if len(below) else 0


def find_period(ids: Array) -> dict[str, object]:
    """Screen all lags at once by autocorrelation, then count matches exactly for the likeliest."""
    count = len(ids)
    lags = np.arange(1, min(_MAX_LAG, count // 2) + 1)
    generator, size, score = np.random.default_rng(12345), 1 << (2 * count - 1).bit_length(), np.zeros(len(lags))
    for _ in range(_SCREENS):
        phases = np.exp(2j * np.pi * generator.random(int(ids.max()) + 1)[ids])
        score += np.fft.ifft(np.abs(np.fft.fft(phases, size)) ** 2).real[lags] / _SCREENS / (count - lags)

    def match(lag: int) -> float:
        return float(np.mean(ids[lag:] == ids[:-lag]))

    # Rounded, so that the last bits of a machine's FFT do not choose among equal lags.
    matches = {
        lag: match(lag) for lag in sorted(lags[np.argsort(-score.round(9), kind="stable")[:_CANDIDATES]].tolist())
    }
    period = next((lag for lag, share in matches.items() if share >= _MATCH), None)
    divisors = (lag for lag in range(1, (period or 0) + 1) if period and period % lag == 0)
    return {
        "top_lags": [[lag, round(matches[lag], 4)] for lag in sorted(matches, key=lambda lag: -matches[lag])[:5]],
        "exact_period_m08": period,
        "exact_period_m08_divisor_refined": next((lag for lag in divisors if match(lag) >= _MATCH), None),
    }


def _longest(ids: Array, start: int) -> dict[str, int]:
    length, first, second = longest_repeat(ids[start:])
    return {"len": length, "start_a": start + first, "start_b": start + second, "offset": second - first}


def study_detector(reasoning: Array, content: Array, sizes: AnalysisSizes) -> LoopFlag:
    ids = np.concatenate([reasoning, content])
    shares = repeated_shares(ids, sizes)
    if shares is None:
        return LoopFlag(assessed=False, onset=None, restated=False)
    onset = onset_of(shares)
    before = ids[:onset][-8 * sizes.window :]
    flag = LoopFlag(
        assessed=True,
        R_final=round(float(shares[-1]), 4),
        R_max=round(float(shares.max()), 4),
        onset=onset,
        onset_in=None if onset is None else "reasoning" if onset < len(reasoning) else "content",
        sensitivity={str(threshold): onset_of(shares, threshold) for threshold in (0.3, 0.7)},
        lrs_full=_longest(ids, 0),
        lag_last32k_before_onset_or_end=find_period(before) if len(before) >= max(2, sizes.window // 2) else None,
        restated=False,
    )
    if onset is not None:
        # The onset is a window's start, well before the repetition, so a short loop shows only in the last window.
        flag.lag_post_onset, flag.lag_last_window = find_period(ids[onset:]), find_period(ids[-sizes.window :])
        flag.lrs_post_onset = _longest(ids, onset)
        loops_alone = any(onset_of(repeated_shares(text, sizes)) is not None for text in (reasoning, content))
        is_periodic = any(period["exact_period_m08"] for period in (flag.lag_post_onset, flag.lag_last_window))
        flag.restated = len(reasoning) > 0 and not loops_alone and not is_periodic
    return flag
