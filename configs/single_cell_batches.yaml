# Selects highly variable genes within each batch, and regresses out the sequencing depth and the
# mitochondrial fraction.
input: ../demo/counts.zarr
recipe:
  - filter_samples: {min_features: 200}
  - normalize_total
  - log1p
  - variable_features: {n_top: 2000, batch_key: batch}
  - regress_out: {covariates: [total_counts, pct_counts_mt]}
  - scale: {max_value: 10}
n_components: 30
output: ../demo/batches_pca.zarr
overwrite: true
