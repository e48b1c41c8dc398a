"""mpi4py and NumPy as an expert writes them, and the floor: a step's matrix products and nothing else."""

from functools import partial

import numpy as np
from mpi4py import MPI
from scipy.linalg.blas import sgemm

from benchmarks import programs, works
from benchmarks.timing import Contender, Trial

comm = MPI.COMM_WORLD


def mine(array: np.ndarray, axis: int = 0) -> np.ndarray:
    return np.split(array, comm.size, axis)[comm.rank].copy()


def joined(block: np.ndarray, axis: int = 0) -> np.ndarray:
    return np.concatenate(comm.allgather(block), axis)


def small(product: bool) -> Trial:
    x, y, w = works.small_operands()
    x, y = mine(x), mine(y)
    return Trial((lambda: x @ w) if product else (lambda: x + y), joined)


def reshard(shape: tuple[int, int], source: str, target: str) -> Trial:
    """Every call returns a new array, as a library must."""
    rows, columns = shape
    x = works.normal(*shape, seed=comm.rank) if source == "P" else mine(works.normal(*shape))

    def into(result_shape: tuple[int, ...], collective, pack=lambda: x):
        def step() -> np.ndarray:
            result = np.empty(result_shape, x.dtype)
            collective(pack(), result)
            return result

        return step

    if target == "R":
        return Trial(into(shape, comm.Allreduce if source == "P" else comm.Allgather), np.asarray)
    if target == "S0":
        return Trial(into((rows // comm.size, columns), comm.Reduce_scatter_block), joined)
    by_peer = x.reshape(len(x), comm.size, -1).swapaxes(0, 1)
    return Trial(into((rows, columns // comm.size), comm.Alltoall, by_peer.copy), partial(joined, axis=1))


def look_up() -> Trial:
    ids, table = works.ids(512), works.normal(works.VOCABULARY, works.WIDTH)
    first, last = (len(table) * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    table = table[first:last].copy()

    def step() -> np.ndarray:
        held = (ids >= first) & (ids < last)
        rows = np.zeros((len(ids), works.WIDTH), table.dtype)
        rows[held] = table[ids[held] - first]
        comm.Allreduce(MPI.IN_PLACE, rows)
        return rows

    return Trial(step, np.asarray)


def add_n() -> Trial:
    return Trial(partial(works.summed, [mine(term) for term in works.add_n_terms()]), joined)


def accumulate() -> Trial:
    x, dout = works.accumulation_operands()
    dout = mine(dout, 1)
    total = np.zeros((works.WIDTH, dout.shape[1]), x.dtype)
    step = partial(sgemm, 1, dout.T, x.T, beta=1, c=total.T, trans_b=True, overwrite_c=True)
    return Trial(step, lambda _: joined(total, 1))


def array_program(program: programs.Program) -> Trial:
    from benchmarks.experts import EXPERTS

    rows = program.shapes[0][0]
    own = slice(rows * comm.rank // comm.size, rows * (comm.rank + 1) // comm.size)
    blocks = [program.rows(at, own if cut else slice(None)) for at, cut in enumerate(program.split)]
    is_whole = program.function is programs.k_means
    return Trial(EXPERTS[program.function](*blocks), np.asarray if is_whole else joined)


def products(attention: bool, ranks: int = comm.size) -> Trial:
    """Each forward product and its two gradients, on this rank's shards, into memory that is ready."""
    tokens, width, hidden = works.BATCH * works.SEQUENCE, works.WIDTH, works.HIDDEN // ranks
    shapes = [((), tokens, width, hidden), ((), tokens, hidden, width)]
    if attention:
        heads, own = (works.BATCH, works.HEADS // ranks), width // ranks
        shapes += [((), tokens, width, 3 * own), ((), tokens, own, width)]
        shapes += [(heads, works.SEQUENCE, works.HEAD_SIZE, works.SEQUENCE)]
        shapes += [(heads, works.SEQUENCE, works.SEQUENCE, works.HEAD_SIZE)]
    calls = []
    for batch, m, k, n in shapes:
        x, w, g = works.normal(*batch, m, k), works.normal(*batch, k, n), works.normal(*batch, m, n)
        calls += [(x, w, np.empty_like(g)), (g, w.mT, np.empty_like(x)), (x.mT, g, np.empty_like(w))]
    return Trial(lambda: [np.matmul(x, y, out=out) for x, y, out in calls])


BY_HAND: Contender = {
    "add 8x8": partial(small, False),
    "matmul 8x8": partial(small, True),
    **works.each_reshard(reshard),
    "look up": look_up,
    "add_n": add_n,
    "accumulate": accumulate,
    **works.each_program(array_program),
}
FLOOR: Contender = {work: partial(products, work != "mlp") for work in ("mlp", "block", "scaling")}
ONE_RANK_FLOOR: Contender = {"scaling": partial(products, True, 1)}
