# The steps of recipe scanpy, preceded by two filters. To generate the input:
#   dimred example counts -o demo/counts.zarr
task: pca
input: {path: ../demo/counts.zarr, layer: X}
recipe:
  - filter_samples: {min_features: 200}
  - filter_features: {min_samples: 3}
  - normalize_total: {target_sum: 10000}
  - log1p
  - variable_features: {n_top: 2000, flavor: seurat}
  - scale: {max_value: 10}
n_components: 50
compute: {scheduler: threads, memory: 2GB}
output: ../demo/filtered_pca.zarr
