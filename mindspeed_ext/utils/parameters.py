"""How many parameters the matrices of a transformer layer have."""


def attention(hidden: int, query_width: float, key_width: float) -> float:
    return 2 * hidden * (query_width + key_width)


def mlp(hidden: int, width: float, gated: bool) -> float:
    return (3 if gated else 2) * hidden * width
