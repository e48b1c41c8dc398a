import numpy as np

rng = np.random.default_rng(7)
data = rng.normal([0, 5, 10], [1, 2, 3], size=(300, 3))
data[rng.choice(300, 5, replace=False), 1] = np.nan
print(np.isnan(data).sum(axis=0), np.nanmean(data, axis=0))
data = data[~np.isnan(data).any(axis=1)]
data -= data.mean(axis=0)
data /= data.std(axis=0, ddof=1)
print(data.shape, np.corrcoef(data, rowvar=False), np.percentile(data, [10, 90], axis=0), sep="\n")

counts, edges = np.histogram(data[:, 0], bins=4)
for count, edge in zip(counts, edges, strict=False):
    print(f"{edge:6.2f} {'#' * (count // 10)}")
groups = rng.integers(0, 4, len(data))
totals = np.zeros(4)
np.add.at(totals, groups, data[:, 2])
names = np.array(["north", "east", "south", "west"])
print(
    dict(zip(names.tolist(), totals.round(6).tolist(), strict=True)),
    names[totals.argmax()],
    names[groups[:3]],
)
print(np.unique(groups, return_counts=True), np.array([10, 20, 30, 40])[groups].mean())

rng.shuffle(data)
order = np.argsort(data[:, 0])
print(data[order[:2]], np.median(data[:, 1]), max(data[:, 2]), np.polyfit(data[:, 0], data[:, 1] + 1, 1))
walks = np.cumsum(rng.choice([-1, 1], size=(40, 50)), axis=1)
means = [walk.mean() for walk in walks[:3]]
print(means, np.mean(means), np.mean([walks, 2 * walks], axis=0).max(), np.array(means).shape)
print({walks.max(): "top"}[int(walks.max())], walks[0, : walks.max()].size, [0] * (walks.max() // 9))
print(np.c_[data[:, 0] + 1, np.ones(len(data))].sum(axis=0), np.r_[0, walks[:, 0], 1:3].size)
print(np.where(walks > 12)[0][:5], np.convolve(data[:, 0], np.ones(5) / 5, "valid")[:2])
