# An estimate of AᵀA from a sample of the entries. Omit gamma for the exact Gram matrix.
# To generate the input:
#   dimred example ratings -o demo/ratings.zarr
task: gram
input: ../demo/ratings.zarr
gamma: 100
output: ../demo/sampled_gram.zarr
