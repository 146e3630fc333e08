# Creates the stream or appends the inputs that it lacks, then writes a snapshot of all its rows.
task: stream
stream: ../demo/counts_stream
input: [../demo/counts.zarr]
recipe: scanpy
n_components: 20
output: ../demo/counts_snapshot.zarr
overwrite: true
