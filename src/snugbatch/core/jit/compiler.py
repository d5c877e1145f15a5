"""Numba's compiler without the work that no kernel needs, which is most of it. A first run waits for the rest."""

from functools import cache
from types import SimpleNamespace
from typing import Any

from numba import types

from snugbatch.core.garbage import collector_paused
from snugbatch.core.jit.private import private

_Compiler, _Library = private("compiler:Compiler"), private("codegen:JITCodeLibrary")
_Lower, _LoweringPass = private("lowering:Lower"), private("typed_passes:NativeLowering")
_register_pass = private("compiler_machinery:register_pass")
_HOOKS = {
    "compiler:Compiler": ["compile_extra", "define_pipelines"],
    "codegen:JITCodeLibrary": ["_optimize_functions", "_optimize_final_module", "_finalize_final_module"],
    "codegen:CPUCodegen": ["_module_pass_manager"],
    "cpu:CPUTargetOptions": ["_nrt"],
    "lowering:Lower": ["lower_getitem", "lower_setitem"],
    "typed_passes:NativeLowering": ["lowering_class"],
    "compiler_machinery": ["register_pass"],
}
CAN_SHORTEN = all(hasattr(private(owner), hook) for owner, hooks in _HOOKS.items() for hook in hooks)
# They look for closures, `with` and array expressions, which no kernel has, or free variables, which hold nothing.
_IDLE_PASSES = {
    "inline_closure_likes", "inline_inlinables", "inline_overloads", "ir_legalization", "nopython_rewrites",
    "with_lifting",
}  # fmt: skip


class ShortCompiler(_Compiler or object):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        with collector_paused():  # The first one imports all of Numba.
            super().__init__(*arguments)

    def compile_extra(self, function: Any) -> Any:
        library = _Subroutine if self.state.flags.no_cpython_wrapper else _Kernel
        self.state.library = library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        self.state.typingctx = _Typing(self.state.typingctx)
        with collector_paused():
            return super().compile_extra(function)

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [
            (_lowering_pass() if step is _LoweringPass else step, purpose)
            for step, purpose in pipeline.passes
            if step.name() not in _IDLE_PASSES
        ]
        pipeline.finalize()
        return [pipeline]


class _Typing:
    """A typing context that remembers. Numba searches all the meanings of `+` at each use, in each round of typing."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if keywords or isinstance(function, types.Dispatcher):
            return self._context.resolve_function_type(function, arguments, keywords)
        return _signature(self._context, function, tuple(arguments))


@cache
def _signature(context: Any, function: Any, arguments: Any) -> Any:
    return context.resolve_function_type(function, arguments, {})


class _DirectItems(_Lower or object):  # type: ignore[misc]
    """Reaches an item of a plain array in a few instructions. Numba writes dozens, and leaves LLVM to remove them."""

    def lower_getitem(self, wanted: Any, expression: Any, array: Any, index: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_getitem(wanted, expression, array, index, signature)
        dtype = self.typeof(array.name).dtype
        return self.context.cast(self.builder, self.context.unpack_value(self.builder, dtype, address), dtype, wanted)

    def lower_setitem(self, array: Any, index: Any, value: Any, signature: Any) -> Any:
        if (address := self._address(array, index)) is None:
            return super().lower_setitem(array, index, value, signature)
        dtype = self.typeof(array.name).dtype
        item = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), dtype)
        return self.context.pack_value(self.builder, dtype, item, address)

    def _address(self, array: Any, index: Any) -> Any:
        """None unless the array is contiguous, each axis has an integer, and no bounds are to be checked."""
        array_type, index_type = self.typeof(array.name), self.typeof(index.name)
        is_tuple = isinstance(index_type, types.BaseTuple)
        kinds = list(index_type) if is_tuple else [index_type]
        is_plain = type(array_type) is types.Array and array_type.layout == "C" and array_type.aligned
        is_item = is_plain and 0 < array_type.ndim == len(kinds) and all(isinstance(k, types.Integer) for k in kinds)
        if not is_item or self.context.enable_boundscheck:
            return None
        builder, fields, indices = self.builder, self.loadvar(array.name), self.loadvar(index.name)
        place_of = self.context.data_model_manager[array_type].get_field_position
        offset = None
        for axis, kind in enumerate(kinds):
            length = builder.extract_value(fields, [place_of("shape"), axis])
            at = self.context.cast(
                builder, builder.extract_value(indices, axis) if is_tuple else indices, kind, types.intp
            )
            if kind.signed:
                at = builder.select(builder.icmp_signed("<", at, at.type(0)), builder.add(at, length), at)
            offset = builder.add(builder.mul(offset, length), at) if axis else at
        return builder.gep(builder.extract_value(fields, place_of("data")), [offset])


@cache
def _lowering_pass() -> Any:
    members = {"_name": "snugbatch_lowering", "lowering_class": _DirectItems}
    return _register_pass(mutates_CFG=True, analysis_only=False)(type("Lowering", (_LoweringPass,), members))


class _Kernel(_Library or object):  # type: ignore[misc]
    """Code that is optimised once, when it is whole. Numba does so three times, and again in each caller."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes = self._codegen._module_pass_manager()
        manager, *builder = passes if isinstance(passes, tuple) else [passes]  # Before 0.62 there is no builder.
        manager.run(self._final_module, *builder)


class _Subroutine(_Kernel):
    """Code that is only ever linked into kernels, so it needs no optimising or machine code of its own."""

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
