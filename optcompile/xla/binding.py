"""The executables of a solve, with all that does not depend on the problem's arrays made ready for them."""

from collections.abc import Hashable, Mapping

import jax

from optcompile.base.arrays import AnyArray, Leaves
from optcompile.base.context import precision
from optcompile.core.fields import is_constant
from optcompile.core.plan import Request
from optcompile.problem import Instance
from optcompile.xla.builder import Computation, build
from optcompile.xla.cache import Cache, ambient
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.slices import Controls, Slices

_bindings: Cache["Binding"] = Cache(128)  # it spares a solve the work of describing its computations


class Binding:
    """It serves any instance with the same functions and arrays in the same places, and holds no data.

    Attributes:
        start: Makes the state from `u0`, or is None where the first slice does.
        loop: Runs a slice.
        refresh: Where there is a `start`, it evaluates the state again after the data have changed.
        full: Takes the place of `loop`, once that has paused for work that it leaves out. It is None until
            it is needed, as `refresh` is.
        settings: The first arguments of each, from the solver and the options.
        shardings: Of the leaves of `u0`, for results to follow; None where they came from NumPy.
        compile_time: The seconds that making it spent compiling, until a solve has taken them.
    """

    def __init__(self, instance: Instance, request: Request) -> None:
        self.needs, self.compile_time = request.method.traits.needs, 0.0
        self.signature = instance.signature(self.needs)
        mode = request.options.compile
        with precision(instance.model.x64):
            slices = Slices(instance, request)
            self.start = self._build(slices.start(), mode) if slices.large else None
            self.loop = self._build(slices.slice(self.start), mode)
            if self.start is None and not self.loop.layout.small:
                self.start = self._build(slices.start(), mode)
        self.placement = placement = slices.placement
        self.variable_cost = slices.plan.variable_cost
        self._unpassed = 0 if slices.passes_u0 else len(instance.inputs.u0)
        self.settings = self.loop.prepare(jax.tree.leaves((Controls(), slices.operands.settings)))
        self.refresh: Executable | None = None
        self.full: Executable | None = None
        self.shardings = (
            [getattr(x, "sharding", None) for x in instance.inputs.u0] if instance.on_device else None
        )
        if self.shardings and not placement.sharded:
            self.shardings = [x if x and x.device_set == {placement.where} else None for x in self.shardings]

    def _build(self, computation: Computation, mode: str) -> Executable:
        executable, seconds = build(computation, mode)
        self.compile_time += seconds
        return executable

    def take_compile_time(self) -> float:
        seconds, self.compile_time = self.compile_time, 0.0
        return seconds

    def fits(self, instance: Instance) -> bool:
        return instance.signature(self.needs) == self.signature

    def arrays(self, instance: Instance) -> Leaves:
        """Those that the executables read."""
        return instance.model.functions(self.needs).consts + instance.arrays[self._unpassed :]

    def arguments(self, instance: Instance, copies: Mapping[int, AnyArray]) -> Arguments:
        """For any of the executables. `copies` stand for some of the arrays, by their identities."""
        arrays = self.arrays(instance)
        return self.loop.prepare([copies.get(id(x), x) for x in arrays] if copies else arrays, self.settings)

    def make(self, name: str, instance: Instance, request: Request) -> None:
        """Build `refresh` or `full`."""
        with precision(instance.model.x64):
            slices = Slices(instance, request, fallback=name == "full")
            computation = slices.slice(self.start) if name == "full" else slices.refresh(self.start)
            setattr(self, name, self._build(computation, request.options.compile))

    def compile(self, name: str, interpreted: Executable) -> None:
        """Put the compiled executable in the place of an interpreted one that has given way."""
        executable, seconds = interpreted.successor()
        self.compile_time += seconds
        setattr(self, name, executable)


def bind(instance: Instance, request: Request) -> Binding:
    """The binding, which is made anew for each solve only if the solver may have changed."""
    solver, _, options = request
    chosen = options.reltol, options.abstol, options.history, options.save_best, options.donate
    key: Hashable = (
        instance.signature(request.method.traits.needs),
        solver,
        chosen,
        request.options.compile,
        ambient(),
    )
    try:
        binding = _bindings.get(key)
    except TypeError:  # an array as a field or an option
        return Binding(instance, request)
    if binding is None:
        binding = Binding(instance, request)
        if is_constant(solver):
            _bindings.put(key, binding)
    return binding
