# The equivalent of DESeq2's vst and plotPCA. The sample axis is inferred from the sample sheet.
# To generate the table and the sample sheet:
#   dimred example bulk -o demo/bulk.csv
input: {path: ../demo/bulk.csv, sample_sheet: ../demo/bulk_samples.csv}
recipe: bulk
n_components: 5
output: ../demo/bulk_pca.zarr
overwrite: true
