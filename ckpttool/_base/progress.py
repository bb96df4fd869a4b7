"""How long work reports its progress, without knowing who watches."""


class Progress:
    """Ignores all progress. The command line overrides it with a bar."""

    def start(self, label: str, total: int | None, unit: str = "B") -> None:
        """Begin a stage of `total` units, ending any stage before it."""

    def advance(self, amount: int) -> None:
        """Count `amount` more units as done."""


SILENT = Progress()
