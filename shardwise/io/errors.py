"""What can go wrong with a file."""

from shardwise.errors import ShardwiseError


class FileError(ShardwiseError, OSError):
    """A file could not be read or written. `errno` is the operating system's, where it gave one."""


class MissingFileError(FileError, FileNotFoundError):
    """A file or folder does not exist."""


class FormatError(ShardwiseError, ValueError):
    """A file is damaged, or is not in a format that this version reads."""
