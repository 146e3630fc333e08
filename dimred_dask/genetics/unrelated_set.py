"""The greedy selection of a large set of samples that contains no related pair."""

import heapq

import numpy as np
from scipy.sparse import coo_array


def select_unrelated(first: np.ndarray, second: np.ndarray, sample_count: int) -> np.ndarray:
    """Return a mask of the samples that includes at most one of each pair (`first`, `second`).

    The rule is that of PLINK 2. If a sample has exactly one relative left, the relative of the
    first such sample is removed. Otherwise, the first sample with the most relatives is removed.
    """
    edges = np.concatenate([first, second]), np.concatenate([second, first])
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (sample_count, sample_count)).tocsr()
    degrees = np.diff(graph.indptr)
    is_kept = np.ones(sample_count, bool)

    def find_kept_relatives(sample: int) -> np.ndarray:
        relatives = graph.indices[graph.indptr[sample] : graph.indptr[sample + 1]]
        return relatives[is_kept[relatives]]

    # Both heaps can hold outdated entries, which are detected when they are popped.
    leaves = np.flatnonzero(degrees == 1).tolist()
    by_degree = [(-int(degrees[sample]), sample) for sample in np.flatnonzero(degrees).tolist()]
    heapq.heapify(by_degree)
    while by_degree:
        if leaves:
            leaf = heapq.heappop(leaves)
            if degrees[leaf] != 1:
                continue
            (sample,) = find_kept_relatives(leaf)
        else:
            negated_degree, sample = heapq.heappop(by_degree)
            if degrees[sample] != -negated_degree:
                if degrees[sample]:
                    heapq.heappush(by_degree, (-int(degrees[sample]), sample))
                continue
        relatives = find_kept_relatives(sample)
        is_kept[sample] = False
        degrees[sample] = 0
        degrees[relatives] -= 1
        for relative in relatives[degrees[relatives] == 1].tolist():
            heapq.heappush(leaves, relative)
    return is_kept
