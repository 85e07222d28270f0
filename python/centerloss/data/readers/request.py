"""What a command tells the readers besides the path."""

import re
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from centerloss.errors import Error


@dataclass(frozen=True)
class Request:
    labelled: bool = True  # If not, all the images are one part, classes or none.
    root: Path | None = None  # Where a list's paths start.
    pattern: re.Pattern[str] | None = None  # Finds the class in a file's name.
    label_column: str | None = None  # A list's heading, or a place counted from 1.
    same_classes: bool | None = None  # Whether several sources share their numbers.

    def finding_classes(self) -> AbstractContextManager[None]:
        """Let the block fail quietly, unless classes are needed."""
        return nullcontext() if self.labelled else suppress(Error)
