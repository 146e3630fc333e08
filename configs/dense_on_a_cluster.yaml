# Whitened components that explain 80% of the variance of z-scores, on two worker processes.
# To generate the input:
#   dimred example dense -o demo/dense.zarr --rows 100000 --columns 200
task: pca
input: ../demo/dense.zarr
recipe: standardize
n_components: 0.8
whiten: true
compute: {scheduler: local-cluster, workers: 2, memory: 3GB}
output: ../demo/dense_pca.zarr
