# An approximate PCA in one pass. With `test_matrix: fixed`, that pass also computes the scores.
# To generate the input:
#   dimred example dense -o demo/dense.zarr --rows 100000 --columns 200
task: pca
input: ../demo/dense.zarr
n_components: 20
method: {name: single_pass, test_matrix: refreshed}
output: ../demo/single_pass.zarr
