import importlib
import itertools
import sys
import textwrap

import pytest

from mindspeed_ext.patching import PatchManager

_numbers = itertools.count()

FILES = {
    "__init__.py": "",
    "core.py": """
        import functools

        LIMIT = True

        def add(a, b=1):
            "Adds."
            return a + b

        @functools.lru_cache
        def cached(x):
            return x

        class Base:
            def __init__(self):
                self._size = 0

            def inherited(self):
                return "inherited"

        class Thing(Base):
            _annotated: int

            def method(self, x):
                return x

            @staticmethod
            def static(x):
                return x

            @classmethod
            def name(cls):
                return cls.__name__
    """,
    "user.py": """
        from .core import add as plus, Thing as Item

        OTHER = True
        table = {"add": plus}
    """,
    "cycle_a.py": """
        def f():
            return "f"

        from . import cycle_b
    """,
    "cycle_b.py": "from .cycle_a import f as g",
}


class Package:
    """A new package on disk, none of it imported."""

    def __init__(self, folder):
        self.name = f"patched_{next(_numbers)}"
        (folder / self.name).mkdir()
        for file, source in FILES.items():
            (folder / self.name / file).write_text(textwrap.dedent(source))

    def __truediv__(self, target):
        return f"{self.name}.{target}"

    def load(self, module):
        return importlib.import_module(self / module)


@pytest.fixture
def package(tmp_path, monkeypatch):
    package = Package(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield package
    for name in [name for name in sys.modules if name.partition(".")[0] == package.name]:
        del sys.modules[name]


@pytest.fixture
def manager():
    manager = PatchManager("megatron-core", "0.16.1")
    yield manager
    manager.remove_patches()
