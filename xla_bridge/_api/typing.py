"""Tells a type checker that a hand-off keeps the form of its argument. Nothing here runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")
_Key = TypeVar("_Key")


class AnyTensor(Protocol):
    """A tensor of any framework."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


# Dicts and lists are invariant, so their items need a variable of their own.
_Tensor = TypeVar("_Tensor", bound=AnyTensor)


class HandOff(Protocol[_Options, _Result]):
    """A function from a tree of tensors, and options, to the same tree of results."""

    __name__: str

    @overload
    def __call__(
        self, tree: AnyTensor, *args: _Options.args, **kwargs: _Options.kwargs
    ) -> _Result: ...
    @overload
    def __call__(
        self, tree: dict[_Key, _Tensor], *args: _Options.args, **kwargs: _Options.kwargs
    ) -> dict[_Key, _Result]: ...
    @overload
    def __call__(
        self, tree: list[_Tensor], *args: _Options.args, **kwargs: _Options.kwargs
    ) -> list[_Result]: ...
    @overload
    def __call__(
        self, tree: tuple[AnyTensor, AnyTensor], *args: _Options.args, **kwargs: _Options.kwargs
    ) -> tuple[_Result, _Result]: ...
    @overload
    def __call__(
        self, tree: tuple[AnyTensor, ...], *args: _Options.args, **kwargs: _Options.kwargs
    ) -> tuple[_Result, ...]: ...
    @overload
    def __call__(self, tree: object, *args: _Options.args, **kwargs: _Options.kwargs) -> Any: ...


class Gives(Generic[_Result]):
    """A decorator that leaves a function as it is, and gives it the type of a `HandOff`."""

    def __call__(
        self, function: Callable[Concatenate[Any, _Options], Any]
    ) -> HandOff[_Options, _Result]:
        return function  # type: ignore[return-value]
