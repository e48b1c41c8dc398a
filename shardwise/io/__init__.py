"""Checkpoints and array files. Each rank reads and writes only its own part."""

from shardwise.io.chunked import save_hdf5, save_zarr
from shardwise.io.errors import FileError, FormatError, MissingFileError
from shardwise.io.loading import TensorInfo, list_tensors, load
from shardwise.io.npy import load_npy, save_npy
from shardwise.io.saving import save
from shardwise.io.writer import PendingSave

__all__ = [
    "FileError",
    "FormatError",
    "MissingFileError",
    "PendingSave",
    "TensorInfo",
    "list_tensors",
    "load",
    "load_npy",
    "save",
    "save_hdf5",
    "save_npy",
    "save_zarr",
]
