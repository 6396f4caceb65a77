"""Takes repeated and unused work out of Triton's interpreter. It computes what it did before."""

import dataclasses
import functools

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter


def _patch_language_once_a_launch():
    """Triton walks and patches all of `triton.language` anew at each call from one kernel to another."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once, launch_afresh


def _skip_unread_overflow_checks():
    """Each integer operation is made again in 64 bits, for an assertion that only debug mode reads."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _remember_numpy_types():
    """Triton builds its table of them for each operation."""
    of_scalar = functools.cache(interpreter._get_np_dtype)

    def numpy_type(dtype):
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else of_scalar(dtype.scalar)

    interpreter._get_np_dtype = numpy_type


def _type_tuples_on_demand():
    """Every result's shape is a tuple, whose type only the compiler reads."""
    with_type = tl.tuple.__init__

    def initialize(self, args, type=None):
        if type is None:
            self.values = list(args)
        else:
            with_type(self, args, type)

    tl.tuple.__init__ = initialize
    tl.tuple.type = functools.cached_property(lambda self: tl.core._type_for_tuple_values(self.values))
    tl.tuple.type.__set_name__(tl.tuple, "type")


def _sort_with_whole_arrays():
    """`tl.sort` swaps through `xor_sum`, which Triton reduces one element at a time."""
    by_element = interpreter.ReduceOps.generic_reduce

    def reduce(self, inputs):
        if self.combine_fn is not tl.standard._xor_combine:
            return by_element(self, inputs)
        (x,) = inputs
        return self.to_tensor(
            np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims), x.dtype
        )

    interpreter.ReduceOps.generic_reduce = reduce


# These reach into Triton, so another release runs as it is.
if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    _patch_language_once_a_launch()
    _skip_unread_overflow_checks()
    _remember_numpy_types()
    _type_tuples_on_demand()
    _sort_with_whole_arrays()
