# A truncated SVD, without centering, with an explicit solver and its options. To generate the input:
#   dimred example ratings -o demo/ratings.zarr
task: svd
input: ../demo/ratings.zarr
k: 20
method: {name: krylov, max_passes: 50}
tol: 1e-4
output: ../demo/ratings_svd.zarr
