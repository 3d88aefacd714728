"""How far a counted share may be from the true one."""


def exact_interval(events: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """Clopper and Pearson's two-sided interval."""
    from scipy.special import betaincinv  # slow to import

    tail = (1 - confidence) / 2
    low = betaincinv(events, trials - events + 1, tail) if events > 0 else 0
    high = betaincinv(events + 1, trials - events, 1 - tail) if events < trials else 1
    return float(low), float(high)
