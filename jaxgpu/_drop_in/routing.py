"""Finds a function's products, and gives each to the kernels or to XLA."""

import contextlib
import dataclasses
import functools
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from jaxgpu import _checks, _precision, _sharding
from jaxgpu._checks import Implementation
from jaxgpu._drop_in import conv, cost, dot
from jaxgpu._gemm import parts, reference, spec
from jaxgpu._rewrite import deferred
from jaxgpu._rewrite.deferred import Route, Site, Target
from jaxgpu._rewrite.rewriter import Rewriter

# The module that knows each primitive's form: `lacking`, `work`, `by_kernels` and `by_xla`.
_FORMS: dict[core.Primitive, ModuleType] = {
    primitives.dot_general_p: dot,
    primitives.conv_general_dilated_p: conv,
}


@dataclasses.dataclass(frozen=True)
class Products(Rewriter):
    mode: str
    implementation: Implementation

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        """Sets JAX's default precision, for code that is not entered and our ops with no mode."""
        is_accurate = self.mode in _precision.ACCURATE_MODES
        return jax.default_matmul_precision("highest") if is_accurate else super().settings()

    def replace(self, equation: core.JaxprEqn) -> core.JaxprEqn | None:
        if not _is_a_product(equation.primitive):
            return None
        is_accurate = self.mode in _precision.ACCURATE_MODES
        precision = lax.Precision.HIGHEST if is_accurate else lax.Precision.HIGH
        if self.implementation in ("cuda", "portable"):
            site = Site(equation.primitive, tuple(equation.params.items()))
            if form := _lacking(site, [v.aval for v in equation.invars]):
                raise ValueError(
                    f"{self.name}: implementation={self.implementation!r} has no kernel for "
                    f"{form}. Leave it as None, and XLA takes this product."
                )
        equation = equation.replace(params=equation.params | {"precision": (precision, precision)})
        # From JAX 0.12 on, only JAX's own primitives may have unreduced operands or results.
        if any(v.aval.is_high for v in (*equation.invars, *equation.outvars)):
            return equation
        return deferred.defer(equation, self)

    def transposed(self, site: Site, avals: Any) -> Self:
        if site.primitive not in _FORMS or _lacking(site, avals):
            return self
        widened = _promoted(avals).itemsize < _result(site, avals).dtype.itemsize
        return dataclasses.replace(self, mode=_precision.of_gradients(self.mode, widened=widened))

    def route(self, site: Site, avals: Any, target: Target) -> Route:
        if not _is_a_product(site.primitive):
            return super().route(site, avals, target)
        form = _FORMS.get(site.primitive)
        subject = f"{self._op(site)} {form.ROLE if form else dot.ROLE}"
        reason = self.reason_for_xla(site, avals, target)
        if reason is None:
            return Route(functools.partial(self._by_kernels, site), subject)
        runs = "XLA" if target.card else "plain-JAX reference on XLA"
        run = functools.partial(self._by_xla, site) if form else site.bind
        return Route(run, subject, f"{runs}, because {reason}")

    def reason_for_xla(self, site: Site, avals: Any, target: Target) -> str | None:
        if form := _lacking(site, avals):
            return f"no kernel takes {form}"
        shapes = [aval.shape for aval in (*avals, _result(site, avals))]
        if any(0 in shape for shape in shapes):
            return "there is nothing to multiply"
        if self.implementation:
            return None
        if not target.card:
            return "the device is no NVIDIA GPU"
        if cost.is_hopeless(_multiplied(avals), self.mode, target.card):
            return f"the {target.card.name}'s tensor cores take longer for three products than FMA"
        if any(map(jax.export.is_symbolic_dim, jax.tree.leaves(shapes))):
            return "a size is symbolic, so the kernels' time cannot be estimated"
        ours, theirs = self.estimates(site, _unsharded(avals), target)
        if cost.is_a_gain(ours, theirs):
            return None
        return f"the kernels would not gain (an estimated {ours:.0f} µs, beside XLA's {theirs:.0f})"

    @functools.lru_cache(4096)  # noqa: B019 (a rewriter is a few strings)
    def estimates(self, site: Site, avals: Any, target: Target) -> tuple[float, float]:
        """The estimated microseconds on the kernels, and on XLA."""
        assert target.card
        site = Site(site.primitive, tuple((site.params | {"out_sharding": None}).items()))
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            program = jax.make_jaxpr(functools.partial(self._by_kernels, site))(*avals)
            work = _FORMS[site.primitive].work(*avals, _result(site, avals), site.params)
        return (
            cost.of_kernels(program.jaxpr, target.card, target.devices),
            cost.of_xla(work, _multiplied(avals), self.mode, target.card, target.devices),
        )

    def _op(self, site: Site) -> str:
        return site.primitive.name if self.name == "with_precision" else self.name

    def _by_kernels(self, site: Site, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        avals = jax.typeof(a), jax.typeof(b)
        dtype, like = _promoted(avals), _result(site, avals)
        widened = dtype.itemsize == 2 and like.dtype != dtype
        config = spec.Config(self._op(site), self.mode, self.implementation, float32_result=widened)
        form = _FORMS[site.primitive]
        return [form.by_kernels(a.astype(dtype), b.astype(dtype), like, site.params, config)]

    def _by_xla(self, site: Site, a: jax.Array, b: jax.Array) -> list[jax.Array]:
        """Just what lax would do, except that nothing is narrowed early unless the mode says so."""
        avals = jax.typeof(a), jax.typeof(b)
        result = _result(site, avals).dtype
        if not _are_floats(a.dtype, b.dtype, result) and not _is_complex(site, avals):
            return site.bind(a, b)
        dtype = _promoted(avals)
        a, b = (_rounded(x.astype(dtype), self.mode) for x in (a, b))
        params = site.params | {"preferred_element_type": _widest(dtype, result)}
        return [_FORMS[site.primitive].by_xla(a, b, params).astype(result)]


def _is_a_product(primitive: core.Primitive) -> bool:
    return primitive in _FORMS or primitive.name == "ragged_dot_general"


def _lacking(site: Site, avals: Any) -> str | None:
    """Names what no kernel takes about this product, for a message. None if a kernel takes it."""
    if site.primitive not in _FORMS:
        return "ragged products"
    types = *avals, _result(site, avals)
    dtypes = [like.dtype for like in types]
    if not _is_complex(site, avals) and (not _are_floats(*dtypes) or jnp.float64 in dtypes):
        return "{} times {}, giving {}".format(*dtypes)
    if any(map(_sharding.is_partly_summed, types)):
        return "reduced or unreduced axes"
    form: str | None = _FORMS[site.primitive].lacking(avals[0], site.params)
    return form


def _is_complex(site: Site, avals: Any) -> bool:
    """Whether this is a complex64 dot_general, the only complex product that the kernels take."""
    is_a_dot = site.primitive is primitives.dot_general_p
    return is_a_dot and bool(_result(site, avals).dtype == _checks.COMPLEX == _promoted(avals))


def _rounded(x: jax.Array, mode: str) -> jax.Array:
    if parts.is_complex(x) and mode not in _precision.ACCURATE_MODES:
        return lax.complex(reference.rounded(x.real, mode), reference.rounded(x.imag, mode))
    return reference.rounded(x, mode)


def _result(site: Site, avals: Any) -> Any:
    return site.result_avals(*avals)[0]


def _promoted(avals: Any) -> Any:
    """The operands' common dtype. lax narrows neither operand, not even a weakly typed one."""
    return _widest(*(aval.dtype for aval in avals))


def _multiplied(avals: Any) -> Any:
    """The dtype of the real numbers that are multiplied."""
    return jnp.finfo(_promoted(avals)).dtype


def _widest(first: Any, second: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(first, second)


def _are_floats(*dtypes: Any) -> bool:
    return all(dtype in _checks.FLOATS for dtype in dtypes)


def _unsharded(avals: Any) -> tuple[Any, ...]:
    return tuple(jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals)
