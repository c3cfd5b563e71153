from support import optional

ON_THE_LINE = "erf erfc erfcx ndtr log_ndtr expit log_expit i0 i1 j0 j1 gamma gammaln psi"
ON_THE_UNIT_INTERVAL = "erfinv erfcinv ndtri logit loggamma entr"
OF_TWO = "beta betaln xlogy xlog1py rel_entr"


def on_the_line(f, x, y):
    return f(2 * x - 1)


def on_the_unit_interval(f, x, y):
    return f(x)


def of_two(f, x, y):
    c = x.dtype.type(0.6)  # beside a Python float, SciPy itself widens float32
    return f(x[:, :1], y[0]), f(x, c), f(c, y)


def of_an_order(f, x, y):
    return f(x.dtype.type(1.5), x)


def case(name, apply):
    return lambda x, y: apply(getattr(optional("scipy.special"), name), x, y)


UFUNC_CASES = {
    f"scipy.special.{name}": case(name, apply)
    for names, apply in [
        (ON_THE_LINE, on_the_line),
        (ON_THE_UNIT_INTERVAL, on_the_unit_interval),
        (OF_TWO, of_two),
        ("iv jv", of_an_order),
    ]
    for name in names.split()
}
