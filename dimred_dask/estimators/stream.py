"""The Python interface to streams."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from .. import api, streams
from ..notices import issue_warning
from ..readers.genotypes.concatenation import group_by_cohort
from ..storage.locations import parse_location, require_local_path
from ..streams.manifest import Manifest
from ..streams.summary import describe_status
from .decomposition import PCA, TruncatedSVD, create_fitted_estimator
from .loading import load

StrPath = str | os.PathLike[str]


class Stream:
    """A versioned directory that stores batches of rows, their recipe and a running model.

    The constructor opens an existing stream, and `Stream.init` creates one. Every method reads
    the current version. A `Stream` is path-like, so it is also a valid input for the estimators.

    An append updates the running model from the new rows only. The recipe parameters that
    define the features, such as the selected genes and the clip limits, are therefore *frozen*
    from `init` until `refit`.

    Parameters
    ----------
    path : str or path-like
        Directory of the stream.
    **compute : dict
        The execution options `memory`, `workers`, `scheduler` and `scratch`, as in `PCA`.

    Attributes
    ----------
    path : pathlib.Path
        Absolute path of the stream.

    Notes
    -----
    `append`, `watch`, `remove_batch`, `remove_samples`, `refit` and `rollback` report each change
    as an object with these attributes:

    version : int
        The version after the change.
    samples : int
        Number of stored samples after the change.
    added : dict
        Sample count of each added batch, by batch name.
    repeated : dict
        For each input that was skipped as a duplicate, the name of the equal batch.
    removed : dict
        For each batch that was rolled back, the path at which its rows remain.
    drift : dict
        The ``"verdict"`` on the new rows, which is "consistent", "drifted" or "inconclusive", and
        its figures for each of the ``"batches"``. Also the change of the model: ``"turn"``,
        ``"angles"``, ``"explained"`` and ``"explained_before"``.
    deleted, deleted_copies : dict
        Number of samples that a removal deleted from each current and each rolled-back batch.
    refit_reason : str or None
        Why a removal had to read all remaining rows, or None if it did not.

    Examples
    --------
    >>> import numpy as np
    >>> import dimred_dask as dr
    >>> X = np.random.default_rng(0).standard_normal((100, 5))
    >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
    >>> change = dr.Stream("atlas").append(X[60:])
    >>> stream.snapshot().scores_.shape
    (100, 2)
    """

    def __init__(self, path: StrPath, **compute: Any) -> None:
        self.path = require_local_path(path).absolute()
        self._execution_config = api.ExecutionConfig.parse(compute, "Stream")
        Manifest.read(self.path)  # Fail early if `path` is not a stream.

    @classmethod
    def init(cls, path: StrPath, *inputs: Any, name: str | None = None, **settings: Any) -> Self:
        """Create a stream from its first batches.

        Parameters
        ----------
        path : str or path-like
            Directory to create.
        *inputs : matrix-like
            One or more batches, in any form that `PCA.fit` accepts. The first defines the
            features. The frozen parameters are fitted on all of them.
        name : str, default=None
            Name of the batch, for a single input. If None, it is derived from the input.
        **settings : dict
            Any parameter of `PCA` except `sample_dim`, and ``task="svd"`` for a truncated SVD.

        Returns
        -------
        stream : Stream
            The new stream.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.Stream.init("atlas", X, name="week1", n_components=2).status()["batches"]
        {'week1': 100}
        """
        settings = api.ExecutionConfig.nest_keywords(settings)
        seed = api.create_seed(settings.pop("random_state", 0))
        options = api.DecompositionOptions.parse({"seed": seed, **settings}, "Stream.init")
        matrices = [api.open_data(data, options.compute) for data in inputs]
        matrices = group_by_cohort(matrices, options.compute.scratch_parent)
        streams.create_stream(require_local_path(path), matrices, options, name)
        return cls(path, **settings["compute"])

    def append(
        self, *inputs: Any, name: str | None = None, allow_repeat: bool = False, refit: bool = False
    ) -> streams.Change:
        """Add each input as a batch, in one commit.

        Parameters
        ----------
        *inputs : matrix-like
            One or more batches, in any form that `PCA.fit` accepts.
        name : str, default=None
            Name of the batch, for a single input. If None, it is derived from the input.
        allow_repeat : bool, default=False
            Whether to add data that the stream already contains. If False, a duplicate batch is
            skipped with a warning, and a partial overlap raises `InputError`.
        refit : bool, default=False
            Whether to also refit the frozen parameters on all rows. A batch with a new level of a
            covariate requires this.

        Returns
        -------
        change : object
            The new `version` and number of `samples`, the batches `added` and `repeated`, and
            the `drift`. See the notes of `Stream`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
        >>> stream.append(X[60:], name="week2").added
        {'week2': 40}
        """
        matrices = group_by_cohort(
            [self._open_batch(data) for data in inputs], self._execution_config.scratch_parent
        )
        change = streams.append_batches(
            self.path, matrices, self._execution_config, name, allow_repeat, refit=refit
        )
        for input_name, batch_name in change.repeated.items():
            issue_warning(
                f"{input_name} is already in the stream, as batch {batch_name}, and was skipped."
            )
        return change

    def remove_batch(self, name: str) -> streams.Change:
        """Permanently delete a batch from the model and from disk, in one commit.

        Every version that included the batch is erased, so `rollback` cannot restore it, and
        `watch` skips its file.

        Parameters
        ----------
        name : str
            Name of the batch, as in ``status()["batches"]``.

        Returns
        -------
        change : object
            The new `version` and number of `samples`, and the sample counts `deleted`. See the
            notes of `Stream`.

        Raises
        ------
        InputError
            If the stream has no such batch, or no other batch.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:30], name="week1", n_components=2)
        >>> change = stream.append(X[30:], name="week2")
        >>> stream.remove_batch("week1").samples
        70
        """
        return streams.remove_batch(self.path, str(name), self._execution_config)

    def remove_samples(self, names: Iterable[str] | StrPath) -> streams.Change:
        """Permanently delete samples from the model and from disk, in one commit.

        Every version that included them is erased, so `rollback` cannot restore them, and `watch`
        skips their files.

        Parameters
        ----------
        names : iterable of str, str or path-like
            The sample names as a snapshot shows them, or the path of a file with one on each line.
            A string is a single name. ``"NAME@BATCH"`` selects the sample of one batch.

        Returns
        -------
        change : object
            The new `version` and number of `samples`, and the sample counts `deleted`. See the
            notes of `Stream`.

        Raises
        ------
        InputError
            If a name matches no sample, or no sample would remain. Nothing is removed then.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> frame = pd.DataFrame(X, index=[f"donor{index}" for index in range(100)])
        >>> stream = dr.Stream.init("atlas", frame, name="week1", n_components=2)
        >>> stream.remove_samples(["donor7", "donor42"]).deleted
        {'week1': 2}
        """
        if isinstance(names, os.PathLike):
            return streams.remove_samples(self.path, Path(names), self._execution_config)
        sample_names = (names,) if isinstance(names, str) else tuple(map(str, names))
        return streams.remove_samples(self.path, sample_names, self._execution_config)

    def snapshot(
        self, output: StrPath | None = None, *, frozen: bool = False, overwrite: bool = False
    ) -> PCA | TruncatedSVD:
        """Fit a model to all rows and compute their scores.

        Parameters
        ----------
        output : str or path-like, default=None
            Path at which to save the result. If None, nothing is saved.
        frozen : bool, default=False
            Whether to keep the frozen parameters, so that the components are those of the
            running model. If False, the result equals that of `PCA.fit` on all rows.
        overwrite : bool, default=False
            Whether to replace an existing result at `output`.

        Returns
        -------
        estimator : PCA or TruncatedSVD
            The fitted estimator, with scores.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X, n_components=2)
        >>> stream.snapshot("atlas_pca.zarr").scores_.shape
        (100, 2)
        """
        if output is None:
            result = streams.create_snapshot(self.path, self._execution_config, frozen=frozen)
            return self._apply_execution_config(create_fitted_estimator(result))
        streams.create_snapshot(
            self.path, self._execution_config, parse_location(output), overwrite, frozen
        )
        return self._apply_execution_config(load(output))

    def model(self, *, frozen: bool = False) -> PCA | TruncatedSVD:
        """Return the model of `snapshot` without scores, for projecting new samples.

        Parameters
        ----------
        frozen : bool, default=False
            Whether to return the running model, as in `snapshot`.

        Returns
        -------
        estimator : PCA or TruncatedSVD
            The fitted estimator, without scores.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
        >>> stream.model().transform(X[60:]).shape
        (40, 2)
        """
        model = streams.compute_snapshot_model(self.path, self._execution_config, frozen)
        return self._apply_execution_config(create_fitted_estimator(api.Result.from_model(model)))

    def watch(
        self, folder: StrPath, *, settle: float = 2.0, once: bool = False
    ) -> Iterator[streams.Change]:
        """Append the files that appear in a directory, while the result is iterated over.

        Parameters
        ----------
        folder : str or path-like
            Local directory to watch. Its files are never moved or modified.
        settle : float, default=2.0
            Seconds for which a file must be unchanged before it is appended.
        once : bool, default=False
            Whether to stop after the files that are already present.

        Returns
        -------
        changes : iterator
            One change per append. See the notes of `Stream`.

        Examples
        --------
        >>> import os
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
        >>> os.mkdir("incoming")
        >>> np.save("incoming/week2.npy", X[60:])
        >>> [change.samples for change in stream.watch("incoming", settle=0, once=True)]
        [100]
        """
        directory = require_local_path(folder, "A watched directory")
        return streams.watch_directory(
            self.path, directory, self._execution_config, settle=settle, once=once
        )

    def status(self, *, drift: bool = False) -> dict[str, Any]:
        """Return the contents and the history of the stream.

        Parameters
        ----------
        drift : bool, default=False
            Whether to read all rows and count the features that `refit` would add and drop, under
            the key ``"refit_features"``.

        Returns
        -------
        status : dict
            Plain data, including ``"version"``, ``"samples"``, ``"features"``, ``"batches"``,
            ``"config"``, ``"accuracy"``, ``"history"`` and ``"warnings"``.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> status = dr.Stream.init("atlas", X, n_components=2).status()
        >>> status["samples"], status["features"]
        (100, 5)
        """
        return streams.read_status(self.path, self._execution_config if drift else None)

    def rollback(self, to: int | None = None) -> streams.Change:
        """Restore an earlier version, unless a removal has erased it.

        Parameters
        ----------
        to : int, default=None
            The version to restore. If None, the previous one.

        Returns
        -------
        change : object
            The resulting `version` and number of `samples`, and the batches `removed`. See the
            notes of `Stream`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
        >>> change = stream.append(X[60:])
        >>> stream.rollback().samples
        60
        """
        return streams.roll_back_stream(self.path, self._execution_config, to)

    def refit(self) -> streams.Change:
        """Refit the frozen parameters of the recipe on all rows.

        Returns
        -------
        change : object
            The new `version` and the number of `samples`. See the notes of `Stream`.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> stream = dr.Stream.init("atlas", X[:60], n_components=2)
        >>> change = stream.append(X[60:])
        >>> stream.refit().samples
        100
        """
        return streams.refit_stream(self.path, self._execution_config)

    def verify(self) -> None:
        """Verify the checksum of every file in the current version.

        Raises
        ------
        InputError
            If files are missing or corrupted. The message lists them.

        Examples
        --------
        >>> import numpy as np
        >>> import dimred_dask as dr
        >>> X = np.random.default_rng(0).standard_normal((100, 5))
        >>> dr.Stream.init("atlas", X, n_components=2).verify()
        """
        streams.verify_stream(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        manifest = Manifest.read(self.path)
        return (
            f"Stream {self.path}, version {manifest.current_version.number}: "
            f"{manifest.sample_count:,} samples in {len(manifest.batches):,} batch(es)"
        )

    def _repr_html_(self) -> str:
        return describe_status(self.status())._repr_html_()

    def _open_batch(self, data: Any) -> api.LabeledMatrix:
        if isinstance(data, Iterator):
            return api.open_data(data, self._execution_config)
        with self._execution_config.limit_parser_threads():
            return streams.open_batch_input(
                self.path, data, scratch=self._execution_config.scratch_parent
            )

    def _apply_execution_config(self, estimator: PCA | TruncatedSVD) -> PCA | TruncatedSVD:
        return estimator.set_params(**dict(self._execution_config))
