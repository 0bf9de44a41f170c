"""What `import pgweir` gives is enough to annotate a program, and explains itself in an editor."""

import ast
import dataclasses
import inspect
import sys
import typing
from functools import cache
from itertools import pairwise

import pytest

import pgweir
from pgweir.calls.call import Call, Dialogue

EXPORTS = {name: getattr(pgweir, name) for name in pgweir.__all__}
CLASSES = [value for value in EXPORTS.values() if inspect.isclass(value)]
FUNCTIONS = [value for value in EXPORTS.values() if inspect.isfunction(value)]
EXECUTORS = pgweir.Executor, pgweir.AsyncExecutor
"""Users only name these, as in `Credits[Executor]`. Their methods are private to pgweir."""


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] == "pgweir"


def methods(cls):
    """Its public methods and properties as functions, with those that it inherits from pgweir."""
    if cls in EXECUTORS:
        return
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        for holder in ("fget", "__func__", "func"):  # property, classmethod, cached_property
            member = getattr(member, holder, member)
        if not name.startswith("_") and inspect.isfunction(member) and is_ours(member):
            yield inspect.unwrap(member)


@cache
def source(value):
    # A method's lines are indented, which parses only inside a block.
    text = inspect.getsource(value)
    return ast.parse(f"if True:\n{text}").body[0].body if text[0] == " " else ast.parse(text).body


def class_body(cls):
    return source(cls)[0].body


def types_in(hint):
    """The classes in an annotation. An operation's `Call[T]` reaches its caller as `T`."""
    if isinstance(hint, list | tuple):
        for item in hint:
            yield from types_in(item)
    elif origin := typing.get_origin(hint):
        yield from types_in([origin, *typing.get_args(hint)])
    elif inspect.isclass(hint) and hint not in (Call, Dialogue):
        yield hint


def annotations(value):
    hints = typing.get_type_hints(value, localns=EXPORTS | vars(sys.modules[value.__module__]))
    return [hint for name, hint in hints.items() if not name.startswith("_")]


def aliases_in(value):
    """The type aliases that its annotations name. Only the source shows those."""
    (node,) = source(value)
    if inspect.isclass(value):
        written = [field.annotation for field in node.body if isinstance(field, ast.AnnAssign)]
    else:
        arguments = [part for part in ast.walk(node.args) if isinstance(part, ast.arg)]
        written = [node.returns, *(argument.annotation for argument in arguments)]
    parts = [part for annotation in written if annotation for part in ast.walk(annotation)]
    for name in {part.id for part in parts if isinstance(part, ast.Name)}:
        meaning = vars(sys.modules[value.__module__]).get(name)
        if typing.get_args(meaning) and not inspect.isclass(meaning):
            yield name


def public_signatures():
    signatures = [cls for cls in CLASSES if cls not in EXECUTORS]
    signatures += [*FUNCTIONS, *(method for cls in CLASSES for method in methods(cls))]
    signatures += [cls.__init__ for cls in CLASSES if is_made_by_users(cls)]
    return signatures + [form for each in signatures for form in typing.get_overloads(each)]


def test_every_alias_in_a_public_signature_is_exported():
    aliases = {name for each in public_signatures() for name in aliases_in(each)}
    assert "Duration" in aliases
    assert aliases - EXPORTS.keys() == set()


def test_every_type_in_a_public_signature_is_exported():
    missing = {
        f"{kind.__module__}.{kind.__name__}, for {each.__qualname__}"
        for each in public_signatures()
        for kind in types_in(annotations(each))
        if is_ours(kind) and kind not in CLASSES
    }
    assert sorted(missing) == []


def is_made_by_users(cls):
    """Other objects come from a client, so their constructors may take private types."""
    made = pgweir.Weir, pgweir.AsyncWeir, pgweir.Jobs, pgweir.Middleware
    return is_ours(cls.__init__) and any(base in made for base in cls.__mro__)


def test_every_class_function_and_method_has_a_docstring():
    def has_own_docstring(cls):  # dataclasses make one up, so this reads the source
        return isinstance(getattr(class_body(cls)[0], "value", None), ast.Constant)

    def is_explained(cls, method):
        return any(getattr(base, method.__name__).__doc__ for base in bases_with(cls, method))

    def bases_with(cls, method):
        return [base for base in cls.__mro__ if method.__name__ in vars(base)]

    bare = [cls for cls in CLASSES if not has_own_docstring(cls)]
    bare += [function for function in FUNCTIONS if not function.__doc__]
    bare += [m for cls in CLASSES for m in methods(cls) if not is_explained(cls, m)]
    assert sorted({each.__qualname__ for each in bare}) == []


def test_every_field_of_a_definition_and_every_option_has_a_docstring():
    def bare_fields(cls):
        for field, following in pairwise([*class_body(cls), None]):
            if isinstance(field, ast.AnnAssign) and not isinstance(following, ast.Expr):
                yield field.target.id

    described = [
        cls
        for cls in CLASSES
        if typing.is_typeddict(cls) or cls.__module__ == pgweir.Definition.__module__
    ]
    bare = [f"{c.__name__}.{name}" for c in described for name in bare_fields(c) if name != "_"]
    assert pgweir.Transition in described
    assert bare == []


@pytest.mark.parametrize(
    "result",
    [cls for cls in CLASSES if "ok" in getattr(cls, "__dataclass_fields__", ())],
    ids=lambda cls: cls.__name__,
)
@pytest.mark.parametrize("ok", [True, False])
def test_a_result_is_as_true_as_its_ok(result, ok):
    blank = {field.name: None for field in dataclasses.fields(result)}
    assert bool(result(**blank | {"ok": ok})) is ok
