"""Makes Triton's interpreter several times as fast, with no change to what it computes.

It swaps `triton.language` for NumPy versions as a launch begins, and then again at every call of a
device function. Once in a launch for each module that calls is enough. It also checks each
integer operation for overflow, which our builds do not, and works out each value's type anew.
"""

import dataclasses
import functools


@functools.cache
def patch_language_once_a_launch():
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    if not hasattr(interpreter, "_patch_lang"):
        return
    _remember_types(interpreter)
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_anew(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def _remember_types(interpreter):
    from triton.language import block_type, tensor

    make_type, make_tensor, types, tensors = block_type.__init__, tensor.__init__, {}, {}
    numpy_dtype, dtypes = interpreter._get_np_dtype, {}

    def same_type(self, element_ty, shape):
        key = (type(shape), element_ty.name, *(getattr(size, "value", size) for size in shape))
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        vars(self).update(types[key])

    def same_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def same_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    block_type.__init__, tensor.__init__ = same_type, same_tensor
    interpreter._get_np_dtype = same_dtype
