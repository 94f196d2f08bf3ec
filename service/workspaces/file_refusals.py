"""The refusal for each way in which a path can fail in a workspace."""

import errno

from ..schema.refusals import Refusal, disk_full

_WRITABLE = "Check its mode. A workspace writes only in its work directory, /tmp and the like."
_IN_THE_WAY = "Remove what is there, or choose another path."
_CHECK = "Check the path."
# errno -> the code and the fix
_REFUSALS: dict[int | None, tuple[str, str]] = {
    errno.ENOENT: ("no_such_file", _CHECK),
    errno.EISDIR: ("not_a_file", "Name a file. A directory goes in and out as an archive."),
    errno.ENXIO: ("not_a_file", "Only regular files are read or replaced."),
    errno.ELOOP: ("not_a_file", "Remove the link that leads to itself."),
    errno.ENOTDIR: ("not_a_directory", _IN_THE_WAY),
    errno.EEXIST: ("not_a_directory", _IN_THE_WAY),
    errno.ENOTEMPTY: ("directory_not_empty", "Delete it with `recursive`, if that is meant."),
    errno.EACCES: ("permission_denied", _WRITABLE),
    errno.EPERM: ("permission_denied", _WRITABLE),
    errno.EROFS: ("permission_denied", _WRITABLE),
    errno.EBUSY: ("permission_denied", "Name what is in it."),
    errno.EFBIG: ("file_too_large", "Delete other files, or --mount large data."),
    errno.ESTALE: ("file_changed", "Ask for it again."),
    errno.EINVAL: ("invalid_path", _CHECK),
    errno.ENAMETOOLONG: ("invalid_path", _CHECK),
    errno.EBADMSG: (
        "invalid_archive",
        "Send a tar of files, directories and links that stay within it. Nothing was changed.",
    ),
}


def file_refusal(path: str, number: int | None, reason: str) -> Refusal:
    """Return the refusal for an error at a path. Its `errno` is the error's name, as ENOENT."""
    if number in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(OSError(reason))
    code, fix = _REFUSALS.get(
        number, ("file_operation_failed", "Look at the files, and try again.")
    )
    subject = "The archive for " if code == "invalid_archive" else ""
    detail = f"{subject}{path[:1000] or '.'!r} cannot be used: {reason[:1].lower()}{reason[1:500]}."
    return Refusal(code, detail, fix, errno=errno.errorcode.get(number or 0))
