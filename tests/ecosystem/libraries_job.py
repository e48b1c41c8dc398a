"""scikit-learn, SciPy and xarray on a table split by rows. Needs SCIPY_ARRAY_API=1 from the start."""

import re
from pathlib import Path

import numpy as np
import sklearn
import xarray as xr
from scipy import fft, integrate, special, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import shardwise as sw

TABLE = np.random.default_rng(0).normal(size=(40_001, 6)) * np.arange(1, 7) + 3


def labelled(x):
    return xr.DataArray(x, dims=("time", "site"), coords={"site": list("abcdef"), "time": np.arange(len(x))})


def with_gaps(x):
    return labelled(x).where(labelled(x) > 3)


def randomized():
    return PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0)


CALLS = {
    "StandardScaler": lambda x: StandardScaler().fit_transform(x),
    "MinMaxScaler": lambda x: MinMaxScaler().fit_transform(x),
    "PCA": lambda x: PCA(3).fit(x).transform(x),
    "PCA by SVD": lambda x: PCA(0.9, svd_solver="full", whiten=True).fit_transform(x),
    "PCA, randomized": lambda x: randomized().fit_transform(x),
    "Ridge": lambda x: Ridge(solver="svd").fit(x, np.sin(x[:, 0])).predict(x),
    "r2_score": lambda x: r2_score(x[:, 0], x[:, 1]),
    "zscore": stats.zscore,
    "pearsonr": lambda x: stats.pearsonr(x[:, 0], x[:, 1]).statistic,
    "logsumexp": lambda x: special.logsumexp(x, axis=0),
    "trapezoid": lambda x: integrate.trapezoid(x, axis=0),
    "rfft": lambda x: fft.rfft(x, axis=1),
    "anomaly": lambda x: (with_gaps(x) - with_gaps(x).mean("time")) / with_gaps(x).std("time"),
    "fillna": lambda x: with_gaps(x).fillna(0).max("time"),
    "sel": lambda x: labelled(x).sel(site=["a", "c"]).isel(time=slice(5, None)),
    "rolling": lambda x: labelled(x).rolling(time=5).mean(),
    "coarsen": lambda x: labelled(x).coarsen(time=10, boundary="trim").mean(),
    "shifts": lambda x: labelled(x).diff("time").shift(time=2).cumsum("time"),
    "calculus": lambda x: labelled(x).differentiate("time").integrate("time"),
    "weighted": lambda x: labelled(x).weighted(labelled(x) ** 2).mean("time"),
    "median": lambda x: with_gaps(x).median("time"),
    "dot": lambda x: xr.dot(labelled(x), labelled(x), dim="time"),
    "corr": lambda x: xr.corr(labelled(x), labelled(x) ** 2, "time"),
}


def values(result):
    return result.data if isinstance(result, xr.DataArray) else result


def main():
    page = Path(__file__).parents[2] / "docs" / "ecosystem.md"
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})

    sklearn.set_config(array_api_dispatch=True)
    sw.set_fallback_limit(0)
    table = sw.shard_tensor(TABLE, sw.init_mesh(), [sw.Shard(0)])
    for name, call in CALLS.items():
        expected = values(call(TABLE))
        with sw.comm_log() as log:
            found = values(call(table))
        assert log.bytes_received < TABLE.nbytes / 100, (name, log.bytes_received)
        if np.size(expected) > 1000:
            assert found.placements == (sw.Shard(0),), name
        whole = found.numpy() if np.ndim(expected) else float(found)
        np.testing.assert_allclose(whole, expected, 1e-8, 1e-8, err_msg=name)
    if sw.rank() == 0:
        print(f"{len(CALLS)} calls agree")


if __name__ == "__main__":
    main()
