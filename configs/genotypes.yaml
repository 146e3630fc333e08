# GWAS covariates: PLINK's PCA of the unrelated samples, after quality filters and LD pruning and
# without the MHC region. The relatives are projected. To generate the input:
#   dimred example genotypes -o demo/genotypes.bed
input: ../demo/genotypes.bed
recipe:
  - select_features: {exclude_regions: ["6:25000000-35000000"]}
  - autosomes
  - filter_missing_samples: {max_missing: 0.1}
  - filter_variants: {min_maf: 0.05, max_missing: 0.05, hwe: 1.0e-10, keep_fewhet: true}
  - filter_relatives: {king_cutoff: 0.0884}
  - ld_prune: {r2: 0.2, window_kb: 200}
  - impute
  - scale_genotypes
n_components: 10
project_rest: true
output: ../demo/genotypes_pca.zarr
overwrite: true
