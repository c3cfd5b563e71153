"""Every optimisation rule, with its counterpart in PyTorch or its formula."""

import math

import numpy as np

import flux
from flux import OptimiserChain


def except_at_the_fifth(step):
    """Flux.jl's RAdam rectifies one step sooner than PyTorch's, so neither moves on that one."""
    return 0.0 if step == 4 else 0.1


IN_PYTORCH = [
    (flux.Descent(), "SGD", {"lr": 0.1}),
    (flux.Momentum(), "SGD", {"lr": 0.01, "momentum": 0.9}),
    (flux.Nesterov(0.05, 0.8), "SGD", {"lr": 0.05, "momentum": 0.8, "nesterov": True}),
    (flux.RMSProp(), "RMSprop", {"lr": 1e-3, "alpha": 0.9}),
    (
        flux.RMSProp(0.1, 0.7, 0.01, True),
        "RMSprop",
        {"lr": 0.1, "alpha": 0.7, "eps": 0.01, "centered": True},
    ),
    (flux.Rprop(0.1), "Rprop", {"lr": 0.1}),
    (
        flux.Rprop(0.1, (0.3, 2), (0.05, 0.3)),
        "Rprop",
        {"lr": 0.1, "etas": (0.3, 2), "step_sizes": (0.05, 0.3)},
    ),
    (flux.Adam(), "Adam", {}),
    (flux.AdamW(0.1, weight_decay=0.2), "AdamW", {"lr": 0.1, "weight_decay": 0.2}),
    (flux.AdamW(0.1, weight_decay=0.02, couple=False), "AdamW", {"lr": 0.1, "weight_decay": 0.2}),
    (flux.RAdam(except_at_the_fifth, eps=0), "RAdam", {"eps": 0}),
    (flux.AdaMax(0.1, eps=0), "Adamax", {"lr": 0.1, "eps": 0}),
    (flux.AdaGrad(), "Adagrad", {"lr": 0.1, "eps": 1e-8, "initial_accumulator_value": 1e-8}),
    (flux.AdaDelta(0.8, 1e-3), "Adadelta", {"rho": 0.8, "eps": 1e-3}),
    (
        OptimiserChain(flux.WeightDecay(0.3), flux.Adam(0.1)),
        "Adam",
        {"lr": 0.1, "weight_decay": 0.3},
    ),
]


def moments(s, g, t, b1=0.9, b2=0.999):
    s["m"], s["v"] = b1 * s["m"] + (1 - b1) * g, b2 * s["v"] + (1 - b2) * g**2
    return s["m"] / (1 - b1**t), s["v"] / (1 - b2**t)


def radam(s, x, g, t):
    m, v = moments(s, g, t)
    rho = 1999 - 2 * t * 0.999**t / (1 - 0.999**t)
    if rho <= 4:
        return 0.1 * m
    return (
        0.1
        * m
        / (np.sqrt(v) + 0.01)
        * math.sqrt((rho - 4) * (rho - 2) * 1999 / (1995 * 1997 * rho))
    )


def adamax(s, x, g, t):
    s["u"] = np.maximum(0.999 * s.get("u", 0), abs(g))
    return 0.1 * moments(s, g, t)[0] / (s["u"] + 0.01)


def oadam(s, x, g, t):
    m, v = moments(s, g, t, 0.5, 0.9)
    previous, s["step"] = s.get("step", 0), 1e-3 * m / (np.sqrt(v) + 1e-8)
    return 2 * s["step"] - previous


def amsgrad(s, x, g, t):
    s.update({"m": 0.01, "v": 0.01, "most": 0.01} if t == 1 else {})
    moments(s, g, t, 0.9, 0.5)
    s["most"] = np.maximum(s["most"], s["v"])
    return 0.1 * s["m"] / (np.sqrt(s["most"]) + 0.01)


def nadam(s, x, g, t):
    _, v = moments(s, g, t)
    ahead = 0.9 * s["m"] / (1 - 0.9 ** (t + 1)) + 0.1 * g / (1 - 0.9**t)
    return 1e-3 * ahead / (np.sqrt(0.999 * v) + 1e-8)


def adabelief(s, x, g, t):
    s["m"] = 0.9 * s["m"] + 0.1 * g
    s["v"] = 0.999 * s["v"] + 0.001 * (g - s["m"]) ** 2 + 1e-3
    return 0.1 * s["m"] / (1 - 0.9**t) / (np.sqrt(s["v"] / (1 - 0.999**t)) + 1e-3)


def lazy_adam(s, x, g, t):
    moments(s, g, t)
    return 0.1 * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) * s["m"] / (np.sqrt(s["v"]) + 0.01)


def lion(s, x, g, t):
    blend, s["m"] = 0.9 * s["m"] + 0.1 * g, 0.99 * s["m"] + 0.01 * g
    return 0.1 * np.sign(blend)


def accumulated_adam(s, x, g, t):
    s["total"] = s.get("total", 0) + g
    if t % 3:
        return 0
    m, v = moments(s, s.pop("total") / 3, t // 3)
    return 0.1 * m / (np.sqrt(v) + 1e-8)


def clipped(p):
    return lambda s, x, g, t: g * min(1, 2 / np.linalg.norm(g.ravel(), p))


BY_FORMULA = [
    (flux.RAdam(0.1, eps=0.01), radam),
    (flux.AdaMax(0.1, eps=0.01), adamax),
    (flux.OAdam(), oadam),
    (flux.AMSGrad(0.1, (0.9, 0.5), 0.01), amsgrad),
    (flux.NAdam(), nadam),
    (flux.AdaBelief(0.1, eps=1e-3), adabelief),
    (flux.LazyAdam(0.1, eps=0.01), lazy_adam),
    (flux.Lion(0.1), lion),
    (flux.WeightDecay(), lambda s, x, g, t: g + 5e-4 * x),
    (flux.SignDecay(), lambda s, x, g, t: g + 1e-3 * np.sign(x)),
    (flux.ClipGrad(0.5), lambda s, x, g, t: np.clip(g, -0.5, 0.5)),
    *((flux.ClipNorm(2, p), clipped(p)) for p in (1, 2, 3, math.inf)),
    (flux.ClipGlobalNorm(2), clipped(2)),
    (OptimiserChain(), lambda s, x, g, t: g),
    (OptimiserChain(OptimiserChain(flux.AccumGrad(3)), flux.Adam(0.1)), accumulated_adam),
    (flux.MixedPrecision(flux.Lion(0.1)), lion),
]
RULES = [case[0] for case in IN_PYTORCH + BY_FORMULA]
