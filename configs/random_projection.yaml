# A projection to the Johnson-Lindenstrauss dimension that preserves the squared distances between
# cells within 30%. To generate the input:
#   dimred example counts -o demo/counts.zarr
task: random_projection
input: ../demo/counts.zarr
n_components: auto
eps: 0.3
method: gaussian
output: ../demo/random_projection.zarr
