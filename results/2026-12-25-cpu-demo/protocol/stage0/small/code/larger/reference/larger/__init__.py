def larger(a: float, b: float) -> float:
    return max(a, b)
