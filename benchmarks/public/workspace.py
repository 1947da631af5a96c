"""Where the public files are read from, and where the benchmark keeps what it makes."""

import shlex
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workspace:
    sources: Path  # Holds a clone of each repository, under its own name.
    work: Path

    def source(self, repository: str, path: str) -> Path:
        """A file or folder of the GitHub repository OWNER/NAME."""
        clone = self.sources / repository.partition("/")[2]
        if not (clone / path).exists():
            raise FileNotFoundError(
                f"{clone / path} is missing. Name the folder of clones with --sources, or run:\n"
                f"  git clone --depth 1 https://github.com/{repository} {shlex.quote(str(clone))}"
            )
        return clone / path

    def cache(self, network: str, split: str) -> Path:
        return self.work / f"{network}-{split}.h5"

    def features(self, network: str, split: str) -> Path:
        return self.work / f"{network}-{split}-features.npz"
