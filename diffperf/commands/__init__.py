"""What the commands share. Nothing here is public; the flags are."""

__all__: list[str] = []
