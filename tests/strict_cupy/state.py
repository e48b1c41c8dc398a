"""What the pretend GPU has done, for tests to look at."""

import collections
import threading


class Gpu:
    def __init__(self, count=1, version="14.0.0", nccl=True, mpi_reads_device=False):
        self.count, self.version, self.has_nccl, self.mpi_reads_device = (
            count,
            version,
            nccl,
            mpi_reads_device,
        )
        self.thread = threading.local()
        self.is_stalled = False
        """Whether work that is queued from now on never ends."""
        self.nccl_fails_in = None
        """The name of a call of NCCL's that returns an error."""
        self.busy = False
        """Whether work was queued since the host last waited."""
        self.copies_in_flight = []
        self.waits = []
        """Why the host waited for the GPU, each time that it did."""
        self.calls = collections.Counter()
        """Of hand-written kernels, cuBLAS and NCCL, by name."""
        self.linalg_raises = False
        self.streams = []
        """Those that were entered."""
        self.order = []
        """Each wait of one stream for another, and each call of NCCL's with its stream."""

    @property
    def number(self):
        """Of the current thread's GPU."""
        return getattr(self.thread, "number", 0)

    def synchronize(self, cause="synchronize"):
        for target, data in self.copies_in_flight:
            target[...] = data
        self.copies_in_flight.clear()
        self.busy = False
        self.waits.append(cause)


gpu = Gpu()
