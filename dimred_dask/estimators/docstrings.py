"""The sections that the docstrings of `PCA` and `TruncatedSVD` share."""

SHARED_SECTIONS = """\
Parameters
    ----------
    n_components : int, float or "auto", default=None
        Number of components. A float between 0 and 1 selects the smallest number of components
        that explain that fraction of the variance. "auto" selects the components above the noise,
        and at least one. If None, 50 (10 for genotypes), or the smaller dimension of the data if
        that is less.
    recipe : str, list or dict, default=None
        Preprocessing: the name of a recipe, such as "standardize" or "scanpy", a list of steps
        as in a config file, or a dict with the recipe's `name` and step flags, such as
        ``{"name": "scanpy", "batch_key": "donor"}``.
        If None, "genotype" for genotype files and "none" otherwise.
    method : str or dict, default="auto"
        The solver: "auto", "gram", "tsqr", "block_qr", "krylov", "randomized", "single_pass" or
        "sampled_gram". A dict holds the solver's `name` and its options.
    tol : float, default=1e-3
        Relative error to which each component is certified.
    whiten : bool, default=False
        Whether to scale the scores to unit variance.
    missing : {"error", "mean", "em"}, default=None
        How to treat NaN in a dense input, and missing genotype calls: as an error, by imputing the
        mean of the feature, or by imputing from a low-rank model that is fitted by expectation
        maximization. The choice also applies to `transform`. If None, "mean" for genotypes and
        "error" otherwise.
    balance_by : str, default=None
        A sample annotation whose groups each get the same total weight in the fit. The weights
        apply as `sample_weight` of `fit` does.
    all_loadings : bool, default=False
        Whether to compute `all_loadings_`, which takes at least two more passes.
    project_rest : bool, default=False
        Whether `scores_` also has the samples that the recipe's `keep`, `remove`, `where` or
        `king_cutoff` excludes from the fit.
    shrinkage_correction : bool, default=True
        For genotypes with `project_rest`, whether to correct the shrinkage of the excluded
        samples toward the origin.
    random_state : int, Generator, RandomState or None, default=0
        Seed of the iterative and randomized solvers. If None, each fit draws a new seed.
    sample_dim : str, default=None
        The sample dimension of a DataArray; all other dimensions are flattened into features. It
        is optional for two dimensions: the first is used, unless only the second is named
        "sample", "obs" or "cell".
    memory : str or int, default=None
        Memory budget, such as "2GB", or a number of bytes. If None, half of the memory of the
        machine or its cgroup.
    workers : int, default=None
        Number of threads, or of processes in a local cluster. If None, one per core.
    scheduler : str, dict or distributed.Client, default=None
        "threads", "local-cluster", the address of a Dask scheduler, a client, or a dict as in a
        config file. If None, the active Dask client, or threads if there is none.
    scratch : str or path-like, default=None
        Directory for temporary data that exceeds the memory budget. If None, Dask's
        ``temporary-directory``, or else the system's temporary directory.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_kept_features)
        The components, over the features that the recipe kept. In each row, the loading of
        largest magnitude is positive.
    explained_variance_ : ndarray of shape (n_components,)
        Variance of each component's scores, with ``ddof=1``.
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Fraction of the total variance that each component explains.
    singular_values_ : ndarray of shape (n_components,)
        Singular values of the factored matrix.
    mean_ : ndarray of shape (n_kept_features,)
        Offset of each feature. The factored matrix is ``(x - mean_) / scale_``, where ``x`` is
        the data after the recipe's other steps.
    scale_ : ndarray of shape (n_kept_features,)
        Divisor of each feature.
    n_components_ : int
        Number of components.
    n_significant_components_ : int or None
        Number of leading components above the noise, whose variance may differ between features
        and, unless the fit reads each sample only once, between samples. It is at most
        `n_components_`. None for a result that was saved without it.
    n_samples_ : int
        Number of fitted samples, without those of zero weight.
    n_features_in_ : int
        Number of features in the input.
    feature_names_in_ : ndarray of shape (`n_features_in_`,)
        Names of all features in the input. Defined only if the input has feature names.
    report_ : dict
        The config, the solver and the reason for its choice, the passes, the accuracy and the
        warnings. It equals the attributes of a saved result.

    Notes
    -----
    The estimator implements `get_params`, `set_params`, `set_output` and
    `get_feature_names_out`, and works with scikit-learn's ``Pipeline`` and ``clone``.

    The model's arrays are float64. Scores are float32 for float32 input and float64 otherwise.
    They are a NumPy array for an in-memory input, and a Dask array for an input that is on disk
    or lazy. A Dask array may read the input again, so compute or save it before the input
    changes. `transform` and `fit_transform` return a DataFrame for a DataFrame, and a DataArray
    for a DataArray."""
