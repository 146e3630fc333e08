# The job that `make demo` runs. Paths are relative to this file. To generate the input:
#   dimred example counts -o demo/counts.zarr
task: pca
input: ../demo/counts.zarr
recipe: scanpy
n_components: 30
compute: {memory: 1GB}
output: ../demo/counts_pca.zarr
