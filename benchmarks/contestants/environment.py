"""A peer's own virtual environment, which an environment variable names."""

import os
from pathlib import Path


class Environment:
    def __init__(self, variable: str, package: str) -> None:
        self._variable = variable
        self.home = Path(os.environ.get(variable, "")).absolute()
        found = (
            self.home.glob(f"lib/*/site-packages/{package}*.dist-info") if os.environ.get(variable) else ()
        )
        self.version = " ".join(path.stem for path in found)

    def lack(self, contents: str) -> str | None:
        return None if self.version else f"set {self._variable} to a virtual environment that has {contents}"

    def program(self, name: str) -> str:
        return str(self.home / "bin" / name)

    @property
    def path(self) -> str:
        """PATH with the environment's programs first."""
        return f"{self.home / 'bin'}{os.pathsep}{os.environ['PATH']}"
