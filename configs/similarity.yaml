# The pairs of columns with a cosine similarity of at least 0.5. Candidate pairs are found by
# sampling. To generate the input:
#   dimred example ratings -o demo/ratings.zarr
task: similarity
input: ../demo/ratings.zarr
threshold: 0.5
output: ../demo/similarity.zarr
