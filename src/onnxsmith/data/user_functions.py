"""Functions that the user wrote. A bundle holds no code, so it records only their names."""

import hashlib
import importlib.util
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from onnxsmith.errors import BundleError, InputError, one_line

Function = Callable[..., Any]
Holder = TypeVar("Holder")


class UserFunction:
    """It can be sent to a worker process. One from a manifest has no code until it is given."""

    def __init__(self, flag: str, name: str, function: Function | None = None) -> None:
        self.flag, self.name, self._function = flag, name, function

    @classmethod
    def given(cls, flag: str, written: str | Function | None) -> "UserFunction | None":
        if written is None:
            return None
        function = load_function(written, f"--{flag}") if isinstance(written, str) else written
        if not callable(function):
            raise InputError(f"{flag} is a {type(function).__name__}. Give a function.")
        file = source_of(function)
        name = f"{file.name if file else 'FILE.py'}:{getattr(function, '__name__', 'FUNCTION')}"
        return cls(flag, name, function)

    def __call__(self, *arguments: Any) -> Any:
        if self._function is None:
            raise BundleError(
                f"The bundle was made with the function {self.name}, and holds no code. Give it "
                f"again with --{self.flag}, or `{self.flag}=` in Python."
            )
        try:
            return self._function(*arguments)
        except Exception as error:  # the user's code may raise anything
            raise self.fault(f"failed with {type(error).__name__}: {one_line(error)}") from error

    def fault(self, what: str) -> InputError:
        return InputError(f"the function {self.name} {what}. Correct it.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserFunction) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        """With a digest of its code, since a search's cache is keyed by this."""
        return f"{self.name} {hashlib.sha256(self._pickled()).hexdigest()}"

    def __reduce__(self) -> tuple[Any, ...]:
        file = source_of(self._function)
        return _unpickled, (self.flag, self.name, self._pickled(), file and str(file.parent))

    def _pickled(self) -> bytes:
        """By value, since a worker may not be able to import its module."""
        import cloudpickle

        module = sys.modules.get(getattr(self._function, "__module__", ""))
        if module:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(self._function))
        except Exception as error:  # whatever the objects that it refers to raise
            raise self.fault(f"cannot be sent to another process ({one_line(error)})") from error
        finally:
            if module:
                cloudpickle.unregister_pickle_by_value(module)


def source_of(function: object) -> Path | None:
    code = getattr(function, "__code__", None)
    return Path(code.co_filename).absolute() if code else None


def load_function(reference: str, flag: str) -> Function:
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    spec = importlib.util.spec_from_file_location(f"_onnxsmith_{flag.strip('-')}", path)
    if spec is None or spec.loader is None or not name.isidentifier():
        raise InputError(f"{flag} {reference}: write it as FILE.py:FUNCTION.")
    if not path.is_file():
        raise InputError(f"{path}: no such file. Give {flag} as FILE.py:FUNCTION.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _importing_from(str(path.absolute().parent)):
            spec.loader.exec_module(module)
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"{path}: cannot be imported ({type(error).__name__}: {one_line(error)}). Correct it."
        ) from error
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{path}: defines no function {name!r}. Check the name.")
    return function


@contextmanager
def _importing_from(folder: str) -> Iterator[None]:
    """As for a script, whose imports may lie beside it."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _unpickled(flag: str, name: str, content: bytes, folder: str | None) -> UserFunction:
    if folder is None:
        return UserFunction(flag, name, pickle.loads(content))
    with _importing_from(folder):
        return UserFunction(flag, name, pickle.loads(content))


class UserFunctions(NamedTuple):
    preprocess: UserFunction | None = None
    postprocess: UserFunction | None = None

    @classmethod
    def given(cls, preprocess: str | Function | None, postprocess: str | Function | None) -> Self:
        return cls(*map(UserFunction.given, cls._fields, (preprocess, postprocess)))

    def put_into(self, holder: Holder) -> Holder:
        """A task or a preprocessing, with these in the place of the functions that it names."""
        named: UserFunction | None = getattr(holder, "function", None)
        new = named and getattr(self, named.flag)
        return replace(holder, function=new) if new else holder  # type: ignore[type-var]


NO_FUNCTIONS = UserFunctions()
