# An approximate SVD in three passes, plus one for the scores. It warns that its error exceeds tol.
# To generate the input:
#   dimred example ratings -o demo/ratings.zarr
task: svd
input: ../demo/ratings.zarr
k: 20
method: {name: randomized, power_iterations: 2, oversampling: 10}
output: ../demo/randomized_svd.zarr
