"""Every rule of the interpreter gives what XLA gives on a CPU, to rounding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import from_dtype
from jax import lax, random
from jax.extend import core

from optcompile.interpreter import NoRuleError, Program, program
from optcompile.interpreter.values import type_of
from tests.interpreter import cases

pytestmark = pytest.mark.filterwarnings("ignore:Casting complex values")

ELEMENTWISE = {1: cases.UNARY, 2: cases.BINARY}
ELEMENTWISE_TYPES = ["bool", "i1", "i4", "i8", "u4", "f4", "f8", "c8", "c16"]
GROUP_TYPES = [(name, dtype) for name, group in cases.GROUPS.items() for dtype in group.dtypes.split()]
TOLERANCES = {np.dtype("f4"): 2e-4, np.dtype("f8"): 1e-10}

# A failure names its inputs, so shrinking them would only take time.
unshrunk = settings(phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)


@pytest.fixture(autouse=True)
def on_cpu(x64):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


class Traced:
    """Named functions of the same arguments, traced once for both the interpreter and XLA."""

    def __init__(self, functions, arguments):
        self._traced = jax.jit(lambda *xs: {name: f(*xs) for name, f in functions.items()}).trace(*arguments)
        self._structure = jax.tree.structure(self._traced.out_info)
        self.primitives = set()
        self._watched = Program(self._traced.jaxpr, self._checking_types)
        self._program = Program(self._traced.jaxpr)

    @functools.cached_property
    def compiled(self):
        return self._traced.lower().compile({"xla_backend_optimization_level": 0})  # which compiles sooner

    def interpreted(self, *arguments):
        return self._structure.unflatten(self._program(arguments))

    def check_every_equation(self, *arguments):
        self._watched(arguments)

    def _checking_types(self, operation, node):
        """A wrong type within a program need not show in its results."""
        primitive = node.equation.primitive
        likes = [type_of(x.aval) for x in node.equation.outvars]
        self.primitives.add(primitive.name)

        def checked(*operands):
            results = operation(*map(read_only, operands))
            found = results if primitive.multiple_results else [results]
            assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in likes], primitive
            return results

        return checked


def read_only(x):
    if isinstance(x, np.ndarray):
        x = x.view()
        x.flags.writeable = False
    return x


def as_numpy(x):
    is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(random.key_data(x) if is_key else x)


@np.errstate(all="ignore")
def differs(ours, theirs, scale, signed_zeros=False):
    """For each element. The tolerance is relative to XLA's result plus `scale`."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind not in "fc":
        return ours != theirs
    info = np.finfo(ours.dtype)
    allowed = TOLERANCES[info.dtype] * (abs(theirs) + scale)
    close = np.isfinite(theirs) & (abs(ours - theirs) <= allowed)
    close |= np.maximum(abs(ours), abs(theirs)) < 4 * info.smallest_normal  # either may have underflowed
    if ours.dtype.kind == "c":  # which part of a pole is infinite, and which NaN, follows no standard
        return ~(close | ~np.isfinite(ours) & ~np.isfinite(theirs))
    wrong = ~(close | (ours == theirs) | np.isnan(ours) & np.isnan(theirs))
    return wrong | signed_zeros & (ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs))


def pairs(ours, theirs):
    return zip(*(map(as_numpy, jax.tree.leaves(x)) for x in (ours, theirs)), strict=True)


def assert_agreement(traced, arguments):
    """The error of a sum is relative to its terms, for which the greatest result stands, or one."""
    ours, theirs = traced.interpreted(*arguments), traced.compiled(*arguments)
    faults = []
    for name in ours:
        for index, (x, y) in enumerate(pairs(ours[name], theirs[name])):
            if differs(x, y, scale=abs(y[np.isfinite(y)]).max(initial=1)).any():
                faults.append(f"{name}, result {index}: {x.tolist()}, but XLA has {y.tolist()}")
    assert not faults, "\n".join([*faults, f"at {arguments}"])


def combinations(values, arity):
    return [x.ravel() for x in np.meshgrid(*[values] * arity)]


@functools.cache
def traced_elementwise(arity, dtype):
    """On arrays, and in a loop over their elements, since many rules treat a scalar in their own way."""
    functions = {name: x.function for name, x in ELEMENTWISE[arity].items() if dtype.kind in x.kinds}
    looped = {name: lambda *xs, f=f: lax.map(lambda x: f(*x), xs) for name, f in functions.items()}
    arguments = combinations(cases.edges(dtype), arity)
    return Traced(functions, arguments), Traced(looped, arguments)


def numbers(dtype):
    if dtype.kind == "c":
        parts = st.integers(-4000, 4000).map(lambda n: n / 1000)
        return st.builds(complex, parts, parts)
    if dtype.kind == "f":
        return from_dtype(dtype) | from_dtype(dtype, min_value=-20, max_value=20)
    return from_dtype(dtype)


def is_subnormal(x):
    return (x != 0) & (abs(x) < (np.finfo(x.dtype).smallest_normal if x.dtype.kind == "f" else 0))


def assert_elements_agree(table, arguments, ours, theirs):
    subnormal = np.any([is_subnormal(x) for x in arguments], axis=0)
    faults = []
    for name in ours:
        case = table[name]
        with np.errstate(all="ignore"):
            compared = case.where(*arguments) & ~(subnormal & (name in cases.READING_BITS))
        for x, y in pairs(ours[name], theirs[name]):
            scale = case.absolute or arguments[0].dtype.kind == "c"
            wrong = np.flatnonzero(differs(x, y, scale, case.signed_zeros) & compared)
            faults += [
                f"{name}({', '.join(str(a[i]) for a in arguments)}) = {x[i]!s}, but XLA has {y[i]!s}"
                for i in wrong[:: 1 + len(wrong) // 12]
            ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("dtype", list(map(np.dtype, ELEMENTWISE_TYPES)), ids=str)
@pytest.mark.parametrize("arity", ELEMENTWISE, ids=["unary", "binary"])
def test_elementwise_rules_agree_with_xla(arity, dtype):
    on_arrays, on_scalars = traced_elementwise(arity, dtype)
    edges = cases.edges(dtype)

    def check(traced, values):
        arguments = combinations(np.resize(np.array(values, dtype), len(edges)), arity)
        theirs = on_arrays.compiled(*arguments)
        assert_elements_agree(ELEMENTWISE[arity], arguments, traced.interpreted(*arguments), theirs)

    @unshrunk
    @given(st.lists(numbers(dtype), min_size=12, max_size=12))
    def check_drawn(values):
        check(on_arrays, values)

    for traced in (on_arrays, on_scalars):
        check(traced, edges)
        traced.check_every_equation(*combinations(edges, arity))
    check_drawn()


@pytest.mark.parametrize("shape", [(), (2,)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_what_underflows_is_zero_to_the_next_equation(dtype, shape):
    smallest = np.finfo(dtype).smallest_normal
    functions = {
        "product": lambda x, y: x * 0.3 > 0,
        "exp": lambda x, y: jnp.exp(y - 2) > 0,
        "exp2": lambda x, y: jnp.exp2(jnp.rint(y / np.log(2).item()) - 2) > 0,
        "erfc": lambda x, y: lax.erfc(jnp.sqrt(-y)) > 0,
        "constant": lambda x, y: x * 0 + smallest / 2 > 0,
    }
    arguments = [np.full(shape, smallest), np.full(shape, np.log(smallest))]
    assert_agreement(Traced(functions, arguments), arguments)


@functools.cache
def traced_group(name, dtype):
    group = cases.GROUPS[name]
    return Traced(group.functions, group.arguments(cases.Draw(0, np.dtype(dtype), "ordinary")))


@pytest.mark.parametrize(("name", "dtype"), GROUP_TYPES)
def test_rules_for_arrays_agree_with_xla(name, dtype):
    group, traced = cases.GROUPS[name], traced_group(name, dtype)

    def inputs(seed):
        return [group.arguments(cases.Draw(seed, np.dtype(dtype), x)) for x in group.fillings.split()]

    @unshrunk
    @given(st.integers(0, 2**32))
    def check(seed):
        for arguments in inputs(seed):
            assert_agreement(traced, arguments)

    for arguments in inputs(0):
        traced.check_every_equation(*arguments)
    check()


@functools.cache
def traced_random(dtype, x64):
    with jax.enable_x64(x64):
        return Traced(cases.RANDOM, [np.zeros((), dtype)])


@pytest.mark.parametrize(("dtype", "wide"), [("i4", False), ("i8", True)])
def test_random_numbers_agree_with_xla(dtype, wide):
    traced = traced_random(dtype, wide)
    info = np.iinfo(dtype)

    @unshrunk
    @given(st.integers(info.min, info.max))
    @example(-1)
    @example(info.min)
    @example(info.max)
    def check(seed):
        assert_agreement(traced, [np.array(seed, dtype)])

    with jax.enable_x64(wide):
        traced.check_every_equation(np.array(1, dtype))
        check()


def test_every_rule_has_a_case():
    traces = [
        *(traced_elementwise(arity, np.dtype(x))[0] for arity in ELEMENTWISE for x in ELEMENTWISE_TYPES),
        *(traced_group(name, dtype) for name, dtype in GROUP_TYPES),
        traced_random("i8", True),
    ]
    reached = set().union(*(traced.primitives for traced in traces))
    absent = {name for name in cases.NEWER if not hasattr(lax, name)}
    absent |= {"empty2"} if jax.__version_info__ < (0, 10, 2) else set()  # which `scan` did not yet use
    assert {*program.RULES, *program.CONTROL_RULES} - reached - absent == set()


def foreign_sine(x):
    primitive = core.Primitive("sin")
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (foreign_sine, "sin"),
        (lambda x: lax.linalg.hessenberg(jnp.diag(x)), "hessenberg"),
        (lambda x: jax.debug.print("{}", x), "debug"),
        (lambda x: x.astype("f2") * 2, "float16"),
        (lambda x: x.at[np.array([0, 0])].apply(jnp.sin), "apply"),
        (lambda x: lax.reduce(x, 0.0, jnp.hypot, (0,)), "function of your own"),
        (lambda x: lax.reduce_precision(x, 5, 10), "fewer bits"),
        (lambda x: jnp.dot(x, x, precision="F32_F32_F32"), "precision"),
        (lambda x: lax.linalg.eigh(jnp.diag(x), subset_by_index=(0, 2)), "subset_by_index"),
        (lambda x: random.normal(random.key(0, impl="rbg")), "key<rbg>"),
        (lambda x: lax.cond(x[0] > 0, foreign_sine, jnp.cos, x), "sin"),
    ],
)
def test_what_has_no_rule_is_refused(function, message):
    closed = jax.make_jaxpr(function)(np.ones(3))
    with pytest.raises(NoRuleError, match=message):
        Program(closed)


def test_the_older_stream_of_random_numbers_is_refused():
    with jax.threefry_partitionable(False), pytest.raises(NoRuleError, match="partitionable"):
        Program(jax.make_jaxpr(random.normal)(random.key(0)))
