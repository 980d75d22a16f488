"""Arrow's first conversion imports pandas, if that is installed, which takes half a second."""

import sys


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("This process of numscope does without pandas.", name=name)


def do_without_pandas() -> None:
    """Make `import pandas` fail from now on. Only for a process that runs no code of a user's."""
    sys.meta_path.insert(0, _NoPandas())
