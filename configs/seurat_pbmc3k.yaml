# Seurat's guided clustering tutorial, up to its PCA. To run it on the tutorial's data:
#   dimred run configs/seurat_pbmc3k.yaml --set input=/path/to/filtered_gene_bc_matrices
input: ../demo/counts.zarr
recipe:
  - filter_features: {min_samples: 3}
  - filter_samples: {min_features: 201, max_features: 2499}
  - filter_mito: {max_share: 0.05}
  - normalize_total: {target_sum: 10000}
  - log1p
  - variable_features: {n_top: 2000, flavor: vst}
  - scale: {max_value: 10, clip_below: false}
  - no_centering
n_components: 50
output: ../demo/seurat_pca.zarr
overwrite: true
