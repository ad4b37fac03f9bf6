"""What the report tells the user about a fast path."""

import dataclasses


@dataclasses.dataclass
class PathSummary:
    """The facts about a path that only the report needs. Rules fill them in as they compile."""

    name: str
    # The names of the user's functions that the path still calls.
    as_written: list[str] = dataclasses.field(default_factory=list)
    # Each remark names something else that slows the path.
    remarks: list[str] = dataclasses.field(default_factory=list)
    # The options `cache` and `threads` apply only to a path that reads files.
    reads_files: bool = False

    def describe(self) -> str:
        """Return a text such as "images (as written: my_collate)"."""
        notes = []
        names = ", ".join(dict.fromkeys(self.as_written))
        if names:
            notes.append(f"as written: {names}")
        notes += self.remarks
        if not notes:
            return self.name
        return f"{self.name} ({'; '.join(notes)})"
