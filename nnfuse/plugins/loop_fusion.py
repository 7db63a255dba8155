"""Rewrite a metric that uses whole-array operations as scalar loops, which allocate no temporary arrays.

The function is called on symbolic rows that record each NumPy operation, once for each path through its branches. Every
reduction becomes one loop over the columns, which accumulates in column order. A function that does anything else with
its rows, such as slicing or sorting them, is not rewritten.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

_MAX_BRANCH_DEPTH, _MAX_STATEMENTS = 4, 200
"""Limits that bound the size of the generated code."""
_UNTRACEABLE_NAMES = frozenset({"isinstance", "type", "hasattr", "getattr", "print", "random"})
"""Names whose result or side effect would differ on symbolic rows."""


class _UndecidedBranchError(Exception):
    """Tracing reached a condition beyond the given decisions. The argument is the condition's variable."""


class _Trace:
    """The statements of one path through a function.

    Parameters
    ----------
    decisions : Sequence[bool]
        The outcome of each condition on the path.
    constants : dict[str, Any]
        The globals of the generated function, to which constant operands are added.
    """

    def __init__(self, decisions: Sequence[bool], constants: dict[str, Any]) -> None:
        self._decisions, self._constants, self._variable_count = list(decisions), constants, 0
        self.statements: list[str] = []
        """The statements since the last decision."""

    def resolve_condition(self, variable: str) -> bool:
        """Return the next decision, or raise _UndecidedBranchError if there is none."""
        if not self._decisions:
            raise _UndecidedBranchError(variable)
        self.statements = []
        return self._decisions.pop(0)

    def create_variable(self) -> str:
        """Return an unused variable name."""
        self._variable_count += 1
        if self._variable_count > _MAX_STATEMENTS:
            raise NotImplementedError("the function has too many operations")
        return f"v{self._variable_count}"

    def convert_operand(self, value: Any) -> "_Symbol":
        """Return `value` as a symbol. It may be a symbol, a number, or an array with one number per column."""
        if isinstance(value, _Symbol):
            return value
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        if isinstance(value, int | float | np.number | np.bool_):
            return _Symbol(self, name)
        if not isinstance(value, np.ndarray) or value.ndim != 1 or len(value) == 1:
            raise NotImplementedError(f"unsupported operand of type {type(value).__name__}")
        self.statements.append(f"if len(a) != {len(value)}: raise ValueError('array lengths differ')")
        return _Symbol(self, f"{name}[j]", loop_body=())

    def apply_elementwise(self, template: str, *values: Any) -> "_Symbol":
        """Record `template`, formatted with the operands `values`, as a scalar or as an element of an array."""
        operands, variable = [self.convert_operand(value) for value in values], self.create_variable()
        statement = f"{variable} = {template.format(*(operand.expression for operand in operands))}"
        arrays = [operand for operand in operands if operand.loop_body is not None]
        if not arrays:
            self.statements.append(statement)
            return _Symbol(self, variable)
        if len({array.mask for array in arrays}) > 1:
            raise NotImplementedError("the operands have different masks")
        loop_body = dict.fromkeys(line for array in arrays for line in array.loop_body or ())
        return _Symbol(self, variable, (*loop_body, statement), arrays[0].mask)


class _Symbol(NDArrayOperatorsMixin):
    """A traced scalar, or a traced array with one element per column `j`.

    Parameters
    ----------
    trace : _Trace
        The recorder.
    expression : str
        Source code of the scalar, or of element `j`.
    loop_body : tuple[str, ...] | None
        Statements that `expression` needs in each iteration. None for a scalar.
    mask : str | None
        Source code of the condition under which element `j` is selected. None if all are.
    """

    def __init__(
        self, trace: _Trace, expression: str, loop_body: tuple[str, ...] | None = None, mask: str | None = None
    ) -> None:
        self.trace, self.expression, self.loop_body, self.mask = trace, expression, loop_body, mask
        self.is_boolean = False
        """Whether it is known to be Boolean. An integer array would index by position instead."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> "_Symbol":
        if self.loop_body is None and keywords.get("out", [None])[0] is self:
            del keywords["out"]  # augmented assignment rebinds a scalar
        if method != "__call__" or keywords or ufunc.nout != 1:
            raise NotImplementedError(f"unsupported call of {ufunc.__name__}")
        if ufunc is np.matmul:
            return _compute_dot_product(*operands)
        result = self.trace.apply_elementwise(f"np.{ufunc.__name__}({', '.join(['{}'] * ufunc.nin)})", *operands)
        if ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
            result.is_boolean = all(getattr(operand, "is_boolean", False) for operand in operands)
        else:
            result.is_boolean = f"{'d' * ufunc.nin}->?" in ufunc.types
        return result

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.where and len(arguments) == 3:
            return self.trace.apply_elementwise("{1} if {0} else {2}", *arguments)
        return _ARRAY_FUNCTIONS[function](*arguments, **keywords)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a symbol has no values")

    def __bool__(self) -> bool:
        if self.loop_body is not None:
            raise NotImplementedError("an array has no truth value")
        return self.trace.resolve_condition(self.expression)

    def __getitem__(self, mask: Any) -> "_Symbol":
        if self.loop_body is None or mask.loop_body is None or self.mask or mask.mask or not mask.is_boolean:
            raise NotImplementedError("only one Boolean mask is supported")
        loop_body = tuple(dict.fromkeys((*self.loop_body, *mask.loop_body)))
        return _Symbol(self.trace, self.expression, loop_body, mask.expression)

    def reduce_elements(self, initial: str, update: str, *, allows_mask: bool = True) -> "_Symbol":
        """Record a loop that starts at `initial` and applies `update`, a template of the total and the element."""
        if self.loop_body is None or (self.mask and not allows_mask):
            raise NotImplementedError("unsupported reduction")
        total = self.trace.create_variable()
        step = f"if {self.mask or True}: {total} = {update.format(total, self.expression)}"
        loop = ["for j in range(len(a)):", *(f"    {line}" for line in (*self.loop_body, step))]
        self.trace.statements += [f"{total} = {initial}", *loop]
        return _Symbol(self.trace, total)

    sum = partialmethod(reduce_elements, "0", "{} + {}")
    max = partialmethod(reduce_elements, "-np.inf", "np.maximum({}, {})", allows_mask=False)
    min = partialmethod(reduce_elements, "np.inf", "np.minimum({}, {})", allows_mask=False)
    any = partialmethod(reduce_elements, "False", "{} | ({} != 0)")
    all = partialmethod(reduce_elements, "True", "{} & ({} != 0)")

    @property
    def size(self) -> "_Symbol":
        """The number of selected elements."""
        return self.reduce_elements("0", "{} + 1")

    def mean(self) -> Any:
        """Record the mean of the selected elements."""
        return self.sum() / self.size


def _compute_dot_product(first: Any, second: Any) -> _Symbol:
    """Record the dot product of two arrays."""
    if any(isinstance(operand, _Symbol) and operand.loop_body is None for operand in (first, second)):
        raise NotImplementedError("the dot product of a scalar is not a reduction")
    product: _Symbol = first * second
    return product.sum()


def _compute_norm(array: Any, ord: float = 2) -> Any:  # `ord` is NumPy's keyword
    """Record the 1-norm, 2-norm or maximum norm. Raises KeyError for any other `ord`."""
    return {1: lambda: abs(array).sum(), 2: lambda: np.sqrt(array @ array), np.inf: lambda: abs(array).max()}[ord]()


_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: _Symbol.sum,
    np.mean: _Symbol.mean,
    np.max: _Symbol.max,
    np.min: _Symbol.min,
    np.any: _Symbol.any,
    np.all: _Symbol.all,
    np.count_nonzero: lambda array: (array != 0).sum(),
    np.dot: _compute_dot_product,
    np.linalg.norm: _compute_norm,
}


def _call_scalar_function(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Record a call of the scalar function `name` if an argument is a symbol, and otherwise call `function`."""
    for argument in arguments:
        if isinstance(argument, _Symbol):
            return argument.trace.apply_elementwise(f"{name}({', '.join(['{}'] * len(arguments))})", *arguments)
    return function(*arguments)


def _get_length(value: Any) -> Any:
    """Return the element count of a symbol, or `len(value)`."""
    return value.size if isinstance(value, _Symbol) else len(value)


_TRACED_MATH = SimpleNamespace(
    **{
        name: partial(_call_scalar_function, f"math.{name}", member) if callable(member) else member
        for name, member in vars(math).items()
    }
)


def make_traceable(function: FunctionType) -> FunctionType:
    """Replace `math`, `float` and `len` in a function's globals with versions that accept symbols.

    Parameters
    ----------
    function : FunctionType
        A copy with private globals, which are modified.

    Returns
    -------
    FunctionType
        `function`.

    Raises
    ------
    NotImplementedError
        If the function could behave differently on symbols without failing.
    """
    code, scope = function.__code__, function.__globals__
    has_nested_code = any(isinstance(constant, CodeType) for constant in code.co_consts)
    if has_nested_code or code.co_exceptiontable or _UNTRACEABLE_NAMES.intersection(code.co_names):
        raise NotImplementedError("the function cannot be traced")
    for name in code.co_names:
        if scope.get(name) is math:
            scope[name] = _TRACED_MATH
        elif isinstance(getattr(scope.get(name), "__self__", None), np.random.RandomState):
            raise NotImplementedError("the function draws random numbers")
    scope.setdefault("float", partial(_call_scalar_function, "float", float))
    scope.setdefault("len", partial(_get_length))  # a plain function would be copied as user code
    return function


def _generate_path(function: Callable[..., Any], decisions: list[bool], constants: dict[str, Any]) -> list[str]:
    """Return the source lines that follow `decisions`, including both outcomes of each later condition."""
    trace = _Trace(decisions, constants)
    try:
        result = trace.convert_operand(function(_Symbol(trace, "a[j]", ()), _Symbol(trace, "b[j]", ())))
    except _UndecidedBranchError as branch:
        if len(decisions) == _MAX_BRANCH_DEPTH:
            raise NotImplementedError("the function has too many conditions") from None
        if_true, if_false = (_generate_path(function, [*decisions, outcome], constants) for outcome in (True, False))
        return [*trace.statements, f"if {branch}:", *(f"    {line}" for line in if_true), *if_false]
    return [*trace.statements, f"return {result.expression}"]


def fuse_array_operations(function: Callable[..., Any]) -> FunctionType:
    """Generate a function of two rows that computes the same value as `function` with scalar loops.

    Parameters
    ----------
    function : Callable[..., Any]
        Function of two rows. It and the user-defined functions that it calls must be results of `make_traceable`.

    Returns
    -------
    FunctionType
        Uncompiled function, in numba's nopython subset.

    Raises
    ------
    Exception
        Of any type, if `function` uses an operation that cannot be traced.
    """
    scope: dict[str, Any] = {"np": np, "math": math, "__name__": __name__}
    lines = _generate_path(function, [], scope)
    exec("\n    ".join(["def compute_fused_distance(a, b):", *lines]), scope)
    fused: FunctionType = scope["compute_fused_distance"]
    return fused
