"""The error for bad files, and safe printing of text that came from one."""

UPGRADE = "upgrade llama-convert to read it"
FETCH_AGAIN = "download, copy or convert it again"


class FormatError(ValueError):
    """A file is damaged, of the wrong kind, or cannot hold what was asked of it."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Escape control codes, so that text from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
