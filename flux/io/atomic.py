"""Replacing a file so that, whatever happens, either the old one or the new one is there whole."""

import os
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, content: bytes | memoryview) -> None:
    target = path.resolve()  # through a symbolic link, not over it
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):
                draft.chmod(target.stat().st_mode & 0o7777)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        reason = f"{error.strerror}; nothing was saved, and any earlier file is intact"
        raise OSError(error.errno, reason, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
